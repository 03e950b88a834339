"""Where does a steering vector go?"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tl_jacobian.core.checks import check_int
from tl_jacobian.core.devices import CPU, converted
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.core.subspace import Subspace
from tl_jacobian.experiments.extremes import TOKEN_COLUMNS, extreme_tokens
from tl_jacobian.experiments.first_order import FirstOrder
from tl_jacobian.experiments.followed import MEAN, FollowedDirection
from tl_jacobian.host.batching import Batcher, longest_first
from tl_jacobian.host.ignored import check_editable
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import Prompts, Tokens, token_text
from tl_jacobian.host.readout import Readout
from tl_jacobian.host.sites import is_embedding, site_layer
from tl_jacobian.host.taps import Edit, Tap, attached
from tl_jacobian.logits.columns import centred
from tl_jacobian.steering import EditHook, Positions, adding, read_direction, read_positions
from tl_jacobian.steering.positions import read_edited_prompts, recorded


def follow(
    model: Any,
    prompts: Prompts,
    direction: Float[Tensor, " d"] | Subspace,
    *,
    at: str | None = None,
    positions: Positions = None,
    top: int = 10,
    progress: bool = True,
) -> FollowedDirection:
    """Carry the edit that `steer` makes through the later blocks and tokens, to first order, in one pass.

    The change is the derivative by `steer`'s strength, at zero. `steering_response` says how far that holds.

    Args:
        model: a TransformerBridge or HookedTransformer. It is measured as it is hooked now.
        prompts: texts or token ids.
        direction, at, positions: as in `steer`. Each prompt may have its own positions.
        top: how many of the most promoted and most suppressed tokens to keep.
        progress: show a progress bar.

    Returns:
        A table of the `gain` and `cosine` at every token, from the block of `at` to the last. It has `final_gains()`,
        `top_tokens()`, `plot()` and `explore()`.

    Example:
        >>> vector = model.W_E[model.to_single_token(" cold")]
        >>> followed = tj.follow(model, prompts[:4], vector, at="blocks.2.hook_resid_pre")
        >>> gains, tokens = followed.final_gains(), followed.top_tokens()
    """
    host = Host(model)
    vector, site = read_direction(direction, at)
    top = min(check_int("top", top, 1), host.d_vocab_out)
    selection = read_positions(positions)
    tokens, chosen = read_edited_prompts(host, prompts, selection)
    spell = cache(partial(token_text, host))
    measures: dict[int, Tensor] = {}
    changes: list[tuple[Any, ...]] = []
    size = float(vector.double().norm())

    def extremes(prompt: int, change: Float[Tensor, " vocab"]) -> list[tuple[Any, ...]]:
        return [(prompt, *row) for row in extreme_tokens(change, top, spell, size)] if change.any() else []

    with host.measuring(), progress_bar(len(tokens), "Following", "prompt", progress) as bar:
        # A unit vector goes through, so that half precision neither overflows nor underflows.
        follower, total = _Follower(host, site, vector.double() / size), torch.zeros((), device=CPU)
        for rows, batch in follower.batches(tokens):
            lengths = [len(tokens[row]) for row in rows]
            edited = None if selection is None else _flags([chosen[row] or () for row in rows], lengths)
            found, logits = follower.measure(batch, lengths, edited)
            for row, length, own, change in zip(rows, lengths, found, logits):
                measures[row] = own[:, :length]
                if not measures[row][..., 0].isfinite().all() or not change.isfinite().all():
                    raise ValueError(f"the change is not finite (NaN or infinity) for prompt {row}.")
                changes += extremes(row, change)
            total = total + logits.sum(0)
            bar.update(len(rows))
    table = _table(tokens, [measures[row] for row in range(len(tokens))], follower.layers, spell)
    if not table["gain"].any():
        raise ValueError(f"this edit at {site} has no first-order effect on any block. Change at= or positions=.")
    changes += extremes(MEAN, total / len(tokens))
    provenance = follower.first_order.routed(
        host.provenance(len(tokens), at=site, positions=recorded(selection, chosen))
    )
    return FollowedDirection(table, provenance, pd.DataFrame(sorted(changes), columns=["prompt", *TOKEN_COLUMNS]))


class _Follower:
    """Runs batches with the edit, and measures the change in the output of each of `layers`."""

    def __init__(self, host: Host, site: str, unit: Float[Tensor, " d"]) -> None:
        self._host, self._site, self._tap = host, site, host.tap(site)
        check_editable(site)
        if site_layer(site) is None and not is_embedding(site):
            raise ValueError(f"{site} is not before or inside a block. Change at=, or use steering_response.")
        self.layers = range(site_layer(site) or 0, host.n_layers)
        self._outputs = {layer: Tap(host.block_output(layer)) for layer in self.layers}
        self._unit = converted(unit, host.device, host.work_dtype)
        self._readout = Readout(host)
        self.first_order = FirstOrder(host, site)

    def batches(self, prompts: Sequence[Tokens]) -> Iterator[tuple[list[int], Int[Tensor, "batch pos"]]]:
        host, batcher, order = self._host, Batcher(self._host, prompts), longest_first(prompts)
        graph_and_logits = 2 * len(self.layers) * host.token_bytes + (
            0 if self._readout.faithful else 16 * host.d_vocab
        )
        while order:
            # A check costs a backward pass, so it gets one prompt.
            size = 1 if self.first_order.check_is_due else host.batch_tokens(extra_bytes=graph_and_logits) // 2
            rows, tokens = next(batcher.batches(size, order=order))
            order = order[len(rows) :]
            yield rows, tokens

    def measure(
        self, tokens: Int[Tensor, "batch pos"], lengths: list[int], edited: Bool[Tensor, "batch pos"] | None
    ) -> tuple[Float[Tensor, "batch layer pos 2"], Float[Tensor, "batch vocab"]]:
        """Each gain and cosine, and the change in the centred last logits."""
        expansion = self.first_order.expand(partial(self._run, tokens, lengths, edited), len(tokens))
        *streams, logits = (
            (torch.zeros_like(value) if slope is None else slope).to(self._host.work_dtype)
            for value, slope in zip(expansion.values, expansion.slopes)
        )
        found = torch.stack([self._gain_and_cosine(change).cpu() for change in streams], 1)
        return found, centred(logits)

    def _gain_and_cosine(self, change: Float[Tensor, "batch pos *width"]) -> Float[Tensor, "batch pos 2"]:
        """Where blocks pass several streams along, the direction stands for itself in each, as `steer` adds it."""
        change = change.reshape(*change.shape[:2], -1, change.shape[-1])
        gain = change.flatten(2).norm(dim=-1) / change.shape[2] ** 0.5
        if change.shape[-1] != len(self._unit):
            return torch.stack([gain, gain * torch.nan], -1)
        return torch.stack([gain, ((change @ self._unit.to(change)).mean(-1) / gain).clamp(-1, 1)], -1)

    def _run(self, tokens: Tensor, lengths: list[int], edited: Tensor | None, strength: Tensor) -> list[Tensor]:
        """The blocks' outputs, and then each prompt's last logits."""
        host, readout, reached = self._host, self._readout, []
        streams: list[Tensor] = []

        def change(x: Tensor) -> Tensor:
            reached.append(True)
            step = adding(strength * self._unit)(x)
            if edited is None or x.shape[:2] != edited.shape:  # The hook goes on to refuse a site of another shape.
                return step
            return edited.to(x).view(*edited.shape, *[1] * (x.ndim - 2)) * step

        hook = EditHook("follow", self._site, len(self._unit), change, None if edited is None else slice(0, None, 1))
        edits: list[tuple[Tap, Edit]] = [(tap, lambda x: streams.append(x.clone())) for tap in self._outputs.values()]
        last = torch.arange(len(tokens), device=CPU), torch.tensor(lengths, device=CPU) - 1
        with attached([(self._tap, hook), *edits]):
            if readout.faithful:
                logits = readout.logits(host.read(tokens, {0: readout.tap})[0][last])
            else:
                logits = host.forward(tokens)[last]
        if not reached:
            raise ValueError(f"the forward pass of {host.name} never reaches {self._site}. Change at=.")
        if [stream.shape[:2] for stream in streams] != [tokens.shape] * len(self.layers):
            raise ValueError(f"the blocks of {host.name} do not each write one stream for each token.")
        return [*streams, logits]


def _flags(chosen: Sequence[tuple[int, ...]], lengths: Sequence[int]) -> Bool[Tensor, "batch pos"]:
    flags = torch.zeros(len(lengths), max(lengths), dtype=torch.bool, device=CPU)
    for row, positions, length in zip(flags, chosen, lengths):
        row[[position % length for position in positions]] = True
    return flags


def _table(
    prompts: Sequence[Tokens],
    measures: Sequence[Float[Tensor, "layer pos 2"]],
    layers: range,
    spell: Callable[[int], str],
) -> pd.DataFrame:
    gain, cosine = torch.cat([measure.flatten(0, 1) for measure in measures]).double().T.numpy()
    columns = {
        "prompt": numpy.repeat(numpy.arange(len(prompts)), [len(layers) * len(prompt) for prompt in prompts]),
        "layer": numpy.concatenate([numpy.repeat(layers, len(prompt)) for prompt in prompts]),
        "position": numpy.concatenate([numpy.tile(numpy.arange(len(prompt)), len(layers)) for prompt in prompts]),
        "token": [text for prompt in prompts for text in list(map(spell, prompt)) * len(layers)],
    }
    return pd.DataFrame({**columns, "gain": gain, "cosine": cosine})
