"""A derivative for each prompt of a batch, known by its products."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.devices import converted, widened

Vectors = Float[Tensor, "prompt vector width"]
Matrices = Float[Tensor, "prompt d_out d_in"]
Rows = slice | list[int]


class Operator(ABC):
    """Only `pull` is needed, and it is what gets checked against the live model. The rest follow from it, slowly."""

    selects_cheaply = False  # Whether the work on some of the prompts is less than on all.

    @abstractmethod
    def __len__(self) -> int:
        """The number of prompts."""

    @property
    @abstractmethod
    def width(self) -> int:
        """The size of the stream at one token."""

    @property
    def d_out(self) -> int:
        return self.width

    @abstractmethod
    def pull(self, u: Vectors) -> Vectors:
        """u @ J."""

    def push(self, v: Vectors) -> Vectors:
        """J @ v."""
        matrices = Operator.dense(self)
        return converted(v, matrices.device, matrices.dtype) @ matrices.mT

    def dense(self) -> Matrices:
        return self.pull(torch.eye(self.d_out, device="cpu").expand(len(self), -1, -1))

    def after(self, later: Matrices) -> Matrices:
        """later @ J."""
        return converted(self.pull(later), later.device, later.dtype)

    def sum(self) -> Float[Tensor, "d_out d_in"]:
        """The sum over prompts."""
        return self.sum_in_parts(1)

    def sum_in_parts(self, at_once: int) -> Float[Tensor, "d_out d_in"]:
        """The sum over prompts in float64, from the matrices of so many prompts at a time."""
        return reduce(Tensor.add_, (widened(self.select(rows).dense().sum(0)) for rows in self.dense_parts(at_once)))

    def select(self, rows: Rows) -> Operator:
        """The operator of some of the prompts."""
        chosen = torch.arange(len(self), device="cpu")[rows].tolist()
        return self if chosen == list(range(len(self))) else Selected(self, chosen)

    def dense_parts(self, at_once: int) -> list[slice]:
        """The prompts, in parts of at most `at_once` if that makes them cheaper to multiply out."""
        step = at_once if self.selects_cheaply else len(self)
        return [slice(start, start + step) for start in range(0, len(self), step)]


@dataclass(frozen=True)
class Selected(Operator):
    """Some rows of an operator that can only serve its whole batch."""

    whole: Operator
    rows: list[int]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def width(self) -> int:
        return self.whole.width

    @property
    def d_out(self) -> int:
        return self.whole.d_out

    def pull(self, u: Vectors) -> Vectors:
        return self.whole.pull(self.spread(u))[self.rows]

    def push(self, v: Vectors) -> Vectors:
        return self.whole.push(self.spread(v))[self.rows]

    def dense(self) -> Matrices:
        return self.whole.dense()[self.rows]

    def spread(self, vectors: Vectors) -> Vectors:
        """With zeros for the other rows."""
        placed = vectors.new_zeros(len(self.whole), *vectors.shape[1:])
        placed[self.rows] = vectors
        return placed


@dataclass(frozen=True)
class Chain(Operator):
    """Each prompt's own product of consecutive blocks, and perhaps of the head after them."""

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

    @property
    def d_out(self) -> int:
        return self.blocks[-1].d_out

    @property
    def selects_cheaply(self) -> bool:  # type: ignore[override]
        return all(block.selects_cheaply for block in self.blocks)

    def dense(self) -> Matrices:
        *earlier, last = self.blocks
        if earlier and last.d_out != last.width:  # The vocabulary's many rows are made last.
            return last.push(Chain(earlier).dense().mT).mT
        product = widened(last.dense())
        for block in reversed(earlier):
            product = block.after(product)
        return product

    def select(self, rows: Rows) -> Operator:
        return Chain([block.select(rows) for block in self.blocks])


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
        order = torch.tensor([row for rows, _ in self.parts for row in rows], device="cpu").argsort()
        return torch.cat([product(part, rows) for rows, part in self.parts])[order]
