"""The general route: batched vector-Jacobian products through the real blocks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.gradients import pull_back, push_forward
from tl_jacobian.jacobian.routes.algebra import Vectors


@dataclass(frozen=True)
class Graph:
    """The derivative of `output` by `source`, at one column of each row.

    Rows do not interact, so one backward pass serves them all. `cost` is roughly the bytes that one
    vector takes on its way back.
    """

    source: Float[Tensor, "prompt pos d_model"]
    output: Float[Tensor, "prompt pos d_model"]
    columns: Int[Tensor, " prompt"]
    cost: int

    @property
    def n_prompts(self) -> int:
        return len(self.source)

    def left(self, y: Vectors, budget: int = 2**28) -> Vectors:
        return self._apply(lambda c: pull_back(self.output, self.source, c), y, self.output, budget)

    def right(self, x: Vectors, budget: int = 2**28) -> Vectors:
        return self._apply(push_forward(self.output, self.source), x, self.source, budget)

    def total(self, budget: int) -> Float[Tensor, "d_model d_model"]:
        identity = torch.eye(self.source.shape[-1]).expand(self.n_prompts, -1, -1)
        return self.left(identity, budget).sum(0)

    def _apply(self, product: Callable[[Tensor], Tensor], vectors: Vectors, like: Tensor, budget: int) -> Vectors:
        if like.device.type == "cpu":  # Larger buffers cost more in page faults than batching saves.
            budget = min(budget, 2**26)
        rows = torch.arange(self.n_prompts)
        results = []
        for chunk in vectors.transpose(0, 1).split(max(1, budget // self.cost)):
            placed = like.new_zeros(len(chunk), *like.shape)
            placed[:, rows, self.columns] = chunk.to(like)
            results.append(product(placed)[:, rows, self.columns])
        return torch.cat(results).transpose(0, 1).to(torch.promote_types(like.dtype, torch.float32))
