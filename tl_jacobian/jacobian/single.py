"""Spectral work in single precision, which is twice as fast on a CPU and far more on most GPUs.

It is tried only on a single-precision stack. Each use measures its own error, and gives way to double precision.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from jaxtyping import Float, Inexact
from torch import Tensor

from tl_jacobian.core.devices import widened
from tl_jacobian.core.precision import full_precision
from tl_jacobian.core.products import times
from tl_jacobian.core.spectrum import Spectrum, gram_spectrum

EPS = torch.finfo(torch.float32).eps
# The relative error that single precision may leave in a product or a rank.
TOLERANCE = 2e-5

Square = Inexact[Tensor, "d d"]


def is_single(x: Tensor) -> bool:
    return x.dtype in (torch.float32, torch.complex64)


def narrowed(x: Tensor) -> Tensor:
    return x.to(torch.complex64 if x.is_complex() else torch.float32)


@contextmanager
def unrounded(device: torch.device) -> Iterator[None]:
    """Keep the user's TF32 and autocast settings away from single-precision products."""
    with full_precision(), torch.autocast(device.type, enabled=False):
        yield


def multiply(a: Square, b: Square) -> Square:
    """a · b. On a CPU, three real products by `times` take half as long as one complex product."""
    if not a.is_complex():
        return times(a, b.T)
    if not (a.is_cpu and is_single(a)):
        return a @ b
    a_real, a_imag, b_real, b_imag = (part.contiguous() for part in (a.real, a.imag, b.real, b.imag))
    real, imag = times(a_real, b_real.T), times(a_imag, b_imag.T)
    mixed = times(a_real + a_imag, (b_real + b_imag).T).sub_(real).sub_(imag)
    return torch.complex(real.sub_(imag), mixed)


def checked_rank(squares: Float[Tensor, " d"]) -> float | None:
    """The effective rank, given a Gram matrix's eigenvalues. None if rounding could move it."""
    squares = widened(squares)
    # Where rounding swamps the small eigenvalues, it makes as many negative as positive. Those measure what it adds.
    rank, noisier = (Spectrum(values.sqrt()).effective_rank() for values in (squares.clamp(min=0), squares.abs()))
    return rank if noisier - rank <= TOLERANCE * rank else None


def effective_rank(matrix: Square, *, try_single: bool) -> float:
    """The effective rank of a matrix whose entries are at most about 1, from its Gram matrix."""
    if try_single:
        narrow = narrowed(matrix)
        if (rank := checked_rank(torch.linalg.eigvalsh(multiply(narrow.mH, narrow)))) is not None:
            return rank
    wide = widened(matrix)
    return gram_spectrum(wide.mH @ wide).effective_rank()
