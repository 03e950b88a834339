"""Figures of Jacobian stacks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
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
    "self_alignment": ("self-alignment (dotted: chance)", False),
    "complex_fraction": ("share of complex eigenvalues", False),
}
_VARIANTS: dict[str, dict[str, Any]] = {
    "trained": {"label": "the model", "linestyle": "-", "linewidth": 2.2, "marker": "o"},
    "random": {"label": "random N (± s.d.)", "linestyle": "--", "linewidth": 1.2},
    "untrained": {"label": "untrained", "linestyle": "-", "linewidth": 0.9, "marker": "s", "markerfacecolor": "white"},
    "without_skip": {"label": "without the skip", "linestyle": ":", "linewidth": 1.2},
}


def rank_by_depth(ranks: pd.Series, ax: Axes | None, label: str) -> Axes:
    title = "Product of layer Jacobians, from a block to the end"
    ax = plotting.axes(ax, "first block in the product", "effective rank", title, whole_x=True)
    return plotting.curve_from_zero(ax, ranks.index, ranks, label)


def profiles(tables: Mapping[str, pd.DataFrame]) -> Figure:
    figure, grid = plotting.panels(2, 4)
    for ax, (column, (name, logarithmic)) in zip(grid, _COLUMNS.items()):
        plotting.axes(ax, "layer", name, whole_x=True)
        for label, table in tables.items():
            ax.plot(table["layer"], table[column], marker=".", label=plotting.legend_label(label))
            if column == "self_alignment":
                ax.axhline(table["self_alignment_chance"].iloc[0], **plotting.REFERENCE_LINE)
        if logarithmic:
            ax.set_yscale("log")
    if any(tables):
        plotting.legend(grid[0])
    return figure


def eigenvalues(values: Complex[Tensor, "layer d"], layers: range) -> Figure:
    columns = min(len(layers), 4 if len(layers) <= 16 else 6)
    figure, grid = plotting.panels(math.ceil(len(layers) / columns), columns, (3.0, 2.8))
    angles = torch.linspace(0, math.tau, 200)
    for ax, layer, points in zip(grid, layers, values):
        plotting.axes(ax, "real part", "imaginary part", f"layer {layer}")
        ax.plot(angles.cos(), angles.sin(), **plotting.REFERENCE_LINE)
        ax.scatter(points.real, points.imag, s=max(3, 300 / len(points)), linewidths=0)
        ax.set_aspect("equal", adjustable="datalim")
    for ax in grid[len(layers) :]:
        ax.remove()
    figure.suptitle("Eigenvalues of each layer's Jacobian (dotted: the unit circle)")
    return figure


def cumulative_spectra(spectra: Sequence[Spectrum], layers: range, ax: Axes | None) -> Axes:
    ax = plotting.axes(ax, "rank", "singular value / largest", "Spectrum of the product from a block to the end")
    for spectrum, colour in zip(spectra, plotting.depth_colours(ax, layers, "first block in the product")):
        values = spectrum.values / spectrum.values[0]
        ax.loglog(range(1, len(values) + 1), values, color=colour, linestyle="-")
    ax.set_ylim(max(1e-4, ax.get_ylim()[0]), 1.3)
    return ax


def dose_response(table: pd.DataFrame, verdicts: Sequence[str], ax: Axes | None) -> Axes:
    ax = plotting.axes(ax, "dose c of the non-normal part N (1 is the model)", "effective rank of the product")
    ax.set_title("\n".join(verdicts), fontsize=9, multialignment="left")
    for (variant, order), curve in table.sort_values("dose").groupby(["variant", "order"], sort=False):
        colour, rank = plotting.COLOURS[ORDERS.index(order)], curve["effective_rank"]
        ax.semilogy(curve["dose"], rank, color=colour, markersize=4, **_VARIANTS[str(variant)] | {"label": ""})
        ax.fill_between(curve["dose"], rank - curve["spread"], rank + curve["spread"], color=colour, alpha=0.2, lw=0)
    for order in table["order"].unique():
        ax.plot([], [], color=plotting.COLOURS[ORDERS.index(order)], linestyle="-", lw=5, label=f"{order} order")
    for variant in table["variant"].unique():
        ax.plot([], [], color="black", markersize=4, **_VARIANTS[variant])
    ax.axvline(1, color=plotting.GREY, linewidth=0.6)
    plotting.legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
    return ax
