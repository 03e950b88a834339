"""Complex Schur forms J = Q(Λ + N)Qᴴ, with the eigenvalues in a chosen order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from jaxtyping import Complex, Inexact, Int
from torch import Tensor

from tl_jacobian.core.checks import check_choice, real_tensor
from tl_jacobian.core.devices import widened

Order = Literal["unsorted", "descending", "ascending"]
ORDERS: tuple[Order, ...] = ("unsorted", "descending", "ascending")
# How far QᴴJQ may be from triangular, relative to ‖J‖, before the eigenvectors are distrusted.
MAX_RESIDUAL = 1e-11

Square = Complex[Tensor, "d d"]


@dataclass(frozen=True)
class SchurForm:
    """`normal` is QΛQᴴ, and `departure` is QNQᴴ, so they add up to the matrix."""

    basis: Square
    normal: Square
    departure: Square

    @classmethod
    def of(cls, matrix: Inexact[Tensor, "d d"], basis: Square, eigenvalues: Tensor) -> SchurForm:
        normal = (basis * eigenvalues) @ basis.mH
        return cls(basis, normal, matrix - normal)

    def at(self, dose: float) -> Square:
        return torch.add(self.normal, self.departure, alpha=dose)


def check_doses(doses: Sequence[float]) -> list[float]:
    values = real_tensor("doses", doses)
    if values.ndim != 1 or not len(values):
        raise ValueError(f"doses must be a non-empty list of numbers, but got {doses!r}.")
    return list(dict.fromkeys(values.tolist()))


def check_orders(orders: Sequence[str]) -> list[Order]:
    names = [orders] if isinstance(orders, str) else list(dict.fromkeys(orders))
    for name in names or [""]:
        check_choice("each order", name, ORDERS)
    return [ORDERS[ORDERS.index(name)] for name in names]


def decompose(matrix: Inexact[Tensor, "d d"], orders: Sequence[str]) -> Iterator[SchurForm]:
    """The form in each order. The sorted orders share one eigendecomposition."""
    matrix = widened(matrix)
    eigen = None
    for order in orders:
        if order != "unsorted":
            values, vectors = eigen = eigen or torch.linalg.eig(matrix)
            ranking = _ranking(values, order)
            # The first j eigenvectors span an invariant subspace, so their QR factor triangularises J.
            basis = torch.linalg.qr(vectors[:, ranking]).Q
            triangle = basis.mH @ matrix.to(basis.dtype) @ basis
            residual = triangle.tril() - values[ranking].diag()
            if residual.norm() <= MAX_RESIDUAL * matrix.norm():
                yield SchurForm.of(matrix, basis, triangle.diagonal())
                continue
        yield _by_lapack(matrix, order)


def _ranking(values: Complex[Tensor, " d"], order: str) -> Int[Tensor, " d"]:
    """By modulus. Ties, such as conjugate pairs, go by real and then imaginary part, whatever the rounding."""
    tolerance = 1e-10 * values.abs().max()
    sign = -1 if order == "descending" else 1
    rank = torch.zeros(len(values), dtype=torch.long, device=values.device)
    for key in (sign * values.abs(), -values.real, -values.imag):
        ordered, places = key.sort()
        level = torch.empty_like(rank)
        level[places] = (ordered.diff(prepend=ordered[:1]) > tolerance).cumsum(0)
        rank = rank * len(values) + level
    return rank.argsort(stable=True)


def _by_lapack(matrix: Inexact[Tensor, "d d"], order: str) -> SchurForm:
    """LAPACK's own order, or that order sorted by swaps, which is slow but safe for defective matrices."""
    from scipy import linalg

    triangle, basis = linalg.schur(matrix.cpu().numpy())
    if not matrix.is_complex():  # Twice as fast as a complex Schur form.
        triangle, basis = linalg.rsf2csf(triangle, basis)
    if order != "unsorted":
        current = list(range(len(matrix)))
        for place, wanted in enumerate(_ranking(torch.tensor(triangle.diagonal()), order).tolist()):
            found = current.index(wanted)
            triangle, basis, _ = linalg.lapack.ztrexc(
                triangle, basis, found + 1, place + 1, overwrite_a=True, overwrite_q=True
            )
            current.insert(place, current.pop(found))
    return SchurForm.of(matrix, *(torch.tensor(x, device=matrix.device) for x in (basis, triangle.diagonal())))
