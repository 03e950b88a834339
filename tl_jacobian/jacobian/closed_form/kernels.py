"""The small per-prompt kernels F that sit between a branch's weights: W_out · F · W_in.

Each is block diagonal over heads, and an MLP is one wide head. They share four operations:
`push` (F x), `pull` (yᵀF), `rows` (F W), and `weighted`, which is the core of the mean of a product:

    weighted(slopes, reads)[neuron] = Σ_prompt Σ_term slopes[term, neuron, prompt] · reads[term, neuron]ᵀ F_prompt
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.products import times

Vectors = Float[Tensor, "prompt vector head width"]
Weight = Float[Tensor, "head width d_model"]
Rows = Float[Tensor, "prompt head width d_model"]
Slopes = Float[Tensor, "term neuron prompt"]
Reads = Float[Tensor, "term neuron head width"]
Weighted = Float[Tensor, "neuron head width"]


@dataclass(frozen=True)
class Diagonal:
    gain: Float[Tensor, "prompt head width"]

    def push(self, x: Vectors) -> Vectors:
        return x * self.gain[:, None]

    pull = push

    def rows(self, weight: Weight) -> Rows:
        return self.gain[..., None] * weight

    def summed(self) -> Kernel:
        return Diagonal(self.gain.sum(0, keepdim=True))

    def weighted(self, slopes: Slopes, reads: Reads) -> Weighted:
        return ((slopes @ self.gain.flatten(1)).view(reads.shape) * reads).sum(0)


@dataclass(frozen=True)
class Outer:
    """Rank one in each head: writes · readsᵀ."""

    writes: Float[Tensor, "prompt head width"]
    reads: Float[Tensor, "prompt head width"]

    def push(self, x: Vectors) -> Vectors:
        return self.writes[:, None] * (x * self.reads[:, None]).sum(-1, keepdim=True)

    def pull(self, y: Vectors) -> Vectors:
        return Outer(self.reads, self.writes).push(y)

    def rows(self, weight: Weight) -> Rows:
        read = einsum(self.reads, weight, "prompt head width, head width d_model -> prompt head d_model")
        return self.writes[..., None] * read[:, :, None]

    def summed(self) -> Kernel:
        return Dense(einsum(self.writes, self.reads, "prompt head d_out, prompt head d_in -> head d_out d_in")[None])

    def weighted(self, slopes: Slopes, reads: Reads) -> Weighted:
        heads = [
            (reads[:, :, head] @ self.writes[:, head].T).mul_(slopes).sum(0) @ self.reads[:, head]
            for head in range(reads.shape[2])
        ]
        return torch.stack(heads, 1)


@dataclass(frozen=True)
class Dense:
    matrix: Float[Tensor, "prompt head d_out d_in"]

    def push(self, x: Vectors) -> Vectors:
        return (x.transpose(1, 2) @ self.matrix.mT).transpose(1, 2)

    def pull(self, y: Vectors) -> Vectors:
        return (y.transpose(1, 2) @ self.matrix).transpose(1, 2)

    def rows(self, weight: Weight) -> Rows:
        return self.matrix @ weight

    def summed(self) -> Kernel:
        return Dense(self.matrix.sum(0, keepdim=True))

    def weighted(self, slopes: Slopes, reads: Reads) -> Weighted:
        """This is where the time goes. It runs in slabs, so that its buffer stays in the cache."""
        n_terms, n_neurons, n_heads, width = reads.shape
        n_prompts = len(self.matrix)
        slab = 3 * 2**20 if reads.device.type == "cpu" else 2**27
        d_in = self.matrix.shape[-1]
        result = reads.new_zeros(n_heads, n_neurons, d_in)
        if n_terms == 1 and n_prompts > width:
            # Sum over prompts first. That moves less memory, but a second term would double the arithmetic.
            for rows in tiles(width, slab // (n_neurons * width)):
                for head in range(n_heads):
                    summed = times(slopes[0], self.matrix[:, head, rows].flatten(1).T).view(n_neurons, -1, d_in)
                    result[head, :, None].baddbmm_(reads[0, :, head, None, rows], summed)
            return result.transpose(0, 1)
        for head in range(n_heads):
            stacked = rearrange(self.matrix[:, head], "prompt d_out d_in -> d_in (prompt d_out)").contiguous()
            for neurons in tiles(n_neurons, slab // (4 * n_prompts * width)):
                mixed = slopes[0, neurons, :, None] * reads[0, neurons, head, None]
                for term in range(1, n_terms):
                    mixed.addcmul_(slopes[term, neurons, :, None], reads[term, neurons, head, None])
                result[head, neurons] = times(mixed.flatten(1), stacked)
        return result.transpose(0, 1)


Kernel = Diagonal | Outer | Dense


def indexed(kernel: Kernel, index: tuple[int | slice | Tensor | None, ...]) -> Kernel:
    """Some of its prompts or heads."""
    return type(kernel)(*(x[index] for x in vars(kernel).values()))


def scaled(kernel: Kernel, factor: Float[Tensor, "prompt ..."]) -> Kernel:
    """Times a number for each prompt."""
    first, *rest = vars(kernel).values()
    return type(kernel)(first * factor.view(-1, *[1] * (first.ndim - 1)), *rest)


def sizes(kernel: Kernel) -> tuple[int, int]:
    """How many heads it has, and how many numbers each reads."""
    *_, last = vars(kernel).values()
    return last.shape[1], last.shape[-1]


def tiles(size: int, step: int) -> list[slice]:
    step = max(1, step)
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]
