"""Which tokens of the running forward pass are real, and where they stand in their prompts.

A TransformerLens hook is given an activation and nothing else. To mean the same position with and without
padding or a KV cache, it needs the pass's mask and offset, so they are read from the host's call frames.
Our own passes state theirs.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from tl_jacobian.host.sites import precedes_cache
from tl_jacobian.host.versions import host_class


@dataclass(frozen=True)
class Layout:
    """`positions` counts real tokens from the start of each prompt, and is −1 on padding.

    `lengths` leaves out generated tokens, and `past` is the width of the KV cache.
    """

    positions: Int[Tensor, "batch pos"]
    lengths: Int[Tensor, " batch"]
    past: int = 0
    tokens: Int[Tensor, "batch pos"] | None = None

    @classmethod
    def whole(cls, batch: int, width: int) -> Layout:
        """Every token is real, and part of its prompt."""
        return cls(torch.arange(width).expand(batch, -1), torch.full((batch,), width))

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
    if (own := OWN_LAYOUT.get()) is not None:
        return own
    call, prompt_width = _host_frames()
    if not call:
        return Layout.whole(batch, width)
    tokens = call.get("input_ids", call.get("tokens"))
    if not isinstance(tokens, Tensor) or tokens.is_floating_point() or tokens.shape != (batch, width):
        tokens = None
    past = _past_width(call, site, width)

    mask = call.get("attention_mask")
    real = torch.ones(batch, past + width, dtype=torch.bool)
    if isinstance(mask, Tensor) and mask.ndim == 4:  # A packed pass, which states its positions.
        stated = call.get("kwargs", {}).get("position_ids", torch.arange(past, past + width))
        positions = stated.cpu().expand(batch, -1)
        return Layout(positions, positions.amax(1) + 1, past, tokens)
    if isinstance(mask, Tensor):
        real[:, -mask.shape[1] :] = mask.cpu()[:, -real.shape[1] :].bool()
        real[:, 0] |= ~real[:, :prompt_width].any(1)  # HookedTransformer takes a lone BOS for padding.
    elif isinstance(call["input"], list):  # Both hosts right-pad a list of texts without a mask.
        counts = [call["self"].to_tokens(text, prepend_bos=call["prepend_bos"]).shape[1] for text in call["input"]]
        real[:, past:] = torch.arange(width) < torch.tensor(counts)[:, None]
    elif tokens is not None and prompt_width is None:
        _refuse_unmasked_padding(call["self"].tokenizer, tokens, from_end)
    positions = torch.where(real, real.cumsum(1) - 1, -1)[:, past:]
    return Layout(positions, real[:, :prompt_width].sum(1), past, tokens)


def _host_frames() -> tuple[dict[str, Any], int | None]:
    """The variables of the innermost model call, and the width of the prompt where that is known."""
    call: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame is not None:
        name = frame.f_code.co_name
        wanted = "generate" in name if call else name == "forward"
        if wanted and frame.f_globals.get("__name__", "").startswith("transformer_lens"):
            variables = frame.f_locals
            if host_class(variables.get("self")):
                if not call:
                    call = dict(variables)
                elif isinstance(variables.get("input_tokens"), Tensor):
                    return call, variables["input_tokens"].shape[1]
        frame = frame.f_back
    return call, None


def _past_width(call: dict[str, Any], site: str, width: int) -> int:
    if (cache := call.get("past_key_values")) is not None:
        held = int(cache.get_seq_length())
    elif (cache := call.get("past_kv_cache")) is not None:
        held = cache[0].past_keys.shape[1]
        if cache.frozen:
            return held
    else:
        return 0
    return held if precedes_cache(site) else max(0, held - width)


def _refuse_unmasked_padding(tokenizer: Any, tokens: Tensor, from_end: bool) -> None:
    """The pad id is often BOS and EOS too, so ids can raise a doubt but cannot settle it."""
    if tokenizer is None or tokenizer.pad_token_id is None or min(tokens.shape) < 2:
        return
    is_pad = tokens == tokenizer.pad_token_id
    if is_pad[:, :2].all(1).any() or (from_end and is_pad[:, -1].any()):
        raise ValueError(
            "this batch of tokens looks padded, but the pass has no attention_mask, so its positions are "
            "ambiguous. Pass attention_mask=, or pass the prompts as a list of strings."
        )
