"""From replicates to errors, margins and p-values."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


def margin(error: float, replicates: int) -> float:
    """Half the width of the 95% interval, for a standard error that was estimated from this many replicates."""
    from scipy import special

    return float(special.stdtrit(replicates - 1, 0.975)) * error


def jackknife_variance(estimates: Sequence[float], sizes: Sequence[int] | None = None) -> float:
    """The variance of a statistic, given its value with each group left out in turn, and any unequal group `sizes`."""
    counts = np.ones(len(estimates)) if sizes is None else np.asarray(sizes)
    others = counts.sum() - counts
    # For a mean, this is the whole sample's value. Leaving out m of n items moves it by m / (n − m) times its variance.
    centre = np.average(estimates, weights=others)
    return float(np.mean(others / counts * (np.asarray(estimates) - centre) ** 2))


def p_value(measured: float, null: Sequence[float], tolerance: float) -> float:
    """The share of null draws that reach the measured value, counting that as one of them, so it is never 0."""
    return (1 + sum(draw >= measured - tolerance for draw in null)) / (1 + len(null))
