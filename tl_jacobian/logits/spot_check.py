"""Holding the states from shared passes to plain ones, on the real histories and futures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.fallback import Failed, agree
from tl_jacobian.host.independence import Independence
from tl_jacobian.host.prompts import Tokens
from tl_jacobian.logits.predictors import Predictor, all_states, sites_joined


@dataclass(frozen=True)
class Pair:
    """A history and a future, the `place` in its row where their last token stood, and its state there."""

    tokens: Tokens
    place: int
    shared_pass: bool
    state: Float[Tensor, "site width"]

    @property
    def reach(self) -> tuple[int, ...]:
        """The ways in which it strains a route: its length, its place, the gap between them, and its company."""
        return len(self.tokens), self.place, self.place - len(self.tokens) + 1, self.shared_pass


class SpotCheck:
    """Windows, chunks and position tables all begin to matter at some size. So a pair is run again, alone, whenever it
    reaches further in any way than those already checked.

    `shortest` is the shortest pass whose states will stand for a longer one's, or None if no pass does.
    """

    def __init__(self, predictor: Predictor, shortest: int | None) -> None:
        self._predictor, self._shortest = predictor, shortest
        self._reached: tuple[int, ...] = (0, 0, 0, 0)

    def __call__(self, pairs: Sequence[Pair]) -> None:
        """Raises `Failed` unless the pairs that reach furthest agree with plain passes."""
        furthest = tuple(map(max, zip(*(pair.reach for pair in pairs))))

        def records(pair: Pair) -> int:
            return sum(old < new == most for old, new, most in zip(self._reached, pair.reach, furthest))

        while records(pair := max(reversed(pairs), key=records)):
            predictor = self._predictor
            plain = Independence(partial(all_states, predictor), pair.tokens, predictor.model_dtype, predictor.host)
            is_longest = len(pair.tokens) > self._reached[0]
            if is_longest and self._shortest and not plain.of_later_tokens(self._shortest):
                raise Failed("a token's state depends on the length of the pass")
            if not agree(sites_joined(pair.state), plain.plain[0, -1], plain.tolerance):
                raise Failed("it does not reproduce a plain pass")
            self._reached = tuple(map(max, self._reached, pair.reach))
