"""An MLP's derivative at the token."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.host.blocks import Mlp
from tl_jacobian.host.freezing import Frozen, gate_ratio
from tl_jacobian.jacobian.closed_form.activations import Activations


@dataclass(frozen=True)
class MlpReading:
    """The slope of each neuron by its gate, and by its linear input if it has one. A frozen gate has none."""

    gate: Float[Tensor, "prompt 1 d_mlp"] | None
    linear: Float[Tensor, "prompt 1 d_mlp"] | None


def read_mlp(
    mlp: Mlp,
    activations: Activations,
    x: Float[Tensor, "prompt d_model"],
    scale: Float[Tensor, "prompt 1"],
    freeze: Collection[Frozen],
) -> tuple[MlpReading, Float[Tensor, "prompt d_model"]]:
    """The slopes, times `scale`, and the output for the input `x`."""
    with torch.enable_grad():
        gate = activations.output_of(mlp.gate, x).requires_grad_()
        active = mlp.activation(gate.clone())
        (slope,) = torch.autograd.grad(active.sum(), gate)
    active, frozen = active.detach(), "gates" in freeze
    if frozen:
        slope = torch.zeros_like(slope) if mlp.multiplier else gate_ratio(mlp.activation, gate)
    if mlp.multiplier:
        multiplier = activations.token(mlp.multiplier(activations.call))
        active, slope = active * multiplier, slope * multiplier
    if mlp.linear is None:
        return MlpReading((scale * slope)[:, None], None), mlp.out(active)
    linear = activations.output_of(mlp.linear, x)
    reading = MlpReading(None if frozen else (scale * slope * linear)[:, None], (scale * active)[:, None])
    return reading, mlp.out(active * linear)
