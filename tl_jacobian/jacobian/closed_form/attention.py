"""Attention's derivative at the token."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.fallback import rounding
from tl_jacobian.host.blocks import Attention, Rotary
from tl_jacobian.host.freezing import Frozen
from tl_jacobian.host.parts import Norm
from tl_jacobian.jacobian.closed_form.activations import Activations

PerHead = Float[Tensor, "prompt head d_head"]
Turns = tuple[Tensor, Tensor, Rotary]


@dataclass(frozen=True)
class AttentionReading:
    """The kernel of each path. A lone token or a frozen pattern has only the value's, and a
    block that borrows its keys only the query's.

    `value_unit` is the direction that a norm of the values removes. An `_axis` is that of a norm across all heads.
    """

    query: Float[Tensor, "prompt head d_head d_head"] | None = None
    key_writes: PerHead | None = None
    key_reads: PerHead | None = None
    value: PerHead | None = None
    value_unit: PerHead | None = None
    query_axis: Float[Tensor, "prompt 1 head*d_head"] | None = None
    key_axis: Float[Tensor, "prompt 1 kv_head*d_head"] | None = None


def read_attention(
    attention: Attention,
    activations: Activations,
    x: Float[Tensor, "prompt d_model"],
    scale: Float[Tensor, "prompt 1"],
    freeze: Collection[Frozen],
) -> tuple[AttentionReading, Float[Tensor, "prompt d_model"]]:
    """The kernels, times `scale`, and the output for the input `x`.

    With output o = Σ p_j v_j, the change is  Σ p_j (v_j − o) d(score_j) + p_t dv_t.
    """
    token = activations.token
    pattern = token(activations.at(attention.pattern).transpose(1, 2))
    n_prompts, n_heads, n_keys = pattern.shape
    raw_query, *_ = [activations.output_of(linear, x) for linear in attention.linears]
    raw_query = raw_query.view(n_prompts, 1, n_heads, -1)
    turns = None
    if attention.rotary:
        cos, sin = (t.to(pattern).expand(n_prompts, -1, -1) for t in attention.rotary.tables(activations.call))
        turns = (cos, sin, attention.rotary)

    def heads(raw: Tensor, norm: Norm | None = None, turns: Turns | None = None) -> _Heads:
        found = _Heads(raw.reshape(*raw.shape[:2], -1, raw_query.shape[-1]), norm, turns, activations, n_heads)
        if "norms" in freeze:
            found.unit = found.axis = None
        return found

    query = heads(raw_query, attention.query_norm, turns)
    if attention.shared:
        key, value = (heads(shared.detach().transpose(1, 2)) for shared in attention.shared(activations.call))
    else:
        assert attention.key
        assert attention.value
        key = heads(activations.at(attention.key.output), attention.key_norm, turns)
        value = heads(activations.at(attention.value.output), attention.value_norm)
    keys, values = key.all.transpose(1, 2), value.all.transpose(1, 2)

    weights = pattern * scale[..., None]
    own_value = None
    if not attention.shared:
        own_value = token(weights.transpose(1, 2))[..., None] * (
            torch.ones_like(value.token) if value.gain is None else value.gain
        )
        if n_keys == 1:  # A lone token attends to itself whatever its score.
            activations.expect("the attention pattern", torch.ones_like(pattern), pattern)
            return AttentionReading(value=own_value, value_unit=value.unit), attention.out(value.token.flatten(1))

    scores = (keys @ query.token[..., None])[..., 0] * attention.scale
    sensitivity = weights * attention.scale
    if attention.softcap:
        squashed = torch.tanh(scores / attention.softcap)
        scores, sensitivity = attention.softcap * squashed, sensitivity * (1 - squashed.square())
    size = attention.scale * (query.token * key.token).abs().sum(-1)
    _guard_pattern(pattern, scores, size, activations)
    output = attention.out((pattern[:, :, None] @ values).flatten(1))
    if "patterns" in freeze:
        if not attention.shared:
            return AttentionReading(value=own_value, value_unit=value.unit), output
        sensitivity = torch.zeros_like(sensitivity)
    if not attention.softcap:
        # The pulls below sum to zero, so the keys' mean drops out. In Pythia it is large enough to drown the rest.
        keys = keys - pattern[:, :, None] @ keys
    pulls = values - value.token[:, :, None]  # So that v_t − o keeps its digits when p_t is close to 1.
    pulls = pulls.sub_(pattern[:, :, None] @ pulls).mul_(sensitivity[..., None])
    reading = AttentionReading(
        query=query.pull(pulls.mT @ keys),
        key_writes=None if attention.shared else token(pulls.transpose(1, 2)),
        key_reads=None if attention.shared else key.pull(query.token[:, :, None])[:, :, 0],
        value=own_value,
        value_unit=value.unit,
        query_axis=query.axis,
        key_axis=key.axis,
    )
    return reading, output


def _guard_pattern(
    pattern: Float[Tensor, "prompt head pos"],
    scores: Float[Tensor, "prompt head pos"],
    size: Float[Tensor, "prompt head"],
    activations: Activations,
) -> None:
    """The scores must give the live pattern, on the keys that it sees. They round with the `size` of their terms."""
    described = scores.masked_fill(pattern == 0, -torch.inf).softmax(-1)
    size = size + (pattern * scores.abs()).sum(-1)
    # A half-precision model rounds its scores once or twice. A float32 one rounds them as often as we do.
    noise = (4 if activations.model_dtype == activations.dtype else 1) * rounding(activations.model_dtype) * size
    activations.expect("the attention pattern", described, pattern, noise)


class _Heads:
    """Queries, keys or values after their norm and rotation, and the derivative of those two steps.

    The derivative at the token is R·diag(gain)(I − uuᵀ)C. If the norm spans all heads, uuᵀ mixes them, so
    it is left out of `pull` and offered as `axis`, to become one rank-one term of the whole branch.
    """

    def __init__(
        self,
        raw: Float[Tensor, "prompt pos kv_head d_head"],
        norm: Norm | None,
        turns: Turns | None,
        activations: Activations,
        n_heads: int,
    ) -> None:
        def per_head(x: Tensor) -> Tensor:
            return x if x.shape[-2] == n_heads else x.repeat_interleave(n_heads // x.shape[-2], -2)

        x = raw.to(activations.dtype)
        self.gain = self.unit = self.axis = self.turns = None
        self.centres = bool(norm and norm.centres)
        if norm:
            width = len(norm.gain)
            inverse_rms, unit = norm.linearise(x.flatten(2).unflatten(2, (-1, width)))
            self.gain = per_head((activations.token(inverse_rms) * norm.gain).view(len(x), *x.shape[2:]))
            if width == x.shape[-1]:
                self.unit = per_head(activations.token(unit))
            else:
                self.axis = activations.token(unit)
            x = norm.output(unit).view(x.shape)
        if turns:
            cos, sin, rotary = turns
            self.turns = (activations.token(cos)[:, None, None], activations.token(sin)[:, None, None], rotary)
            cos, sin = (cos, sin) if x.shape[1] > 1 else (self.turns[0][:, 0], self.turns[1][:, 0])
            x = rotate(x, cos[:, :, None], sin[:, :, None], rotary)
        # Stored with heads before positions, so that the products that follow need no copy.
        by_head = x.transpose(1, 2)[:, :, None].expand(-1, -1, n_heads // x.shape[2], -1, -1)
        self.all = by_head.contiguous().flatten(1, 2).transpose(1, 2)
        self.token = activations.token(self.all)

    def pull(self, y: Float[Tensor, "prompt head row d_head"]) -> Float[Tensor, "prompt head row d_head"]:
        """yᵀ times the derivative."""
        if self.turns:
            cos, sin, rotary = self.turns
            # All heads turn alike, and one product with the rotation's matrix is faster than turning each row.
            identity = torch.eye(y.shape[-1], dtype=y.dtype, device=y.device)
            matrix = rotate(identity.expand(len(y), 1, -1, -1), cos, -sin, rotary)
            y = (y.flatten(1, 2) @ matrix[:, 0]).view(y.shape)
        if self.gain is not None:
            y = y * self.gain[:, :, None]
        if self.unit is not None:
            y = y - (y @ self.unit[..., None]) * self.unit[:, :, None]
        return y - y.mean(-1, keepdim=True) if self.centres else y


def rotate(x: Tensor, cos: Tensor, sin: Tensor, rotary: Rotary) -> Tensor:
    turning, still = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    if rotary.adjacent_pairs:
        quarter_turn = torch.stack([-turning[..., 1::2], turning[..., ::2]], -1).flatten(-2)
    else:
        first, second = turning.chunk(2, -1)
        quarter_turn = torch.cat([-second, first], -1)
    turned = torch.addcmul(turning * cos, quarter_turn, sin)
    return torch.cat([turned, still], -1) if still.shape[-1] else turned
