"""Which columns a logit matrix keeps, and how states become its entries."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.checks import check_int
from tl_jacobian.host.prompts import Tokens
from tl_jacobian.host.readout import gram_root
from tl_jacobian.logits.grid import Grid, Tile
from tl_jacobian.logits.predictors import Predictor

LOGITS_AT_ONCE = 2**23


def read_columns(columns: Any, n_futures: int, d_vocab: int) -> int | Int[Tensor, "future column"] | None:
    """A count, the token ids for each future, or None for the whole vocabulary."""
    if isinstance(columns, str):
        if columns != "all":
            raise ValueError(f'columns must be a count, token ids or "all", but got {columns!r}.')
        return None
    if not hasattr(columns, "__len__"):
        return min(check_int("columns", columns, 1), d_vocab)
    ids = torch.as_tensor(columns).cpu()
    if not ids.numel() or ids.ndim not in (1, 2) or (ids.ndim == 2 and len(ids) != n_futures):
        raise ValueError(f"columns must be [column] or [{n_futures}, column], but has shape {tuple(ids.shape)}.")
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise TypeError(f"columns must hold integer token ids, but is {ids.dtype}.")
    if ids.min() < 0 or ids.max() >= d_vocab:
        raise ValueError(f"columns has a token id outside the vocabulary, which runs from 0 to {d_vocab - 1:,}.")
    return ids.long().expand(n_futures, -1).clone()


def top_tokens(
    predictor: Predictor, histories: Sequence[Tokens], futures: Sequence[Tokens], count: int, memory: float | None
) -> Int[Tensor, "future column"]:
    """For each future, the tokens whose centred logit is largest after any of the histories."""
    grid = Grid(predictor, histories, futures, memory)
    best = torch.full((len(futures), count), -torch.inf, dtype=predictor.dtype)
    ids = torch.arange(count).repeat(len(futures), 1)
    for rows in grid.batches():
        for tile in grid.tiles(rows):
            step = max(1, LOGITS_AT_ONCE // (len(tile.histories) * predictor.d_vocab_out))
            for some, states in zip(torch.tensor(tile.futures).split(step), tile.states[0].split(step, 1)):
                # A token outside the running top can enter it only through a new entry, so the top suffices.
                peaks = centred(predictor.logits(states)).amax(0).cpu()
                peaks.scatter_reduce_(1, ids[some], best[some], "amax")
                best[some], ids[some] = peaks.topk(count)
    return ids


def centred(logits: Float[Tensor, "... vocab"]) -> Float[Tensor, "... vocab"]:
    return logits - logits.mean(-1, keepdim=True)


class Entries:
    """Turns states into a row of numbers for each history and future.

    With `token_ids` those are the centred logits. Without, they stand in for the whole vocabulary: `is_linear`
    models give coordinates with the same inner products, and softcapped ones give their states.
    """

    def __init__(self, predictor: Predictor, token_ids: Int[Tensor, "future column"] | None) -> None:
        self.predictor, self.token_ids = predictor, token_ids
        self.is_linear = predictor.readout is not None and not predictor.readout.softcap

    def __call__(self, tile: Tile) -> Float[Tensor, "site history future column"]:
        readout, states = self.predictor.readout, tile.states
        if readout and self.is_linear:
            if self.token_ids is None:
                return (states.double() @ self._root[:-1] + self._root[-1]).to(states.dtype)
            rows = readout.centred_rows(self.token_ids[list(tile.futures)])
            by_future = states.to(rows).flatten(0, 1).transpose(0, 1)
            entries = torch.baddbmm(rows[:, None, :, -1], by_future, rows[..., :-1].mT)
            return entries.transpose(0, 1).unflatten(0, states.shape[:2])
        if self.token_ids is None:
            return states
        step = max(1, LOGITS_AT_ONCE // self.predictor.d_vocab_out)
        ids = self.token_ids[list(tile.futures)].expand(*states.shape[:2], -1, -1)
        parts = [
            centred(self.predictor.logits(some)).gather(1, wanted.to(some.device))
            for some, wanted in zip(states.flatten(0, 2).split(step), ids.flatten(0, 2).split(step))
        ]
        return torch.cat(parts).view(ids.shape)

    @cached_property
    def _root(self) -> Float[Tensor, "d_model+1 d_model+1"]:
        """R with RRᵀ = WWᵀ, for the centred unembedding W with its bias as one more row."""
        assert self.predictor.readout
        return gram_root(self.predictor.readout.centred_gram())
