"""Comparing stacks: across models or checkpoints, and across sample sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy
import pandas as pd
import torch

from tl_jacobian.core import plotting
from tl_jacobian.core.checks import seeded
from tl_jacobian.core.merging import merge
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.result import Table
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import Prompts, read_prompts, resolve_position
from tl_jacobian.jacobian import plots
from tl_jacobian.jacobian.api import layer_jacobians
from tl_jacobian.jacobian.stack import JacobianStack

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class StackComparison(Table, tag="StackComparison"):
    """The profiles of several stacks, with a `label` column. `sources` has each one's provenance."""

    sources: dict[str, Provenance]

    def plot(self, ax: Axes | None = None) -> Axes:
        """The cumulative effective rank against depth, with a line for each stack."""
        for label, table in self._profiles().items():
            ax = plots.rank_by_depth(table.set_index("layer")["cumulative_effective_rank"], ax, label)
        assert ax
        return ax

    def plot_profile(self) -> Figure:
        return plots.profiles(self._profiles())

    def _profiles(self) -> dict[str, pd.DataFrame]:
        return {label: self.table[self.table["label"] == label] for label in self.sources}


def compare_stacks(stacks: Mapping[Any, JacobianStack], *, progress: bool = True) -> StackComparison:
    """One table and figure for a labelled set of stacks, such as training checkpoints."""
    if not isinstance(stacks, Mapping) or not all(isinstance(s, JacobianStack) for s in stacks.values()):
        raise TypeError("stacks must map labels to stacks, as in {'trained': a, 'untrained': b}.")
    if not stacks:
        raise ValueError("stacks is empty. Pass at least one.")
    profiles = {str(label): stack.profile(progress=progress) for label, stack in stacks.items()}
    table = pd.concat(profiles, names=["label"]).reset_index("label").reset_index(drop=True)
    sources = {str(label): stack.provenance for label, stack in stacks.items()}
    return StackComparison(table, Provenance(", ".join(sources)), sources)


@dataclass(frozen=True, eq=False, repr=False)
class Convergence(Table, tag="Convergence"):
    """The `effective_rank` of the product of means over the first `n_prompts`. `stack` has them all."""

    stack: JacobianStack

    def plot(self, ax: Axes | None = None) -> Axes:
        ax = plotting.axes(ax, "prompts in the mean", "effective rank of the product of means")
        ax.semilogx(self.table["n_prompts"], self.table["effective_rank"], marker="o", base=2)
        ax.set_ylim(bottom=0)
        return ax


def convergence_curve(
    model: Any, prompts: Prompts, *, seed: int = 0, max_tokens: int | None = None, **options: Any
) -> Convergence:
    """How the rank of the product of means changes as the shuffled sample doubles.

    Each prompt is run once. `options` go to `layer_jacobians`, except `checkpoint` and `groups`.
    """
    for name in options.keys() & {"checkpoint", "groups"}:
        raise ValueError(f"convergence_curve makes several runs, from one prompt up, and cannot take {name}=.")
    tokens = read_prompts(Host(model), prompts, max_tokens=max_tokens)
    order = torch.randperm(len(tokens), generator=seeded(seed), device="cpu").tolist()
    position = options.pop("position", -1)
    positions = resolve_position(tokens, position)

    def run(rows: list[int]) -> JacobianStack:
        own = [positions[row] for row in rows] if numpy.ndim(position) else position
        return layer_jacobians(model, [tokens[row] for row in rows], position=own, **options)

    stack = run(order[:1])
    rows = [(1, stack.cumulative().effective_rank())]
    while more := order[stack.n_prompts : 2 * stack.n_prompts]:
        stack = merge([stack, run(more)])
        rows.append((stack.n_prompts, stack.cumulative().effective_rank()))
    table = pd.DataFrame(rows, columns=["n_prompts", "effective_rank"])
    return Convergence(table, stack.provenance.with_options(seed=seed), stack)
