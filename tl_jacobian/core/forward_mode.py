"""The derivative of many outputs by one number, in two ways, and the check that holds either to a backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from tl_jacobian.core.fallback import Failed, check_vectors

Outputs = Sequence[Float[Tensor, "batch ..."]]
Function = Callable[[Float[Tensor, ""]], Outputs]

# Operations that are linear in each operand, with the place of the bias among their arguments.
_PRODUCTS: dict[Any, int | None] = {
    linear: 2,
    torch.addmm: 0,
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.einsum, Tensor.mul]),
    getattr(torch, "_grouped_mm", None): 3,  # Mixtures of experts use it, and torch has no forward derivative for it.
}


@dataclass(frozen=True)
class Expansion:
    """A function's `values` at zero, and their `slopes`. Those are None for an output that is not on the path."""

    values: list[Tensor]
    slopes: list[Tensor | None]


def by_forward_mode(function: Function, like: Tensor, tolerance: float | None) -> Expansion:
    """One pass on dual numbers. With a `tolerance` it raises `Failed` unless a backward pass agrees."""
    zero = like.new_zeros((), requires_grad=tolerance is not None)
    # The fused attention kernels have no forward derivative, and no second backward one.
    with torch.set_grad_enabled(zero.requires_grad), sdpa_kernel(SDPBackend.MATH), forward_ad.dual_level():
        with _ConstantFactors():
            pairs = [forward_ad.unpack_dual(x) for x in function(forward_ad.make_dual(zero, torch.ones_like(zero)))]
        values = [pair.primal for pair in pairs]
        slopes = [None if pair.tangent is None else pair.tangent.detach() for pair in pairs]
    if tolerance is not None:
        _check(zero, values, slopes, tolerance)
    return Expansion([x.detach() for x in values], slopes)


def with_graph(function: Function, like: Tensor) -> tuple[Float[Tensor, ""], Outputs]:
    """A zero, and the function's values there, on a graph for `by_backward_mode`."""
    zero = like.new_zeros((), requires_grad=True)
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        return zero, function(zero)


def by_backward_mode(zero: Float[Tensor, ""], values: Outputs, tolerance: float) -> Expansion:
    """The backward pass is linear in its cotangents, so its own gradient is the slopes. It heeds backward hooks."""
    cotangents = [check_vectors(*x.shape, like=x).requires_grad_() for x in values]
    with torch.enable_grad():
        total = _backward(zero, values, cotangents, create_graph=True)
    slopes: list[Tensor | None] = [None] * len(values)
    if total.requires_grad:
        slopes = list(torch.autograd.grad(total, cotangents, retain_graph=True, allow_unused=True))
    _check(zero, values, slopes, tolerance)
    return Expansion([x.detach() for x in values], slopes)


def has_slope(x: Tensor) -> bool:
    """Whether a tensor in the running function depends on its argument, in either mode."""
    return x.requires_grad or forward_ad.unpack_dual(x).tangent is not None


def _backward(zero: Tensor, values: Outputs, cotangents: Outputs, *, create_graph: bool = False) -> Tensor:
    pairs = [pair for pair in zip(values, cotangents) if pair[0].requires_grad]
    if not pairs:
        return torch.zeros_like(zero)
    outputs, weights = zip(*pairs)
    (total,) = torch.autograd.grad(
        outputs, zero, weights, retain_graph=True, create_graph=create_graph, allow_unused=True
    )
    return torch.zeros_like(zero) if total is None else total


def _check(zero: Tensor, values: Outputs, slopes: Sequence[Tensor | None], tolerance: float) -> None:
    """A random sum of the slopes, to which each row of each output adds about one, must be plain autograd's."""
    dense = [(torch.zeros_like(x) if slope is None else slope).to(zero) for x, slope in zip(values, slopes)]
    sizes = torch.stack([slope.flatten(1).norm(dim=1) for slope in dense])
    if not sizes.isfinite().all():
        raise Failed("its derivative is not finite (NaN or infinity)")
    # A row that is said not to move is weighted as the largest is, and so is one that moves only by rounding.
    sizes = torch.where(sizes > 1e-4 * sizes.max(), sizes, sizes.max() if sizes.any() else 1.0)
    counts = [slope.numel() for slope in dense]
    draws = check_vectors(sum(counts), like=zero).flip(0).split(counts)
    weights = [(draw.view(len(x), -1) / size[:, None]).view(x.shape) for draw, size, x in zip(draws, sizes, dense)]
    claimed = sum(float((weight * slope).sum()) for weight, slope in zip(weights, dense))

    def gap(scale: float) -> float:
        cotangents = [(scale * weight).to(x) for weight, x in zip(weights, values)]
        return (float(_backward(zero, values, cotangents)) / scale - claimed) / sizes.numel() ** 0.5

    if not abs(first := gap(1)) <= tolerance:
        # Huge attention scores, as in Pythia, magnify rounding. Rescaling reshuffles it, which shows its size.
        noise = max(abs(gap(scale) - first) for scale in (0.7, 1.1, 1.7))
        if not abs(first) <= tolerance + min(30 * noise, 1e-2):
            raise Failed("it disagrees with a plain backward pass")


class _ConstantFactors(TorchFunctionMode):
    """Torch gives a constant weight a tangent of zeros, and multiplies by it. This leaves that product out."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _PRODUCTS or any(value is not None and name != "offs" for name, value in kwargs.items()):
            return func(*args, **kwargs)
        duals = [(place, forward_ad.unpack_dual(x)) for place, x in enumerate(args) if isinstance(x, Tensor)]
        moving = [(place, dual) for place, dual in duals if dual.tangent is not None]
        bias = _PRODUCTS[func]
        if len(moving) != 1 or moving[0][0] == bias:
            return func(*args, **kwargs)
        ((place, (primal, tangent)),) = moving
        assert tangent is not None
        value = func(*args[:place], primal, *args[place + 1 :], **kwargs)
        factors = [tangent if index == place else x for index, x in enumerate(args) if index != bias]
        with torch.no_grad():
            slope = (torch.mm if func is torch.addmm else func)(*factors, **kwargs)
        return forward_ad.make_dual(value, slope)
