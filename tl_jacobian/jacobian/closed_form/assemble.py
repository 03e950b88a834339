"""Joining a block's readings to its weights."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.host.blocks import Attention, Block, Branch, Linear, Mixture, Mlp, StreamNorm
from tl_jacobian.host.parts import Affine, Norm
from tl_jacobian.jacobian.closed_form.algebra import BlockMap, BranchMap, Path, Stage
from tl_jacobian.jacobian.closed_form.attention import AttentionReading, PathReading
from tl_jacobian.jacobian.closed_form.kernels import Diagonal, Kernel, sizes
from tl_jacobian.jacobian.closed_form.mixture import ExpertsReading, MixtureReading, expert_uses
from tl_jacobian.jacobian.closed_form.mlp import MlpReading
from tl_jacobian.jacobian.closed_form.reading import BranchReading, first_tensor, map_tensors
from tl_jacobian.jacobian.operator import Vectors

RankOne = tuple[Float[Tensor, "prompt 1 head*width"], Float[Tensor, "prompt 1 d_model"]]


def assemble(block: Block, readings: Sequence[BranchReading], only_head: int | None = None) -> BlockMap:
    """The weights are fetched, and widened to float32, only now. `only_head` holds the other heads constant."""
    pairs = zip(block.branches, readings, [only_head, *[None] * len(readings)])
    maps = [_Assembler(branch, reading).branches(head) for branch, reading, head in pairs]
    like = first_tensor(readings[0])
    scale = like.new_full((len(like), 1, 1), block.scale)
    for reading in readings:
        scale = scale if reading.sum_scale is None else scale * reading.sum_scale[..., None]
    if block.parallel:
        return BlockMap((Stage(tuple(maps)),), scale)
    gains = [branch.on_sum.norm.gain if branch.on_sum else None for branch in block.branches]
    return BlockMap(tuple(Stage((each,), gain) for each, gain in zip(maps, gains)), scale)


@dataclass(frozen=True)
class _Assembler:
    """The fixed part of each norm folds into the weights, and the rest is rank one.

    Iterating gives a mixture's experts one at a time, so that they are never all copied at once.
    """

    branch: Branch
    reading: BranchReading

    def branches(self, only_head: int | None) -> Iterable[BranchMap]:
        core, reading = self.branch.core, self.reading.core
        if isinstance(core, Attention) and isinstance(reading, AttentionReading):
            paths, terms = zip(*(self._attention_path(*pair) for pair in reading.paths(core)))
            return [self._with_norms(self._core(core.out, paths, [t for some in terms for t in some], only_head))]
        if isinstance(core, Mlp) and isinstance(reading, MlpReading):
            return [self._with_norms(self._mlp([linear.map for linear in core.linears], core.out, reading))]
        return self

    def __iter__(self) -> Iterator[BranchMap]:
        mixture, reading = self.branch.core, self.reading.core
        assert isinstance(mixture, Mixture)
        assert isinstance(reading, MixtureReading)
        if mixture.shared and reading.shared:
            maps, gate = [linear.map for linear in mixture.shared.linears], mixture.shared_gate
            yield self._expert(maps, mixture.shared.out, self._reads(gate.map) if gate else None, reading.shared)
        router = self._reads(mixture.router.logits.map)
        for index, (prompts, slots) in expert_uses(reading.chosen):
            expert, own = mixture.experts[index], map_tensors(lambda x: x[prompts, slots, None], reading.routed)  # noqa: B023
            found = self._expert([expert.gate, expert.linear], expert.out, router, own, prompts)
            yield replace(found, prompts=prompts)

    def _expert(
        self,
        maps: Sequence[Affine],
        out: Affine,
        router: Float[Tensor, "logit d_model"] | None,
        reading: ExpertsReading,
        prompts: Tensor | slice = slice(None),
    ) -> BranchMap:
        result = self._mlp(maps, out, reading.slopes)
        if reading.outputs is not None and reading.by_logits is not None and router is not None:
            result = result.plus(self._written(reading.outputs, -1), reading.by_logits @ router)
        return self._with_norms(result, prompts)

    def _mlp(self, maps: Sequence[Affine], out: Affine, reading: MlpReading) -> BranchMap:
        pairs = zip(maps, (reading.gate, reading.linear))
        return self._core(out, [_path(self._reads(each), Diagonal(x)) for each, x in pairs if x is not None], [])

    def _attention_path(self, linear: Linear, reading: PathReading) -> tuple[Path, list[RankOne]]:
        """The path, and what the norms along it take away."""
        removed = []
        if latent := linear.latent:
            up, down = self._reads(linear.map, latent.norm), self._reads(latent.down.map)
            weight = up @ down
            if reading.latent is not None:
                removed.append((reading.latent[:, None] @ up.T, reading.latent[:, None] @ down))
        else:
            weight = self._reads(linear.map)
        if reading.axis is not None:
            removed.append((reading.axis, reading.axis @ weight))
        path = _path(weight, reading.kernel)
        return path, [(-path.kernel.push(path.spread(x)).flatten(-2), reads) for x, reads in removed]

    def _core(
        self, out: Affine, paths: Sequence[Path], terms: list[RankOne], only_head: int | None = None
    ) -> BranchMap:
        """The `terms` write to the input of `out`, as the paths do."""
        weight, inner = self._written(out.weight().detach().to(self._dtype), 0), self.branch.inner
        for unit in self._removed(inner, self.reading.inner):
            pulls = [path.pull(unit) for path in paths] + [(unit @ writes.mT) * reads for writes, reads in terms]
            terms = [*terms, (-unit, sum(pulls[1:], pulls[0]))]
        weight, columns = weight * inner.norm.gain if inner else weight, slice(None)
        if only_head is not None:
            width = weight.shape[1] // paths[0].n_heads
            columns, paths = slice(only_head * width, (only_head + 1) * width), [path.head(only_head) for path in paths]
        nothing = weight.new_zeros(len(first_tensor(paths[0].kernel)), 0, len(weight))
        result = BranchMap(weight[:, columns], tuple(paths), nothing, nothing)
        for writes, reads in terms:
            result = result.plus(writes[..., columns] @ result.out.T, reads)
        return result

    def _with_norms(self, result: BranchMap, prompts: Tensor | slice = slice(None)) -> BranchMap:
        reading, after = self.reading, self.branch.after
        if reading.before is not None:
            unit = reading.before[prompts, None]
            result = result.plus(-result.push(unit), unit)
        if reading.after is not None:
            unit = reading.after[prompts, None]
            result = result.plus(-unit, result.pull(unit))
        if after:
            result = replace(result, out=after.norm.gain[:, None] * result.out, writes=after.norm.gain * result.writes)
        for unit in self._removed(self.branch.on_sum, reading.on_sum):  # It is taken from the skip too.
            result = result.plus(-unit, unit + result.pull(unit))
        return result

    def _removed(self, norm: StreamNorm | None, unit: Float[Tensor, "prompt width"] | None) -> list[Vectors]:
        """The orthogonal directions that a norm takes out: its input's, unless frozen, and the mean if it centres."""
        found = [] if unit is None else [unit[:, None]]
        if norm and norm.norm.centres:
            like, width = first_tensor(self.reading), len(norm.norm.gain)
            found.append(like.new_full((len(like), 1, width), width**-0.5))
        return found

    def _reads(self, affine: Affine, norm: Norm | None = None) -> Float[Tensor, "out in"]:
        """Its weight, with the fixed part of the norm before it, which is the branch's unless given."""
        weight = affine.weight().detach().to(self._dtype)
        if not (norm := norm or (self.branch.before.norm if self.branch.before else None)):
            return weight
        weight = weight * norm.gain
        return weight.sub_(weight.mean(1, keepdim=True)) if norm.centres else weight

    def _written(self, x: Tensor, dim: int) -> Tensor:
        """Centred along `dim`, if a norm after the branch does that."""
        return x - x.mean(dim, keepdim=True) if self.branch.after and self.branch.after.norm.centres else x

    @property
    def _dtype(self) -> torch.dtype:
        return first_tensor(self.reading).dtype


def _path(weight: Float[Tensor, "kv_head*width d_model"], kernel: Kernel) -> Path:
    n_heads, width = sizes(kernel)
    return Path(weight.unflatten(0, (-1, width)), kernel, n_heads)
