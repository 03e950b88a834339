"""Hidden-state processes with exact beliefs, to train small transformers on. See docs/factors.md."""

from tl_jacobian.worlds.compose import chain, five_factor_chain, five_factors, independent, noisy
from tl_jacobian.worlds.processes import (
    bloch_walk,
    even_ones,
    from_operators,
    mess3,
    no_consecutive_ones,
    rrxor,
    sns,
    zero_one_random,
)
from tl_jacobian.worlds.world import Sample, World

__all__ = [
    "Sample",
    "World",
    "bloch_walk",
    "chain",
    "even_ones",
    "five_factor_chain",
    "five_factors",
    "from_operators",
    "independent",
    "mess3",
    "no_consecutive_ones",
    "noisy",
    "rrxor",
    "sns",
    "zero_one_random",
]
