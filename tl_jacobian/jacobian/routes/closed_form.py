"""The closed-form derivative of consecutive blocks, for a batch of prompts."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.subspace import Subspace
from tl_jacobian.host.blocks import Block, Branch, Linear, Mlp
from tl_jacobian.jacobian.routes.algebra import BlockMap, BranchMap, Path, Vectors
from tl_jacobian.jacobian.routes.factors import Dense, Diagonal, Factor, Outer, tiles
from tl_jacobian.jacobian.routes.readings import Reading


@dataclass(frozen=True)
class ClosedForm:
    """It holds only small factors. Weights are fetched, and widened to float32, a block at a time."""

    blocks: Sequence[Block]
    readings: Sequence[Sequence[Reading]]  # By block, then by branch.
    removed: Sequence[Sequence[Subspace]]  # What hooks project out after each block.

    @staticmethod
    def join(parts: Sequence[ClosedForm]) -> ClosedForm:
        """One derivative for the prompts of all the parts, which must have the same `layout`."""
        readings = [
            [{name: torch.cat([r[name] for r in branch]) for name in branch[0]} for branch in zip(*block)]
            for block in zip(*(part.readings for part in parts))
        ]
        return ClosedForm(parts[0].blocks, readings, parts[0].removed)

    @property
    def layout(self) -> Hashable:
        """Which factors there are, since a lone token has fewer, and which projections."""
        names = (name for block in self.readings for reading in block for name in reading)
        return *names, *map(tuple, self.removed)

    @property
    def n_prompts(self) -> int:
        return len(self._tensors()[0])

    @property
    def n_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors())

    def left(self, y: Vectors) -> Vectors:
        for index in reversed(range(len(self.blocks))):
            block = self._block(index)
            y = block.left(_without(y.to(block.branches[0].out), self.removed[index][::-1]))
        return y

    def right(self, x: Vectors) -> Vectors:
        for index in range(len(self.blocks)):
            block = self._block(index)
            x = _without(block.right(x.to(block.branches[0].out)), self.removed[index])
        return x

    def total(self, budget: int) -> Float[Tensor, "d_model d_model"]:
        """The sum over prompts of each prompt's own product of blocks."""
        if len(self.blocks) == 1:
            return _without(self._block(0).total().T, self.removed[0]).T
        d_model = len(self.blocks[0].branches[0].core.out())
        total = torch.zeros(d_model, d_model, dtype=torch.float64)
        for rows in tiles(self.n_prompts, min(budget, 2**28) // (128 * d_model**2)):
            product = self._dense(0, rows)
            for index in range(1, len(self.blocks)):
                layer = self._dense(index, rows)
                product = layer @ product.to(layer.device)
            total += product.sum(0).cpu()
        return total

    def _dense(self, index: int, rows: slice) -> Float[Tensor, "prompt d_model d_model"]:
        return _without(self._block(index, rows).dense().mT, self.removed[index]).mT.double()

    def _block(self, index: int, rows: slice = slice(None)) -> BlockMap:
        block = self.blocks[index]
        branches = tuple(
            assemble(branch, {name: tensor[rows] for name, tensor in reading.items()})
            for branch, reading in zip(block.branches, self.readings[index])
        )
        return BlockMap(branches, block.parallel, block.scale)

    def _tensors(self) -> list[Tensor]:
        return [tensor for block in self.readings for reading in block for tensor in reading.values()]


def _without(x: Float[Tensor, "... d_model"], subspaces: Sequence[Subspace]) -> Tensor:
    for subspace in subspaces:
        x = x - subspace.project(x)
    return x


def assemble(branch: Branch, reading: Reading) -> BranchMap:
    """Join a branch's factors to its weights. The norms' fixed parts fold in; the rest is rank one."""
    like = next(iter(reading.values()))
    core, before, after = branch.core, branch.before, branch.after

    def path(linear: Linear | None, factor: Factor, shape: torch.Size) -> Path:
        assert linear
        weight = linear.weight().detach().to(like.dtype)
        if before and before.gain is not None:
            weight = weight * before.gain
        if before and before.centres:
            weight = weight - weight.mean(1, keepdim=True)
        return Path(weight.unflatten(0, (-1, shape[2])), factor, shape[1])

    paths: dict[str, Path] = {}
    if isinstance(core, Mlp):
        for name, linear in (("gate", core.gate), ("linear", core.linear)):
            if linear:
                paths[name] = path(linear, Diagonal(reading[name]), reading[name].shape)
    else:
        if (query := reading.get("query")) is not None:
            paths["query"] = path(core.query, Dense(query), query.shape)
        if (writes := reading.get("key_writes")) is not None:
            paths["key"] = path(core.key, Outer(writes, reading["key_reads"]), writes.shape)
        if (value := reading.get("value")) is not None:
            paths["value"] = path(core.value, Diagonal(value), value.shape)
            if (unit := reading.get("value_unit")) is not None:
                paths["value_unit"] = replace(paths["value"], factor=Outer(-value * unit, unit))

    out = core.out().detach().to(like.dtype)
    if after and after.centres:
        out = out - out.mean(0)
    nothing = like.new_zeros(len(like), 0, len(out))
    result = BranchMap(out, tuple(paths.values()), nothing, nothing)
    for name, through in paths.items():
        if (axis := reading.get(f"{name}_axis")) is not None:
            writes = through.factor.right(through.spread(axis)).flatten(-2) @ out.T
            result = result.plus(-writes, axis @ through.weight.flatten(0, 1))
    if before:
        unit = reading["before"][:, None]
        result = result.plus(-result.right(unit), unit)
    if after:
        unit = reading["after"][:, None]
        result = result.plus(-unit, result.left(unit))
        if after.gain is not None:
            result = replace(result, out=after.gain[:, None] * out, writes=after.gain * result.writes)
    return result
