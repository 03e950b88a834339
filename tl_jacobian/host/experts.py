"""Where each host keeps the parts of a mixture of experts."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tl_jacobian.core.fallback import Failed
from tl_jacobian.host.blocks import Expert, Linear, Mixture, Router
from tl_jacobian.host.components import activation, bridge_mlp, child, linear, original, output_of
from tl_jacobian.host.operands import ArgumentTap
from tl_jacobian.host.parts import Affine, measure_affine
from tl_jacobian.host.taps import Tap

_STACKED = {"gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias"}


def bridge_mixture(module: Any, shared: Any) -> Mixture:
    """Hugging Face stacks the experts' weights in one module, and calls it with the input and the chosen experts.

    `shared` is an expert that the block keeps beside the mixture, if there is one.
    """
    experts = original(child(module, "experts"))
    if not (hasattr(experts, "_apply_gate") and dict(experts.named_parameters()).keys() <= _STACKED):
        raise Failed("its experts are not plain gated MLPs")

    def affine(name: str, index: int) -> Affine:
        def weight() -> Tensor:
            matrix = getattr(experts, name)[index]
            return matrix.T if experts.is_transposed else matrix

        bias = getattr(experts, f"{name}_bias")[index].detach() if experts.has_bias else None
        return Affine(weight, weight().new_zeros(len(weight())) if bias is None else bias)

    def expert(index: int) -> Expert:
        both = affine("gate_up_proj", index)
        width = len(both.bias) // 2
        halves = (slice(width), slice(width, None)) if experts.is_concatenated else (slice(i, None, 2) for i in (0, 1))
        return Expert(*map(both.part, halves), affine("down_proj", index))  # type: ignore[call-arg]

    unhooked = SimpleNamespace(**vars(experts) | {"act_fn": activation(experts)})

    def neurons(gate: Tensor, up: Tensor) -> Tensor:
        both = torch.stack([gate, up], -2 if experts.is_concatenated else -1).flatten(-2)
        return type(experts)._apply_gate(unhooked, both)

    shared = child(module, "shared_expert", "shared_experts") if shared is None else shared
    shared_gate = child(module, "shared_expert_gate")
    return Mixture(
        input=Tap(experts, input=True),
        output=output_of(module),
        router=Router(_logits(child(module, "router_gate", "gate", "router")), ArgumentTap(experts, 1)),
        experts=tuple(map(expert, range(len(experts.down_proj)))),
        neurons=neurons,
        shared=None if shared is None else bridge_mlp(shared),
        shared_gate=None if shared_gate is None else linear(shared_gate),
    )


def _logits(router: Any) -> Linear:
    """A router's arguments differ by family, so it is not called. An adapter would show as one more matrix."""
    inner = original(router)
    if any(parameter.numel() > len(inner.weight) and parameter is not inner.weight for parameter in inner.parameters()):
        raise Failed("its router is more than a weight and a bias, as under an adapter")
    bias = inner.weight.new_zeros(len(inner.weight)) if getattr(inner, "bias", None) is None else inner.bias.detach()
    return Linear(Affine(lambda: inner.weight, bias), output_of(router))


def hooked_mixture(module: Any) -> Mixture:
    first = module.experts[0]

    def neurons(gate: Tensor, up: Tensor) -> Tensor:
        """An expert's own code, run with its maps and hook points taken out."""
        parts: dict[str, Any] = {name: lambda x: x for name, _ in first.named_children()}
        parts |= {"W_gate": lambda _: gate, "W_in": lambda _: up, "act_fn": activation(first)}
        return type(first).forward(SimpleNamespace(**parts), gate)

    return Mixture(
        input=Tap(module.W_gate, input=True),
        output=Tap(module),
        router=Router(linear(module.W_gate), Tap(module.hook_expert_indices)),
        experts=tuple(Expert(*map(measure_affine, (each.W_gate, each.W_in, each.W_out))) for each in module.experts),
        neurons=neurons,
    )
