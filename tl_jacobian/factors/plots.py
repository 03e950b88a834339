"""Figures of factor probes and of training."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core import plotting
from tl_jacobian.core.devices import CPU
from tl_jacobian.core.moments import Moments
from tl_jacobian.factors.origin import beside

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from tl_jacobian.factors.report import FactorReport
    from tl_jacobian.factors.training import TrainingHistory

Style = dict[str, Any]

_TRAINING = {  # Each panel's axis label, whether its scale is logarithmic, and its second line's column and name.
    "kl": ("KL from the optimal predictor (nats)", True, "", ""),
    "dims": ("dimensions at 95% of the variance", False, "dims_99", "at 99%"),
    "r2": ("held-out R² of the beliefs", False, "token_r2", "token alone"),
    "overlap": ("mean overlap between factors", True, "chance_overlap", "chance"),
}
_TRIANGLE = torch.tensor([[0.0, 0.0], [1.0, 0.0], [0.5, 0.75**0.5]], dtype=torch.float64, device=CPU)
MAX_NUMBERED = 8  # A larger map has no room for a number in each cell.


def explained_variance(report: FactorReport, subject: str, ax: Axes | None, label: str, style: Style) -> Axes:
    title = "Dimension of the activations and of the true beliefs"
    ax = plotting.axes(ax, "principal components", "share of the variance", title, subject=subject)
    world = report.provenance.options["world"]
    curves = [(label, report.spectrum, plotting.line_style(style, linewidth=2))]
    if not any(line.get_gid() == world for line in ax.lines):  # Reports on one world share its true beliefs.
        prefix, colour = (f"{label}, ", None) if ax.lines else ("", plotting.GREY)
        for name, spectrum, dashes in (("factored", report.factored, "--"), ("joint", report.joint, "-.")):
            if spectrum:
                options = {"gid": world, "color": colour, "linestyle": dashes, "linewidth": 1.2}
                curves.append((f"{prefix}{name} beliefs", spectrum, options))
    for name, spectrum, options in curves:
        table = spectrum.to_frame()
        entry = plotting.legend_label(f"{name}: {spectrum.dims()} at 95%")
        ax.plot(table["rank"], table["energy"], label=entry, **options)
    plotting.log_scale(ax, "x")
    plotting.reference_line(ax, 0.95, "95%")
    plotting.legend(ax, loc="lower right")
    return ax


def overlap(
    matrix: Float[Tensor, "n n"],
    noun: str,
    names: Sequence[str],
    controls: Mapping[str, Any],
    subject: str,
    ax: Axes | None,
    label: str,
    style: Style,
) -> Axes:
    """The diagonal is left blank. The colours run up to the largest other entry, or to chance if that is larger."""
    ax = plotting.axes(ax, noun, noun, f"Overlap, {label}{beside(controls, '.2g')}", subject=subject)
    values = np.ma.masked_array(matrix.tolist(), np.eye(len(names), dtype=bool))
    top = max(values.max(), controls["chance"]) if len(names) > 1 else 1
    image = plotting.show_grid(ax, values, style, cmap=plotting.SEQUENTIAL, aspect="equal", vmin=0, vmax=top)
    ticks = [plotting.literal(name) for name in names]
    ax.set_xticks(range(len(names)), ticks, rotation=30, ha="right")
    ax.set_yticks(range(len(names)), ticks)
    for row, column in itertools.permutations(range(len(names) if len(names) <= MAX_NUMBERED else 0), 2):
        value = values[row, column]
        is_light = np.dot(image.cmap(image.norm(value))[:3], (0.3, 0.59, 0.11)) > 0.5
        text = f"{value:.3f}" if value >= 0.01 else f"{value:.4f}"
        ax.text(column, row, text, ha="center", va="center", fontsize=8, color="black" if is_light else "white")
    plotting.colour_bar(ax, image, "mean squared cosine")
    return ax


def probe_r2(r2: Sequence[float], subject: str, ax: Axes | None, label: str, style: Style) -> Axes:
    ax = plotting.axes(ax, "target", "held-out R²", "Linear probe", subject=subject)
    ax.plot(r2, label=plotting.legend_label(label), **plotting.line_style(style, marker="o", linestyle=""))
    ax.update_datalim([(-0.5, 0), (len(r2) - 0.5, 1)])
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    plotting.reference_line(ax, 0, "no better than the mean")
    ax.autoscale_view()
    plotting.legend(ax)
    return ax


def probe_accuracy(
    accuracy: float, error: float | None, control: float, subject: str, ax: Axes | None, label: str, style: Style
) -> Axes:
    """Each probe takes the next place along the x axis."""
    ax = plotting.axes(ax, "probe", "held-out accuracy ± standard error", "Linear probe", subject=subject)
    place = len(ax.containers)
    names = [*(tick.get_text() for tick in ax.get_xticklabels()[:place]), plotting.literal(label)]
    ax.errorbar(place, accuracy, error, **plotting.line_style(style, marker="o", color=plotting.COLOURS[0], capsize=4))
    ax.plot(
        [place - 0.3, place + 0.3], [control] * 2, label="" if place else "shuffled labels", **plotting.REFERENCE_LINE
    )
    ax.set_xticks(range(place + 1), names, rotation=30 if place > 1 else 0, ha="right" if place > 1 else "center")
    ax.set(xlim=(-0.5, place + 0.5), ylim=(0, 1.05))
    plotting.legend(ax)
    return ax


def beliefs(report: FactorReport, title: str, style: Style) -> Figure:
    from matplotlib import cbook, collections

    figure, grid = plotting.panels(2, len(report.names), (3.3, 2.9))
    figure.suptitle(plotting.literal(title), fontsize=10, wrap=True)
    for index, (name, true, decoded) in enumerate(zip(report.names, report.true, report.decoded)):
        projection, outline, x, y = _view(true)
        centred = ((true - true.mean(0)) @ projection).numpy()
        is_line = projection.shape[1] == 1
        # Each point keeps the colour of its true belief in both rows, and on a line its height too.
        colours = {"c": centred[:, 0], "cmap": plotting.SEQUENTIAL}
        if not is_line:
            colours = {"c": np.arctan2(*centred.T), "cmap": plotting.colour_wheel()}
        options: Style = {"s": 2, "linewidth": 0, "rasterized": True} | (
            {} if style.keys() & {"c", "color"} else colours
        )
        options |= cbook.normalize_kwargs(style, collections.Collection)
        control = "" if report.token_r2 is None else f" (token alone {report.token_r2[index]:.2f})"
        rows = ((true, f"{name}: true"), (decoded, f"decoded, R² {report.r2[index]:.2f}{control}"))
        pair = grid[index], grid[index + len(report.names)]
        for ax, (points, heading) in zip(pair, rows):
            plotting.axes(ax, x, y, heading)
            plane = (points @ projection).numpy()
            ax.scatter(plane[:, 0], np.arange(len(plane)) if is_line else plane[:, 1], **options)
            if outline is not None:
                ax.plot(*outline.numpy().T, **plotting.REFERENCE_LINE)
            if is_line:
                ax.set_yticks([])
            else:
                ax.set_aspect("equal")
        across, up = (np.array(ends) for ends in zip(*((ax.get_xlim(), ax.get_ylim()) for ax in pair)))
        for ax in pair:
            ax.set(xlim=(across.min(), across.max()), ylim=(up.min(), up.max()))
    return figure


def _view(true: Float[Tensor, "point d"]) -> tuple[Float[Tensor, "d axis"], Tensor | None, str, str]:
    """A projection to the plane or to a line, its outline, and the names of the axes."""
    size, is_distribution = true.shape[1], (true.sum(1) - 1).abs().max() < 1e-9
    identity = torch.eye(size, dtype=true.dtype, device=CPU)
    if size == 3 and (true[:, 0] - 1).abs().max() < 1e-9:
        angles = torch.linspace(0, math.tau, 200, device=CPU)
        return identity[:, 1:], torch.stack([angles.cos(), angles.sin()], 1), "Bloch x", "Bloch z"
    if size == 3 and is_distribution:
        return _TRIANGLE, _TRIANGLE[[0, 1, 2, 0]], "towards state 1", "towards state 2"
    if size == 2 and is_distribution:
        return identity[:, 1:], None, "probability of state 1", "held-out tokens"
    moments = Moments.of(true)
    if moments.spectrum().dims(1 - 1e-9) < 2:
        return moments.principal_directions(1), None, "first component", "held-out tokens"
    return moments.principal_directions(2), None, "first component", "second component"


def training_curve(
    history: TrainingHistory, column: str, subject: str, ax: Axes | None, label: str, style: Style
) -> Axes:
    name, logarithmic, second, second_name = _TRAINING[column]
    ax = plotting.axes(ax, "step", name, subject=subject, whole_x=True)
    measured = history.table.dropna(subset=column)
    options = plotting.line_style(style, marker="" if column == "kl" else "o", markersize=4)
    (line,) = ax.plot(measured["step"], measured[column], label=plotting.legend_label(label), **options)
    if second in measured:
        entry = plotting.legend_label(", ".join(filter(None, [label, second_name])))
        ax.plot(measured["step"], measured[second], label=entry, color=line.get_color(), linestyle=":")
    if column == "kl" and history.factored_gap:
        plotting.reference_line(ax, history.factored_gap, f"factored gap, {history.factored_gap:.2g}")
    if logarithmic and (measured[column] > 0).any():
        plotting.log_scale(ax, "y")
    if label or second in measured:
        plotting.legend(ax)
    return ax


def training(history: TrainingHistory, subject: str, axes: Sequence[Axes] | None, label: str, style: Style) -> Figure:
    grid: Any = plotting.panels(1, len(_TRAINING), (3.8, 3.4))[1] if axes is None else np.ravel(np.array(axes))
    if len(grid) != len(_TRAINING):
        raise ValueError(f"axes must hold {len(_TRAINING)} axes, one for each panel, but has {len(grid)}.")
    for ax, column in zip(grid, _TRAINING):
        training_curve(history, column, subject if column == "kl" else "", ax, label, style)
    return grid[0].figure
