"""Attention's derivative at the token."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.fallback import rounding
from tl_jacobian.host.blocks import Attention, Heads, Linear
from tl_jacobian.host.freezing import Frozen
from tl_jacobian.jacobian.closed_form.activations import Activations
from tl_jacobian.jacobian.closed_form.heads import PerHead, TokenHeads, measure_turns
from tl_jacobian.jacobian.closed_form.kernels import Dense, Diagonal, Kernel, Outer, scaled
from tl_jacobian.jacobian.closed_form.mlp import value_and_slopes

PerKey = Float[Tensor, "prompt head pos"]

# A mismatch that says nothing against the description. An untrained model's padding token has it.
NO_ANGLE = "the rotation of a token whose queries and keys are zero"


@dataclass(frozen=True)
class PathReading:
    """`axis` is the direction that a norm across all heads removes, and `latent` the one that a latent's norm does."""

    kernel: Kernel
    axis: Float[Tensor, "prompt 1 kv_head*d_head"] | None = None
    latent: Float[Tensor, "prompt rank"] | None = None


@dataclass(frozen=True)
class AttentionReading:
    """The paths from the token to the heads' outputs. `value_norm` is what a norm of the values takes away.

    A lone token or a frozen pattern has none through the scores, and a block that borrows its keys only the query's.
    """

    query: PathReading | None = None
    key: PathReading | None = None
    common_key: PathReading | None = None
    value: PathReading | None = None
    value_norm: PathReading | None = None
    gate: PathReading | None = None

    def paths(self, attention: Attention) -> list[tuple[Linear, PathReading]]:
        """Each path that there is, with the map that it starts from."""
        key, common = (attention.key.linear, attention.key.common) if attention.key else (None, None)
        value = attention.value.linear if attention.value else None
        linears = attention.query.linear, key, common, value, value, attention.gate
        return [(linear, path) for linear, path in zip(linears, vars(self).values()) if linear and path]


def read_attention(
    attention: Attention, activations: Activations, scale: Float[Tensor, "prompt 1"], freeze: Collection[Frozen]
) -> tuple[AttentionReading, Float[Tensor, "prompt head*d_value"]]:
    """The kernels, times `scale`, and the heads' outputs.

    With output o = Σ p_j v_j, the change is  Σ p_j (v_j − o) d(score_j) + p_t dv_t.
    """
    frozen, live = "norms" in freeze, activations.seen[attention.operands].by_head(len(scale))

    def token(x: Float[Tensor, "prompt head pos ..."]) -> Float[Tensor, "prompt head ..."]:
        return activations.token(x.transpose(1, 2))

    def own(heads: Heads, x: Float[Tensor, "prompt head pos d_head"]) -> TokenHeads:
        return TokenHeads(heads, activations, token(x), frozen=frozen)

    def path(linear: Linear, kernel: Kernel, axis: Tensor | None = None) -> PathReading:
        if not linear.latent:
            return PathReading(kernel, axis)
        inverse_rms, unit = linear.latent.norm.linearise(activations.output_of(linear.latent.down))
        return PathReading(scaled(kernel, inverse_rms), axis, None if frozen else unit)

    pattern, values = token(live.pattern), live.values.to(activations.dtype).contiguous()
    output = (pattern[:, :, None] @ values)[:, :, 0]
    reading, gains = AttentionReading(), scale[..., None].expand_as(output)
    if attention.gate:
        gate, (slope,) = value_and_slopes(attention.activation, activations.output_of(attention.gate).view_as(output))
        reading = AttentionReading(gate=PathReading(Diagonal(gains * slope * output)))
        gains, output = gains * gate, output * gate
    if attention.value:
        value = own(attention.value, values)
        activations.expect("the values", value.normed, value.live)
        weights = token(pattern)[..., None] * (gains if value.gain is None else gains * value.gain)
        reading = replace(reading, value=path(attention.value.linear, Diagonal(weights)))
        if value.unit is not None:
            reading = replace(reading, value_norm=PathReading(Outer(-weights * value.unit, value.unit)))
        if pattern.shape[2] == 1 and attention.sinks is None:  # A lone token attends to itself whatever its score.
            activations.expect("the attention pattern", torch.ones_like(pattern), pattern)
            return reading, output.flatten(1)

    keys = live.keys.to(activations.dtype).contiguous()
    query, key = own(attention.query, live.queries), attention.key and own(attention.key, keys)
    parts = [query, key] if key else [query]
    turns = measure_turns(attention.rotary, parts)
    if turns[0].rotations is not None and turns[0].rotations.isnan().any():
        activations.mismatches.insert(0, NO_ANGLE)
    for part, turn in zip(parts, turns):
        activations.expect("the queries and keys", turn.push(part.normed), part.live)
    sensitivity, sunk = _read_scores(attention, activations, query.live, keys, pattern)
    if "patterns" in freeze:
        if attention.value:
            return reading, output.flatten(1)
        sensitivity = torch.zeros_like(sensitivity)
    if not attention.softcap and sunk is None:
        # The pulls below sum to zero, so the keys' mean drops out. In Pythia it is large enough to drown the rest.
        keys = keys - pattern[:, :, None] @ keys
    own_value = token(values)[:, :, None]
    pulls = values - own_value  # So that v_t − o keeps its digits when p_t is close to 1.
    mean = pattern[:, :, None] @ pulls
    pulls = pulls.sub_(mean if sunk is None else mean - sunk[..., None] * own_value).mul_(sensitivity[..., None])
    by_query = query.pull(turns[0].pull((pulls.mT @ keys).mul_(gains[..., None])))
    reading = replace(reading, query=path(attention.query.linear, Dense(by_query), query.axis))
    if key:
        writes, reads = gains * token(pulls), key.pull(turns[1].pull(query.live[:, :, None]))[:, :, 0]
        if common := key.heads.common:
            reads, last = reads.tensor_split([-len(common.map.bias)], -1)
            reading = replace(reading, common_key=PathReading(Outer(writes, last)))
        reading = replace(reading, key=path(key.heads.linear, Outer(writes, reads), key.axis))
    return reading, output.flatten(1)


def _read_scores(
    attention: Attention,
    activations: Activations,
    query: PerHead,
    keys: Float[Tensor, "prompt head pos d_head"],
    pattern: PerKey,
) -> tuple[PerKey, Float[Tensor, "prompt head 1"] | None]:
    """p_j times the slope of score j by q · k_j, and the weight of each head's sink.

    The scores must give the live pattern, on the keys that it sees. They round with the size of their terms.
    """
    scores, sensitivity = (keys @ query[..., None])[..., 0] * attention.scale, pattern * attention.scale
    size = attention.scale * (query * activations.token(keys.transpose(1, 2))).abs().sum(-1)
    if attention.softcap:
        squashed = torch.tanh(scores / attention.softcap)
        scores, sensitivity = attention.softcap * squashed, sensitivity * (1 - squashed.square())
    size = size + (pattern * scores.abs()).sum(-1)
    n_keys = scores.shape[2]
    if attention.slopes is not None:
        scores = scores + attention.slopes[:, None] * torch.arange(n_keys, device=scores.device)
        size = size + attention.slopes.abs() * n_keys
    scores = scores.masked_fill(pattern == 0, -torch.inf)
    if attention.sinks is not None:
        scores = torch.cat([scores, attention.sinks.to(scores)[:, None].expand(len(scores), -1, 1)], -1)
    described = scores.softmax(-1)
    # A half-precision model rounds its scores once or twice. A float32 one rounds them as often as we do.
    noise = (4 if activations.model_dtype == activations.dtype else 1) * rounding(activations.model_dtype) * size
    activations.expect("the attention pattern", described[..., :n_keys], pattern, noise)
    return sensitivity, None if attention.sinks is None else described[..., n_keys:]
