"""A derivative for each prompt of a batch, known by its products."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

Vectors = Float[Tensor, "prompt vector width"]
Matrices = Float[Tensor, "prompt d_out d_in"]

# Bytes for the matrices of the prompts that are multiplied out together. More only costs page faults.
DENSE_BYTES = 2**28


class Operator(ABC):
    """Only `pull` is needed, and it is what gets checked against the live model. The rest follow from it, slowly."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of prompts."""

    @property
    @abstractmethod
    def width(self) -> int:
        """The size of the stream at one token."""

    @abstractmethod
    def pull(self, u: Vectors) -> Vectors:
        """u @ J."""

    def push(self, v: Vectors) -> Vectors:
        """J @ v."""
        matrices = self.dense()
        return v.to(matrices) @ matrices.mT

    def dense(self) -> Matrices:
        return self.pull(torch.eye(self.width).expand(len(self), -1, -1))

    def after(self, later: Matrices) -> Matrices:
        """later @ J."""
        return self.pull(later).to(later.dtype)

    def sum(self) -> Float[Tensor, "d_out d_in"]:
        """The sum over prompts."""
        total = torch.zeros(self.width, self.width, dtype=torch.float64)
        for part in self.split():
            total += part.dense().sum(0).cpu()
        return total

    def select(self, rows: slice) -> Operator | None:
        """The operator of some of the prompts, or None if that would be no cheaper than all of them."""
        return None

    def split(self) -> Iterator[Operator]:
        """The prompts in parts that are small enough to multiply out."""
        step = max(1, DENSE_BYTES // (128 * self.width**2))
        if self.select(slice(step)) is None:
            yield self
            return
        for start in range(0, len(self), step):
            part = self.select(slice(start, start + step))
            assert part is not None
            yield part


@dataclass(frozen=True)
class Chain(Operator):
    """Each prompt's own product of consecutive blocks."""

    blocks: Sequence[Operator]

    def __len__(self) -> int:
        return len(self.blocks[0])

    @property
    def width(self) -> int:
        return self.blocks[0].width

    def pull(self, u: Vectors) -> Vectors:
        for block in reversed(self.blocks):
            u = block.pull(u)
        return u

    def push(self, v: Vectors) -> Vectors:
        for block in self.blocks:
            v = block.push(v)
        return v

    def dense(self) -> Matrices:
        product = self.blocks[-1].dense().double()
        for block in reversed(self.blocks[:-1]):
            product = block.after(product)
        return product

    def select(self, rows: slice) -> Operator | None:
        parts = [part for block in self.blocks if (part := block.select(rows)) is not None]
        return Chain(parts) if len(parts) == len(self.blocks) else None


@dataclass(frozen=True)
class Gathered(Operator):
    """One operator for a batch, from one for each group of its rows."""

    parts: Sequence[tuple[list[int], Operator]]

    def __len__(self) -> int:
        return sum(len(rows) for rows, _ in self.parts)

    @property
    def width(self) -> int:
        return self.parts[0][1].width

    def pull(self, u: Vectors) -> Vectors:
        return self._gather(lambda part, rows: part.pull(u[rows]))

    def push(self, v: Vectors) -> Vectors:
        return self._gather(lambda part, rows: part.push(v[rows]))

    def _gather(self, product: Callable[[Operator, list[int]], Vectors]) -> Vectors:
        order = torch.tensor([row for rows, _ in self.parts for row in rows]).argsort()
        return torch.cat([product(part, rows) for rows, part in self.parts])[order]
