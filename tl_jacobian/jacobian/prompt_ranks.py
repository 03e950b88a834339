"""The ranks of single prompts' Jacobians."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core import plotting
from tl_jacobian.core.checks import check_choice
from tl_jacobian.core.result import Table
from tl_jacobian.core.spectrum import gram_spectrum
from tl_jacobian.core.threads import side_by_side
from tl_jacobian.jacobian.cumulative import describe_options, rescaled
from tl_jacobian.jacobian.linearise.linearised import Linearised

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Measure = Literal["effective_rank", "stable_rank"]


@dataclass(frozen=True, eq=False, repr=False)
class PromptRanks(Table, tag="PromptRanks"):
    """For each `prompt`, the `effective_rank` and `stable_rank` of its own Jacobian from each `layer` to the end."""

    def quartiles(self, measure: Measure = "effective_rank") -> pd.DataFrame:
        """By layer, the `lower` quartile, the `median` and the `upper` quartile over the prompts."""
        check_choice("measure", measure, ("effective_rank", "stable_rank"))
        by_layer = self.table.groupby("layer")[measure]
        return pd.DataFrame(
            {name: by_layer.quantile(q) for name, q in (("lower", 0.25), ("median", 0.5), ("upper", 0.75))}
        )

    def plot(self, ax: Axes | None = None, *, measure: Measure = "effective_rank", label: str = "") -> Axes:
        """The median of `measure` against the first block, in a band that holds the middle half of the prompts."""
        table, origin = self.quartiles(measure), self.provenance
        title = f"Single-prompt Jacobians of {origin.model}, {origin.n_prompts} prompts"
        ax = plotting.axes(
            ax, "first block", f"{measure.replace('_', ' ')} (median and quartiles)", title, whole_x=True
        )
        label = label or describe_options(origin).removeprefix(", ") or "in the stream"
        (line,) = ax.plot(table.index, table["median"], marker="o", label=plotting.legend_label(label))
        ax.fill_between(table.index, table["lower"], table["upper"], color=line.get_color(), alpha=0.25, linewidth=0)
        ax.update_datalim([(table.index[0], 0)])
        ax.autoscale_view()
        plotting.legend(ax)
        return ax

    def __repr__(self) -> str:
        origin, table = self.provenance, self.quartiles()
        lower, median, upper = table.iloc[0]
        return (
            f"PromptRanks({origin.model}, {origin.n_prompts} prompts{describe_options(origin)}: median effective rank "
            f"{median:.1f} from block {table.index[0]}, quartiles {lower:.1f} to {upper:.1f})"
        )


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
