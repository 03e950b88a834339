"""Large matrix products."""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import linear


def times(x: Float[Tensor, "... in"], weight: Float[Tensor, "out in"]) -> Float[Tensor, "... out"]:
    """x · weightᵀ. On AMD processors oneDNN does it twice as fast as torch's default library."""
    if x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled:
        return linear(x.flatten(0, -2).to_mkldnn(), weight).to_dense().unflatten(0, x.shape[:-1])
    return linear(x, weight)
