"""Do the stream's coordinates form communities, and do those line up with the Jacobians?"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core import plotting
from tl_jacobian.core.checks import check_choice, check_fits, check_int, seeded
from tl_jacobian.core.devices import CPU, widened
from tl_jacobian.core.moments import Moments
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.result import Table
from tl_jacobian.core.subspace import Subspace
from tl_jacobian.experiments.graphs import Labels, Partition, Scatter, first_components
from tl_jacobian.experiments.plots import Series
from tl_jacobian.host.activations import read_activations
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import Prompts, Tokens, read_prompts
from tl_jacobian.host.sites import resid_site
from tl_jacobian.jacobian.stack import JacobianStack

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SHUFFLED_TOKENS = 2048  # The modularity of shuffled activations barely depends on their number.
REGROUPINGS = 8


@dataclass(frozen=True, eq=False, repr=False)
class ResidualCommunities(Table, tag="ResidualCommunities"):
    """For each `layer`, the number of `communities` among its input's coordinates, and three measures with controls.

    `modularity` is beside `shuffled_modularity`, for activations with each coordinate shuffled over the tokens.

    `coupling` is Spearman's correlation of a coordinate's participation coefficient with its column norm in the
    block's Jacobian. If the two are unrelated it is 0, with a standard deviation of `coupling_spread`. It is NaN if
    either is the same for every coordinate.

    `channel_overlap` is the share of the channel that lies in the span of each community's first principal
    component. `chance` is that of a random channel, and `regrouped_overlap` that of random communities of the same
    sizes. Only an excess over the latter is due to the communities.

    `labels` has each coordinate's community at each layer, or −1 for one that never varies.
    """

    labels: Int[Tensor, "layer d_model"]

    _reading = (
        "Each measure counts only where it stands clear of its controls. An overlap above that of a random channel is "
        "not due to the communities unless it is also above that of random communities."
    )

    def plot(
        self,
        ax: Axes | None = None,
        *,
        measure: Literal["modularity", "coupling", "channel_overlap"] = "modularity",
        label: str = "",
        **style: Any,
    ) -> Axes:
        """Draw one measure against depth, beside its controls, and return the axes.

        Args:
            ax: where to draw. By default, a new figure.
            measure: the column to draw.
            label: a name for this result in the legend.
            style: keywords for matplotlib's `plot`.
        """
        lines = {
            "modularity": {"modularity": "measured", "shuffled_modularity": "shuffled activations"},
            "coupling": {"coupling": "measured"},
            "channel_overlap": {
                "channel_overlap": "measured",
                "regrouped_overlap": "random communities",
                "chance": "random channel",
            },
        }
        check_choice("measure", measure, lines)
        title, table = "Communities of the stream's coordinates", self.table
        ax = plotting.axes(ax, "block", measure.replace("_", " "), title, subject=self._subject(), whole_x=True)
        ax.update_datalim([(table["layer"].min(), 0)])
        series = Series(ax, label, style)
        for kind, (column, name) in enumerate(lines[measure].items()):
            series.add(kind, name, table["layer"], table[column])
        if measure == "coupling":
            band, name = 2 * table["coupling_spread"], series.entry("chance ± 2 s.d.")
            ax.fill_between(table["layer"], -band, band, color=series.colour, alpha=0.12, linewidth=0, label=name)
        return series.finish()

    def _answer(self) -> str:
        mean = self.table.mean()
        return (
            f"mean modularity {mean['modularity']:.2f} (shuffled {mean['shuffled_modularity']:.2f}), coupling "
            f"{mean['coupling']:.2f} (chance ±{mean['coupling_spread']:.2f}), overlap {mean['channel_overlap']:.2g} "
            f"(regrouped {mean['regrouped_overlap']:.2g})"
        )

    def _plots(self) -> Iterator[Axes]:
        yield self.plot()
        yield self.plot(measure="coupling")
        yield self.plot(measure="channel_overlap")


def residual_communities(
    model: Any,
    prompts: Prompts,
    stack: JacobianStack,
    *,
    neighbours: int | None = None,
    k: int | None = None,
    max_tokens: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> ResidualCommunities:
    """Split each block's input coordinates into communities, and compare those with the Jacobians.

    Each coordinate is joined to its most correlated, weighted by the absolute correlation, and Louvain's method splits
    the graph. Every token but each prompt's first is used, in memory that does not grow with the prompts.

    Args:
        model: a TransformerBridge or HookedTransformer. It is measured as it is hooked now.
        prompts: the text, with more tokens than the stream has dimensions.
        stack: this model's `layer_jacobians`, on any prompts. The result has a row for each of its blocks.
        neighbours: how many coordinates each is joined to. By default 20, or all the others if there are fewer.
        k: the size of the channel, which is the top input directions of the product from a block to the stack's
            end. By default 8, or all if there are fewer.
        max_tokens: keep only this many tokens of each prompt.
        seed: fixes Louvain's order and the controls.
        progress: show a progress bar.

    Returns:
        A `ResidualCommunities`, whose docstring defines the columns.

    Example:
        >>> found = tj.residual_communities(model, prompts, tj.layer_jacobians(model, prompts[:8]))
        >>> found.plot(measure="channel_overlap")
    """
    host = Host(model)
    width = host.d_model
    neighbours = check_int("neighbours", min(20, width - 1) if neighbours is None else neighbours, 1, width - 1)
    k, generator = check_int("k", min(8, width) if k is None else k, 1, width), seeded(seed)
    tokens = read_prompts(host, prompts, max_tokens=max_tokens)
    provenance = host.provenance(len(tokens), neighbours=neighbours, k=k, seed=int(seed))
    _check_stack(stack, host, provenance)
    if (n_tokens := sum(len(prompt) - 1 for prompt in set(tokens))) <= width:
        raise ValueError(
            f"the correlations of {width:,} coordinates need more than {width:,} tokens, but the different prompts "
            f"have {n_tokens:,} after their first. Pass more or longer prompts."
        )
    check_fits(
        f"the correlations of {len(stack.layers)} blocks in {width:,} dimensions",
        8 * (len(stack.layers) + 10) * width * (width + SHUFFLED_TOKENS),
        "Pass a stack of fewer blocks.",
    )

    sites = [resid_site(layer, host.n_layers) for layer in stack.layers]
    moments, samples = _read(host, tokens, sites, generator, progress)
    rows, labels = [], []
    for layer, jacobian, own, sample in zip(stack.layers, stack.matrices, moments, samples):
        shuffled = sample.gather(0, torch.rand(sample.shape, generator=generator, device=CPU).argsort(0)).to(
            host.device
        )
        partition, null = (Partition.of(m.scatter, neighbours, int(seed)) for m in (own, Moments.of(shuffled)))
        units = pd.DataFrame(
            {"participation": partition.participation().numpy(), "norm": widened(jacobian, CPU).norm(dim=0).numpy()}
        ).dropna()
        channel = stack.cumulative(layer).input_subspace(k)
        regrouped = (
            partition.labels[torch.randperm(width, generator=generator, device=CPU)] for _ in range(REGROUPINGS)
        )
        rows.append(
            {
                "layer": layer,
                "communities": partition.count,
                "modularity": partition.modularity,
                "shuffled_modularity": null.modularity,
                "coupling": units.corr("spearman").iloc[0, 1],
                "coupling_spread": 1 / math.sqrt(len(units) - 1),  # Exact, over all pairings of the two lists.
                "channel_overlap": _overlap(channel, own.scatter, partition.labels),
                "chance": partition.count / width,
                "regrouped_overlap": statistics.fmean(_overlap(channel, own.scatter, other) for other in regrouped),
            }
        )
        labels.append(partition.labels)
    return ResidualCommunities(pd.DataFrame(rows), provenance, torch.stack(labels))


def _check_stack(stack: JacobianStack, host: Host, provenance: Provenance) -> None:
    remedy = "Pass layer_jacobians(model, prompts), from the same model under the same hooks."
    if not isinstance(stack, JacobianStack):
        raise TypeError(f"stack must be a JacobianStack, but got {type(stack).__name__}. {remedy}")
    if stack.matrices.is_complex():
        raise ValueError(f"stack is complex, so its directions are not in the residual stream. {remedy}")
    if stack.matrices.shape[1] != host.d_model or stack.layers.stop > host.n_layers:
        raise ValueError(f"{stack} does not fit the {host.n_layers} blocks of width {host.d_model}. {remedy}")
    origin = stack.provenance
    if origin.weights and (origin.weights, origin.hooks) != (provenance.weights, provenance.hooks):
        raise ValueError(f"stack was measured with other weights or hooks than {host.name} has now. {remedy}")


def _read(
    host: Host, prompts: Sequence[Tokens], sites: Sequence[str], generator: torch.Generator, progress: bool
) -> tuple[list[Moments], Float[Tensor, "site token d_model"]]:
    """Each site's moments, and its activations at a random few of the tokens, which do not depend on the batches."""
    ends = torch.tensor([len(prompt) - 1 for prompt in prompts], device=CPU).cumsum(0)
    chosen = torch.randint(int(ends[-1]), (SHUFFLED_TOKENS,), generator=generator, device=CPU)
    owners = torch.searchsorted(ends, chosen, right=True)
    positions = 1 + chosen - torch.cat([ends.new_zeros(1), ends])[owners]
    moments = [Moments(host.d_model) for _ in sites]
    samples = torch.zeros(len(sites), SHUFFLED_TOKENS, host.d_model, dtype=host.work_dtype, device=CPU)
    with host.measuring():
        for rows, real, activations in read_activations(host, prompts, sites, progress):
            slots, places = (owners[:, None] == torch.tensor(rows, device=CPU)).nonzero().T
            for site, own, sample in zip(sites, moments, samples):
                own.add(activations[site][:, 1:][real[:, 1:]].to(host.device))
                sample[slots] = activations[site][places, positions[slots]]
    return moments, samples


def _overlap(channel: Subspace, scatter: Scatter, labels: Labels) -> float:
    return float(channel.project(first_components(scatter, labels).T).square().sum()) / channel.dim
