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

_TRAINING = {  # Each panel's axis label, whether its scale is logarithmic, and the columns that it draws.
    "kl": ("KL from the optimal predictor (nats)", True, {"kl": "model"}),
    "dims": ("dimensions", False, {"dims": "95% of the variance", "dims_99": "99% of the variance"}),
    "r2": ("held-out R² of the beliefs", False, {"r2": "model", "token_r2": "current token alone"}),
    "overlap": ("mean overlap between factors", True, {"overlap": "model", "chance_overlap": "chance"}),
}
_NULLS = ("token_r2", "chance_overlap")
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


def beliefs(
    names: Sequence[str], true: Sequence[Tensor], decoded: Sequence[Tensor], r2: Tensor, token_r2: Tensor | None
) -> Figure:
    figure, grid = plotting.panels(2, len(names), (3.3, 2.9))
    for index, name in enumerate(names):
        projection, outline, x, y = _view(true[index])
        centred = (true[index] - true[index].mean(0)) @ projection
        is_line = projection.shape[1] == 1
        # Each point keeps the colour of its true belief in both rows, and on a line its height too.
        colours = centred[:, 0] if is_line else torch.atan2(*centred.T)
        style: Any = {"c": colours, "cmap": plotting.SEQUENTIAL if is_line else plotting.colour_wheel()}
        control = "" if token_r2 is None else f" (token alone {token_r2[index]:.2f})"
        rows = ((true[index], f"{name}: true"), (decoded[index], f"decoded, R² {r2[index]:.2f}{control}"))
        pair = grid[index], grid[index + len(names)]
        for ax, (points, title) in zip(pair, rows):
            plotting.axes(ax, x, y, title)
            plane = points @ projection
            ax.scatter(plane[:, 0], torch.arange(len(plane)) if is_line else plane[:, 1], s=2, linewidths=0, **style)
            if outline is not None:
                ax.plot(*outline.T, **plotting.REFERENCE_LINE)
            if is_line:
                ax.set_yticks([])
            else:
                ax.set_aspect("equal")
        corners = torch.tensor([[ax.get_xlim(), ax.get_ylim()] for ax in pair]).transpose(0, 1).flatten(1)
        for ax in pair:
            ax.set(**{key: (float(ends.min()), float(ends.max())) for key, ends in zip(("xlim", "ylim"), corners)})
    return figure


def _view(true: Float[Tensor, "point d"]) -> tuple[Float[Tensor, "d axis"], Tensor | None, str, str]:
    """A projection to the plane or to a line, its outline, and the names of the axes."""
    size, is_distribution = true.shape[1], (true.sum(1) - 1).abs().max() < 1e-9
    if size == 3 and (true[:, 0] - 1).abs().max() < 1e-9:
        angles = torch.linspace(0, math.tau, 200)
        return torch.eye(3).double()[:, 1:], torch.stack([angles.cos(), angles.sin()], 1), "Bloch x", "Bloch z"
    if size == 3 and is_distribution:
        return _TRIANGLE, _TRIANGLE[[0, 1, 2, 0]], "towards state 1", "towards state 2"
    if size == 2 and is_distribution:
        return torch.eye(2).double()[:, 1:], None, "probability of state 1", "held-out tokens"
    moments = Moments.of(true)
    if moments.spectrum().dims(1 - 1e-9) < 2:
        return moments.principal_directions(1), None, "first component", "held-out tokens"
    return moments.principal_directions(2), None, "first component", "second component"


def training_curve(table: pd.DataFrame, column: str, gap: float | None, ax: Axes | None) -> Axes:
    name, logarithmic, lines = _TRAINING[column]
    ax = plotting.axes(ax, "step", name, whole_x=True)
    measured = table.dropna(subset=[column])
    for key, label in lines.items():
        if key in measured:
            style: Any = {"marker": "" if column == "kl" else "o"}
            ax.plot(measured["step"], measured[key], label=label, **plotting.REFERENCE_LINE if key in _NULLS else style)
    if column == "kl" and gap:
        ax.axhline(gap, label=f"factored gap, {gap:.2g}", **plotting.REFERENCE_LINE)
    if logarithmic and len(measured):
        ax.set_yscale("log")
    if len(ax.lines) > 1:
        plotting.legend(ax)
    return ax


def training(table: pd.DataFrame, gap: float | None) -> Figure:
    figure, grid = plotting.panels(1, len(_TRAINING), (3.6, 3.2))
    for ax, column in zip(grid, _TRAINING):
        training_curve(table, column, gap, ax)
    return figure
