"""Affine least squares from the moments of [activations, targets]."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.moments import Moments

Fit = tuple[Float[Tensor, "width target"], Float[Tensor, " target"]]

# Directions with less than this share of the largest variance hold only float32 rounding.
NOISE_FLOOR = 1e-12


def ridge_fits(moments: Moments, width: int, ridges: Sequence[float]) -> Iterator[Fit]:
    """A weight and a bias for each ridge, which is a share of the activations' mean variance."""
    variances, directions = torch.linalg.eigh(moments.scatter[:width, :width])
    covariances = directions.T @ moments.scatter[:width, width:]
    for ridge in ridges:
        inverse = torch.where(variances > NOISE_FLOOR * variances[-1], 1 / (variances + ridge * variances.mean()), 0)
        weight = directions @ (inverse[:, None] * covariances)
        yield weight, moments.mean[width:] - moments.mean[:width] @ weight


def squared_errors(moments: Moments, fit: Fit) -> tuple[Float[Tensor, " target"], Float[Tensor, " target"]]:
    """For each target, the sum of squared errors of the fit, and that of the target's own mean."""
    weight, bias = fit
    residual = torch.cat([weight, -torch.eye(len(bias), dtype=weight.dtype, device=weight.device)])
    offset = moments.mean @ residual + bias
    errors = ((moments.scatter @ residual) * residual).sum(0).clamp(min=0) + moments.count * offset.square()
    return errors, moments.scatter.diagonal()[len(weight) :]
