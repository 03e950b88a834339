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
from tl_jacobian.core.subspace import Subspace, as_subspace
from tl_jacobian.core.uncertainty import p_value

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class ChannelOverlap(Table, tag="ChannelOverlap"):
    """For each `feature`: its `overlap` with the channel, the `chance` level and its spread, and a `p_value`.

    The p-value is the share of random channels that overlap at least as much, with one added above and below.
    """

    def plot(self, ax: Axes | None = None) -> Axes:
        ax = plotting.axes(ax, "overlap (mean squared cosine)", "feature", "Overlap with the channel")
        table, places = self.table, range(len(self.table))
        ax.barh(places, table["overlap"], label="measured")
        spread = 2 * table["chance_spread"]
        ax.errorbar(table["chance"], places, xerr=spread, fmt="o", color="black", label="chance ± 2 s.d.")
        ax.set_yticks(places, [plotting.literal(name) for name in table["feature"]])
        ax.invert_yaxis()
        plotting.legend(ax, loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=2)
        return ax

    def __repr__(self) -> str:
        best = self.table.iloc[int((self.table["overlap"] / self.table["chance"]).to_numpy().argmax())]
        return (
            f"ChannelOverlap(best of {len(self.table)}: {best['feature'][:40]!r} overlaps by {best['overlap']:.2g}, "
            f"chance {best['chance']:.2g}, uncorrected p = {best['p_value']:.2g})"
        )


def channel_overlap(
    channel: Subspace | Tensor, features: Mapping[Any, Subspace | Tensor], *, draws: int = 200, seed: int = 0
) -> ChannelOverlap:
    """The channel's overlap with each named subspace, against random channels. A tensor spans its rows."""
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
    generator = seeded(seed)
    randoms = (span.random_like(generator) for _ in range(draws))
    null = pd.DataFrame([[random.overlap(other) for other in known.values()] for random in randoms])
    table["chance_spread"] = null.std()
    table["p_value"] = [p_value(overlap, null[row].tolist(), 1e-6) for row, overlap in enumerate(table["overlap"])]
    return ChannelOverlap(table, Provenance(repr(span), options={"at": span.site, "draws": draws, "seed": int(seed)}))
