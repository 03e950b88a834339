"""The tokens that a change in the logits moves most."""

from __future__ import annotations

from collections.abc import Callable

from jaxtyping import Float
from torch import Tensor

TOKEN_COLUMNS = ["place", "promotes", "promotion", "suppresses", "suppression"]


def extreme_tokens(
    change: Float[Tensor, " vocab"], top: int, spell: Callable[[int], str], scale: float = 1.0
) -> list[tuple[int, str, float, str, float]]:
    """A row of `TOKEN_COLUMNS` for each of the first `top` places in `scale` · `change`. Only they leave the device."""
    ends = (part.tolist() for largest in (True, False) for part in change.topk(top, largest=largest))
    return [
        (place, spell(high), scale * rise, spell(low), scale * fall)
        for place, (rise, high, fall, low) in enumerate(zip(*ends))
    ]
