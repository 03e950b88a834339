"""A described block's backward pass, for a matrix of cotangents at each of one prompt's `tokens`.

Attention is causal, so tokens before those never need a cotangent, and tokens after them never have one.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.fallback import Failed
from tl_jacobian.core.products import times
from tl_jacobian.host.blocks import AnyTap, Attention, Block, Branch, Heads, Linear, Mixture, Mlp, StreamNorm
from tl_jacobian.host.parts import Affine, Norm
from tl_jacobian.host.taps import BlockCall
from tl_jacobian.jacobian.closed_form.activations import Activations
from tl_jacobian.jacobian.closed_form.assemble import assemble
from tl_jacobian.jacobian.closed_form.heads import TokenHeads, measure_turns
from tl_jacobian.jacobian.closed_form.kernels import tiles
from tl_jacobian.jacobian.closed_form.mlp import value_and_slopes
from tl_jacobian.jacobian.closed_form.reading import map_tensors, read_branch

Cotangents = Float[Tensor, "token row width"]


@dataclass(frozen=True)
class Seen:
    """What a block's taps showed in a pass on one prompt of `length` tokens, on the `device` of its weights."""

    values: Mapping[AnyTap, Any]
    call: BlockCall
    length: int
    tokens: slice
    model_dtype: torch.dtype
    device: torch.device

    @cached_property
    def each(self) -> Activations:
        return Activations.of_every_token(self.values, self.length, self.model_dtype, self.device)

    def weight(self, affine: Affine) -> Float[Tensor, "out in"]:
        return affine.weight().detach().to(self.each.dtype)


def pull_block(block: Block, seen: Seen, cotangents: Cotangents, *, identity: bool = False) -> Cotangents:
    """Carry the cotangents from the block's output to its input, in place. `identity` says that each token's are I."""
    later = cotangents.clone() if block.parallel else cotangents
    for branch in reversed(block.branches):
        if branch.on_sum:
            cotangents.copy_(_LinearisedNorm.of_stream(branch.on_sum, seen).pull(cotangents, seen.tokens))
        if isinstance(branch.core, Mixture):
            _add_mixture(replace(block, branches=(branch,), scale=1.0), branch.core, seen, later, cotangents)
        elif isinstance(branch.core, Mlp):
            untouched = identity and branch is block.branches[-1] and not (branch.on_sum or branch.after)
            _add_mlp(branch, branch.core, seen, later, cotangents, untouched)
        else:
            _add_attention(branch, branch.core, seen, later, cotangents)
    return cotangents if block.scale == 1 else cotangents.mul_(block.scale)


def _slab(like: Tensor) -> int:
    """How many numbers to work on at once. On a CPU they should stay in the cache."""
    return 2**21 if like.is_cpu else 2**26


class _LinearisedNorm:
    """A norm, or none, at each token of `x`. One that is narrower than `x` acts on each head."""

    def __init__(self, norm: Norm | None, x: Float[Tensor, "pos width"] | None) -> None:
        self._norm = norm
        if norm and x is not None:
            self._inverse_rms, self._unit = norm.linearise(x.unflatten(1, (-1, len(norm.gain))))

    @classmethod
    def of_stream(cls, norm: StreamNorm | None, seen: Seen) -> _LinearisedNorm:
        return cls(norm.norm, seen.each.at(norm.input)) if norm else cls(None, None)

    def pull(self, y: Cotangents, tokens: slice) -> Cotangents:
        if not (norm := self._norm):
            return y
        unit = self._unit[tokens, None]
        y = y.unflatten(2, (-1, len(norm.gain))) * (self._inverse_rms[tokens, None] * norm.gain)
        y = y.addcmul_(torch.linalg.vecdot(y, unit)[..., None], unit, value=-1)
        return (y.sub_(y.mean(-1, keepdim=True)) if norm.centres else y).flatten(2)


def _norms(branch: Branch, seen: Seen) -> list[_LinearisedNorm]:
    return [_LinearisedNorm.of_stream(norm, seen) for norm in (branch.before, branch.inner, branch.after)]


def _add_mlp(branch: Branch, mlp: Mlp, seen: Seen, later: Cotangents, total: Cotangents, identity: bool) -> None:
    """With enough rows, it is cheaper to multiply out each token's d x d Jacobian than to go through the neurons."""
    before, inner, after = _norms(branch, seen)
    slopes, out = [branch.gain * slope for slope in _mlp_slopes(mlp, seen)], seen.weight(mlp.out).contiguous()
    reads = [seen.weight(each.map).T.contiguous() for each in mlp.linears]
    (width, n_neurons), n_rows = out.shape, later.shape[1]
    multiply_out = (n_neurons + n_rows) * width < (1 + len(reads)) * n_rows * n_neurons and not branch.inner
    scratch = torch.empty_like(reads[0]) if multiply_out else out.T.contiguous()
    for here in tiles(len(later), 1 if multiply_out else _slab(later) // (n_rows * n_neurons)):
        tokens = slice(seen.tokens.start + here.start, seen.tokens.start + here.stop)
        y = after.pull(later[here], tokens)
        if multiply_out:
            torch.mul(reads[0], slopes[0][tokens], out=scratch)
            for read, slope in zip(reads[1:], slopes[1:]):
                scratch.addcmul_(read, slope[tokens])
            transposed = times(scratch, out)
            pulled = transposed.T[None] if identity else times(y, transposed)
        else:
            neurons = inner.pull(times(y, scratch), tokens)
            parts = [times(neurons * slope[tokens, None], read) for read, slope in zip(reads, slopes)]
            pulled = sum(parts[1:], parts[0])
        total[here] += before.pull(pulled, tokens)


def _mlp_slopes(mlp: Mlp, seen: Seen) -> tuple[Float[Tensor, "pos d_mlp"], ...]:
    """Each neuron's slope by each of the `linears`."""

    def neurons(gate: Tensor, linear: Tensor | float = 1.0) -> Tensor:
        return mlp.activation(gate) * linear * (mlp.multiplier(seen.call)[0].detach() if mlp.multiplier else 1.0)

    return value_and_slopes(neurons, *map(seen.each.output_of, mlp.linears))[1]


def _add_mixture(alone: Block, mixture: Mixture, seen: Seen, later: Cotangents, total: Cotangents) -> None:
    """A mixture takes one token at a time, so the tokens are as the prompts of a block that has it `alone`."""
    reading, _ = read_branch(alone.branches[0], seen.each, seen.each.at(mixture.input), ())
    n_tokens, n_rows, width = later.shape
    multiply_out = 2 * n_rows > width
    for here in tiles(n_tokens, n_tokens // 4 if multiply_out else n_tokens):
        block = assemble(alone, [map_tensors(lambda x: x[seen.tokens][here], reading)])  # noqa: B023
        y = later[here]
        total[here] += (y @ block.dense() if multiply_out else block.pull(y)).sub_(y)


class _Projections:
    """The way back from attention's queries, keys, values and gates to the branch's input, in one product."""

    def __init__(self, attention: Attention, seen: Seen) -> None:
        self._seen = seen
        firsts = [each.latent.down if each.latent else each for each in attention.linears]
        self.reads = torch.cat([seen.weight(each.map) for each in firsts]).T.contiguous()
        self._norms = {
            heads: _LinearisedNorm(heads.norm, seen.each.output_of(heads.linear))
            for heads in (attention.query, attention.key, attention.value)
            if heads
        }

    def pull(self, heads: Heads, y: Float[Tensor, "token row head d_head"]) -> list[Cotangents]:
        """As far as the output of the first map of each of its `linears`."""
        common = []
        if heads.common:
            y, last = y.tensor_split([-len(heads.common.map.bias)], -1)
            common = [last.sum(2)]
        return [self._through_latent(heads.linear, self._norms[heads].pull(y.flatten(2), self._seen.tokens)), *common]

    def _through_latent(self, linear: Linear, y: Cotangents) -> Cotangents:
        if not linear.latent:
            return y
        norm = _LinearisedNorm(linear.latent.norm, self._seen.each.output_of(linear.latent.down))
        return norm.pull(y @ self._seen.weight(linear.map), self._seen.tokens)


def _add_attention(branch: Branch, attention: Attention, seen: Seen, later: Cotangents, total: Cotangents) -> None:
    """With output o_t = Σ_s p_ts v_s and cotangent c_t, the score's is p_ts c_t · (v_s − o_t).

    The query heads that share a key head are treated as one head with more tokens, so nothing is repeated.
    """
    if not (attention.key and attention.value):
        raise Failed("it borrows another block's keys and values")
    before, inner, after = _norms(branch, seen)
    tokens, n_tokens, dtype = seen.tokens, len(later), seen.each.dtype
    live = seen.values[attention.operands].by_head(1)
    queries, keys, pattern, values = (x[0].to(dtype) for x in (live.queries, live.keys, live.pattern, live.values))
    own = [TokenHeads(h, seen.each, x.transpose(0, 1)) for h, x in ((attention.query, queries), (attention.key, keys))]
    query_turn, key_turn = (turn.select(tokens) for turn in measure_turns(attention.rotary, own))
    n_heads, n_kv, d_head = len(queries), own[1].n_own_heads, keys.shape[2]
    keys, values = (x[:: n_heads // n_kv, : tokens.stop].contiguous() for x in (keys, values))
    queries, pattern = (x[:, tokens].reshape(n_kv, -1, x.shape[-1]) for x in (queries, pattern[..., : tokens.stop]))
    sensitivity = pattern * attention.scale
    if attention.softcap:
        sensitivity = sensitivity * (1 - (queries @ keys.mT * (attention.scale / attention.softcap)).tanh().square())
    outputs = pattern @ values
    if attention.gate:
        gate, (slope,) = value_and_slopes(attention.activation, seen.each.output_of(attention.gate)[tokens, None])
        slope = slope * rearrange(outputs, "kv (group token) d -> token 1 (kv group d)", token=n_tokens)
    writes, projections = (branch.gain * seen.weight(attention.out).T).contiguous(), _Projections(attention, seen)

    for rows in tiles(later.shape[1], _slab(later) // (n_tokens * n_heads * max(d_head, tokens.stop))):
        c = inner.pull(times(after.pull(later[:, rows], tokens), writes), tokens)
        c, by_gate = (c * gate, [c * slope]) if attention.gate else (c, [])
        c = rearrange(c, "token row (kv group d) -> kv (group token) row d", kv=n_kv, d=values.shape[2]).contiguous()
        n_rows = c.shape[2]
        scores = (c.flatten(1, 2) @ values.mT).unflatten(1, (-1, n_rows))
        scores.sub_(torch.linalg.vecdot(c, outputs[:, :, None])[..., None]).mul_(sensitivity[:, :, None])
        by_query = (scores.flatten(1, 2) @ keys).view(n_heads, n_tokens, n_rows, d_head).permute(1, 2, 0, 3)
        by_key = (scores.flatten(2).mT @ queries).view(n_kv, n_rows, -1, d_head)[:, :, tokens].permute(2, 1, 0, 3)
        by_value = (pattern[:, :, tokens].mT @ c.flatten(2)).view(n_kv, n_tokens, n_rows, -1).permute(1, 2, 0, 3)
        parts = [
            *projections.pull(attention.query, query_turn.pull(by_query)),
            *projections.pull(attention.key, key_turn.pull(by_key)),
            *projections.pull(attention.value, by_value),
            *by_gate,
        ]
        total[:, rows] += before.pull(times(torch.cat(parts, 2), projections.reads), tokens)
