"""Spectral measures of single layers, in single precision wherever a check shows that it is enough."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from jaxtyping import Complex, Inexact
from torch import Tensor

from tl_jacobian.core.checks import seeded
from tl_jacobian.core.devices import CPU, widened
from tl_jacobian.core.spectrum import Spectrum
from tl_jacobian.jacobian import single
from tl_jacobian.jacobian.cumulative import rescaled
from tl_jacobian.jacobian.schur import eigenvectors
from tl_jacobian.jacobian.single import EPS, Square

# The errors allowed: in the worst eigenvalue, relative to the largest, and in the self-alignment.
EIGENVALUE_TOLERANCE, ALIGNMENT_TOLERANCE = 1e-3, 2e-4
# Below this, the departure from normality is a small difference between two large sums.
NEARLY_NORMAL = 0.05
PROBES, MAX_STEPS = 16, 10


class Singular(NamedTuple):
    effective_rank: float
    largest: float
    smallest: float
    self_alignment: float


def measure(matrix: Square, k: int) -> tuple[dict[str, float], Complex[Tensor, " d"]]:
    """A layer's row of the profile, and its eigenvalues, which are the dearest part."""
    values = eigenvalues(matrix)
    singular = (single.is_single(matrix) and _singular_in_single(matrix, k)) or _singular_in_double(matrix, k)
    row = {
        "effective_rank": singular.effective_rank,
        "spectral_radius": float(values.abs().max()),
        "spectral_norm": singular.largest,
        "condition_number": singular.largest / singular.smallest if singular.smallest else math.inf,
        "henrici": _henrici(values, float(widened(matrix).norm())),
        "self_alignment": singular.self_alignment,
        "self_alignment_chance": k / len(matrix),
        "complex_fraction": float((values.imag.abs() > 1e-10 * singular.largest).double().mean()),
    }
    return row, values


def eigenvalues(matrix: Square) -> Complex[Tensor, " d"]:
    """In complex128 on the CPU. Single precision stands only if each eigenvalue's condition number allows it."""
    if single.is_single(matrix):
        values, vectors = eigenvectors(matrix)
        size = float(widened(matrix).norm())
        # The condition numbers are the lengths of the rows of V⁻¹, which a few random columns show.
        probes = torch.randn(len(matrix), PROBES, generator=seeded(0), dtype=matrix.dtype, device=CPU)
        conditions = torch.linalg.solve_ex(vectors, probes.to(matrix.device)).result.norm(dim=1) / math.sqrt(PROBES)
        errors = conditions * (4 * EPS * size / math.sqrt(len(matrix)))
        # Two eigenvalues within their errors of each other could be real or a complex pair.
        gaps = (values[:, None] - values).abs().fill_diagonal_(math.inf).amin(1)
        limits = gaps.minimum(EIGENVALUE_TOLERANCE * values.abs().max())
        if (errors < limits).all() and _henrici(widened(values), size) > NEARLY_NORMAL:
            return widened(values, CPU)
    return torch.linalg.eigvals(widened(matrix)).cpu()


def _henrici(values: Complex[Tensor, " d"], size: float) -> float:
    return math.sqrt(max(0.0, 1 - (float(values.norm()) / size) ** 2)) if size else 0.0


def _singular_in_double(matrix: Square, k: int) -> Singular:
    outputs, values, inputs = torch.linalg.svd(widened(matrix))
    alignment = _overlap(inputs[:k].mH, outputs[:, :k])
    return Singular(Spectrum(values).effective_rank(), float(values[0]), float(values[-1]), alignment)


def _singular_in_single(matrix: Square, k: int) -> Singular | None:
    """From the Gram matrix's eigenvectors, which double precision then sharpens. None if they are not good enough."""
    unit = rescaled(matrix.clone())
    squares, inputs = torch.linalg.eigh(single.multiply(unit.mH, unit))
    rank = single.checked_rank(squares)
    gap = squares[-k] - (squares[-k - 1] if k < len(matrix) else 0)
    if rank is None or not EPS * squares[-1] < ALIGNMENT_TOLERANCE * k * gap:
        return None
    wide, top = widened(matrix), torch.linalg.qr(widened(inputs[:, -k:]).flip(1)).Q
    smallest = _smallest_singular_value(wide, widened(inputs[:, :PROBES]))
    if smallest is None:
        return None
    outputs, gains = torch.linalg.qr(wide @ top)
    return Singular(rank, float(gains[0, 0].abs()), smallest, _overlap(top, outputs))


def _smallest_singular_value(matrix: Square, guess: Inexact[Tensor, "d probe"]) -> float | None:
    """By inverse iteration, because a Gram matrix is blind to it. None if that does not settle."""
    factors, pivots, _ = torch.linalg.lu_factor_ex(matrix)
    gain = 0.0
    for step in range(MAX_STEPS):
        images = torch.linalg.lu_solve(factors, pivots, guess, adjoint=step % 2 == 0)
        if not images.isfinite().all():
            return None
        guess, gains, _ = torch.linalg.svd(images, full_matrices=False)
        gain, before = float(gains[0]), gain
        if abs(gain - before) <= EPS * gain:
            return 1 / gain
    return None


def _overlap(a: Inexact[Tensor, "d k"], b: Inexact[Tensor, "d k"]) -> float:
    return float((a.mH @ b).abs().square().sum()) / a.shape[1]
