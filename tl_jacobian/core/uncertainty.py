"""From replicates to errors, margins and p-values."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


def margin(error: float, replicates: int) -> float:
    """Half the width of the 95% interval, for a standard error that was estimated from this many replicates."""
    from scipy import special

    return float(special.stdtrit(replicates - 1, 0.975)) * error


def jackknife_variance(estimates: Sequence[float]) -> float:
    """The variance of a statistic, given its value with each group of the sample left out in turn."""
    return float(np.var(estimates)) * (len(estimates) - 1)


def p_value(measured: float, null: Sequence[float], tolerance: float) -> float:
    """The share of null draws that reach the measured value, counting that as one of them, so it is never 0."""
    return (1 + sum(draw >= measured - tolerance for draw in null)) / (1 + len(null))
