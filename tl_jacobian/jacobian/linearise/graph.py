"""The general route: vector-Jacobian products through the real blocks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from tl_jacobian.core.fallback import attempt, check_vectors
from tl_jacobian.core.gradients import ancestors, pull_back, push_forward
from tl_jacobian.jacobian.operator import Operator, Vectors

Stream = Float[Tensor, "prompt pos *width"]

_MARK = "tl_jacobian.block_input"


def mark_input(stream: Stream, *, connected: bool) -> tuple[Stream, GradientEdge]:
    """A copy of the stream to go on with, and its place in the graph, which later edits in place cannot move.

    It is a node of its own, because the embeddings can also reach a block by other paths.
    """
    copy = (stream if connected and stream.requires_grad else stream.detach().requires_grad_()).clone()
    edge = get_gradient_edge(copy)
    edge.node.metadata[_MARK] = True  # type: ignore[index]
    return copy, edge


def is_input(node: Any) -> bool:
    return _MARK in node.metadata


@dataclass(frozen=True)
class Graph(Operator):
    """The derivative of `output` by `input`, at the token of each row that `indices` gives.

    Rows do not interact, so one backward pass serves them all. `vectors_at_once` of them fit in memory.
    """

    input: GradientEdge
    output: Stream
    indices: Int[Tensor, " prompt"]
    vectors_at_once: int

    def __len__(self) -> int:
        return len(self.output)

    @property
    def width(self) -> int:
        return self.output.shape[2:].numel()

    def pull(self, u: Vectors) -> Vectors:
        return self._apply(lambda cotangents: pull_back(self.output, self.input, cotangents), u)

    def push(self, v: Vectors) -> Vectors:
        with attempt():  # Not every operation can be differentiated twice.
            return self._apply(push_forward(self.output, self.input), v)
        return super().push(v)

    def inputs_reached(self) -> list[Any]:
        """The nearest block inputs that the output depends on. Any but its own is a path around the stream."""
        return [node for node in ancestors(self.output, is_input) if is_input(node)]

    def looks_ahead(self, real: Bool[Tensor, "prompt pos"]) -> bool:
        """Whether a change can flow to an earlier position, across the token. Then one-token Jacobians do not chain."""
        offsets = torch.arange(real.shape[1]) - self.indices[:, None]
        outputs = torch.stack([real & (offsets < 0), offsets == 0]).to(self.output.device)
        later = torch.stack([offsets >= 0, offsets > 0]).to(self.output.device)
        cotangents = check_vectors(*self.output.shape, like=self.output).flatten(2) * outputs[..., None]
        sizes = pull_back(self.output, self.input, cotangents.view(2, *self.output.shape)).flatten(3).norm(dim=-1)
        return bool((sizes * later).max() > 1e-6 * sizes.max())

    def _apply(self, product: Callable[[Tensor], Tensor], vectors: Vectors) -> Vectors:
        like, rows = self.output, torch.arange(len(self))
        results = []
        for chunk in vectors.transpose(0, 1).split(self.vectors_at_once):
            placed = like.new_zeros(len(chunk), *like.shape)
            placed.flatten(3)[:, rows, self.indices] = chunk.to(like)
            results.append(product(placed).flatten(3)[:, rows, self.indices])
        return torch.cat(results).transpose(0, 1).to(torch.promote_types(like.dtype, torch.float32))
