"""A described block's backward pass, for a matrix of cotangents at each of one prompt's `tokens`.

Attention is causal, so tokens before those never need a cotangent, and tokens after them never have one.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.fallback import Failed
from tl_jacobian.core.products import times
from tl_jacobian.host.blocks import Attention, Block, Branch, Mlp, StreamNorm
from tl_jacobian.host.parts import Affine, Norm
from tl_jacobian.host.taps import BlockCall, Tap
from tl_jacobian.jacobian.closed_form.attention import Turns, rotate
from tl_jacobian.jacobian.closed_form.kernels import tiles

Cotangents = Float[Tensor, "token row width"]


@dataclass(frozen=True)
class Seen:
    """What a block's taps showed in a pass on one prompt of `length` tokens."""

    values: Mapping[Tap, Tensor]
    call: BlockCall
    length: int
    tokens: slice
    dtype: torch.dtype

    def at(self, tap: Tap) -> Float[Tensor, "pos width"]:
        return self.values[tap].reshape(self.length, -1).to(self.dtype)

    def weight(self, affine: Affine) -> Float[Tensor, "out in"]:
        return affine.weight().detach().to(self.dtype)


def pull_block(block: Block, seen: Seen, cotangents: Cotangents, *, identity: bool = False) -> Cotangents:
    """Carry the cotangents from the block's output to its input, in place. `identity` says that each token's are I."""
    later = cotangents.clone() if block.parallel else cotangents
    for branch in reversed(block.branches):
        if isinstance(branch.core, Mlp):
            _add_mlp(branch, branch.core, seen, later, cotangents, identity and branch is block.branches[-1])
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
        return cls(norm.norm, seen.at(norm.input)) if norm else cls(None, None)

    def output(self, x: Float[Tensor, "pos width"]) -> Float[Tensor, "pos width"]:
        return self._norm.output(self._unit).flatten(1) if self._norm else x

    def pull(self, y: Cotangents, tokens: slice) -> Cotangents:
        if not (norm := self._norm):
            return y
        unit = self._unit[tokens, None]
        y = y.unflatten(2, (-1, len(norm.gain))) * (self._inverse_rms[tokens, None] * norm.gain)
        y = y.addcmul_(torch.linalg.vecdot(y, unit)[..., None], unit, value=-1)
        return (y.sub_(y.mean(-1, keepdim=True)) if norm.centres else y).flatten(2)


def _add_mlp(branch: Branch, mlp: Mlp, seen: Seen, later: Cotangents, total: Cotangents, identity: bool) -> None:
    """With enough rows, it is cheaper to multiply out each token's d x d Jacobian than to go through the neurons."""
    before, after = (_LinearisedNorm.of_stream(norm, seen) for norm in (branch.before, branch.after))
    slopes, out = _mlp_slopes(mlp, seen), seen.weight(mlp.out).contiguous()
    reads = [seen.weight(each.map).T.contiguous() for each in mlp.linears]
    (width, n_neurons), n_rows = out.shape, later.shape[1]
    multiply_out = (n_neurons + n_rows) * width < (1 + len(reads)) * n_rows * n_neurons
    scratch = torch.empty_like(reads[0]) if multiply_out else out.T.contiguous()
    for here in tiles(len(later), 1 if multiply_out else _slab(later) // (n_rows * n_neurons)):
        tokens = slice(seen.tokens.start + here.start, seen.tokens.start + here.stop)
        y = after.pull(later[here], tokens)
        if multiply_out:
            torch.mul(reads[0], slopes[0][tokens], out=scratch)
            for read, slope in zip(reads[1:], slopes[1:]):
                scratch.addcmul_(read, slope[tokens])
            transposed = times(scratch, out)
            pulled = transposed.T[None] if identity and not branch.after else times(y, transposed)
        else:
            neurons = times(y, scratch)
            parts = [times(neurons * slope[tokens, None], read) for read, slope in zip(reads, slopes)]
            pulled = sum(parts[1:], parts[0])
        total[here] += before.pull(pulled, tokens)


def _mlp_slopes(mlp: Mlp, seen: Seen) -> list[Float[Tensor, "pos d_mlp"]]:
    """Each neuron's slope by each of the `linears`."""
    inputs = [seen.at(each.output).clone().requires_grad_() for each in mlp.linears]
    with torch.enable_grad():
        neurons = mlp.activation(inputs[0].clone())
        if mlp.linear:
            neurons = neurons * inputs[1]
        if mlp.multiplier:
            neurons = neurons * mlp.multiplier(seen.call)[0].detach()
        return list(torch.autograd.grad(neurons.sum(), inputs))


class _Heads:
    """Queries, keys or values after their norm and rotation, and the way back through those."""

    def __init__(self, raw: Float[Tensor, "pos width"], norm: Norm | None, d_head: int, turns: Turns | None) -> None:
        self._norm, self._turns = _LinearisedNorm(norm, raw), turns
        x = self._norm.output(raw).unflatten(1, (-1, d_head))
        if turns:
            cos, sin, rotary = turns
            x = rotate(x, cos[:, None], sin[:, None], rotary)
        self.all: Float[Tensor, "head pos d_head"] = x.transpose(0, 1).contiguous()

    def pull(self, y: Float[Tensor, "token row head d_head"], tokens: slice) -> Cotangents:
        if self._turns:
            cos, sin, rotary = self._turns
            y = rotate(y, cos[tokens, None, None], -sin[tokens, None, None], rotary)
        return self._norm.pull(y.flatten(2), tokens)


def _add_attention(branch: Branch, attention: Attention, seen: Seen, later: Cotangents, total: Cotangents) -> None:
    """With output o_t = Σ_s p_ts v_s and cotangent c_t, the score's is p_ts c_t · (v_s − o_t).

    The query heads that share a key head are treated as one head with more tokens, so nothing is repeated.
    """
    if not (attention.key and attention.value):
        raise Failed("it borrows another block's keys and values")
    before, after = (_LinearisedNorm.of_stream(norm, seen) for norm in (branch.before, branch.after))
    tokens, n_tokens = seen.tokens, len(later)
    pattern = seen.values[attention.pattern][0, :, tokens, : tokens.stop].to(seen.dtype)
    raw_query, turns = seen.at(attention.query.output), None
    n_heads, d_head = len(pattern), raw_query.shape[1] // len(pattern)
    if attention.rotary:
        cos, sin = (table[0].to(pattern) for table in attention.rotary.tables(seen.call))
        turns = cos, sin, attention.rotary
    query = _Heads(raw_query, attention.query_norm, d_head, turns)
    key = _Heads(seen.at(attention.key.output), attention.key_norm, d_head, turns)
    value = _Heads(seen.at(attention.value.output), attention.value_norm, d_head, None)
    keys, values, n_kv = key.all[:, : tokens.stop], value.all[:, : tokens.stop], len(key.all)
    queries, pattern = (x.reshape(n_kv, -1, x.shape[-1]) for x in (query.all[:, tokens], pattern))
    sensitivity = pattern * attention.scale
    if attention.softcap:
        sensitivity = sensitivity * (1 - (queries @ keys.mT * (attention.scale / attention.softcap)).tanh().square())
    outputs = pattern @ values
    writes = seen.weight(attention.out).T.contiguous()
    reads = torch.cat([seen.weight(each.map) for each in attention.linears]).T.contiguous()

    for rows in tiles(later.shape[1], _slab(later) // (n_tokens * n_heads * max(d_head, tokens.stop))):
        c = times(after.pull(later[:, rows], tokens), writes)
        c = rearrange(c, "token row (kv group d) -> kv (group token) row d", kv=n_kv, d=d_head).contiguous()
        n_rows = c.shape[2]
        scores = (c.flatten(1, 2) @ values.mT).unflatten(1, (-1, n_rows))
        scores.sub_(torch.linalg.vecdot(c, outputs[:, :, None])[..., None]).mul_(sensitivity[:, :, None])
        by_query = (scores.flatten(1, 2) @ keys).view(n_heads, n_tokens, n_rows, d_head).permute(1, 2, 0, 3)
        by_key = (scores.flatten(2).mT @ queries).view(n_kv, n_rows, -1, d_head)[:, :, tokens].permute(2, 1, 0, 3)
        by_value = (pattern[:, :, tokens].mT @ c.flatten(2)).view(n_kv, n_tokens, n_rows, d_head).permute(1, 2, 0, 3)
        parts = [query.pull(by_query, tokens), key.pull(by_key, tokens), value.pull(by_value, tokens)]
        total[:, rows] += before.pull(times(torch.cat(parts, 2), reads), tokens)
