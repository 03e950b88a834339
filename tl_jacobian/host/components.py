"""Finding a module's norms, linear maps and MLP, under the bridge's names or else under Hugging Face's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from tl_jacobian.host.blocks import Linear, Mlp, StreamNorm
from tl_jacobian.host.parts import Norm, measure_affine, measure_norm
from tl_jacobian.host.taps import Tap


def original(module: Any) -> Any:
    """What the bridge wraps, or the module itself."""
    return getattr(module, "original_component", module)


def child(module: Any, *names: str) -> Any:
    """The first part that has one of these names and does something, or None."""
    for name in names:
        for owner in (module, original(module)):
            found = getattr(owner, "_modules", {}).get(name)
            if original(found) is not None and not isinstance(original(found), nn.Identity):
                return found
    return None


def input_of(module: Any) -> Tap:
    return Tap(module, input=True) if original(module) is module else Tap(module.hook_in)


def output_of(module: Any) -> Tap:
    return Tap(module if original(module) is module else module.hook_out)


def linear(module: Any) -> Linear:
    return Linear(measure_affine(original(module)), output_of(module))


def stream_norm(module: Any, width: int, like: Tensor) -> StreamNorm | None:
    return None if module is None else StreamNorm(measure_norm(module.forward, width, like), input_of(module))


def head_norm(module: Any, d_head: int, like: Tensor) -> Norm | None:
    """A norm of each head's queries, keys or values, or of all heads' together."""
    if module is None:
        return None
    return measure_norm(module.forward, next((p.numel() for p in module.parameters()), d_head), like)


def activation(*owners: Any) -> Callable[[Tensor], Tensor]:
    """An MLP that keeps no activation function calls one of torch's, and SiLU is the proposal."""
    for owner in owners:
        for name in ("act_fn", "act", "activation_fn", "gelu_impl"):
            if callable(function := getattr(owner, name, None)):
                return getattr(function, "forward", function)  # Past any hooks that the user put on the module.
    return nn.functional.silu


def bridge_mlp(module: Any, *owners: Any) -> Mlp:
    """`owners` may keep its activation function."""
    out, gate = linear(child(module, "out", "down_proj")).map, child(module, "gate", "gate_proj")
    up, width = linear(child(module, "in", "up_proj")), out.weight().shape[1]
    function = activation(original(module), module, *owners)
    if gate is not None:
        return Mlp(linear(gate), up, out, function)
    if len(up.map.bias) == 2 * width:
        return Mlp(up.part(slice(width)), up.part(slice(width, None)), out, function)
    return Mlp(up, None, out, function)
