"""Are the surviving directions known features?"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
from torch import Tensor

from tl_jacobian.core import plotting
from tl_jacobian.core.checks import check_fits, check_int, seeded
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.result import Table
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.core.subspace import Subspace, as_subspace
from tl_jacobian.core.uncertainty import p_value

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class ChannelOverlap(Table, tag="ChannelOverlap"):
    """For each `feature`: its `overlap` with the channel, beside that of random channels.

    `site` and `dims` describe the feature. `chance` is the random channels' mean overlap, and `chance_spread` their
    standard deviation. `p_value` is the share of them that overlap at least as much, with one added above and below.
    """

    _reading = (
        "An overlap of 1 means that one subspace contains the other. Only an overlap well beyond chance ties a feature "
        "to the channel, and the p-values are not corrected for the number of features."
    )

    def plot(self, ax: Axes | None = None, *, label: str = "", **style: Any) -> Axes:
        """Draw each feature's overlap beside the range of chance, and return the axes.

        Args:
            ax: where to draw. By default, a new figure. Results on one axis share the rows of features of one name.
            label: a name for this result in the legend.
            style: keywords for matplotlib's `plot`.
        """
        table, title = self.table, "Overlap with the channel"
        if ax is None:
            ax = plotting.panels(1, 1, (6.8, min(20, 2.2 + 0.3 * len(table))))[1][0]
        plotting.axes(ax, "overlap (mean squared cosine)", "feature", title, subject=self._subject())
        names = [plotting.literal(name) for name in table["feature"]]
        look = plotting.line_style(style, marker="o", linestyle="", clip_on=False)
        (dots,) = ax.plot(
            table["overlap"], names, label=plotting.legend_label(plotting.labelled(label, "measured")), **look
        )
        low, high = (table["chance"] + sign * 2 * table["chance_spread"] for sign in (-1, 1))
        name = plotting.legend_label(plotting.labelled(label, "chance ± 2 s.d."))
        ax.hlines(names, low, high, color=dots.get_color(), alpha=0.3, linewidth=8, label=name)
        ax.set_xlim(0, 1.05 * ax.dataLim.x1)
        ax.set_ylim(ax.dataLim.y1 + 0.5, -0.5)
        plotting.legend(ax, loc="upper left", bbox_to_anchor=(1, 1))  # Every row can be full.
        return ax

    def _answer(self) -> str:
        best = self.table.iloc[int((self.table["overlap"] / self.table["chance"]).to_numpy().argmax())]
        return (
            f"best of {len(self.table)}: {best['feature'][:40]!r} overlaps by {best['overlap']:.2g}, "
            f"chance {best['chance']:.2g}, uncorrected p = {best['p_value']:.2g}"
        )


def channel_overlap(
    channel: Subspace | Tensor,
    features: Mapping[Any, Subspace | Tensor],
    *,
    draws: int = 200,
    seed: int = 0,
    progress: bool = True,
) -> ChannelOverlap:
    """The channel's overlap with each named subspace, against random channels.

    Args:
        channel: a subspace, or a tensor whose rows span one.
        features: a subspace or such a tensor for each name, such as a probe's subspace or rows of a decoder.
        draws, seed: how many random channels to compare with, and their seed.
        progress: show a progress bar.

    Returns:
        A `ChannelOverlap`, with a row for each feature.

    Example:
        >>> channel = tj.layer_jacobians(model, prompts).cumulative().input_subspace(4)
        >>> overlap = tj.channel_overlap(channel, {"first tokens": model.W_E[:4]})
    """
    if not isinstance(features, Mapping) or not features:
        raise TypeError("features must map names to subspaces, as in {'colour': subspace}, and not be empty.")
    span, draws = as_subspace(channel), check_int("draws", draws, 2)
    check_fits(f"a null of {draws:,} draws", 100 * draws * len(features), "Pass fewer draws=.")
    known = {str(name): as_subspace(feature) for name, feature in features.items()}
    table = pd.DataFrame(
        [
            (name, other.site or "", other.dim, span.overlap(other), span.chance_overlap(other))
            for name, other in known.items()
        ],
        columns=["feature", "site", "dims", "overlap", "chance"],
    )
    generator, rows = seeded(seed), []
    with progress_bar(draws, "Random channels", "draw", progress) as bar:
        for _ in range(draws):
            random = span.random_like(generator)
            rows.append([random.overlap(other) for other in known.values()])
            bar.update()
    null = pd.DataFrame(rows)
    table["chance_spread"] = null.std()
    table["p_value"] = [p_value(overlap, null[row].tolist(), 1e-6) for row, overlap in enumerate(table["overlap"])]
    subject = f"a channel of {span._answer()}"
    return ChannelOverlap(table, Provenance(subject, options={"at": span.site, "draws": draws, "seed": int(seed)}))
