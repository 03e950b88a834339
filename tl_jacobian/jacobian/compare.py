"""Comparing stacks: across models or checkpoints, and across sample sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy
import pandas as pd
import torch

from tl_jacobian.core import plotting
from tl_jacobian.core.checks import seeded
from tl_jacobian.core.devices import CPU, Device
from tl_jacobian.core.display import count
from tl_jacobian.core.merging import merge
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.result import Table
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import Position, Prompts, read_prompts, resolve_position
from tl_jacobian.jacobian import plots
from tl_jacobian.jacobian.api import layer_jacobians
from tl_jacobian.jacobian.cumulative import describe_options, describe_subject, name_blocks
from tl_jacobian.jacobian.request import Context, Freeze, Method
from tl_jacobian.jacobian.stack import JacobianStack

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class StackComparison(Table, tag="StackComparison"):
    """What `compare_stacks` gives. Its table has each stack's `profile()`, under a `label` column.

    If any stack has groups, a `rank_error` column has the standard error of its cumulative rank. By label, `sources`
    has each stack's provenance, and `widths` its d_model. The products of the `unchained` stacks are not derivatives.
    """

    sources: dict[str, Provenance]
    widths: dict[str, int] = field(default_factory=dict)
    unchained: tuple[str, ...] = ()

    _reading: ClassVar[str] = (
        "Each line is one stack's effective rank from a block to the end. The rank grows with the number of prompts, "
        "so compare stacks that were measured on the same ones."
    )

    def plot(self, ax: Axes | None = None, *, label: str = "", **style: Any) -> Axes:
        """Draw each stack's cumulative effective rank against depth, with its error if it has one.

        Args:
            ax: the axes to draw on, which are returned. By default, those of a new figure.
            label: a name to put before each stack's own in the legend.
            style: matplotlib's keywords for the lines.
        """
        for name, table in self._profiles().items():
            by_layer = table.set_index("layer")
            ax = plots.rank_by_depth(
                by_layer["cumulative_effective_rank"],
                ax,
                plotting.labelled(label, name),
                errors=_errors(by_layer),
                d_model=self.widths.get(name),
                subject=self._subject(),
                **style,
            )
        assert ax
        return ax

    def plot_profile(self, **style: Any) -> Figure:
        """A new figure of every column of the profiles against depth. `style` is matplotlib's, for the lines."""
        return plots.profiles(self._profiles(), self._subject(), style)

    def _profiles(self) -> dict[str, pd.DataFrame]:
        return {label: self.table[self.table["label"] == label] for label in self.sources}

    def _subject(self) -> str:
        return _first_few(list(dict.fromkeys(source.subject() for source in self.sources.values())), 2)

    def _answer(self) -> str:
        ranks, profiles = [], self._profiles()
        kinds = {
            label: name_blocks(range(table["layer"].min(), table["layer"].max() + 1))
            + describe_options(self.sources[label])
            + ", not a derivative" * (label in self.unchained)
            for label, table in profiles.items()
        }
        shared = set(kinds.values()) if len(set(kinds.values())) == 1 else None
        for label, table in profiles.items():
            error = "" if (errors := _errors(table)) is None else f" ± {errors.iloc[0]:.1f}"
            ranks.append(
                f"{label} {table['cumulative_effective_rank'].iloc[0]:.1f}{error}"
                + ("" if shared else f" ({kinds[label]})")
            )
        return f"effective rank of the product{f' of {shared.pop()}' if shared else ''}: {_first_few(ranks, 4)}"

    def _plots(self) -> Iterator[Axes]:
        yield self.plot()
        yield self.plot_profile().axes[0]


def _errors(profile: pd.DataFrame) -> pd.Series | None:
    return profile["rank_error"] if "rank_error" in profile and profile["rank_error"].notna().all() else None


def _first_few(items: list[str], limit: int) -> str:
    """At most `limit` of the items. The last is one of them, since a series of checkpoints ends on it."""
    return "; ".join(items if len(items) <= limit else [*items[: limit - 1], "...", items[-1]])


def compare_stacks(stacks: Mapping[Any, JacobianStack], *, progress: bool = True) -> StackComparison:
    """Put the profiles of several stacks, such as training checkpoints, in one table and figure.

    Args:
        stacks: each stack under its label.
        progress: show a progress bar.

    Returns:
        A `StackComparison`.

    Example:
        >>> models = {"trained": model, "untrained": tj.untrained_twin(model)}
        >>> comparison = tj.compare_stacks({name: tj.layer_jacobians(m, prompts) for name, m in models.items()})
        >>> ax = comparison.plot()
    """
    if not isinstance(stacks, Mapping) or not all(isinstance(s, JacobianStack) for s in stacks.values()):
        raise TypeError("stacks must map labels to stacks, as in {'trained': a, 'untrained': b}.")
    if not stacks:
        raise ValueError("stacks is empty. Pass at least one.")
    named = {str(label): stack for label, stack in stacks.items()}
    if len(named) < len(stacks):
        raise ValueError(f"two of the labels {list(stacks)!r} read the same as text. Rename one.")
    profiles = {label: stack.profile(progress=progress) for label, stack in named.items()}
    for label, stack in named.items():
        if stack.groups is not None:
            profiles[label]["rank_error"] = stack.rank_errors().to_numpy()
    table = pd.concat(profiles, names=["label"]).reset_index("label").reset_index(drop=True)
    sources = {label: stack.provenance for label, stack in named.items()}
    widths = {label: stack.matrices.shape[1] for label, stack in named.items()}
    unchained = tuple(label for label, stack in named.items() if not stack.chains)
    return StackComparison(table, Provenance(", ".join(sources)), sources, widths, unchained)


@dataclass(frozen=True, eq=False, repr=False)
class Convergence(Table, tag="Convergence"):
    """What `convergence_curve` gives: the `effective_rank` of the product of means over the first `n_prompts`.

    `stack` is the mean over all the prompts.
    """

    stack: JacobianStack

    _reading: ClassVar[str] = (
        "The rank of a mean depends on how many prompts are in it. It has settled only where this curve is flat."
    )

    def plot(self, ax: Axes | None = None, *, label: str = "", **style: Any) -> Axes:
        """Draw the rank against the sample size on `ax` or a new figure, under `label`, with matplotlib's `style`."""
        from matplotlib import ticker

        title = "Product of mean layer Jacobians, as the sample grows"
        ax = plotting.axes(ax, "prompts in the mean", "effective rank", title, subject=self._subject())
        plotting.log_scale(ax, "x")
        ax.xaxis.set_major_locator(ticker.LogLocator(base=2))
        ax.xaxis.set_minor_locator(ticker.NullLocator())
        ranks = self.table.set_index("n_prompts")["effective_rank"]
        return plots.rank_curve(ax, ranks, label, None, self.stack.matrices.shape[1], style)

    def to(self, device: Device) -> Convergence:
        """A copy whose stack is on `device`, and is solved there."""
        return replace(self, stack=self.stack.to(device))

    def _subject(self) -> str:
        return describe_subject(self.provenance)

    def _answer(self) -> str:
        sizes, ranks = self.table["n_prompts"].tolist(), self.table["effective_rank"].tolist()
        what = name_blocks(self.stack.layers) + ", not a derivative" * (not self.stack.chains)
        answer = f"{what}, effective rank {ranks[-1]:.1f} of {self.stack.matrices.shape[1]:,}"
        # The last step can be a single prompt, which would make any curve look settled.
        halves = [(size, rank) for size, rank in zip(sizes, ranks) if 2 * size <= sizes[-1]]
        return answer + "".join(f", against {rank:.1f} on {count(size, 'prompt')}" for size, rank in halves[-1:])


def convergence_curve(
    model: Any,
    prompts: Prompts,
    *,
    position: Position = -1,
    context: Context = "full",
    freeze: Freeze = (),
    method: Method = "auto",
    start: int = 0,
    stop: int | None = None,
    seed: int = 0,
    max_tokens: int | None = None,
    memory: float | None = None,
    distributed: bool = False,
    progress: bool = True,
) -> Convergence:
    """Show whether there are enough prompts: the rank of the product of means, as the sample doubles from one.

    Each prompt is run once.

    Args:
        seed: for the order in which the prompts join the sample.
        model, prompts, position, context, freeze, method, start, stop: as in `layer_jacobians`.
        max_tokens, memory, distributed, progress: as in `layer_jacobians`.

    Returns:
        A `Convergence`, which also has the `stack` of the whole sample.

    Example:
        >>> table = tj.convergence_curve(model, prompts[:8], start=2).to_frame()
    """
    tokens = read_prompts(Host(model), prompts, max_tokens=max_tokens)
    order = torch.randperm(len(tokens), generator=seeded(seed), device=CPU).tolist()
    positions = resolve_position(tokens, position)

    def run(rows: list[int]) -> JacobianStack:
        return layer_jacobians(
            model,
            [tokens[row] for row in rows],
            position=[positions[row] for row in rows] if numpy.ndim(position) else position,
            context=context,
            freeze=freeze,
            method=method,
            start=start,
            stop=stop,
            memory=memory,
            distributed=distributed,
            progress=progress,
        )

    stack = run(order[:1])
    rows = [(1, stack.cumulative().effective_rank())]
    while more := order[stack.n_prompts : 2 * stack.n_prompts]:
        stack = merge([stack, run(more)])
        rows.append((stack.n_prompts, stack.cumulative().effective_rank()))
    table = pd.DataFrame(rows, columns=["n_prompts", "effective_rank"])
    return Convergence(table, stack.provenance.with_options(seed=seed), stack)
