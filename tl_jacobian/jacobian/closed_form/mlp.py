"""An MLP's derivative at the token."""

from __future__ import annotations

from collections.abc import Callable, Collection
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
    mlp: Mlp, activations: Activations, scale: Float[Tensor, "prompt 1"], freeze: Collection[Frozen]
) -> tuple[MlpReading, Float[Tensor, "prompt d_mlp"]]:
    """The slopes, times `scale`, and the neurons' values."""
    gate, frozen = activations.output_of(mlp.gate), "gates" in freeze
    active, (slope,) = value_and_slopes(mlp.activation, gate)
    if frozen:
        slope = torch.zeros_like(slope) if mlp.multiplier else gate_ratio(mlp.activation, gate)
    if mlp.multiplier:
        multiplier = activations.token(mlp.multiplier(activations.call))
        active, slope = active * multiplier, slope * multiplier
    if mlp.linear is None:
        return MlpReading((scale * slope)[:, None], None), active
    linear = activations.output_of(mlp.linear)
    return MlpReading(None if frozen else (scale * slope * linear)[:, None], (scale * active)[:, None]), active * linear


def value_and_slopes(function: Callable[..., Tensor], *inputs: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Of a function that acts on each entry alone. It may work in place."""
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs]
        value = function(*(x.clone() for x in leaves))
        return value.detach(), torch.autograd.grad(value.sum(), leaves)
