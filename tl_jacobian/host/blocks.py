"""A transformer block as data: which norms, where, which gate, and where to read each part in a pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from tl_jacobian.host.parts import Affine, Norm
from tl_jacobian.host.taps import BlockCall, Tap


@dataclass(frozen=True, eq=False)
class Linear:
    map: Affine
    output: Tap


@dataclass(frozen=True, eq=False)
class StreamNorm:
    norm: Norm
    input: Tap


@dataclass(frozen=True, eq=False)
class Rotary:
    """`tables` gives the cosines and sines, for the leading coordinates of each head."""

    tables: Callable[[BlockCall], tuple[Float[Tensor, "#batch pos rotary"], Float[Tensor, "#batch pos rotary"]]]
    adjacent_pairs: bool


@dataclass(frozen=True, eq=False)
class Attention:
    """`shared` gives finished keys and values when the block borrows them, and has no `key` or `value`."""

    query: Linear
    key: Linear | None
    value: Linear | None
    out: Affine
    pattern: Tap
    scale: float
    softcap: float | None = None
    rotary: Rotary | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    shared: Callable[[BlockCall], tuple[Tensor, Tensor]] | None = None

    @property
    def linears(self) -> list[Linear]:
        return [linear for linear in (self.query, self.key, self.value) if linear]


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
class Branch:
    """What a block adds to the stream: after(core(before(x)))."""

    core: Attention | Mlp
    before: StreamNorm | None
    after: StreamNorm | None


@dataclass(frozen=True, eq=False)
class Block:
    """Attention, then an MLP, then a narrow third branch, each added in turn or all in `parallel`.

    The sum is multiplied by `scale`.
    """

    branches: tuple[Branch, ...]
    parallel: bool
    scale: float
    mlp_input: Tap | None

    def taps(self) -> set[Tap]:
        taps = {linear.output for branch in self.branches for linear in branch.core.linears}
        taps |= {norm.input for branch in self.branches for norm in (branch.before, branch.after) if norm}
        return taps | {branch.core.pattern for branch in self.branches if isinstance(branch.core, Attention)}
