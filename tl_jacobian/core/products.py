"""Large matrix products."""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import linear

from tl_jacobian.core.forward_mode import has_slope


def times(x: Float[Tensor, "... in"], weight: Float[Tensor, "out in"]) -> Float[Tensor, "... out"]:
    """x · weightᵀ. On AMD processors oneDNN does it twice as fast as torch's default library, but has no derivative."""
    onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    plain = all(t.is_cpu and t.dtype == torch.float32 and t.numel() and not has_slope(t) for t in (x, weight))
    if not (onednn and plain):
        return linear(x, weight)
    packed = weight if weight.T.is_contiguous() else weight.contiguous()
    # The operation that torch.compile uses. The public `to_mkldnn` would copy the input, the weight and the output.
    product = torch.ops.mkldnn._linear_pointwise(x.reshape(-1, x.shape[-1]), packed, None, "none", [], "")
    return product.view(*x.shape[:-1], len(weight))
