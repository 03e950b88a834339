"""Jacobian products on an autograd graph that already exists."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from tl_jacobian.core.fallback import attempt


def pull_back(output: Tensor, source: Tensor | GradientEdge, cotangents: Tensor) -> Tensor:
    """cᵀ·∂output/∂source for each c along the first axis. The graph is kept."""
    return pull_back_each(output, [source], cotangents)[0]


def pull_back_each(output: Tensor, sources: Sequence[Tensor | GradientEdge], cotangents: Tensor) -> tuple[Tensor, ...]:
    """`pull_back` to several sources, in one backward pass."""

    def one(cotangent: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(output, sources, cotangent, retain_graph=True)  # type: ignore[arg-type]

    if len(cotangents) > 1:
        with attempt():  # Not every operation or backward hook can be vectorised.
            return torch.vmap(one)(cotangents)
    return tuple(map(torch.stack, zip(*map(one, cotangents))))


def push_forward(output: Tensor, source: Tensor | GradientEdge) -> Callable[[Tensor], Tensor]:
    """A function from tangents t, along the first axis, to ∂output/∂source·t.

    The backward pass is linear in its cotangent, so differentiating it gives the forward product.
    """
    with torch.enable_grad():
        cotangent = torch.zeros_like(output, requires_grad=True)
        (gradient,) = torch.autograd.grad(output, [source], cotangent, create_graph=True)  # type: ignore[arg-type]
    return lambda tangents: pull_back(gradient, cotangent, tangents.to(gradient))


def ancestors(output: Tensor, stop_at: Callable[[Any], bool] = lambda node: False) -> Iterator[Any]:
    """The graph's nodes that `output` depends on, without looking past those that `stop_at` accepts."""
    seen, frontier = set(), [output.grad_fn]
    while frontier:
        node = frontier.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            if not stop_at(node):
                frontier.extend(parent for parent, _ in node.next_functions)


def depends_on(output: Tensor, source: Tensor) -> bool:
    """Whether the graph has a path from `source` to `output`."""
    target = get_gradient_edge(source).node
    return any(node is target for node in ancestors(output))
