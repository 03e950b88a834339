"""The result of Schur surgery, and its verdict on each leg of the paper's claim."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from tl_jacobian.core.result import Table
from tl_jacobian.core.uncertainty import margin
from tl_jacobian.jacobian import plots
from tl_jacobian.jacobian.cumulative import describe_subject, name_blocks

if TYPE_CHECKING:
    from matplotlib.axes import Axes

NO_EFFECT = 1e-3  # A relative change in rank below this has no sign.
# The untrained curve is flat if its rank changes by at most this factor, and its log by this share of the model's.
FLAT_FACTOR, FLAT_SHARE = 1.25, 0.25

CLAIMS = {
    "removal": "Removing N widens the channel",
    "random": "A random N widens it further",
    "untrained": "Untrained, it is flat",
}
HOW_TO_RUN = {"random": 'controls=["random"]', "untrained": "untrained=, the stack of untrained_twin(model)"}


@dataclass(frozen=True, eq=False, repr=False)
class DoseResponse(Table, tag="DoseResponse"):
    """What `schur_surgery` found. Its table has the `effective_rank` by `variant`, `order` and `dose`.

    For the random control it is the mean over draws, and `spread` is their standard deviation.
    `normal_ranks` gives the rank at dose 0 for each order, and `rank` is the stack's own. `anchors` has the rows
    at doses 0 and 1, which the verdicts rest on. They judge these stacks: another sample of prompts moves the ranks.
    """

    rank: float
    normal_ranks: dict[str, float]
    anchors: pd.DataFrame | None = None

    _reading: ClassVar[str] = (
        "Dose 1 is the model, and dose 0 removes each layer's non-normal part N. The paper's claim needs all three "
        "legs: the rank is higher at 0, a random N raises it further, and an untrained model's curve is flat."
    )

    @property
    def effects(self) -> dict[str, str]:
        """For each order, whether the non-normal part "lowers", "raises" or "keeps" the rank."""
        return {
            order: "keeps"
            if abs(normal - self.rank) <= NO_EFFECT * self.rank
            else ("lowers" if self.rank < normal else "raises")
            for order, normal in self.normal_ranks.items()
        }

    @property
    def orders_agree(self) -> bool:
        """Whether removing the non-normal part has the same sign of effect in every order."""
        return len(set(self.effects.values())) == 1

    def legs(self) -> pd.DataFrame:
        """A row for each `leg` of the paper's claim and each `order`, with its `verdict` and the `evidence`.

        "removal" holds if the rank is higher at dose 0 than at dose 1. "random" holds if a random N gives a higher
        rank than both, by more than the 95% margin of its draws. "untrained" holds if the twin's rank changes, from
        dose 0 to 1, by a factor of at most 1.25, and its logarithm by at most a quarter as much as the model's.
        A verdict is "holds", "fails", "unclear" (within the margin) or "not run".
        """
        rows = [(leg, order, *result) for order in self.normal_ranks for leg, result in zip(CLAIMS, self._judge(order))]
        table = pd.DataFrame(rows, columns=["leg", "order", "verdict", "evidence"])
        return pd.concat([table[table["leg"] == leg] for leg in CLAIMS], ignore_index=True)

    @property
    def verdicts(self) -> dict[str, str]:
        """For each leg, its verdict over all the orders. See `legs`."""
        found = {}
        for leg, rows in self.legs().groupby("leg", sort=False):
            seen = set(rows["verdict"])
            if leg == "removal" and not self.orders_agree:
                seen = {"orders DISAGREE"}
            elif {"holds", "fails"} <= seen:
                seen = {"varies by order"}
            found[str(leg)] = seen.pop() if len(seen) == 1 else "unclear"
        return found

    def verdict(self) -> str:
        """The verdict on each of the three legs, in one line."""
        return ". ".join(self._headlines())

    def summary(self) -> str:
        """The verdict on each leg, and the effective ranks behind it."""
        legs, lines = self.legs(), ["The paper's claim about the non-normal part N has three legs."]
        for (leg, verdict), headline in zip(self.verdicts.items(), self._headlines()):
            if verdict == "not run":
                lines.append(f"{headline}. Pass {HOW_TO_RUN[leg]}.")
                continue
            lines.append(f"{headline}.")
            lines += [f"  {row.order}: {row.evidence} ({row.verdict})" for row in legs[legs["leg"] == leg].itertuples()]
        if len(self.normal_ranks) == 1:
            lines.append("Only one eigenvalue order was tried, and other orders may disagree.")
        return "\n".join(lines)

    def plot(self, ax: Axes | None = None, *, label: str = "", **style: Any) -> Axes:
        """Draw every variant's rank against the dose, with a colour for each order and the verdicts as the title.

        Args:
            ax: the axes to draw on, which are returned. By default, those of a new figure.
            label: a name to put before this response's verdicts and legend entries.
            style: matplotlib's keywords for the lines.
        """
        return plots.dose_response(self.table, self._headlines(), ax, self._subject(), label, style)

    def _headlines(self) -> list[str]:
        lines = [f"{CLAIMS[leg]}: {verdict}" for leg, verdict in self.verdicts.items()]
        if len(self.normal_ranks) == 1:
            lines[0] += " in the one order tried"
        return lines

    def _judge(self, order: str) -> Iterator[tuple[str, str]]:
        """Each leg's verdict and evidence, in one order."""
        normal = self.normal_ranks[order]
        yield _holds(self.effects[order] == "lowers"), f"{normal:.1f} without N and {self.rank:.1f} with it"

        rows = self.table if self.anchors is None else self.anchors
        found = {(r.variant, r.dose): r for r in rows[rows["order"] == order].to_records()}
        if ("random", 1) in found:
            mean, spread = found["random", 1].effective_rank, found["random", 1].spread
            draws, excess = self.provenance.options["draws"], mean - max(normal, self.rank) * (1 + NO_EFFECT)
            clear = draws > 1 and abs(excess) >= margin(spread / math.sqrt(draws), draws)
            over = f"s.d. {spread:.1f} over {draws} draws" if draws > 1 else "one draw, so no spread"
            evidence = f"{mean:.1f} with a random N, {over}, where it must pass {max(normal, self.rank):.1f}"
            yield _holds(excess > 0) if clear else "unclear", evidence
        else:
            yield "not run", ""

        if ("untrained", 1) in found:
            without, whole = (found["untrained", dose].effective_rank for dose in (0, 1))
            theirs, mine = _factor(without, whole), _factor(normal, self.rank)
            evidence = f"{without:.1f} without N and {whole:.1f} with it, {theirs:.2f}x against the model's {mine:.2f}x"
            limit = min(math.log(FLAT_FACTOR), FLAT_SHARE * abs(math.log(mine)))
            yield _holds(abs(math.log(theirs)) <= max(NO_EFFECT, limit)), evidence
        else:
            yield "not run", ""

    def _subject(self) -> str:
        return describe_subject(self.provenance)

    def _answer(self) -> str:
        normal = dict.fromkeys(f"{bound(self.normal_ranks.values()):.1f}" for bound in (min, max))
        orders = " in one order" if len(self.normal_ranks) == 1 else ""
        verdicts = "; ".join(f"{leg}: {verdict}" for leg, verdict in self.verdicts.items())
        options = self.provenance.options
        blocks = f"{name_blocks(range(options['start'], options['stop']))}, " if "stop" in options else ""
        return (
            f"{blocks}rank {self.rank:.1f}, and {' to '.join(normal)} without N{orders}. Legs of the claim: {verdicts}"
        )

    def _preview(self) -> pd.DataFrame:
        return self.legs()


def _holds(condition: bool) -> str:
    return "holds" if condition else "fails"


def _factor(without: float, whole: float) -> float:
    """How many times wider the channel is without N. Only a zero product has a rank below 1."""
    return max(without, 1) / max(whole, 1)
