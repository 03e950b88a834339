"""The ranks of single prompts' Jacobians."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core import plotting
from tl_jacobian.core.checks import check_choice
from tl_jacobian.core.result import Table
from tl_jacobian.core.spectrum import gram_spectrum
from tl_jacobian.core.threads import side_by_side
from tl_jacobian.jacobian import plots
from tl_jacobian.jacobian.cumulative import describe_options, describe_subject, rescaled
from tl_jacobian.jacobian.linearise.linearised import Linearised

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Measure = Literal["effective_rank", "stable_rank"]


@dataclass(frozen=True, eq=False, repr=False)
class PromptRanks(Table, tag="PromptRanks"):
    """For each `prompt`, the `effective_rank` and `stable_rank` of its own Jacobian from each `layer` to the end.

    `d_model` is the width of the stream, which bounds them.
    """

    d_model: int | None = None

    _reading: ClassVar[str] = (
        "Each prompt has a Jacobian of its own. Its effective rank counts the directions of a small change that "
        "survive from a block to the end, and can be far below the rank of the mean over prompts."
    )

    def quartiles(self, measure: Measure = "effective_rank") -> pd.DataFrame:
        """By layer, the `lower` quartile, the `median` and the `upper` quartile of `measure` over the prompts."""
        check_choice("measure", measure, ("effective_rank", "stable_rank"))
        by_layer = self.table.groupby("layer")[measure]
        return pd.DataFrame(
            {name: by_layer.quantile(q) for name, q in (("lower", 0.25), ("median", 0.5), ("upper", 0.75))}
        )

    def plot(
        self, ax: Axes | None = None, *, measure: Measure = "effective_rank", label: str = "", **style: Any
    ) -> Axes:
        """Draw the median against the first block, in a band that holds the middle half of the prompts.

        Args:
            ax: the axes to draw on, which are returned. By default, those of a new figure.
            measure: which rank.
            label: the line's name in the legend. By default it names the options of the run.
            style: matplotlib's keywords for the line.
        """
        table, title = self.quartiles(measure), "Jacobians of single prompts, from a block to the end"
        ax = plotting.axes(ax, "first block", measure.replace("_", " "), title, subject=self._subject(), whole_x=True)
        label = label or f"median prompt{describe_options(self.provenance)}"
        band = (table["lower"], table["upper"], "middle half of the prompts")
        return plots.rank_curve(ax, table["median"], label, band, self.d_model, style)

    def _subject(self) -> str:
        return describe_subject(self.provenance)

    def _answer(self) -> str:
        table = self.quartiles()
        lower, median, upper = table.iloc[0]
        rank = f"{median:.1f}" + (f" of {self.d_model:,}" if self.d_model else "")
        return f"median effective rank {rank} from block {table.index[0]}, quartiles {lower:.1f} to {upper:.1f}"

    def _preview(self) -> pd.DataFrame:
        return self.quartiles()


def rank_rows(batch: Linearised, dtype: torch.dtype) -> list[tuple[int, int, float, float]]:
    """Prompt, layer, effective rank and stable rank. Both ranks need only a Gram matrix, in the model's precision."""
    keys, grams = [], []
    for layer, matrices in _from_each_layer(batch, dtype):
        keys += [(number, layer) for number in batch.batch.numbers]
        # Rescaled in place, which also keeps the running product from overflowing.
        found = [(scaled := rescaled(matrix)).T @ scaled for matrix in matrices]
        batch.batch.check_finite(torch.stack([gram.diagonal() for gram in found]), f"the derivative from layer {layer}")
        grams += found
    spectra = side_by_side(gram_spectrum, grams)
    return [(*key, spectrum.effective_rank(), spectrum.stable_rank()) for key, spectrum in zip(keys, spectra)]


def _from_each_layer(batch: Linearised, dtype: torch.dtype) -> Iterator[tuple[int, Float[Tensor, "prompt rows d_in"]]]:
    """Matrices with the singular values of the map from each layer, up to scale."""
    count, product = len(batch.batch.numbers), None
    if batch.head:
        norm, unembedding = batch.head
        product = norm.pull(unembedding.root().expand(count, -1, -1)).to(dtype)
    if not batch.chains:
        yield from batch.from_each_layer(product)
        return
    for layer, block in reversed(batch.blocks.items()):
        product = block.dense().to(dtype) if product is None else block.after(product)
        yield layer, product
