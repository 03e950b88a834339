"""Which columns a logit matrix keeps, and how states become its entries."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.checks import as_tensor, check_int
from tl_jacobian.core.devices import converted
from tl_jacobian.host.prompts import Tokens
from tl_jacobian.logits.grid import Grid, Tile
from tl_jacobian.logits.predictors import Predictor, Transformer, rows_at_once


def read_columns(columns: Any, n_futures: int, d_vocab: int) -> int | Int[Tensor, "future column"] | None:
    """A count, the token ids for each future, or None for the whole vocabulary."""
    if isinstance(columns, str):
        if columns != "all":
            raise ValueError(f'columns must be a count, token ids or "all", but got {columns!r}.')
        return None
    if not hasattr(columns, "__len__"):
        return min(check_int("columns", columns, 1), d_vocab)
    ids = as_tensor(columns).cpu()
    if not ids.numel() or ids.ndim not in (1, 2) or (ids.ndim == 2 and len(ids) != n_futures):
        raise ValueError(f"columns must be [column] or [{n_futures}, column], but has shape {tuple(ids.shape)}.")
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise TypeError(f"columns must hold integer token ids, but is {ids.dtype}.")
    if ids.min() < 0 or ids.max() >= d_vocab:
        raise ValueError(f"columns has a token id outside the vocabulary, which runs from 0 to {d_vocab - 1:,}.")
    return ids.long().expand(n_futures, -1).clone()


def top_tokens(
    predictor: Predictor, histories: Sequence[Tokens], futures: Sequence[Tokens], count: int
) -> Int[Tensor, "future column"]:
    """For each future, the tokens whose centred logit is largest after any of the histories."""
    grid, step = Grid(predictor, histories, futures), rows_at_once(predictor, predictor.d_vocab_out)
    best = torch.full((len(futures), count), -torch.inf, dtype=predictor.dtype, device=predictor.device)
    ids = torch.arange(count, device=predictor.device).repeat(len(futures), 1)
    for rows in grid.batches():
        for tile in grid.tiles(rows):
            ends = torch.tensor(tile.futures, device=predictor.device)
            for block in tile.states[0].split(step):
                for some, states in zip(ends.split(step // len(block)), block.split(step // len(block), 1)):
                    # A token outside the running top can enter it only through a new entry, so the top suffices.
                    peaks = centred(predictor.logits(states)).amax(0)
                    peaks.scatter_reduce_(1, ids[some], best[some], "amax")
                    best[some], ids[some] = peaks.topk(count)
    return ids.cpu()


def centred(logits: Float[Tensor, "... vocab"]) -> Float[Tensor, "... vocab"]:
    return logits - logits.mean(-1, keepdim=True)


def widest(x: Tensor) -> Tensor:
    """x in float64, unless its device has none. Rows over the whole vocabulary are not worth moving for it."""
    return x if x.is_mps else x.double()


class Entries:
    """Turns states into a row of `width` numbers for each history and future, on the model's device.

    With `token_ids` those are the centred logits. Without, they stand in for the whole vocabulary: `is_linear`
    models give coordinates with the same inner products, and others give their states, which `blocks` unembeds.
    """

    def __init__(self, predictor: Predictor, token_ids: Int[Tensor, "future column"] | None) -> None:
        self.predictor, self.token_ids = predictor, token_ids
        self.is_linear = predictor.readout is not None and not predictor.readout.softcap
        self.are_states = token_ids is None and not self.is_linear
        self.width = predictor.width + self.is_linear if token_ids is None else token_ids.shape[1]

    def __call__(self, tile: Tile) -> Float[Tensor, "site history future column"]:
        predictor, states = self.predictor, tile.states
        if self.are_states:
            return states
        if self.token_ids is None:
            assert isinstance(predictor, Transformer)
            wide = widest(states)
            root = converted(predictor.root, wide.device, wide.dtype)
            return (wide @ root[:-1]).add_(root[-1]).to(states.dtype)
        ids = self.token_ids[list(tile.futures)].to(states.device)
        if self.is_linear:
            step = rows_at_once(predictor, self.width * predictor.width)
            return torch.cat([*map(self._kept_logits, states.split(step, 2), ids.split(step))], 2)
        step, ids = rows_at_once(predictor, predictor.d_vocab_out), ids.expand(*states.shape[:2], -1, -1)
        parts = [
            centred(predictor.logits(some)).gather(1, wanted)
            for some, wanted in zip(states.flatten(0, 2).split(step), ids.flatten(0, 2).split(step))
        ]
        return torch.cat(parts).view(ids.shape)

    def blocks(self, values: Float[Tensor, "history future column"]) -> Iterator[Float[Tensor, "history column"]]:
        """Blocks that, side by side, have the inner products of the matrix that `values` stands for."""
        if not self.are_states:
            yield values.flatten(1)
            return
        predictor, step = self.predictor, rows_at_once(self.predictor, self.predictor.d_vocab_out)
        for futures in values.split(max(1, step // len(values)), 1):
            yield torch.cat([centred(predictor.logits(some)).flatten(1) for some in futures.split(step)])

    def _kept_logits(
        self, states: Float[Tensor, "site history future width"], ids: Int[Tensor, "future column"]
    ) -> Float[Tensor, "site history future column"]:
        assert self.predictor.readout
        rows, by_future = self.predictor.readout.centred_rows(ids), states.flatten(0, 1).transpose(0, 1)
        entries = torch.baddbmm(rows[:, None, :, -1], by_future, rows[..., :-1].mT)
        return entries.transpose(0, 1).unflatten(0, states.shape[:2])
