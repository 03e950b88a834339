"""Complex Schur forms J = Q(Λ + N)Qᴴ, with the eigenvalues in a chosen order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from jaxtyping import Complex, Inexact, Int
from torch import Tensor

from tl_jacobian.core.checks import check_choice, real_tensor
from tl_jacobian.core.devices import CPU, widened
from tl_jacobian.jacobian.single import multiply

Order = Literal["unsorted", "descending", "ascending"]
ORDERS: tuple[Order, ...] = ("unsorted", "descending", "ascending")
# How far QᴴJQ may be from triangular, relative to ‖J‖, before the eigenvectors are distrusted.
MAX_RESIDUAL = 1e-11

Square = Complex[Tensor, "d d"]


@dataclass(frozen=True)
class SchurForm:
    """The unitary `basis` Q, the `eigenvalues` on Λ's diagonal, and the Frobenius norm of N, its `departure`."""

    basis: Square
    eigenvalues: Complex[Tensor, " d"]
    departure: float

    def normal(self, dtype: torch.dtype) -> Square:
        """QΛQᴴ. The rest of the matrix is QNQᴴ."""
        basis = self.basis.to(dtype)
        return multiply(basis * self.eigenvalues.to(dtype), basis.mH)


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


def decompose(matrix: Inexact[Tensor, "d d"], orders: Sequence[str]) -> dict[str, SchurForm]:
    """The form in each order, in double precision on the matrix's device.

    torch has no Schur routine, so the orders share one eigendecomposition, which an accelerator can do. Where its
    eigenvectors are too near to dependent, SciPy takes over on the CPU.
    """
    if not orders:
        return {}
    matrix = widened(matrix)
    values, vectors = eigenvectors(matrix)
    forms = {}
    for order in orders:
        ranking = slice(None) if order == "unsorted" else _ranking(values, order)
        forms[order] = _by_qr(matrix, values[ranking], vectors[:, ranking]) or _by_lapack(matrix, order)
    return forms


def eigenvectors(matrix: Inexact[Tensor, "d d"]) -> tuple[Complex[Tensor, " d"], Inexact[Tensor, "d d"]]:
    """Eigenvalues and eigenvectors. A real matrix gets real columns: x and y stand for the pair x − iy and x + iy."""
    values, vectors = torch.linalg.eig(matrix)
    return values, vectors if matrix.is_complex() else torch.where(values.imag < 0, vectors.imag, vectors.real)


def _by_qr(matrix: Inexact[Tensor, "d d"], values: Complex[Tensor, " d"], vectors: Tensor) -> SchurForm | None:
    """The first j eigenvectors span an invariant subspace, so their QR factor triangularises J. None if it does not.

    Real arithmetic is four times cheaper. It leaves a 2 x 2 block for each conjugate pair, which a rotation finishes.
    """
    first = ((values.imag > 0) & (not matrix.is_complex())).nonzero()[:, 0]
    if not torch.equal(values.roll(-1)[first], values[first].conj()):  # A repeated pair has been sorted apart.
        return None
    pairs = torch.stack([first, first + 1], 1)
    blocks = pairs[:, :, None], pairs[:, None, :]
    basis, triangle = torch.linalg.qr(vectors)
    leading = triangle[blocks][:, :, 0] - 1j * triangle[blocks][:, :, 1]
    a, b = (leading / leading.norm(dim=1, keepdim=True)).unbind(1)
    rotations = torch.stack([a, -b.conj(), b, a.conj()], 1).unflatten(1, (2, 2))

    triangle = basis.mH @ matrix @ basis
    rotated = rotations.mH @ triangle[blocks].to(values.dtype) @ rotations
    diagonal = triangle.diagonal().to(values.dtype, copy=True)
    diagonal[pairs] = rotated.diagonal(dim1=1, dim2=2)
    triangle[blocks] = rotated.abs().to(triangle.dtype)  # Only norms are taken from here on.
    if not triangle.tril(-1).norm() + (diagonal - values).norm() <= MAX_RESIDUAL * matrix.norm():
        return None
    departure = float(triangle.triu_(1).norm())
    del triangle

    columns = basis.T.to(values.dtype)
    for some, turns in zip(pairs.tensor_split(8), rotations.tensor_split(8)):  # In parts, to spare memory.
        columns[some] = turns.mT @ columns[some]
    return SchurForm(columns.T, diagonal, departure)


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
        for place, wanted in enumerate(_ranking(torch.tensor(triangle.diagonal(), device=CPU), order).tolist()):
            found = current.index(wanted)
            triangle, basis, _ = linalg.lapack.ztrexc(
                triangle, basis, found + 1, place + 1, overwrite_a=True, overwrite_q=True
            )
            current.insert(place, current.pop(found))
    upper = torch.from_numpy(triangle)
    values = upper.diagonal().to(matrix.device, copy=True)
    return SchurForm(torch.from_numpy(basis).to(matrix.device), values, float(upper.triu_(1).norm()))
