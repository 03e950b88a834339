"""Figures of Jacobian stacks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Complex
from torch import Tensor

from tl_jacobian.core import plotting
from tl_jacobian.core.spectrum import Spectrum
from tl_jacobian.jacobian.schur import ORDERS

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLUMNS = {  # Each column's axis label, and whether its scale is logarithmic.
    "effective_rank": ("effective rank of the layer", False),
    "cumulative_effective_rank": ("effective rank, layer to end", False),
    "spectral_radius": ("spectral radius", True),
    "spectral_norm": ("spectral norm", True),
    "condition_number": ("condition number", True),
    "henrici": ("departure from normality", False),
    "self_alignment": ("self-alignment", False),
    "complex_fraction": ("share of complex eigenvalues", False),
}
_VARIANTS: dict[str, dict[str, Any]] = {
    "trained": {"label": "the model", "linestyle": "-", "linewidth": 2.2, "marker": "o"},
    "random": {"label": "random N (± s.d.)", "linestyle": "--", "linewidth": 1.2},
    "untrained": {"label": "untrained", "linestyle": "-", "linewidth": 0.9, "marker": "s", "markerfacecolor": "white"},
    "without_skip": {"label": "without the skip", "linestyle": ":", "linewidth": 1.2},
}
ERROR_BAND = "± 1 standard error"


def rank_by_depth(
    ranks: pd.Series,
    ax: Axes | None,
    label: str,
    *,
    errors: pd.Series | None = None,
    d_model: int | None = None,
    subject: str = "",
    **style: Any,
) -> Axes:
    title = "Product of layer Jacobians, from a block to the end"
    ax = plotting.axes(ax, "first block in the product", "effective rank", title, subject=subject, whole_x=True)
    band = None if errors is None else (ranks - errors, ranks + errors, ERROR_BAND)
    return rank_curve(ax, ranks, label, band, d_model, style)


def rank_curve(
    ax: Axes,
    ranks: pd.Series,
    label: str,
    band: tuple[pd.Series, pd.Series, str] | None,
    d_model: int | None,
    style: dict[str, Any],
) -> Axes:
    """A line under the level of d_model. `band` is a lower edge, an upper edge and a name for the legend."""
    if d_model is not None:
        plotting.reference_line(ax, d_model, f"d_model = {d_model:,}")
    plotting.curve_from_zero(ax, ranks.index, ranks, label, **style)
    if band is not None:
        lower, upper, name = band
        shade: dict[str, Any] = {"alpha": 0.25, "linewidth": 0}
        colour = ax.lines[-1].get_color()
        if len(ranks) > 1:
            ax.fill_between(ranks.index, lower, upper, color=colour, **shade)
        else:
            ax.vlines(ranks.index, lower, upper, color=colour, alpha=0.25, linewidth=10)
        if name not in ax.get_legend_handles_labels()[1]:
            ax.fill_between([], [], [], color=plotting.GREY, label=name, **shade)
        plotting.legend(ax)
    return ax


def profiles(tables: Mapping[str, pd.DataFrame], subject: str, style: dict[str, Any]) -> Figure:
    figure, grid = plotting.panels(2, 4)
    for ax, (column, (name, logarithmic)) in zip(grid, _COLUMNS.items()):
        plotting.axes(ax, "layer", name, whole_x=True)
        for label, table in tables.items():
            line = plotting.line_style(style, marker=".", label=plotting.legend_label(label))
            ax.plot(table["layer"], table[column], **line)
            if column == "self_alignment":
                plotting.reference_line(ax, table["self_alignment_chance"].iloc[0], "chance")
        if logarithmic and any(table[column].between(0, math.inf, "neither").any() for table in tables.values()):
            plotting.log_scale(ax, "y")
    if any(tables):
        plotting.legend(grid[0])
    figure.suptitle(plotting.literal(f"Profile of the layer Jacobians: {subject}"), fontsize=11)
    return figure


def eigenvalues(values: Complex[Tensor, "layer d"], layers: range, subject: str, style: dict[str, Any]) -> Figure:
    columns = min(len(layers), 4 if len(layers) <= 16 else 6)
    figure, grid = plotting.panels(math.ceil(len(layers) / columns), columns, (max(3.0, 5 / columns), 2.8))
    angles = np.linspace(0, math.tau, 200)
    for ax, layer, points in zip(grid, layers, values.numpy()):
        plotting.axes(ax, "real part", "imaginary part", f"layer {layer}")
        ax.plot(np.cos(angles), np.sin(angles), **plotting.REFERENCE_LINE)
        size = min(6, max(3, 300 / len(points)) ** 0.5)
        dots = plotting.line_style(style, linestyle="none", marker="o", markersize=size, markeredgewidth=0)
        ax.plot(points.real, points.imag, **dots)
        ax.set_aspect("equal", adjustable="datalim")
    for ax in grid[len(layers) :]:
        ax.remove()
    title = f"Eigenvalues of each layer's Jacobian (dotted: the unit circle)\n{plotting.literal(subject)}"
    figure.suptitle(title, fontsize=11)
    return figure


def cumulative_spectra(
    spectra: Sequence[Spectrum], layers: range, ax: Axes | None, label: str, style: dict[str, Any]
) -> Axes:
    title = "Spectrum of the product from a block to the end"
    ax = plotting.axes(ax, "rank", "singular value / largest", title, subject=spectra[0].subject)
    # Stacks of the same blocks share one colour bar.
    drawn = [line.get_color() for line in ax.lines if line.get_gid() == str(layers)]
    colours = drawn or plotting.depth_colours(ax, layers, "first block in the product")
    for spectrum, colour in zip(spectra, colours):
        values = (spectrum.values / (spectrum.values[0] or 1)).numpy()
        line = plotting.line_style(style, color=colour, linestyle="-", gid=str(layers))
        ax.plot(range(1, len(values) + 1), values, **line)
    if label:
        ax.lines[-len(spectra)].set_label(plotting.legend_label(label))
        plotting.legend(ax, loc="lower left")
    ax.set_ylim(max(1e-4, 0.8 * min(1, ax.dataLim.minposy)), 1.3)  # A zero product has no positive value.
    plotting.log_scale(ax, "x")
    plotting.log_scale(ax, "y")
    return ax


def dose_response(
    table: pd.DataFrame, verdicts: Sequence[str], ax: Axes | None, subject: str, label: str, style: dict[str, Any]
) -> Axes:
    """Responses that share `ax` take the next colours, and add their verdicts to its title."""
    ax = ax or plotting.panels(1, 1, (7.6, 5))[1][0]
    n_earlier = sum(line.get_gid() == "dose 1" for line in ax.lines)
    earlier = ax.get_title().splitlines() if n_earlier else []
    x, y = "dose c of the non-normal part N (1 is the model)", "effective rank of the product"
    plotting.axes(ax, x, y, subject=subject)
    prefix = f"{label}: " if label else ""
    lines = [*earlier, *(plotting.literal(prefix + verdict) for verdict in verdicts)]
    ax.title.set(text="\n".join(lines), fontsize=9, multialignment="left")

    for order, curves in table.sort_values("dose").groupby("order"):
        colour = plotting.COLOURS[(len(ORDERS) * n_earlier + ORDERS.index(order)) % len(plotting.COLOURS)]
        for variant, curve in curves.groupby("variant"):
            look = plotting.line_style(style, color=colour, markersize=4, **_VARIANTS[str(variant)] | {"label": ""})
            rank, spread, colour = curve["effective_rank"], curve["spread"], look["color"]
            ax.plot(curve["dose"], rank, **look)
            ax.fill_between(curve["dose"], rank - spread, rank + spread, color=colour, alpha=0.2, lw=0)
        ax.plot([], [], color=colour, linestyle="-", lw=5, label=plotting.legend_label(f"{prefix}{order} order"))
    for variant in table["variant"].unique():
        if _VARIANTS[variant]["label"] not in ax.get_legend_handles_labels()[1]:
            ax.plot([], [], color="black", markersize=4, **_VARIANTS[variant])
    if table["effective_rank"].any():
        plotting.log_scale(ax, "y")
    ax.axvline(1, color=plotting.GREY, linewidth=0.6, gid="dose 1")
    plotting.legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
    return ax
