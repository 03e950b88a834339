"""Figures of logit matrices and linear generation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core import plotting
from tl_jacobian.core.checks import check_choice

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def heat_map(
    values: Float[Tensor, "history future column"], labels: Sequence[str] | None, centred: bool, ax: Axes | None
) -> Axes:
    _, n_futures, width = values.shape
    title = "Extended logit matrix" + (", less its mean row" if centred else "")
    ax = plotting.axes(ax, f"future, with a block of {width} tokens for each", "history", title)
    limit = float(values.abs().max())
    signed = float(values.min()) < -0.25 * limit
    scale = {"cmap": plotting.DIVERGING, "vmin": -limit, "vmax": limit} if signed else {"cmap": plotting.SEQUENTIAL}
    image = ax.imshow(values.flatten(1).numpy(), aspect="auto", interpolation="nearest", **scale)
    for future in range(1, n_futures):
        ax.axvline(future * width - 0.5, color="black" if signed else "white", linewidth=0.8)
    names = [plotting.literal(str(name)) for name in (range(n_futures) if labels is None else labels)][:n_futures]
    centres = [(future + 0.5) * width - 0.5 for future in range(len(names))]
    ax.set_xticks(centres, names, rotation=0 if labels is None else 45, ha="center" if labels is None else "right")
    plotting.colour_bar(ax, image, "centred logit")
    return ax


def kl_curve(table: pd.DataFrame, ax: Axes | None) -> Axes:
    ax = plotting.axes(ax, "rank", "mean KL (nats)", "Cost of truncating the logit matrix")
    ax.semilogx(table["rank"], table["kl"], marker="o", label="truncated matrix")
    ax.axhline(table["baseline"].iloc[0], label="ignoring the history", **plotting.REFERENCE_LINE)
    plotting.legend(ax)
    return ax


def persistence(table: pd.DataFrame, ax: Axes | None) -> Axes:
    ax = plotting.axes(ax, "rank", "singular value / √(rows · columns)", "The spectrum as the sample grows")
    for (histories, futures), sample in table.groupby(["histories", "futures"]):
        label = f"{histories} histories x {futures} futures: needs rank {sample['rank_needed'].iloc[0]}"
        ax.loglog(sample["rank"], sample["value"], marker=".", label=label)
    plotting.legend(ax)
    return ax


def distances(table: pd.DataFrame, measure: str, ax: Axes | None) -> Axes:
    names = {"tv": "total variation", "kl": "KL (nats)"}
    check_choice("measure", measure, names)
    ax = plotting.axes(ax, "generated token", names[measure], "Distance to the true distribution", whole_x=True)
    lines = {
        "": "extended fit",
        "_one_step": "one-step fit",
        "_short_context": "true model, five-token context",
    }
    for suffix, label in lines.items():
        ax.plot(table["step"], table[measure + suffix], marker="o", markersize=4, label=label)
    plotting.legend(ax)
    return ax


def distributions(candidates: pd.DataFrame, step: int, ax: Axes | None) -> Axes:
    ax = plotting.axes(ax, "next token", "probability", f"The likeliest tokens at step {step}")
    places = torch.arange(len(candidates)).numpy()
    bars = (
        ("true", "truth", plotting.GREY),
        ("extended", "extended fit", plotting.COLOURS[0]),
        ("one_step", "one-step fit", plotting.COLOURS[1]),
    )
    for number, (column, label, colour) in enumerate(bars):
        ax.bar(places + 0.27 * (number - 1), candidates[column], 0.27, label=label, color=colour)
    ax.set_xticks(
        places.tolist(),
        [plotting.literal(f"“{token}”") for token in candidates["token"]],
        rotation=45,
        ha="right",
    )
    plotting.legend(ax)
    return ax
