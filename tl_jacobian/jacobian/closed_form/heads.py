"""From the linear maps' outputs to the queries, keys and values that attention uses, and the way back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.host.blocks import Heads, Rotary
from tl_jacobian.jacobian.closed_form.activations import Activations

PerHead = Float[Tensor, "prompt head d_head"]
Rotations = Float[Tensor, "prompt d_head d_head"]


class TokenHeads:
    """A token's queries, keys or values: `normed` by the description, and `live` as attention used them.

    The norm's derivative is diag(gain)(I − uuᵀ)C. If the norm spans all heads, uuᵀ mixes them, so it is left out of
    `pull` and offered as `axis`, to become one rank-one term of the whole branch.
    """

    def __init__(self, heads: Heads, activations: Activations, live: PerHead, *, frozen: bool = False) -> None:
        def per_head(x: Tensor) -> Tensor:
            return x if x.shape[1] == live.shape[1] else x.repeat_interleave(live.shape[1] // x.shape[1], 1)

        x, norm = activations.output_of(heads.linear), heads.norm
        if heads.common:
            common = activations.output_of(heads.common)[:, None].expand(-1, live.shape[1], -1)
            x = torch.cat([x.unflatten(1, (live.shape[1], -1)), common], -1)
        x = x.reshape(len(x), -1, live.shape[2])
        self.heads, self.live, self.n_own_heads = heads, live, x.shape[1]
        self.gain = self.unit = self.axis = None
        if norm:
            inverse_rms, unit = norm.linearise(x.view(len(x), -1, len(norm.gain)))
            self.gain = per_head((inverse_rms * norm.gain).view(x.shape))
            if not frozen:
                self.unit, self.axis = (per_head(unit), None) if unit.shape == x.shape else (None, unit)
            x = norm.output(unit).view(x.shape)
        self.normed = per_head(x)

    def pull(self, y: Float[Tensor, "prompt head row d_head"]) -> Float[Tensor, "prompt head row d_head"]:
        """yᵀ times the norm's derivative."""
        if self.gain is not None:
            y = y * self.gain[:, :, None]
        if self.unit is not None:
            y = y - (y @ self.unit[..., None]) * self.unit[:, :, None]
        return y - y.mean(-1, keepdim=True) if self.heads.norm and self.heads.norm.centres else y


@dataclass(frozen=True)
class Turn:
    """The linear step from normed queries or keys to the live ones: a rotation for each token, and a fixed gain."""

    rotations: Rotations | None
    gain: Float[Tensor, " #d_head"] | float

    def select(self, prompts: slice) -> Turn:
        return self if self.rotations is None else Turn(self.rotations[prompts], self.gain)

    def push(self, x: PerHead) -> PerHead:
        return self.gain * (x if self.rotations is None else x @ self.rotations.mT)

    def pull(self, y: Float[Tensor, "prompt ... d_head"]) -> Float[Tensor, "prompt ... d_head"]:
        if self.rotations is None:
            return y if isinstance(self.gain, float) and self.gain == 1 else y * self.gain
        return (y.flatten(1, -2) @ (self.rotations.mT * self.gain).mT).view(y.shape)


def measure_turns(rotary: Rotary | None, parts: Sequence[TokenHeads]) -> list[Turn]:
    """The turn of each part, which all rotate alike."""
    rotations = None
    if rotary:
        before = torch.cat([part.normed for part in parts], 1)
        rotations = fit_rotations(rotary, before, torch.cat([part.live / part.heads.gain for part in parts], 1))
    return [Turn(rotations, part.heads.gain) for part in parts]


def fit_rotations(rotary: Rotary, before: PerHead, after: PerHead) -> Rotations:
    """Each pair of coordinates is a complex number, which all heads multiply by one factor. That is found by division.

    So no table of angles is needed. A pair that is zero in every head gives NaN, which no guard accepts.
    """
    (x, y), (u, v) = before[..., rotary.source].unbind(-2), after[..., rotary.target].unbind(-2)
    size = (x * x + y * y).sum(1)
    cos, sin = (x * u + y * v).sum(1) / size, (x * v - y * u).sum(1) / size
    rotations = before.new_zeros(len(before), before.shape[2], before.shape[2])
    entries = torch.stack([cos, -sin, sin, cos], 1).unflatten(1, (2, 2))
    rotations[:, rotary.target[:, None], rotary.source[None]] = entries
    return rotations
