"""Spectral measures of single layers."""

from __future__ import annotations

import math

import pandas as pd
import torch
from jaxtyping import Complex, Inexact
from torch import Tensor

from tl_jacobian.core.devices import widened
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.core.spectrum import Spectrum


def measure(
    matrices: Inexact[Tensor, "layer d d"], layers: range, k: int, progress: bool
) -> tuple[pd.DataFrame, Complex[Tensor, "layer d"]]:
    """A row for each layer, and the eigenvalues, which are the dearest part."""
    rows, eigenvalues = [], []
    with progress_bar(len(layers), "Profile", "layer", progress) as bar:
        for layer, matrix in zip(layers, map(widened, matrices)):
            eigenvalues.append(torch.linalg.eigvals(matrix).cpu())
            rows.append({"layer": layer, **_measures(matrix, eigenvalues[-1], k)})
            bar.update()
    return pd.DataFrame(rows), torch.stack(eigenvalues)


def _measures(matrix: Inexact[Tensor, "d d"], eigenvalues: Complex[Tensor, " d"], k: int) -> dict[str, float]:
    outputs, values, inputs = torch.linalg.svd(matrix)
    largest, smallest, size = float(values[0]), float(values[-1]), float(values.norm())
    normal_share = float(eigenvalues.norm()) / size if size else 1.0
    return {
        "effective_rank": Spectrum(values).effective_rank(),
        "spectral_radius": float(eigenvalues.abs().max()),
        "spectral_norm": largest,
        "condition_number": largest / smallest if smallest else math.inf,
        "henrici": math.sqrt(max(0.0, 1 - normal_share**2)),
        "self_alignment": float((inputs[:k] @ outputs[:, :k]).abs().square().sum()) / k,
        "self_alignment_chance": k / len(matrix),
        "complex_fraction": float((eigenvalues.imag.abs() > 1e-10 * largest).double().mean()),
    }
