"""From the final stream to the centred logits."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.devices import widened
from tl_jacobian.host.model import Host
from tl_jacobian.host.readout import Readout, gram_root
from tl_jacobian.jacobian.operator import Operator, Rows, Vectors

TOKENS_AT_ONCE = 4096


class Head:
    """The model's final norm and unembedding. Where their formula does not hold, use autograd through them."""

    def __init__(self, host: Host, *, frozen_norm: bool) -> None:
        self.readout, self._frozen_norm = Readout(host), frozen_norm
        self.has_formula = self.readout.reads_streams
        self.is_linear = self.has_formula and not self.readout.softcap
        self.d_out = self.readout.trial.logits.shape[-1]

    def operators(self, stream: Float[Tensor, "prompt d_model"]) -> tuple[FinalNorm, Unembedding]:
        stream, norm = self.readout.beside_weights(stream), self.readout.norm
        states = self.readout.beside_weights(self.readout.normalise(stream))
        if norm is None:
            return FinalNorm(torch.ones_like(stream), None, False), Unembedding(self, states)
        inverse_rms, unit = norm.linearise(stream.to(norm.gain))
        return FinalNorm(inverse_rms * norm.gain, None if self._frozen_norm else unit, norm.centres), Unembedding(
            self, states
        )

    def expand(self, matrix: Float[Tensor, "d_model d_in"]) -> Float[Tensor, "vocab d_in"]:
        """The centred unembedding times `matrix`."""
        beside = widened(matrix, self.readout.bias.device)
        return torch.cat([(widened(rows[:, :-1]) @ beside).to(matrix) for rows in self.readout.centred_blocks()])

    @cached_property
    def root(self) -> Float[Tensor, "d_model d_model"]:
        """R with RᵀR = WᵀW, for the centred unembedding W. So RM has the singular values of WM."""
        return gram_root(self.readout.centred_gram()[:-1, :-1])


@dataclass(frozen=True)
class FinalNorm(Operator):
    """diag(gain)(I − unit·unitᵀ)C."""

    gain: Float[Tensor, "prompt d_model"]
    unit: Float[Tensor, "prompt d_model"] | None
    centres: bool
    selects_cheaply = True

    def __len__(self) -> int:
        return len(self.gain)

    @property
    def width(self) -> int:
        return self.gain.shape[1]

    def select(self, rows: Rows) -> FinalNorm:
        return replace(self, gain=self.gain[rows], unit=None if self.unit is None else self.unit[rows])

    def pull(self, u: Vectors) -> Vectors:
        return self._project(u.to(self.gain) * self.gain[:, None])

    def push(self, v: Vectors) -> Vectors:
        return self._project(v.to(self.gain)) * self.gain[:, None]

    def _project(self, x: Vectors) -> Vectors:
        if self.unit is not None:
            x = x - (x @ self.unit[..., None]) * self.unit[:, None]
        return x - x.mean(-1, keepdim=True) if self.centres else x


@dataclass(frozen=True)
class Unembedding(Operator):
    """From the norm's output to the centred logits. Only under a softcap does it depend on the `states`."""

    head: Head
    states: Float[Tensor, "prompt d_model"]
    selects_cheaply = True

    def __len__(self) -> int:
        return len(self.states)

    @property
    def width(self) -> int:
        return self.states.shape[1]

    @property
    def d_out(self) -> int:
        return self.head.d_out

    def select(self, rows: Rows) -> Unembedding:
        return replace(self, states=self.states[rows])

    def pull(self, u: Vectors) -> Vectors:
        u = u.to(self.states)
        return ((u - u.mean(-1, keepdim=True)) * self._slopes()[:, None]) @ self.head.readout.wide_weight

    def push(self, v: Vectors) -> Vectors:
        changes = (v.to(self.states) @ self.head.readout.wide_weight.T).mul_(self._slopes()[:, None])
        return changes.sub_(changes.mean(-1, keepdim=True))

    def root(self) -> Float[Tensor, "#prompt d_model d_model"]:
        """Square matrices that stand in for these in any product whose singular values are wanted."""
        if self.head.is_linear:
            return self.head.root[None]
        weight, slopes = self.head.readout.wide_weight, self._slopes()
        mean = slopes @ weight / len(weight)
        gram = widened(weight.new_zeros(len(self), self.width, self.width))
        for rows, some in zip(weight.split(TOKENS_AT_ONCE), slopes.split(TOKENS_AT_ONCE, 1)):
            block = widened(some[..., None] * rows - mean[:, None])
            gram.baddbmm_(block.mT, block)
        return gram_root(gram)

    def _slopes(self) -> Float[Tensor, "#prompt #vocab"]:
        readout = self.head.readout
        if not readout.softcap:
            return self.states.new_full((1, 1), readout.scale)
        return readout.scale * (1 - (readout.logits(self.states) / readout.softcap).square())
