"""Joining a block's readings to its weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tl_jacobian.host.blocks import Attention, Block, Branch, Linear, Mlp
from tl_jacobian.host.parts import Norm
from tl_jacobian.jacobian.closed_form.algebra import BlockMap, BranchMap, Path
from tl_jacobian.jacobian.closed_form.attention import AttentionReading
from tl_jacobian.jacobian.closed_form.kernels import Dense, Diagonal, Kernel, Outer
from tl_jacobian.jacobian.closed_form.mlp import MlpReading
from tl_jacobian.jacobian.closed_form.reading import BranchReading, leaves

PathAndAxis = tuple[Path, Tensor | None]


def assemble(block: Block, readings: Sequence[BranchReading], only_head: int | None = None) -> BlockMap:
    """The weights are fetched, and widened to float32, only now. `only_head` holds the other heads constant."""
    heads = [only_head, *[None] * len(readings)]
    return BlockMap(tuple(map(_assemble_branch, block.branches, readings, heads)), block.parallel, block.scale)


def _assemble_branch(branch: Branch, reading: BranchReading, only_head: int | None) -> BranchMap:
    """The norms' fixed parts fold into the weights. The rest of each is rank one."""
    like = next(x for x in leaves(reading) if x is not None)
    before, after = (norm.norm if norm else None for norm in (branch.before, branch.after))
    paths = _paths(branch.core, reading.core, before, like.dtype)
    out = branch.core.out.weight().detach().to(like.dtype)
    if after and after.centres:
        out = out - out.mean(0)
    heads = slice(None) if only_head is None else slice(only_head, only_head + 1)
    out = out.unflatten(1, (paths[0][0].n_heads, -1))[:, heads].flatten(1)
    nothing = like.new_zeros(len(like), 0, len(out))
    chosen = tuple(path if only_head is None else path.head(only_head) for path, _ in paths)
    result = BranchMap(out, chosen, nothing, nothing)
    for path, axis in paths:
        if axis is not None:
            writes = path.kernel.push(path.spread(axis))[:, :, heads].flatten(-2) @ out.T
            result = result.plus(-writes, axis @ path.weight.flatten(0, 1))
    if reading.before is not None:
        unit = reading.before[:, None]
        result = result.plus(-result.push(unit), unit)
    if reading.after is not None:
        unit = reading.after[:, None]
        result = result.plus(-unit, result.pull(unit))
    if after:
        result = replace(result, out=after.gain[:, None] * out, writes=after.gain * result.writes)
    return result


def _paths(
    core: Attention | Mlp, reading: AttentionReading | MlpReading, before: Norm | None, dtype: torch.dtype
) -> list[PathAndAxis]:
    def path(linear: Linear | None, kernel: Kernel, shape: torch.Size) -> Path:
        assert linear
        weight = linear.map.weight().detach().to(dtype)
        if before:
            weight = weight * before.gain
            if before.centres:
                weight -= weight.mean(1, keepdim=True)
        return Path(weight.unflatten(0, (-1, shape[2])), kernel, shape[1])

    if isinstance(reading, MlpReading):
        pairs = zip(core.linears, (reading.gate, reading.linear))
        return [(path(linear, Diagonal(slope), slope.shape), None) for linear, slope in pairs if slope is not None]
    assert isinstance(core, Attention)
    paths: list[PathAndAxis] = []
    if (query := reading.query) is not None:
        paths.append((path(core.query, Dense(query), query.shape), reading.query_axis))
    if (writes := reading.key_writes) is not None and reading.key_reads is not None:
        paths.append((path(core.key, Outer(writes, reading.key_reads), writes.shape), reading.key_axis))
    if (value := reading.value) is not None:
        paths.append((path(core.value, Diagonal(value), value.shape), None))
        if (unit := reading.value_unit) is not None:
            paths.append((replace(paths[-1][0], kernel=Outer(-value * unit, unit)), None))
    return paths
