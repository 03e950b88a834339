"""Running a model with some quantities held constant under differentiation. Its values do not change.

The quantities are known by the operations that make them, so no family needs a description.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tl_jacobian.core.fallback import agree, attempt
from tl_jacobian.host.hooks import is_hook_point
from tl_jacobian.host.model import Host
from tl_jacobian.host.operands import SOFTMAXES
from tl_jacobian.host.taps import Tap, on_call, replaced

Frozen = Literal["norms", "patterns", "gates"]

_ROOTS = {torch.rsqrt, Tensor.rsqrt, torch.sqrt, Tensor.sqrt}
_POWERS = {torch.pow, Tensor.pow, Tensor.__pow__}
_ACTIVATIONS = {functional.silu, functional.gelu, functional.relu, torch.relu, Tensor.relu}
_PRODUCTS = {torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__}
_COPIES = {Tensor.to, Tensor.type_as, Tensor.contiguous, Tensor.clone, Tensor.view, Tensor.reshape, functional.dropout}
_GATE = "tl_jacobian_gate"

_THAWED: ContextVar[bool] = ContextVar("thawed", default=False)


@contextmanager
def thawed() -> Iterator[None]:
    """Freeze nothing for a while, as in a hook, whose own norms and activations are not the model's."""
    token = _THAWED.set(True)
    try:
        yield
    finally:
        _THAWED.reset(token)


def _call_thawed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with thawed():
        return function(*args, **kwargs)


def gate_ratio(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """f(x) / x, and its limit at zero."""
    x = x.detach()
    x = torch.where(x.abs() < torch.finfo(x.dtype).tiny ** 0.5, torch.finfo(x.dtype).tiny ** 0.5, x)
    return activation(x.clone()) / x


class Freezer:
    """`frozen()` holds the `kinds` constant in the passes inside it. Making it raises if gates cannot be found."""

    def __init__(self, host: Host, kinds: Collection[Frozen], layers: range) -> None:
        self._host, self._kinds = host, kinds
        self._n_gates = 0
        self._activations = _activations(host) if "gates" in kinds else []
        if "gates" in kinds:
            self._check_gates(layers)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._kinds:
                gates = [(owner, name, partial(self._gate, getattr(owner, name))) for owner, name in self._activations]
                stack.enter_context(replaced(gates))
                for hook in self._host.hooks.all:
                    stack.enter_context(hook.wrapped(_call_thawed))
                    if hook.stands_in:
                        stack.enter_context(
                            replaced([(hook.module, "forward", partial(_call_thawed, hook.module.forward))])
                        )
                stack.enter_context(_Intercept(self._operation))
            yield

    def _operation(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "norms" in self._kinds:
            if func in (functional.layer_norm, functional.rms_norm):
                return _fused_norm(func, *args, **kwargs)
            is_root = func in _ROOTS or (func in _POWERS and isinstance(args[1], float) and abs(args[1]) == 0.5)
            if is_root and isinstance(args[0], Tensor) and args[0].shape[-1:] == (1,):
                return func(*args, **kwargs).detach()
        if "patterns" in self._kinds:
            if func in SOFTMAXES and args[0].ndim == 3 and args[0].shape[-1] == self._host.cfg.d_mlp:
                return func(*args, **kwargs)  # A softmax over an MLP's neurons, as in SoLU, is its activation.
            # A router without a softmax still picks its weights out of a table of tokens by experts.
            if func in SOFTMAXES or (
                func in (torch.gather, Tensor.gather, torch.topk, Tensor.topk) and args[0].ndim == 2
            ):
                return func(args[0].detach(), *args[1:], **kwargs)
            if func in (torch.sigmoid, Tensor.sigmoid) and args[0].shape[1:] == (1,):  # A shared expert's weight.
                return func(args[0].detach())
            if func is functional.scaled_dot_product_attention:
                return func(args[0].detach(), args[1].detach(), *args[2:], **kwargs)
        if "gates" in self._kinds:
            if func in _ACTIVATIONS:
                return self._gate(lambda x: func(x, *args[1:], **kwargs), args[0])
            if func in _PRODUCTS and all(isinstance(x, Tensor) for x in args) and args[0].shape == args[1].shape:
                return func(*(x.detach() if hasattr(x, _GATE) else x for x in args))
            if func in _COPIES and hasattr(args[0], _GATE):
                return _mark_gate(func(*args, **kwargs))
        return func(*args, **kwargs)

    def _gate(self, activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Its slope is f(x) / x. If it goes on to multiply another tensor of its shape, it is a gate, and has none."""
        if _THAWED.get():
            return activation(x)
        self._n_gates += 1
        with thawed():
            return _mark_gate(activation(x.detach().clone()) + gate_ratio(activation, x) * (x - x.detach()))

    def _check_gates(self, layers: range) -> None:
        host, before = self._host, [0]

        def check(layer: int, _: Any) -> None:
            if self._n_gates == before[0]:
                raise ValueError(
                    f"the MLP of layer {layer} of {host.name} has no activation function that can be told from the "
                    'rest of it, so "gates" cannot be frozen.'
                )

        with ExitStack() as stack:
            for layer in layers:
                if (
                    isinstance(mlp := getattr(host.model.blocks[layer], "mlp", None), nn.Module)
                    and not host.cfg.attn_only
                ):
                    stack.enter_context(on_call(mlp, lambda _: before.__setitem__(0, self._n_gates)))
                    stack.enter_context(Tap(mlp).attach(partial(check, layer)))
            with host.unhooked(), self.frozen():
                host.read(torch.zeros(1, 1, dtype=torch.long, device=host.device), {0: Tap(host.stream(layers.stop))})


class _Intercept(TorchFunctionMode):
    def __init__(self, operation: Callable[..., Any]) -> None:
        super().__init__()
        self._operation = operation

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {})) if _THAWED.get() else self._operation(func, args, kwargs or {})


def _mark_gate(x: Tensor) -> Tensor:
    setattr(x, _GATE, True)
    return x


def _fused_norm(
    func: Any, x: Tensor, normalized_shape: Any, weight: Tensor | None = None, *rest: Any, **kwargs: Any
) -> Tensor:
    value, axes = func(x.detach(), normalized_shape, weight, *rest, **kwargs), tuple(range(-len(normalized_shape), 0))
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if func is functional.layer_norm:
        wide, rest = wide - wide.mean(axes, keepdim=True), rest[1:]
    eps = (*rest, kwargs.get("eps", 1e-5))[0]
    inverse_rms = (
        wide.detach().square().mean(axes, keepdim=True) + (torch.finfo(x.dtype).eps if eps is None else eps)
    ).rsqrt()
    change = (wide - wide.detach()) * inverse_rms
    return value + (change if weight is None else change * weight).to(value.dtype)


def _activations(host: Host) -> list[tuple[Any, str]]:
    """The attributes that hold an activation function: one that bends each number alone, and keeps zero at zero."""
    x = torch.linspace(-3, 3, 12, device=host.device, dtype=host.dtype)[None, None]
    found = []
    for module in host.modules:
        is_simple = not any(module.children()) and all(p.numel() == 1 for p in module.parameters())
        name = "act_fn" if "act_fn" in vars(module) else "forward" if is_simple and not is_hook_point(module) else None
        if name:
            with attempt():
                function = getattr(module, name)
                y, pieces = function(x.clone()), [function(part.clone()) for part in x.chunk(2, -1)]
                pointwise = agree(torch.cat(pieces, -1), y, 1e-2) and function(0 * x).abs().max() < 1e-4
                if pointwise and not agree(-function(-x), y, 1e-2):
                    found.append((module, name))
    return found
