"""One block's closed form, as an operator that checks what it returns."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.devices import converted
from tl_jacobian.core.fallback import Failed, agree, attempt, check_vectors
from tl_jacobian.core.subspace import Subspace
from tl_jacobian.host.blocks import Block
from tl_jacobian.jacobian.closed_form.algebra import BlockMap
from tl_jacobian.jacobian.closed_form.assemble import assemble
from tl_jacobian.jacobian.closed_form.reading import BranchReading, first_tensor, leaves, map_tensors
from tl_jacobian.jacobian.operator import Matrices, Operator, Rows, Vectors


@dataclass(frozen=True)
class ClosedForm(Operator):
    """It holds only the readings, and the subspaces that hooks have `removed` after the block.

    `pull` is checked against the live model. Every other product is checked against `pull` each time, and if it
    fails, `reject` is told and the answer comes from `pull`. `only_head` holds the other heads constant.
    """

    block: Block
    readings: tuple[BranchReading, ...]
    removed: tuple[Subspace, ...]
    reject: Callable[[str], None]
    only_head: int | None = None
    selects_cheaply = True

    @staticmethod
    def join(parts: Sequence[ClosedForm]) -> ClosedForm:
        """One operator for the prompts of all the parts, which must have the same `structure`."""
        return replace(parts[0], readings=map_tensors(lambda *x: torch.cat(x), *(part.readings for part in parts)))

    @property
    def structure(self) -> Hashable:
        """Which readings there are, since a lone token has fewer, and which projections."""
        return self.block, *(x is None for x in leaves(self.readings)), *self.removed

    @property
    def n_bytes(self) -> int:
        return sum(x.nbytes for x in leaves(self.readings) if x is not None)

    def __len__(self) -> int:
        return len(self._like)

    @property
    def width(self) -> int:
        return self.block.d_model

    def select(self, rows: Rows) -> ClosedForm:
        return replace(self, readings=map_tensors(lambda x: x[rows], self.readings))

    @property
    def n_heads(self) -> int:
        return first_tensor(self.readings[0].core).shape[1]

    def without(self, branch: int) -> Operator:
        """With that branch's output held constant."""
        if self.block.branches[branch].on_sum:  # Its norm still acts on the skip.
            readings = list(self.readings)
            readings[branch] = replace(readings[branch], core=map_tensors(torch.zeros_like, readings[branch].core))
            return replace(self, readings=tuple(readings))
        kept = [index for index in range(len(self.readings)) if index != branch]
        if not kept:
            return _Skip(self)
        block = replace(self.block, branches=tuple(self.block.branches[index] for index in kept))
        return replace(self, block=block, readings=tuple(self.readings[index] for index in kept))

    def pull(self, u: Vectors) -> Vectors:
        return assemble(self.block, self.readings, self.only_head).pull(_without(self._beside(u), self.removed[::-1]))

    def push(self, v: Vectors) -> Vectors:
        v = self._beside(v)
        with attempt(self.reject):
            block, u = self._assembled()
            pushed = block.push(torch.cat([v, u.flip(-1)], 1))
            # uᵀ(Jw) is one number, which can be near zero by chance, so its error is held against |Jw|.
            gap = (u * pushed[:, -1:]).sum(-1) - (block.pull(u) * u.flip(-1)).sum(-1)
            if not (gap.abs() <= 4 * self._tolerance * pushed[:, -1:].norm(dim=-1)).all():
                raise Failed("its forward product fails its check")
            return _without(pushed[:, :-1], self.removed)
        return super().push(v)

    def dense(self) -> Matrices:
        with attempt(self.reject):
            block, u = self._assembled()
            matrices = block.dense()
            self._check("its matrices fail their check", u @ matrices, block.pull(u), u)
            return _without(matrices.mT, self.removed).mT
        return super().dense()

    def after(self, later: Matrices) -> Matrices:
        return later @ converted(self.dense(), later.device, later.dtype)

    def sum(self) -> Float[Tensor, "d_out d_in"]:
        with attempt(self.reject):
            block, u = self._assembled()
            total = block.sum()
            self._check("its sum over prompts fails its check", u[0] @ total, block.pull(u).sum(0), u.sum(0))
            return _without(total.T, self.removed).T
        return super().sum()

    def _beside(self, x: Tensor) -> Tensor:
        return converted(x, self._like.device, self._like.dtype)

    def _assembled(self) -> tuple[BlockMap, Vectors]:
        u = check_vectors(1, 1, self.width, like=self._like).expand(len(self), -1, -1)
        return assemble(self.block, self.readings, self.only_head), u

    def _check(self, failure: str, found: Tensor, expected: Tensor, skip: Tensor) -> None:
        """The error is held against what the block adds to the skip."""
        slack = 16 * torch.finfo(found.dtype).eps * expected.norm(dim=-1)
        skip = self.block.scale * skip
        if not agree(found - skip, expected - skip, self._tolerance, slack):
            raise Failed(failure)

    @property
    def _tolerance(self) -> float:
        return 1e-9 if self._like.dtype == torch.float64 else 1e-4

    @property
    def _like(self) -> Tensor:
        return first_tensor(self.readings)


@dataclass(frozen=True)
class _Skip(Operator):
    """A block with no branch left."""

    form: ClosedForm

    def __len__(self) -> int:
        return len(self.form)

    @property
    def width(self) -> int:
        return self.form.width

    def pull(self, u: Vectors) -> Vectors:
        return self.form.block.scale * _without(self.form._beside(u), self.form.removed[::-1])


def _without(x: Float[Tensor, "... d_model"], subspaces: Sequence[Subspace]) -> Tensor:
    for subspace in subspaces:
        x = x - subspace.project(x)
    return x
