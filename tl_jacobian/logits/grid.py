"""The model's state after every history followed by every future, with as few tokens run as it allows."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.devices import CPU
from tl_jacobian.core.fallback import SlowRouteWarning, attempt
from tl_jacobian.host.batching import batches, real_tokens
from tl_jacobian.host.cache import CachedPass, Past
from tl_jacobian.host.prompts import Tokens
from tl_jacobian.logits.packing import Pack, pack
from tl_jacobian.logits.predictors import Predictor, States
from tl_jacobian.logits.spot_check import Pair, SpotCheck

# Small trees waste less attention on tokens that cannot see each other. Large ones fill a pass with few histories.
TREE_TOKENS = (64, 256)
ROUTES = ("trees", "cache", "rows", "plain", "alone")
# Up to this many pairs, running each alone is cheaper than checking a faster route.
FEW_PAIRS = 3


@dataclass(frozen=True)
class Tile:
    """The states for some histories and some futures, given by their indices."""

    histories: Sequence[int]
    futures: Sequence[int]
    states: Float[Tensor, "site history future width"]


class Grid:
    """Runs histories against futures, by the first of these routes that agrees with plain passes.

    - "trees" runs each history once, and packs its futures into masked trees that share their prefixes.
    - "cache" also runs each history once, with a row for each future.
    - "rows" has no cache, and runs history and future together.
    - "plain" does not even let a future serve its prefixes.
    - "alone" does not batch: it is `model(history + future)`, which is all that an unknown hook may be shown.

    `passed_over` says why each route before `route` was not taken.
    """

    def __init__(self, predictor: Predictor, histories: Sequence[Tokens], futures: Sequence[Tokens]) -> None:
        self.predictor, self.histories, self.futures = predictor, histories, futures
        self._size = predictor.batch_tokens
        self._empty = [index for index, future in enumerate(futures) if not future]
        self._is_small = len(histories) * len(futures) <= FEW_PAIRS
        self.passed_over: dict[str, str] = {}
        self._choose_route()

    def batches(self, order: Sequence[int] | None = None) -> Iterator[list[int]]:
        """The histories, in groups that are finished together."""
        size = self._size if self.predictor.may_share else 1
        return (rows for rows, _ in batches(self.histories, size, pad=self.route == "trees", order=order))

    def tiles(self, rows: Sequence[int]) -> Iterator[Tile]:
        """Checked tiles that cover every future for these histories. After a change of route, some come twice."""
        while self.route != "alone":
            with attempt(self._leave_route):
                yield from self._tiles(rows)
                return
        yield from self._tiles(rows)

    def warn_if_slow(self, stacklevel: int = 3) -> None:
        if self.route in ("plain", "alone") and not self._is_small:
            reason = list(self.passed_over.values())[-1]
            warnings.warn(
                f"each history and future needed a pass of its own: {reason}.", SlowRouteWarning, stacklevel=stacklevel
            )

    def _leave_route(self, reason: str) -> None:
        self.passed_over[self.route] = reason
        self._choose_route()

    def _choose_route(self) -> None:
        for route in ROUTES:
            if route not in self.passed_over and (reason := self._obstacle(route)):
                self.passed_over[route] = reason
        self.route = next(route for route in ROUTES if route not in self.passed_over)
        serves_prefixes = self.route not in ("plain", "alone")
        self._check = SpotCheck(self.predictor, min(map(len, self.histories)) if serves_prefixes else None)
        # Groups of packs that can share a batch. Those that reach furthest go first, so that few need a check.
        if self.route == "trees":
            packings = [pack(self.futures, min(width, self._size)) for width in self._tree_widths()]
            self._groups = [[[one] for one in sorted(packs, key=self._reach, reverse=True)] for packs in packings]
            return
        whole = [Pack(list(f), [], [index], [len(f) - 1]) for index, f in enumerate(self.futures) if f]
        by_length = defaultdict(list)
        for one in sorted(pack(self.futures, 0) if serves_prefixes else whole, key=self._reach, reverse=True):
            by_length[len(one.tokens)].append(one)
        self._groups = [list(by_length.values())]

    def _reach(self, one: Pack) -> tuple[int, int]:
        return max(len(self.futures[future]) for future in one.futures), len(one.tokens)

    def _obstacle(self, route: str) -> str | None:
        """Why the route is not worth trying."""
        host = self.predictor.host
        if route == "alone":
            return None
        if not self.predictor.may_share:
            return "an active hook is not portable; see tj.portable"
        if self._is_small:
            return "there are too few pairs"
        if route in ("trees", "cache") and (host is None or not any(self.futures)):
            return "there is nothing to cache"
        if route in ("trees", "cache") and not self.predictor.readout and len(self.predictor.sites) > 1:
            return "each site needs a pass of its own"
        if route == "trees" and not (host and host.is_bridge and self._tree_widths()):
            return "the model has a window, or takes no packed mask"
        return None

    def _tree_widths(self) -> list[int]:
        """A tree's mask has no window. In half precision, a check could miss a window that is barely exceeded."""
        assert self.predictor.host
        windows = [*map(self.predictor.host.setting, ("sliding_window", "window_size", "attention_chunk_size"))]
        history, future = (max(map(len, part)) for part in (self.histories, self.futures))
        return [n for n in TREE_TOKENS if all(history + max(future, n) <= window for window in windows if window)]

    def _tiles(self, rows: Sequence[int]) -> Iterator[Tile]:
        size = 1 if self.route == "alone" else self._size
        # Only a tree's mask can hide the padding between a history and its future.
        for some, tokens in batches(self.histories, size, pad=self.route == "trees", order=rows):
            yield from self._batch_tiles(some, tokens, size)

    def _batch_tiles(self, rows: list[int], tokens: Int[Tensor, "history pos"], size: int) -> Iterator[Tile]:
        predictor, past, width = self.predictor, None, tokens.shape[1]
        real = real_tokens(self.histories, rows)
        if predictor.host and self.route in ("trees", "cache"):
            first = CachedPass(predictor.host, tokens)
            own = predictor.states(tokens, **first.options)
            past = Past(first.extended().layers, real.to(predictor.host.device))
        elif self._empty:
            own = predictor.states(tokens)

        for group in self._groups[0 if len(rows) * TREE_TOKENS[0] >= 2 * TREE_TOKENS[-1] else -1]:
            mask = group[0].visible if self.route == "trees" else None
            cost = len(group[0].tokens) + (width // 8 if past else width)  # A cached token is not computed, but copied.
            n_packs = max(1, min(len(group), size // cost))
            n_rows = -(-len(rows) // -(-len(rows) // max(1, size // (cost * n_packs))))  # Even batches.
            for start in range(0, len(rows), n_rows):
                some = slice(start, start + n_rows)
                for first_pack in range(0, len(group), n_packs):
                    packs = group[first_pack : first_pack + n_packs]
                    states = self._run(tokens[some], past.select(some) if past else None, packs, mask)
                    which = [n for n, one in enumerate(packs) for _ in one.futures]
                    ends = [end for one in packs for end in one.ends]
                    futures = [future for one in packs for future in one.futures]
                    tile = Tile(rows[some], futures, states.unflatten(1, (-1, len(packs)))[:, :, which, ends])
                    yield self._checked(tile, [width + end for end in ends], states.shape[1] > 1)
        if self._empty:
            last = own[:, torch.arange(len(rows), device=CPU), real.sum(1) - 1, None]
            tile = Tile(rows, self._empty, last.expand(-1, -1, len(self._empty), -1))
            yield self._checked(tile, [width - 1] * len(self._empty), len(rows) > 1)

    def _checked(self, tile: Tile, places: list[int], shared_pass: bool) -> Tile:
        if self.route != "alone":
            # The first history is the longest, and the last is the most padded.
            self._check(
                [
                    Pair(self.histories[tile.histories[row]] + self.futures[future], place, shared_pass, state)
                    for row in (0, -1)
                    for future, place, state in zip(tile.futures, places, tile.states[:, row].unbind(1))
                ]
            )
        return tile

    def _run(
        self, histories: Int[Tensor, "history pos"], past: Past | None, packs: list[Pack], mask: Tensor | None
    ) -> States:
        """States at the packs' own tokens, with a row for each history and pack."""
        new = torch.tensor([one.tokens for one in packs], device=CPU).repeat(len(histories), 1)
        if past is None or self.predictor.host is None:
            joined = torch.cat([histories.repeat_interleave(len(packs), 0), new], 1)
            return self.predictor.states(joined)[:, :, histories.shape[1] :]
        return self.predictor.states(new, **CachedPass(self.predictor.host, new, past.repeat(len(packs)), mask).options)
