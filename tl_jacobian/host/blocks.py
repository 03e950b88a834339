"""A transformer block as data: which norms, where, which gate, and where to read each part in a pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.host.operands import ArgumentTap, AttentionTap
from tl_jacobian.host.parts import Affine, Norm
from tl_jacobian.host.taps import BlockCall, Tap

AnyTap = Tap | ArgumentTap | AttentionTap


@dataclass(frozen=True, eq=False)
class Latent:
    """A narrow, normed copy of a branch's input."""

    down: Linear
    norm: Norm


@dataclass(frozen=True, eq=False)
class Linear:
    """A map of the branch's input, or of a `latent` of it. It gives these `rows` of what the `output` tap sees."""

    map: Affine
    output: Tap
    rows: slice | Int[Tensor, " out"] | None = None
    latent: Latent | None = None

    def part(self, rows: slice | Int[Tensor, " out"]) -> Linear:
        """One of several maps that a module computes together."""
        return replace(self, map=self.map.part(rows), rows=rows)


@dataclass(frozen=True, eq=False)
class StreamNorm:
    norm: Norm
    input: Tap


@dataclass(frozen=True, eq=False)
class Heads:
    """Queries, keys or values: `gain` · rotation(norm(linear x)). Each head ends with the `common` coordinates."""

    linear: Linear
    norm: Norm | None = None
    common: Linear | None = None
    gain: Float[Tensor, " #d_head"] | float = 1.0

    @property
    def linears(self) -> list[Linear]:
        return [self.linear, self.common] if self.common else [self.linear]


@dataclass(frozen=True, eq=False)
class Rotary:
    """Which coordinates of a head turn together, and where each pair lands. Each pass shows the angles."""

    source: Int[Tensor, "2 pair"]
    target: Int[Tensor, "2 pair"]


@dataclass(frozen=True, eq=False)
class Attention:
    """A block that borrows its keys and values has no `key` or `value`.

    The scores are softcap(scale · q · k) + slopes · position, beside one for each head's sink. The heads' outputs
    are multiplied by activation(gate x), if there is a gate. The last four fields are measured by a probe.
    """

    query: Heads
    key: Heads | None
    value: Heads | None
    out: Affine
    operands: AttentionTap
    softcap: float | None = None
    sinks: Float[Tensor, " head"] | None = None
    gate: Linear | None = None
    gated: Tap | None = None
    activation: Callable[[Tensor], Tensor] = torch.sigmoid
    scale: float = 1.0
    slopes: Float[Tensor, " head"] | None = None
    rotary: Rotary | None = None

    @property
    def linears(self) -> list[Linear]:
        found = [linear for heads in (self.query, self.key, self.value) if heads for linear in heads.linears]
        return [*found, self.gate] if self.gate else found


@dataclass(frozen=True, eq=False)
class Mlp:
    """out(activation(gate x) · linear x · multiplier), where `linear` and `multiplier` may be absent."""

    gate: Linear
    linear: Linear | None
    out: Affine
    activation: Callable[[Tensor], Tensor]
    multiplier: Callable[[BlockCall], Float[Tensor, "batch pos d_mlp"]] | None = None

    @property
    def linears(self) -> list[Linear]:
        return [linear for linear in (self.gate, self.linear) if linear]


@dataclass(frozen=True, eq=False)
class Expert:
    gate: Affine
    linear: Affine
    out: Affine


@dataclass(frozen=True, eq=False)
class Router:
    """The weight of each `chosen` expert, as a function of the `logits`. A probe measures which function."""

    logits: Linear
    chosen: Tap | ArgumentTap
    form: Literal["softmax", "softmax of chosen", "sigmoid", "share of sigmoids"] = "softmax"
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Mixture:
    """Σ weight · out(neurons(gate x, linear x)) over the chosen experts, plus sigmoid(shared_gate x) · shared(x)."""

    input: Tap
    output: Tap
    router: Router
    experts: tuple[Expert, ...]
    neurons: Callable[[Tensor, Tensor], Tensor]
    shared: Mlp | None = None
    shared_gate: Linear | None = None

    @property
    def linears(self) -> list[Linear]:
        shared = self.shared.linears if self.shared else []
        return [linear for linear in (self.router.logits, self.shared_gate, *shared) if linear]


@dataclass(frozen=True, eq=False)
class Branch:
    """It takes the stream x to on_sum(x + gain · after(core(before(x)))). `inner` comes before the core's `out`."""

    core: Attention | Mlp | Mixture
    before: StreamNorm | None
    after: StreamNorm | None
    inner: StreamNorm | None = None
    on_sum: StreamNorm | None = None
    gain: float = 1.0

    def taps(self) -> set[AnyTap]:
        core, norms = self.core, (self.before, self.after, self.inner, self.on_sum)
        taps: set[AnyTap] = {linear.output for linear in core.linears}
        taps |= {norm.input for norm in norms if norm}
        taps |= {linear.latent.down.output for linear in core.linears if linear.latent}
        if isinstance(core, Attention):
            taps.add(core.operands)
        if isinstance(core, Mixture):
            taps |= {core.input, core.router.chosen}
        return taps


@dataclass(frozen=True, eq=False)
class Block:
    """Attention, then an MLP or a mixture, then a narrow third branch, each added in turn or all in `parallel`.

    The sum is multiplied by `scale`. `device` has the weights, which on a split model the input may not.
    """

    branches: tuple[Branch, ...]
    parallel: bool
    scale: float
    mlp_input: Tap | None
    d_model: int
    device: torch.device

    def taps(self) -> set[AnyTap]:
        return {tap for branch in self.branches for tap in branch.taps()}
