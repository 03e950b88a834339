"""Figures of factor probes and of training."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core import plotting
from tl_jacobian.core.moments import Moments
from tl_jacobian.core.spectrum import Spectrum

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TRAINING = {  # Each column's axis label, and whether its scale is logarithmic.
    "kl": ("KL from the optimal predictor (nats)", True),
    "dims": ("dimensions at 95% of the variance", False),
    "r2": ("held-out R² of the beliefs", False),
    "overlap": ("mean overlap between factors", True),
}
_TRIANGLE = torch.tensor([[0.0, 0.0], [1.0, 0.0], [0.5, 0.75**0.5]], dtype=torch.float64)


def explained_variance(spectra: Mapping[str, Spectrum], ax: Axes | None) -> Axes:
    ax = plotting.axes(ax, "principal components", "share of the variance", "Dimension against both predictions")
    for (name, spectrum), style in zip(spectra.items(), ("-", "--", "-.")):
        table = spectrum.to_frame()
        ax.semilogx(table["rank"], table["energy"], linestyle=style, label=f"{name}: {spectrum.dims()} at 95%")
    ax.axhline(0.95, **plotting.REFERENCE_LINE)
    plotting.legend(ax)
    return ax


def overlap(
    matrix: Float[Tensor, "n n"],
    labels: Sequence[str],
    chance: float,
    untrained: float | None,
    ax: Axes | None,
) -> Axes:
    baselines = f"chance {chance:.3f}" + ("" if untrained is None else f", untrained model {untrained:.3f}")
    ax = plotting.axes(ax, "factor", "factor", f"Overlap of the subspaces ({baselines})")
    image = ax.imshow(matrix.numpy(), cmap=plotting.SEQUENTIAL, vmin=0, vmax=1)
    names = [plotting.literal(label) for label in labels]
    ax.set_xticks(range(len(names)), names, rotation=30, ha="right")
    ax.set_yticks(range(len(names)), names)
    for row, values in enumerate(matrix.tolist() if len(names) <= 8 else []):
        for column, value in enumerate(values):
            ax.text(
                column,
                row,
                f"{value:.3f}",
                ha="center",
                va="center",
                color="black" if value > 0.6 else "white",
            )
    plotting.colour_bar(ax, image, "mean squared cosine")
    return ax


def beliefs(names: Sequence[str], true: Sequence[Tensor], decoded: Sequence[Tensor], r2: Tensor) -> Figure:
    figure, grid = plotting.panels(2, len(names), (3.0, 2.9))
    for index, name in enumerate(names):
        projection, outline, x, y = _view(true[index])
        angle = torch.atan2(*((true[index] - true[index].mean(0)) @ projection).T)
        rows = ((true[index], f"{name}: true"), (decoded[index], f"decoded, R² = {r2[index]:.2f}"))
        pair = grid[index], grid[index + len(names)]
        for ax, (points, title) in zip(pair, rows):
            plotting.axes(ax, x, y, title)
            # Each point keeps the colour of its true belief in both rows.
            plane = points @ projection
            ax.scatter(plane[:, 0], plane[:, 1], c=angle, cmap=plotting.colour_wheel(), s=2, linewidths=0)
            if outline is not None:
                ax.plot(*outline.T, **plotting.REFERENCE_LINE)
            ax.set_aspect("equal")
        limits: Any = {"xlim": pair[1].get_xlim(), "ylim": pair[1].get_ylim()}
        pair[0].set(**limits)
    return figure


def _view(true: Float[Tensor, "point d"]) -> tuple[Float[Tensor, "d 2"], Tensor | None, str, str]:
    """A projection to the plane, its outline, and the names of its axes."""
    if true.shape[1] == 3 and (true[:, 0] - 1).abs().max() < 1e-9:
        angles = torch.linspace(0, math.tau, 200)
        return (
            torch.eye(3).double()[:, 1:],
            torch.stack([angles.cos(), angles.sin()], 1),
            "Bloch x",
            "Bloch z",
        )
    if true.shape[1] == 3 and (true.sum(1) - 1).abs().max() < 1e-9:
        return _TRIANGLE, _TRIANGLE[[0, 1, 2, 0]], "towards state 1", "towards state 2"
    return Moments.of(true).principal_directions(2), None, "first component", "second component"


def training_curve(table: pd.DataFrame, column: str, ax: Axes | None) -> Axes:
    name, logarithmic = _TRAINING[column]
    ax = plotting.axes(ax, "step", name, whole_x=True)
    measured = table.dropna(subset=[column])
    ax.plot(measured["step"], measured[column], marker="" if column == "kl" else "o")
    if logarithmic and len(measured):
        ax.set_yscale("log")
    return ax


def training(table: pd.DataFrame) -> Figure:
    figure, grid = plotting.panels(1, len(_TRAINING), (3.6, 3.2))
    for ax, column in zip(grid, _TRAINING):
        training_curve(table, column, ax)
    return figure
