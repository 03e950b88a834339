"""One linear generation, measured at each step."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import pandas as pd
from jaxtyping import Int
from torch import Tensor

from tl_jacobian.core.checks import check_int
from tl_jacobian.core.display import count
from tl_jacobian.core.result import Table
from tl_jacobian.logits import explore_trace, plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from plotly.graph_objects import Figure


@dataclass(frozen=True, eq=False, repr=False)
class GenerationTrace(Table, tag="GenerationTrace"):
    """Each step of one linear generation, against the truth and two baselines.

    The table has a row for each `step`, with the `token` that was drawn, and the `kl` (from the truth) and `tv` (total
    variation) of the distribution that it was drawn from. The same measures end in `_one_step` for the fit on the
    empty future alone, and in `_short_context` for the true model given only the last five tokens.

    Attributes:
        tokens: the ids of the generated tokens.
        candidates: the ten likeliest tokens of each step, with their probability under the `true`, `extended` and
            `one_step` distributions.
        target_text: the prompt that was continued. It is empty if the model has no tokenizer.
    """

    tokens: Int[Tensor, " step"]
    candidates: pd.DataFrame
    target_text: str = ""

    _reading: ClassVar[str] = (
        "Each token was drawn from a fixed combination of other prompts' logits. The nearer the extended fit stays to "
        "the truth, and the further below the two baselines, the better that combination stands in for the prompt. "
        "One sample varies a lot."
    )

    def plot(
        self, ax: Axes | None = None, *, measure: Literal["tv", "kl"] = "tv", label: str = "", **style: Any
    ) -> Axes:
        """Draw the distance to the truth at each step, for the fit and both baselines, and return the axes.

        Args:
            ax: the axes to draw on. By default, those of a new figure.
            measure: "tv" for total variation, or "kl".
            label: names this trace in the legend.
            style: matplotlib's keywords for the lines.
        """
        return plots.distances(self.table, measure, ax, self._subject(), label, style)

    def plot_step(self, step: int, ax: Axes | None = None, *, label: str = "", **style: Any) -> Axes:
        """Draw the true, extended and one-step distributions of one next token, and return the axes.

        Args:
            step: which generated token, counted from 0.
            ax: the axes to draw on. By default, those of a new figure.
            label: names this trace in the title.
            style: matplotlib's keywords for the bars.
        """
        step = check_int("step", step, 0, len(self.tokens) - 1)
        title = f"The likeliest tokens at step {step}" + (f": {label}" if label else "")
        return plots.distributions(self.candidates[self.candidates["step"] == step], ax, title, self._subject(), style)

    def explore(self) -> Figure:
        """A plotly figure whose slider steps through the true, extended and one-step distributions.

        Each step shows the ten likeliest tokens, the text so far and the token that was drawn. The figure needs no
        Python or network behind it: show it in a notebook, or keep it with `write_html(path)`.

        Example:
            >>> generator = tj.fit_linear_generator(model, prompts[0], prompts[1:9], [" and", " but then"])
            >>> figure = generator.trace(model, 4).explore()
        """
        return explore_trace.explore(self)

    def _subject(self) -> str:
        return f"{replace(self.provenance, n_prompts=0).subject()}, one sample of {count(len(self.tokens), 'token')}"

    def _answer(self) -> str:
        fit, one_step, short = self.table[["kl", "kl_one_step", "kl_short_context"]].sum()
        return f"summed KL {fit:.3g}; one-step fit {one_step:.3g}, five-token context {short:.3g}"
