"""Norms and linear maps, found by calling them. A module's class and attributes are only hints."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.fallback import Failed, agree, attempt, check_vectors, rounding


@dataclass(frozen=True, eq=False)
class Norm:
    """x ↦ gain · y / √(mean(y²) + eps) + bias, where y is x, less its mean if `centres`."""

    gain: Float[Tensor, " width"]
    bias: Float[Tensor, " width"]
    centres: bool
    eps: float

    def linearise(self, x: Float[Tensor, "... width"]) -> tuple[Float[Tensor, "... 1"], Float[Tensor, "... width"]]:
        """s and u, where the derivative is s·diag(gain)(I − uuᵀ)C, and C centres if the norm does."""
        if self.centres:
            x = x - x.mean(-1, keepdim=True)
        inverse_rms = (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return inverse_rms, x * (inverse_rms * x.shape[-1] ** -0.5)

    def output(self, unit: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
        """The norm's value, from u."""
        return torch.addcmul(self.bias, unit, self.gain, value=len(self.gain) ** 0.5)


@dataclass(frozen=True, eq=False)
class Affine:
    """x ↦ weight · x + bias. `weight` is read on demand, because on HookedTransformer it can be a copy."""

    weight: Callable[[], Float[Tensor, "out in"]]
    bias: Float[Tensor, " out"]

    def __call__(self, x: Float[Tensor, "... in"]) -> Float[Tensor, "... out"]:
        weight = self.weight().detach()
        return (x.to(weight) @ weight.T).to(x.dtype) + self.bias

    def part(self, rows: slice | Tensor) -> Affine:
        return Affine(lambda: self.weight()[rows], self.bias[rows])


def measure_norm(norm: Callable[[Tensor], Tensor], width: int, like: Tensor) -> Norm:
    """The `Norm` that a function computes on `[batch, pos, width]` tensors of the dtype and device of `like`."""
    wide = torch.promote_types(like.dtype, torch.float32)
    signs = torch.ones(width, dtype=wide, device=like.device)
    signs[1::2] = -1
    sizes = 64 * 0.125 ** torch.arange(7, dtype=wide, device=like.device)
    trials = check_vectors(2, width, like=like) + 1
    steps = (sizes[:, None] * signs).to(like)
    inputs = torch.cat([steps, -steps, 64 * torch.ones_like(steps[:1]), torch.zeros_like(steps[:1]), trials])
    outputs = norm(inputs[None])[0].to(wide)
    odd, constant, bias = (outputs[:7] - outputs[7:14]) / 2, outputs[14], outputs[15]
    centres = bool((constant - bias).norm() < 0.5 * odd[0].norm())

    # An input of mean square m comes out scaled by √(m / (m + eps)). That shows eps best where the two are close.
    direction = signs - signs.mean() if centres else signs
    squares, kept = sizes.square() * direction.square().mean(), (odd.norm(dim=1) / odd[0].norm()).square()
    best = int((kept[1:] - 0.5).abs().argmin()) + 1
    share, large, small = float(kept[best]), float(squares[0]), float(squares[best])
    eps = max(0.0, small * large * (1 - share) / (share * large - small))
    found = Norm(odd[0] * (large + eps) ** 0.5 / (64 * direction), bias, centres, eps)
    if not agree(found.output(found.linearise(trials.to(wide))[1]), outputs[16:], value_tolerance(like.dtype)):
        raise Failed("one of its norms is neither LayerNorm nor RMSNorm")
    return found


def measure_affine(module: Any) -> Affine:
    """The module as its `weight` and a bias, provided that it computes nothing else.

    A one-hot input picks out a column with no sum, so even in half precision a small adapter shows.
    """
    weight = module.weight
    if not weight.is_floating_point():
        raise Failed("its weights are quantised")
    for read in (lambda: module.weight, lambda: module.weight.T):
        with attempt():
            matrix = read().detach()
            picked = [0, (matrix.shape[1] - 1) // 2, matrix.shape[1] - 1]
            inputs = matrix.new_zeros(4, matrix.shape[1])
            inputs[[0, 1, 2], picked] = 16
            outputs = module.forward(inputs[None])[0].to(torch.promote_types(matrix.dtype, torch.float32))
            columns, bias = 16 * matrix[:, picked].T.to(outputs), outputs[3]
            allowed = 2 * rounding(matrix.dtype) * (columns.abs() + bias.abs())
            if ((outputs[:3] - columns - bias).abs() <= allowed).all():
                return Affine(read, bias)
    raise Failed("one of its linear maps is more than a weight and a bias, as under an adapter")


def value_tolerance(dtype: torch.dtype) -> float:
    """How far a formula in float32 may be from one step of a model of this dtype."""
    return max(1e-5 if dtype == torch.float64 else 1e-4, 3 * rounding(dtype))
