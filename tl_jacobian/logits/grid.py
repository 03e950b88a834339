"""The model's state after every history followed by every future, with as few tokens run as it allows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.host.batching import batches, real_tokens
from tl_jacobian.host.cache import CachedPass, Past
from tl_jacobian.host.prompts import Tokens
from tl_jacobian.logits.packing import Pack, pack
from tl_jacobian.logits.sources import Source, States, Transformer

# Small trees waste less attention on tokens that cannot see each other. Large ones fill a pass with few histories.
TREE_TOKENS = (64, 256)


@dataclass(frozen=True)
class Cell:
    """The states for some histories and some futures, given by their indices."""

    histories: Sequence[int]
    futures: Sequence[int]
    states: Float[Tensor, "site history future width"]


class Grid:
    """Runs histories against a fixed list of futures, by the best of four routes.

    "trees" runs each history once, and packs its futures into masked trees that share their prefixes.
    "cache" also runs each history once, with a row for each future. "rows" has no cache, and runs history and
    future together. "plain" does not even let a future serve its prefixes: a hook may treat the last token
    specially.
    """

    def __init__(self, source: Source, futures: Sequence[Tokens], longest_history: int, memory: float | None) -> None:
        self.source = source
        self.size = source.batch_tokens(memory)
        self.empty = [index for index, future in enumerate(futures) if not future]
        longest, cache = max(map(len, futures)), source.cache
        widths = [n for n in TREE_TOKENS if longest and cache and cache.trees(longest_history + max(longest, n))]
        if widths:
            self.route = "trees"
            self._trees = [[[one] for one in pack(futures, min(width, self.size))] for width in widths]
            return
        if source.is_transparent:
            self.route, packs = "cache" if cache and longest and cache.rows else "rows", pack(futures, 0)
        else:
            self.route = "plain"
            packs = [Pack(list(f), [], [index], [len(f) - 1]) for index, f in enumerate(futures) if f]
        self._by_length: dict[int, list[Pack]] = defaultdict(list)
        for one in packs:
            self._by_length[len(one.tokens)].append(one)

    def batches(
        self, histories: Sequence[Tokens], order: Sequence[int] | None = None
    ) -> Iterator[tuple[list[int], Int[Tensor, "history pos"]]]:
        """Histories that can run together. Only a tree's mask can hide the padding between them."""
        return batches(histories, self.size, pad=self.route == "trees", order=order)

    def cells(
        self, histories: Sequence[Tokens], rows: Sequence[int], tokens: Int[Tensor, "history pos"]
    ) -> Iterator[Cell]:
        """Cells that cover every future once for this batch of histories."""
        source, past = self.source, None
        real = real_tokens(histories, rows)
        if self.route in ("trees", "cache"):
            assert isinstance(source, Transformer)
            first = CachedPass(source.host, tokens)
            own = source.states(tokens, **first.options)
            past = Past(first.extended().layers, real.to(source.host.device))
        elif self.empty:
            own = source.states(tokens)
        if self.empty:
            last = own[:, torch.arange(len(rows)), real.sum(1) - 1, None]
            yield Cell(rows, self.empty, last.expand(-1, -1, len(self.empty), -1))

        for group in self._groups(len(rows)):
            mask = group[0].visible if self.route == "trees" else None
            # A cached token is not computed again, but it is copied.
            cost = len(group[0].tokens) + (tokens.shape[1] // 8 if past else tokens.shape[1])
            n_packs = max(1, min(len(group), self.size // cost))
            n_rows = -(-len(rows) // -(-len(rows) // max(1, self.size // (cost * n_packs))))  # Even batches.
            for start in range(0, len(rows), n_rows):
                some = slice(start, start + n_rows)
                for first_pack in range(0, len(group), n_packs):
                    packs = group[first_pack : first_pack + n_packs]
                    states = self._run(tokens[some], past.select(some) if past else None, packs, mask)
                    which = [n for n, one in enumerate(packs) for _ in one.futures]
                    columns = [column for one in packs for column in one.columns]
                    futures = [future for one in packs for future in one.futures]
                    yield Cell(rows[some], futures, states.unflatten(1, (-1, len(packs)))[:, :, which, columns])

    def _groups(self, n_histories: int) -> Iterable[list[Pack]]:
        """Packs that can share a batch."""
        if self.route != "trees":
            return self._by_length.values()
        return self._trees[0 if n_histories * TREE_TOKENS[0] >= 2 * TREE_TOKENS[-1] else -1]

    def _run(
        self, histories: Int[Tensor, "history pos"], past: Past | None, packs: list[Pack], mask: Tensor | None
    ) -> States:
        """States at the packs' own tokens, with a row for each history and pack."""
        new = torch.tensor([one.tokens for one in packs]).repeat(len(histories), 1)
        if past is None:
            joined = torch.cat([histories.repeat_interleave(len(packs), 0), new], 1)
            return self.source.states(joined)[:, :, histories.shape[1] :]
        assert isinstance(self.source, Transformer)
        return self.source.states(new, **CachedPass(self.source.host, new, past.repeat(len(packs)), mask).options)
