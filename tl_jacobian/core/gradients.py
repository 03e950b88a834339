"""Jacobian products on an autograd graph that already exists."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


def pull_back(output: Tensor, source: Tensor, cotangents: Tensor) -> Tensor:
    """cᵀ·∂output/∂source for each c along the first axis. The graph is kept."""

    def one(cotangent: Tensor) -> Tensor:
        return torch.autograd.grad(output, source, cotangent, retain_graph=True)[0]

    return one(cotangents[0])[None] if len(cotangents) == 1 else torch.vmap(one)(cotangents)


def push_forward(output: Tensor, source: Tensor) -> Callable[[Tensor], Tensor]:
    """A function from tangents t, along the first axis, to ∂output/∂source·t.

    The backward pass is linear in its cotangent, so differentiating it gives the forward product.
    """
    with torch.enable_grad():
        cotangent = torch.zeros_like(output, requires_grad=True)
        (gradient,) = torch.autograd.grad(output, source, cotangent, create_graph=True)
    return lambda tangents: pull_back(gradient, cotangent, tangents)


def depends_on(output: Tensor, source: Tensor) -> bool:
    """Whether the graph has a path from `source` to `output`."""
    target = torch.autograd.graph.get_gradient_edge(source).node
    seen, frontier = set(), [output.grad_fn]
    while frontier:
        node = frontier.pop()
        if node is target:
            return True
        if node is not None and node not in seen:
            seen.add(node)
            frontier.extend(parent for parent, _ in node.next_functions)
    return False
