"""Muon: momentum whose singular values are all pushed to about 1.

torch's own needs a later release than we support, takes no weight with a head axis, and rounds to bfloat16.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

MOMENTUM = 0.85  # The usual 0.95 suits longer runs than a few hundred steps.
QUINTIC = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
ADAM_RMS = 0.2  # The size of a typical entry of Adam's update. Matching it lets both share one learning rate.


class Muon(torch.optim.Optimizer):
    """`row_axes` gives each weight's axis of rows. Its other axes, such as heads, are flattened into columns."""

    def __init__(self, row_axes: Mapping[Tensor, int]) -> None:
        super().__init__(list(row_axes), {"lr": 0.0})
        self.row_axes = row_axes

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        alike = defaultdict(list)  # Matrices of one shape share their products, which are too small to be fast alone.
        for weight, axis in self.row_axes.items():
            if weight.grad is None:
                continue
            gradient = weight.grad.movedim(axis, 0).flatten(1).to(torch.promote_types(weight.dtype, torch.float32))
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(gradient)
            nesterov = gradient.lerp(self.state[weight]["momentum"].lerp_(gradient, 1 - MOMENTUM), MOMENTUM)
            alike[nesterov.shape, nesterov.device].append((weight.movedim(axis, 0), nesterov))
        for (shape, _), pairs in alike.items():
            weights, directions = zip(*pairs)
            rate = self.param_groups[0]["lr"] * ADAM_RMS * max(shape) ** 0.5
            for weight, update in zip(weights, orthogonalised(torch.stack(directions))):
                weight.sub_(update.reshape(weight.shape), alpha=rate)


def orthogonalised(x: Float[Tensor, "matrix row column"]) -> Float[Tensor, "matrix row column"]:
    """Newton-Schulz: the singular vectors stay, and each value over 0.002 of the norm ends between 0.68 and 1.21."""
    if x.shape[1] > x.shape[2]:
        return orthogonalised(x.mT).mT
    a, b, c = QUINTIC
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
