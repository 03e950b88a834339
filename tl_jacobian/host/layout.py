"""Which tokens of the running forward pass are real, and where they stand in their prompts.

A TransformerLens hook is given an activation and nothing else. To mean the same position with and without
padding or a cache, it needs the pass's mask and offset, so they are read from the host's call frames.
Our own passes state theirs. Where the layout cannot be read, that is an error.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from tl_jacobian.host.frames import Call, Generation, enclosing_calls, inside_module
from tl_jacobian.host.padding import pad_runs
from tl_jacobian.host.sites import is_embedding, precedes_cache_write, site_layer


@dataclass(frozen=True)
class Layout:
    """`positions` counts real tokens from the start of each prompt, and is −1 on padding.

    `lengths` leaves out generated tokens, and `past` is the number of columns before these, as in a KV cache.
    The other fields describe a user's pass.
    """

    positions: Int[Tensor, "batch pos"]
    lengths: Int[Tensor, " batch"]
    past: int = 0
    tokens: Int[Tensor, "batch pos"] | None = None
    prompt_width: int | None = None  # With padding. It is None if the pass does not show where its prompts end.
    copies: int = 1  # Rows for each prompt, as in a beam search.
    context: int | None = None  # The most tokens that the model reads.

    @classmethod
    def whole(cls, batch: int, width: int) -> Layout:
        """Every token is real, and part of its prompt."""
        return cls(
            torch.arange(width, device="cpu").expand(batch, -1),
            torch.full((batch,), width, device="cpu"),
            prompt_width=width,
        )

    @property
    def columns(self) -> Int[Tensor, " pos"]:
        """Where the tokens stand in the padded batch."""
        return self.past + torch.arange(self.positions.shape[1], device="cpu")

    def select(self, position: int) -> Bool[Tensor, "batch pos"]:
        wanted = self.lengths[:, None] + position if position < 0 else position
        return (self.positions == wanted) & (self.positions >= 0)


OWN_LAYOUT: ContextVar[Layout | None] = ContextVar("own_layout", default=None)


@contextmanager
def own_pass(layout: Layout) -> Iterator[None]:
    """Mark the pass that runs inside as ours, and tell the hooks its layout."""
    token = OWN_LAYOUT.set(layout)
    try:
        yield
    finally:
        OWN_LAYOUT.reset(token)


def current_layout(site: str, batch: int, width: int, *, from_end: bool) -> Layout:
    """The layout of the pass that is now at `site`. `from_end` says that the prompts' ends matter."""
    layout = OWN_LAYOUT.get() or _users_layout(site, batch, width, from_end)
    if layout.positions.shape != (batch, width):
        raise ValueError(f"{site} does not hold one vector for each token, so it has no positions. Change at=.")
    return layout


def _users_layout(site: str, batch: int, width: int, from_end: bool) -> Layout:
    call, generation = enclosing_calls()
    if call is None and generation is None:
        if inside_module():
            raise _unknown(f"{site} was reached outside a pass of the whole model", "Call the model itself")
        return Layout.whole(batch, width)
    call = call or Call()  # HookedTransformer.generate embeds the positions before it calls the model.
    rows, new = _input_shape(call) or (batch, width)
    past = generation.width - new if generation and generation.width else _cached_width(call, site, new)
    real = _generated(generation, rows, past + new, from_end) if generation else _real(call, rows, past, new, from_end)
    positions = torch.where(real, real.cumsum(1) - 1, -1)[:, past:]
    prompt_width = generation.prompt_width if generation else None if past else new
    lengths = real[:, :prompt_width].sum(1)
    if generation and generation.prompt_width > past + new:  # The prompt is being read in chunks.
        lengths = _generated(generation, rows, generation.prompt_width, from_end).sum(1)
    if not generation and (stated := _packed_positions(call, rows)) is not None:
        positions, prompt_width = torch.where(positions >= 0, stated, -1), None
        lengths = positions.amax(1) + 1
    if site.startswith(("unembed", "hook_unembed")) and width < new:  # Only the last logits were asked for.
        positions, past = positions[:, -width:], past + new - width
    return Layout(
        positions,
        lengths,
        past,
        call.tokens if _are_ids(call.tokens) and call.tokens.shape == (batch, width) else None,
        prompt_width,
        rows // generation.n_prompts if generation else 1,
        None if call.model is None else call.model.cfg.n_ctx,
    )


def _are_ids(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point()


def _input_shape(call: Call) -> tuple[int, ...] | None:
    given = call.input if isinstance(call.input, Tensor) else call.tokens
    return tuple(torch.atleast_2d(given).shape[:2]) if isinstance(given, Tensor) else None


def _cached_width(call: Call, site: str, new: int) -> int:
    """How many tokens the cache held before this pass. The layers before `site` have since added theirs."""
    cache = call.cache
    if cache is None:
        return 0
    if hasattr(cache, "entries"):  # HookedTransformer's.
        held = {layer: entry.past_keys.shape[1] for layer, entry in enumerate(cache.entries)}
        if cache.frozen:
            return max(held.values())
    else:
        layers = enumerate(getattr(cache, "layers", ()))
        held = {layer: int(part.get_seq_length()) for layer, part in layers if hasattr(part, "get_seq_length")}
    if not held:
        if getattr(cache, "layers", None) == []:  # It makes its layers as they are written.
            return 0
        if isinstance(call.cache_position, Tensor):
            return int(call.cache_position[0])
        raise _unknown(f"a {type(cache).__name__} does not count its tokens", "Pass cache_position=, or use generate")
    if is_embedding(site):
        return max(held.values())
    here = site_layer(site)
    first = min(held)
    if here is None or first < here:
        return max(0, held[first] - new)
    if later := [count for layer, count in held.items() if layer > here]:
        return later[0]
    return held[here] if precedes_cache_write(site) else max(0, held[here] - new)


def _generated(generation: Generation, rows: int, width: int, from_end: bool) -> Bool[Tensor, "batch column"]:
    """The prompts' mask, continued over the generated tokens."""
    real = torch.ones(rows, max(width, generation.prompt_width), dtype=torch.bool, device="cpu")
    if (mask := generation.mask) is not None:
        real[:, : mask.shape[1]] = mask.cpu().bool().repeat_interleave(rows // len(mask), 0)
        real[:, 0] |= ~real[:, : generation.prompt_width].any(1)  # HookedTransformer takes a lone BOS for padding.
    elif generation.tokens is not None:
        _refuse_unmasked_padding(generation.tokenizer, generation.tokens, from_end)
    return real[:, :width]


def _real(call: Call, rows: int, past: int, new: int, from_end: bool) -> Bool[Tensor, "batch column"]:
    """Which columns of a single pass, and of its cache, are not padding."""
    real, mask = torch.ones(rows, past + new, dtype=torch.bool, device="cpu"), call.mask
    if isinstance(mask, Tensor) and mask.ndim == 4:  # A real token sees itself.
        own = mask[:, 0, :, past : past + new].diagonal(dim1=1, dim2=2).cpu()
        real[:, past:] = own > -1e3 if own.is_floating_point() else own.bool()
    elif isinstance(mask, Tensor):
        mask = torch.atleast_2d(mask)
        real[:, -mask.shape[1] :] = mask.cpu()[:, -real.shape[1] :].bool()
        real[:, 0] |= ~real.any(1)  # HookedTransformer takes a lone BOS for padding.
    elif mask is not None:
        raise _unknown(f"the attention_mask is a {type(mask).__name__}", "Pass a [batch, pos] tensor")
    elif isinstance(call.input, list):  # Both hosts right-pad a list of texts without a mask.
        counts = [call.model.to_tokens(text, prepend_bos=call.prepend_bos).shape[1] for text in call.input]
        real[:, past:] = torch.arange(new, device="cpu") < torch.tensor(counts, device="cpu")[:, None]
    elif call.model is not None and _are_ids(call.tokens):
        _refuse_unmasked_padding(call.model.tokenizer, torch.atleast_2d(call.tokens), from_end)
    return real


def _packed_positions(call: Call, rows: int) -> Int[Tensor, "batch pos"] | None:
    """The positions that a pass states, if it packs several sequences into a row."""
    stated = call.position_ids
    if not isinstance(stated, Tensor) or stated.ndim != 2 or (call.mask is not None and call.mask.ndim != 4):
        return None
    return stated.cpu().expand(rows, -1) if (stated.diff() != 1).any() else None


def _refuse_unmasked_padding(tokenizer: Any, tokens: Int[Tensor, "batch pos"], from_end: bool) -> None:
    """The model reads such tokens as real, while whoever padded them does not count them."""
    left, right = pad_runs(tokenizer, tokens)
    if len(tokens) > 1 and (left.any() or (from_end and right.any())):
        raise ValueError(
            "this batch of tokens looks padded, but the pass has no attention_mask, so its positions are "
            "ambiguous. Pass attention_mask=, or the prompts as strings, or one prompt at a time."
        )


def _unknown(reason: str, remedy: str) -> ValueError:
    return ValueError(f"{reason}, so the positions of the tokens are unknown. {remedy}.")
