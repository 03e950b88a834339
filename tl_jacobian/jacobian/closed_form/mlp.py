"""An MLP's derivative at the token."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.host.blocks import Mlp
from tl_jacobian.jacobian.closed_form.activations import Activations


@dataclass(frozen=True)
class MlpReading:
    """The slope of each neuron by its gate, and by its linear input if it has one."""

    gate: Float[Tensor, "prompt 1 d_mlp"]
    linear: Float[Tensor, "prompt 1 d_mlp"] | None


def read_mlp(
    mlp: Mlp, activations: Activations, x: Float[Tensor, "prompt d_model"], scale: Float[Tensor, "prompt 1"]
) -> tuple[MlpReading, Float[Tensor, "prompt d_model"]]:
    """The slopes, times `scale`, and the output for the input `x`."""
    with torch.enable_grad():
        gate = activations.output_of(mlp.gate, x).requires_grad_()
        active = mlp.activation(gate.clone())
        (slope,) = torch.autograd.grad(active.sum(), gate)
    active = active.detach()
    if mlp.multiplier:
        multiplier = activations.token(mlp.multiplier(activations.call))
        active, slope = active * multiplier, slope * multiplier
    if mlp.linear is None:
        return MlpReading((scale * slope)[:, None], None), mlp.out(active)
    linear = activations.output_of(mlp.linear, x)
    return MlpReading((scale * slope * linear)[:, None], (scale * active)[:, None]), mlp.out(active * linear)
