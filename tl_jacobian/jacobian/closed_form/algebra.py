"""The closed form's algebra, written once for every architecture.

For each prompt, a branch's Jacobian is   out · Σ_path F_path · W_path  +  Σ_r writes_r · readsᵀ_r,
with fixed weights and small kernels, and a block's Jacobian is the product of (I + branch).
An expert is a branch that only some of the prompts have.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.products import times
from tl_jacobian.jacobian.closed_form.kernels import Diagonal, Kernel, indexed, scaled, tiles
from tl_jacobian.jacobian.operator import Vectors

# Up to this many prompts, multiplying out each one's matrices is cheaper than the fixed cost of the mean.
FEW_PROMPTS = 3
# From this many entries, a product for each prompt beats a batched one, whose buffer would not stay in the cache.
LARGE_WEIGHT = 2**15


@dataclass(frozen=True)
class Path:
    """A weight and its kernel. With grouped queries, several of the kernel's heads share one of the weight's."""

    weight: Float[Tensor, "kv_head width d_model"]
    kernel: Kernel
    n_heads: int

    def head(self, index: int) -> Path:
        kernel = indexed(self.kernel, (slice(None), index, None))
        return Path(self.weight[index * len(self.weight) // self.n_heads, None], kernel, 1)

    def spread(self, x: Float[Tensor, "prompt vector kv_head*width"]) -> Tensor:
        return self._per_head(x.unflatten(-1, self.weight.shape[:2]), -2)

    def push(self, x: Vectors) -> Float[Tensor, "prompt vector head*width"]:
        return self.kernel.push(self.spread(x @ self.weight.flatten(0, 1).T)).flatten(-2)

    def pull(self, y: Float[Tensor, "prompt vector head*width"]) -> Vectors:
        return self.gather(self.kernel.pull(y.unflatten(-1, (self.n_heads, -1)))) @ self.weight.flatten(0, 1)

    def gather(self, y: Float[Tensor, "... head width"]) -> Float[Tensor, "... kv_head*width"]:
        """The transpose of `spread`."""
        if len(self.weight) < self.n_heads:
            y = y.unflatten(-2, (len(self.weight), -1)).sum(-2)
        return y.flatten(-2)

    def rows(self, *, summed: bool) -> Float[Tensor, "prompt head*width d_model"]:
        kernel = self.kernel.summed() if summed else self.kernel
        return kernel.rows(self._per_head(self.weight, 0)).flatten(1, 2)

    def _per_head(self, x: Tensor, dim: int) -> Tensor:
        group = self.n_heads // len(self.weight)
        return x if group == 1 else x.repeat_interleave(group, dim)


@dataclass(frozen=True)
class BranchMap:
    """A branch's Jacobian for each of its `prompts`: a structured part, and a low-rank part `writes`ᵀ·`reads`."""

    out: Float[Tensor, "d_model head*width"]
    paths: tuple[Path, ...]
    writes: Vectors
    reads: Vectors
    prompts: Int[Tensor, " prompt"] | None = None  # All of them, unless it is an expert.

    @property
    def where(self) -> Tensor | slice:
        return slice(None) if self.prompts is None else self.prompts

    def select(self, prompts: Tensor | slice) -> BranchMap:
        paths = tuple(replace(path, kernel=indexed(path.kernel, (prompts,))) for path in self.paths)
        return BranchMap(self.out, paths, self.writes[prompts], self.reads[prompts])

    def scaled(self, factor: Float[Tensor, "prompt 1 1"], gain: Float[Tensor, " d_model"] | float = 1.0) -> BranchMap:
        """Times a number for each prompt, and after diag(gain)."""
        paths = tuple(Path(path.weight * gain, scaled(path.kernel, factor), path.n_heads) for path in self.paths)
        return BranchMap(self.out, paths, factor * self.writes, gain * self.reads)

    def plus(self, writes: Vectors, reads: Vectors) -> BranchMap:
        return replace(self, writes=torch.cat([self.writes, writes], 1), reads=torch.cat([self.reads, reads], 1))

    def push(self, x: Vectors) -> Vectors:
        inner = reduce(torch.add, (path.push(x) for path in self.paths))
        return inner @ self.out.T + (x @ self.reads.mT) @ self.writes

    def pull(self, y: Vectors) -> Vectors:
        return self.structured_pull(y) + (y @ self.writes.mT) @ self.reads

    def structured_pull(self, y: Vectors) -> Vectors:
        inner = y @ self.out
        return reduce(torch.add, (path.pull(inner) for path in self.paths))

    def rows(self, *, summed: bool = False) -> Float[Tensor, "prompt head*width d_model"]:
        return reduce(Tensor.add_, (path.rows(summed=summed) for path in self.paths))

    def dense(self) -> Float[Tensor, "prompt d_model d_model"]:
        matrices = self.writes.mT @ self.reads
        if self.out.numel() < LARGE_WEIGHT:
            return matrices.baddbmm_(self.out.expand(len(matrices), -1, -1), self.rows())
        for prompt, matrix in enumerate(matrices):
            matrix += times(self.out, self.select(slice(prompt, prompt + 1)).rows()[0].T)
        return matrices

    def sum(self) -> Float[Tensor, "d_model d_model"]:
        return self.out @ self.rows(summed=True)[0] + outer_sum(self.writes, self.reads)


@dataclass(frozen=True)
class Stage:
    """diag(gain)(I + Σ branches), where the gain is that of a norm of the sum."""

    branches: tuple[Iterable[BranchMap], ...]
    gain: Float[Tensor, " d_model"] | None = None

    def __iter__(self) -> Iterator[BranchMap]:
        return chain(*self.branches)

    def push(self, x: Vectors) -> Vectors:
        total = x.clone()
        for branch in self:
            total[branch.where] += branch.push(x[branch.where])
        return total if self.gain is None else total.mul_(self.gain)

    def pull(self, y: Vectors) -> Vectors:
        y = y if self.gain is None else y * self.gain
        total = y.clone()
        for branch in self:
            total[branch.where] += branch.pull(y[branch.where])
        return total

    def dense(self, n_prompts: int) -> Float[Tensor, "prompt d_model d_model"]:
        total = None
        for branch in self:
            matrices = branch.dense()
            if total is None and branch.prompts is None:
                total = matrices
                continue
            total = matrices.new_zeros(n_prompts, *matrices.shape[1:]) if total is None else total
            total[branch.where] += matrices
        assert total is not None
        total.diagonal(dim1=1, dim2=2).add_(1)
        return total if self.gain is None else total.mul_(self.gain[:, None])


@dataclass(frozen=True)
class BlockMap:
    """A block's Jacobian for each prompt: scale · ⋯(I + M)(I + A), or scale · (I + A + M) in parallel."""

    stages: tuple[Stage, ...]
    scale: Float[Tensor, "prompt 1 1"]

    def push(self, x: Vectors) -> Vectors:
        x = x.contiguous()
        for stage in self.stages:
            x = stage.push(x)
        return self.scale * x

    def pull(self, y: Vectors) -> Vectors:
        y = y.contiguous()  # An expanded vector would be multiplied a prompt at a time.
        for stage in reversed(self.stages):
            y = stage.pull(y)
        return self.scale * y

    def dense(self) -> Float[Tensor, "prompt d_model d_model"]:
        matrices = (stage.dense(len(self.scale)) for stage in self.stages)
        return reduce(lambda earlier, later: later @ earlier, matrices).mul_(self.scale)

    def sum(self) -> Float[Tensor, "d_model d_model"]:
        """The sum over prompts, with the d³ products done once instead of once a prompt."""
        first, *rest = self.stages
        n_prompts = len(self.scale)
        if n_prompts <= FEW_PROMPTS:
            return self.dense().sum(0)
        if first.gain is not None:
            return self._sum_with_norms()
        total = reduce(Tensor.add_, (branch.sum() for branch in first))
        total.diagonal().add_(n_prompts)
        for mlp in rest[0] if rest else ():
            (attention,) = first
            total += _mlp_after_attention(mlp, attention.select(mlp.where))
        for depth, (narrow,) in enumerate(rest[1:], start=2):
            # A narrow branch has so few rows that they are simply carried back through the earlier ones.
            earlier = BlockMap(self.stages[:depth], torch.ones_like(self.scale))
            total += outer_sum(narrow.writes, earlier.pull(narrow.reads))
            for rows in tiles(narrow.out.shape[1], 2048 // n_prompts):
                reads = _slopes(narrow, rows).mT[..., None] * _weights(narrow, rows)[:, None]
                total.addmm_(narrow.out[:, rows], earlier.pull(reads.sum(0)).sum(0))
        return self.scale[0] * total  # Without a norm of the sum, all prompts have one scale.

    def _sum_with_norms(self) -> Float[Tensor, "d_model d_model"]:
        """Σ scale · G₂(I + M) G₁(I + A) = G₂ [G₁ Σ scale · (I + A) + Σ (scale · M G₁)(I + A)]."""
        first, second = self.stages
        (attention,), (mlp,) = first, second
        assert first.gain is not None
        assert second.gain is not None
        total = attention.scaled(self.scale).sum()
        total.diagonal().add_(self.scale.sum())
        total = first.gain[:, None] * total + _mlp_after_attention(mlp.scaled(self.scale, first.gain), attention)
        return second.gain[:, None] * total


def outer_sum(writes: Vectors, reads: Vectors) -> Float[Tensor, "d_model d_model"]:
    return einsum(writes, reads, "prompt vector d_out, prompt vector d_in -> d_out d_in")


def _mlp_after_attention(mlp: BranchMap, attention: BranchMap) -> Float[Tensor, "d_model d_model"]:
    """Σ_prompt M(I + A), a tile of neurons at a time."""
    writes = torch.cat([mlp.push(attention.writes), mlp.writes], 1)
    total = outer_sum(writes, torch.cat([attention.reads, mlp.reads + attention.structured_pull(mlp.reads)], 1))
    for neurons in tiles(mlp.out.shape[1], 3072):
        slopes, weights = _slopes(mlp, neurons), _weights(mlp, neurons)
        reads = times(weights, attention.out.T).unflatten(-1, (attention.paths[0].n_heads, -1))
        rows = (slopes.sum(-1, keepdim=True) * weights).sum(0)
        for path in attention.paths:
            rows += times(path.gather(path.kernel.weighted(slopes, reads)), path.weight.flatten(0, 1).T)
        total += times(mlp.out[:, neurons], rows.T)
    return total


def _slopes(mlp: BranchMap, neurons: slice) -> Float[Tensor, "term neuron prompt"]:
    gains = [path.kernel.gain for path in mlp.paths if isinstance(path.kernel, Diagonal)]
    return torch.stack([gain[:, 0, neurons].T for gain in gains])


def _weights(mlp: BranchMap, neurons: slice) -> Float[Tensor, "term neuron d_model"]:
    return torch.stack([path.weight[0, neurons] for path in mlp.paths])
