"""Figures of logit matrices and linear generation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core import plotting
from tl_jacobian.core.checks import check_choice
from tl_jacobian.core.display import count
from tl_jacobian.logits.texts import quoted

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DISTRIBUTIONS = {
    "true": ("truth", plotting.GREY),
    "extended": ("extended fit", plotting.COLOURS[0]),
    "one_step": ("one-step fit", plotting.COLOURS[1]),
}
METHODS = {"": "extended fit", "_one_step": "one-step fit", "_short_context": "true model, five-token context"}


def sample_size(histories: Any, futures: Any) -> str:
    return f"{count(histories, 'history', 'histories')} x {count(futures, 'future')}"


def colour_limit(values: Tensor) -> float:
    """The size at which colours saturate. A few outliers would wash out the rest."""
    sizes = values.abs().flatten()
    return float(sizes.kthvalue(max(1, round(0.99 * len(sizes)))).values) or float(sizes.max()) or 1.0


def heat_map(
    values: Float[Tensor, "history future column"],
    names: Sequence[str],
    ax: Axes | None,
    title: str,
    subject: str,
    style: dict[str, Any],
) -> Axes:
    _, n_futures, width = values.shape
    ax = plotting.axes(ax, f"future, with a block of {width} tokens for each", "history", title, subject=subject)
    limit = colour_limit(values)
    signed = float(values.min()) < -0.25 * limit
    scale: dict[str, Any] = {"vmin": -limit, "vmax": limit} if signed else {}
    colours = plotting.DIVERGING if signed else plotting.SEQUENTIAL
    image = plotting.show_grid(ax, values.flatten(1).numpy(), style, interpolation="nearest", cmap=colours, **scale)
    for future in range(1, n_futures):
        ax.axvline(future * width - 0.5, color="black" if signed else "white", linewidth=0.8)
    centres = [(future + 0.5) * width - 0.5 for future in range(len(names))]
    _name_ticks(ax, centres, names)
    ax.locator_params(axis="y", integer=True)
    plotting.colour_bar(ax, image, "centred logit")
    return ax


def kl_curve(table: pd.DataFrame, ax: Axes | None, subject: str, label: str, style: dict[str, Any]) -> Axes:
    ax = plotting.axes(ax, "rank", "mean KL (nats)", "Cost of truncating the logit matrix", subject=subject)
    line = _line(ax, table["rank"], table["kl"], label, "truncated matrix", plotting.line_style(style, marker="o"))
    level = plotting.REFERENCE_LINE | {"color": line.get_color()}
    ax.axhline(table["baseline"].iloc[0], label=_entry(label, "ignoring the history"), **level)
    plotting.log_scale(ax, "x")
    plotting.legend(ax)
    return ax


def persistence(table: pd.DataFrame, ax: Axes | None, subject: str, label: str, style: dict[str, Any]) -> Axes:
    y = "singular value / √(rows · columns)"
    ax = plotting.axes(ax, "rank", y, "The spectrum as the sample grows", subject=subject)
    for (histories, futures), sample in table.groupby(["histories", "futures"]):
        name = f"{sample_size(histories, futures)}: needs rank {sample['rank_needed'].iloc[0]}"
        _line(ax, sample["rank"], sample["value"], label, name, plotting.line_style(style, marker="."))
    plotting.log_scale(ax, "x")
    plotting.log_scale(ax, "y")
    plotting.legend(ax)
    return ax


def distances(
    table: pd.DataFrame, measure: str, ax: Axes | None, subject: str, label: str, style: dict[str, Any]
) -> Axes:
    names = {"tv": "total variation", "kl": "KL (nats)"}
    check_choice("measure", measure, names)
    title = "Distance to the true distribution"
    ax = plotting.axes(ax, "generated token", names[measure], title, subject=subject, whole_x=True)
    for (suffix, name), marker in zip(METHODS.items(), "os^"):  # The markers tell them apart in one colour too.
        look = plotting.line_style(style, marker=marker, markersize=4)
        _line(ax, table["step"], table[measure + suffix], label, name, look)
    plotting.legend(ax)
    return ax


def distributions(candidates: pd.DataFrame, ax: Axes | None, title: str, subject: str, style: dict[str, Any]) -> Axes:
    ax = plotting.axes(ax, "next token", "probability", title, subject=subject)
    places = np.arange(len(candidates))
    for number, (column, (name, colour)) in enumerate(DISTRIBUTIONS.items()):
        defaults: dict[str, Any] = {"width": 0.27, "color": colour}
        ax.bar(places + 0.27 * (number - 1), candidates[column], label=name, **defaults | style)
    _name_ticks(ax, places.tolist(), [quoted(token, 24) for token in candidates["token"]])
    plotting.legend(ax)
    return ax


def _line(ax: Axes, x: pd.Series, y: pd.Series, label: str, name: str, style: dict[str, Any]) -> Any:
    return ax.plot(x, y, label=_entry(label, name), **style)[0]


def _entry(label: str, name: str) -> str:
    return plotting.legend_label(plotting.labelled(label, name))


def _name_ticks(ax: Axes, places: Sequence[float], names: Sequence[str]) -> None:
    ax.set_xticks(places, [plotting.literal(name) for name in names], rotation=45, ha="right", rotation_mode="anchor")
