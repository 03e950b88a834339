"""From one forward pass's activations to the small per-prompt factors of a branch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.host.blocks import Attention, BlockCall, Branch, Mlp, Norm, Rotary
from tl_jacobian.host.hooks import Tap

# A branch's factors by name, each with the prompt as its first axis. `closed_form.assemble` reads them.
Reading = dict[str, Tensor]


@dataclass(frozen=True)
class Activations:
    """What one block's taps saw, and the column of the token of interest in each row."""

    seen: Mapping[Tap, Tensor]
    call: BlockCall
    columns: Int[Tensor, " prompt"]
    dtype: torch.dtype

    def token(self, x: Float[Tensor, "prompt pos ..."]) -> Float[Tensor, "prompt ..."]:
        """The token's own entry. A tensor with one position has been cut down to it already."""
        if x.shape[1] == 1:
            return x[:, 0].to(self.dtype, copy=True)
        return x[torch.arange(len(x), device=x.device), self.columns.to(x.device)].to(self.dtype)


def read_branch(branch: Branch, activations: Activations) -> Reading:
    reading: Reading = {}
    scale = torch.ones(1, 1, dtype=activations.dtype, device=activations.seen[branch.taps()[0]].device)
    for name, norm in (("before", branch.before), ("after", branch.after)):
        if norm:
            inverse_rms, reading[name] = _linearise(norm, activations.token(activations.seen[norm.input]))
            scale = scale * inverse_rms
    if isinstance(branch.core, Mlp):
        return reading | _read_mlp(branch.core, activations, scale)
    return reading | _read_attention(branch.core, activations, scale)


def _linearise(norm: Norm, x: Float[Tensor, "... width"]) -> tuple[Tensor, Tensor]:
    """s and u, where the norm's derivative is s·diag(gain)(I − uuᵀ)C, and C centres if the norm does."""
    if norm.centres:
        x = x - x.mean(-1, keepdim=True)
    inverse_rms = (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    return inverse_rms, x * (inverse_rms * x.shape[-1] ** -0.5)


def _read_mlp(mlp: Mlp, activations: Activations, scale: Float[Tensor, "prompt 1"]) -> Reading:
    with torch.enable_grad():
        gate = activations.token(activations.seen[mlp.gate.output]).requires_grad_()
        active = mlp.activation(gate.clone())
        (slope,) = torch.autograd.grad(active.sum(), gate)
    if mlp.factor:
        scale = scale * activations.token(mlp.factor(activations.call))
    if mlp.linear is None:
        return {"gate": (scale * slope)[:, None]}
    linear = activations.token(activations.seen[mlp.linear.output])
    return {"gate": (scale * slope * linear)[:, None], "linear": (scale * active.detach())[:, None]}


class _Heads:
    """Queries, keys or values after their norm and rotation, and the derivative of those two steps.

    The derivative at the token is R·diag(gain)(I − uuᵀ). If the norm spans all heads, uuᵀ mixes them, so
    it is left out of `pull` and offered as `axis`, to become one rank-one term of the whole branch.
    """

    def __init__(
        self,
        raw: Float[Tensor, "prompt pos kv_head d_head"],
        norm: Norm | None,
        turns: tuple[Tensor, Tensor, Rotary] | None,
        activations: Activations,
        n_heads: int,
    ) -> None:
        def per_head(x: Tensor) -> Tensor:
            return x if x.shape[-2] == n_heads else x.repeat_interleave(n_heads // x.shape[-2], -2)

        x = raw.to(activations.dtype)
        self.gain = self.unit = self.axis = self.turns = None
        if norm:
            width = x.shape[-1] if norm.gain is None else len(norm.gain)
            gain = x.new_ones(width) if norm.gain is None else norm.gain
            inverse_rms, unit = _linearise(norm, x.flatten(2).unflatten(2, (-1, width)))
            self.gain = per_head((activations.token(inverse_rms) * gain).view(len(x), *x.shape[2:]))
            if width == x.shape[-1]:
                self.unit = per_head(activations.token(unit))
            else:
                self.axis = activations.token(unit)
            x = (unit * (gain * width**0.5)).view(x.shape)
        if turns:
            cos, sin, rotary = turns
            self.turns = (
                activations.token(cos)[:, None, None],
                activations.token(sin)[:, None, None],
                rotary,
            )
            cos, sin = (cos, sin) if x.shape[1] > 1 else (self.turns[0][:, 0], self.turns[1][:, 0])
            x = _rotate(x, cos[:, :, None], sin[:, :, None], rotary)
        self.all = per_head(x)
        self.token = activations.token(self.all)

    def pull(self, y: Float[Tensor, "prompt head row d_head"]) -> Float[Tensor, "prompt head row d_head"]:
        """yᵀ times the derivative."""
        if self.turns:
            cos, sin, rotary = self.turns
            y = _rotate(y, cos, -sin, rotary)
        if self.gain is not None:
            y = y * self.gain[:, :, None]
        if self.unit is not None:
            y = y - (y @ self.unit[..., None]) * self.unit[:, :, None]
        return y


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, rotary: Rotary) -> Tensor:
    turning, still = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    if rotary.adjacent_pairs:
        quarter_turn = torch.stack([-turning[..., 1::2], turning[..., ::2]], -1).flatten(-2)
    else:
        first, second = turning.chunk(2, -1)
        quarter_turn = torch.cat([-second, first], -1)
    turned = torch.addcmul(turning * cos, quarter_turn, sin)
    return torch.cat([turned, still], -1) if still.shape[-1] else turned


def _read_attention(attention: Attention, activations: Activations, scale: Float[Tensor, "prompt 1"]) -> Reading:
    """With output o = Σ p_j v_j, the change is  Σ p_j (v_j − o) d(score_j) + p_t dv_t."""
    seen, token = activations.seen, activations.token
    pattern = token(seen[attention.pattern].transpose(1, 2))
    n_prompts, n_heads, n_keys = pattern.shape
    raw_query = token(seen[attention.query.output]).view(n_prompts, 1, n_heads, -1)
    turns = None
    if attention.rotary:
        cos, sin = (t.to(pattern).expand(n_prompts, -1, -1) for t in attention.rotary.tables(activations.call))
        turns = (cos, sin, attention.rotary)

    def heads(raw: Tensor, norm: Norm | None = None, turns: tuple[Tensor, Tensor, Rotary] | None = None) -> _Heads:
        return _Heads(raw.reshape(*raw.shape[:2], -1, raw_query.shape[-1]), norm, turns, activations, n_heads)

    query = heads(raw_query, attention.query_norm, turns)
    if attention.shared:
        key, value = (heads(x.detach().transpose(1, 2)) for x in attention.shared(activations.call))
    else:
        assert attention.key
        assert attention.value
        key = heads(seen[attention.key.output], attention.key_norm, turns)
        value = heads(seen[attention.value.output], attention.value_norm)
    keys, values = key.all.transpose(1, 2), value.all.transpose(1, 2)

    reading: Reading = {}
    weights = pattern * scale[..., None]
    if not attention.shared:
        own_weight = token(weights.transpose(1, 2))[..., None]
        reading["value"] = own_weight * (torch.ones_like(value.token) if value.gain is None else value.gain)
        if value.unit is not None:
            reading["value_unit"] = value.unit
        if n_keys == 1:  # A lone token attends to itself whatever its score.
            return reading

    sensitivity = weights * attention.scale
    if attention.softcap:
        scores = (keys @ query.token[..., None])[..., 0] * attention.scale
        sensitivity = sensitivity * (1 - torch.tanh(scores / attention.softcap).square())
    else:
        # The pulls below sum to zero, so the keys' mean drops out. In Pythia it is large enough to drown the rest.
        keys = keys - pattern[:, :, None] @ keys
    pulls = values - value.token[:, :, None]  # So that v_t − o keeps its digits when p_t is close to 1.
    pulls = pulls.sub_(pattern[:, :, None] @ pulls).mul_(sensitivity[..., None])
    reading["query"] = query.pull(pulls.mT @ keys)
    if not attention.shared:
        reading["key_writes"] = token(pulls.transpose(1, 2))
        reading["key_reads"] = key.pull(query.token[:, :, None])[:, :, 0]
    axes = {"query_axis": query.axis, "key_axis": key.axis}
    return reading | {name: axis for name, axis in axes.items() if axis is not None}
