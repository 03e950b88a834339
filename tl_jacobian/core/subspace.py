"""Linear subspaces: the currency that the analyses and the steering hooks share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.checks import as_tensor, check_int, real_tensor
from tl_jacobian.core.devices import CPU, converted, widened
from tl_jacobian.core.result import Result


@dataclass(frozen=True, eq=False, repr=False)
class Subspace(Result, tag="Subspace"):
    """The span of the columns of `basis`, at the hook point `site`.

    The basis is orthonormalised in order, so the first j columns keep their span. Dependent columns
    count once. A subspace `of_histories` has a coordinate per history, and cannot be steered with.
    """

    basis: Float[Tensor, "d k"]
    site: str | None = None
    of_histories: bool = False

    _reading: ClassVar[str] = "A set of directions. Compare it with another by `overlap`, beside `chance_overlap`."

    def __post_init__(self) -> None:
        with torch.inference_mode(False):  # Hooks use the basis under autograd.
            basis = real_tensor("basis", self.basis).clone()
            if basis.ndim not in (1, 2) or not basis.numel():
                raise ValueError(f"basis must be [d] or [d, k], but has shape {tuple(basis.shape)}.")
            if basis.ndim == 2 and basis.shape[1] > len(basis):
                raise ValueError(
                    f"basis must be [d, k], with a direction in each column, but has {basis.shape[1]} columns of "
                    f"{len(basis)} numbers. If its rows are the directions, pass basis.T."
                )
            object.__setattr__(self, "basis", _orthonormalise(basis.reshape(len(basis), -1)))

    @property
    def dim(self) -> int:
        """The number of independent directions."""
        return self.basis.shape[1]

    def leading(self, k: int) -> Subspace:
        """The span of the first `k` basis vectors."""
        return Subspace(self.basis[:, : check_int("k", k, 1, self.dim)], self.site, self.of_histories)

    def project(self, x: Float[Tensor, "... d"]) -> Float[Tensor, "... d"]:
        """The component of each vector of `x` in the subspace, on x's device and in its dtype."""
        x = as_tensor(x)
        if x.shape[-1] != len(self.basis):
            raise ValueError(f"the subspace lives in {len(self.basis)} dimensions, but the vectors have {x.shape[-1]}.")
        basis = converted(self.basis, x.device, torch.promote_types(x.dtype, torch.float32))
        component = (x.to(basis.dtype) @ basis) @ basis.T
        return component.to(x.dtype) if x.is_floating_point() else component

    def principal_angles(self, other: Subspace) -> Float[Tensor, " angle"]:
        """The angles between this subspace and `other`, in radians, smallest first, on the CPU."""
        small, large = sorted(self._bases(other), key=lambda basis: basis.shape[1])
        inside = large.T @ small
        # arccos alone loses half the digits of a small angle.
        sines = torch.linalg.svdvals(small - large @ inside).flip(0)
        return torch.atan2(sines, torch.linalg.svdvals(inside)).cpu()

    def overlap(self, other: Subspace) -> float:
        """Mean squared cosine of the principal angles with `other`: 1 if nested, 0 if orthogonal."""
        mine, theirs = self._bases(other)
        return float((mine.T @ theirs).square().sum()) / min(self.dim, other.dim)

    def chance_overlap(self, other: Subspace) -> float:
        """The mean overlap of two random subspaces of the sizes of this one and `other`: the control for `overlap`."""
        return max(self.dim, other.dim) / len(self.basis)

    def random_like(self, generator: torch.Generator) -> Subspace:
        """A uniformly random subspace of the same size, site and device, drawn from the torch `generator`."""
        basis = torch.randn(self.basis.shape, generator=generator, dtype=self.basis.dtype, device=generator.device)
        return Subspace(basis.to(self.basis.device), self.site, self.of_histories)

    def _bases(self, other: Subspace) -> tuple[Tensor, Tensor]:
        if not isinstance(other, Subspace):
            raise TypeError(f"other must be a Subspace, but got {type(other).__name__}.")
        if len(self.basis) != len(other.basis) or self.of_histories != other.of_histories:
            raise ValueError(f"{self} and {other} live in different spaces, and cannot be compared.")
        return widened(self.basis), widened(other.basis, self.basis.device)

    def _answer(self) -> str:
        where = " over histories" if self.of_histories else f" at {self.site}" if self.site else ""
        return f"{self.dim} of {len(self.basis)} dimensions{where}"


def as_subspace(directions: Subspace | Float[Tensor, "*k d"]) -> Subspace:
    """A subspace as it is, or the span of a vector or of a matrix's rows."""
    if isinstance(directions, Subspace):
        return directions
    rows = real_tensor("subspace", directions)
    if rows.ndim == 2 and len(rows) > rows.shape[1] > 0:
        span = _orthonormalise(rows.T)
        if span.shape[1] == len(span):
            raise ValueError(
                f"subspace must be [k, d], with a direction in each row, but its {len(rows)} rows span all "
                f"{len(span)} dimensions. If its columns are the directions, pass Subspace(basis)."
            )
        return Subspace(span)
    return Subspace(rows.T if rows.ndim == 2 else rows)


def overlap_matrix(subspaces: Sequence[Subspace]) -> Float[Tensor, "subspace subspace"]:
    return torch.tensor([[a.overlap(b) for b in subspaces] for a in subspaces], dtype=torch.float64, device=CPU)


def _orthonormalise(columns: Float[Tensor, "d n"]) -> Float[Tensor, "d k"]:
    eps = torch.finfo(columns.dtype).eps
    exact = widened(columns)
    if exact.shape[1] <= len(exact):
        error = exact.T @ exact - torch.eye(exact.shape[1], device=exact.device)
        if error.abs().max() < 64 * eps:
            return columns
    lengths = exact.norm(dim=0)
    if not lengths.any():
        raise ValueError("basis is zero, and spans nothing.")
    exact = exact[:, lengths > 0] / lengths[lengths > 0]
    left, values, _ = torch.linalg.svd(exact, full_matrices=False)
    rank = int((values > 16 * eps * values[0]).sum())
    if rank < exact.shape[1]:
        return converted(left[:, :rank], columns.device, columns.dtype)
    q, r = torch.linalg.qr(exact)
    return converted(q * r.diagonal().sign(), columns.device, columns.dtype)
