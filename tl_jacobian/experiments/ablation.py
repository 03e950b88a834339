"""Do the directions that survive the bottleneck matter to the model?"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core import plotting
from tl_jacobian.core.checks import check_choice, check_int
from tl_jacobian.core.divergence import kl_divergence
from tl_jacobian.core.moments import Moments
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.core.subspace import Subspace
from tl_jacobian.core.table import Table
from tl_jacobian.experiments.edits import Change, EditSite
from tl_jacobian.host.activations import read_activations
from tl_jacobian.host.batching import Batcher, real_tokens
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import Prompts, read_prompts
from tl_jacobian.steering import read_subspace

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class ChannelAblation(Table):
    """For each `subspace` and size `k`: `loss_change` and `kl` in nats a token, and the `variance` share removed.

    The random rows are means over draws, with their standard deviations in the `_spread` columns.
    """

    clean_loss: float

    def plot(self, ax: Axes | None = None, *, measure: str = "kl") -> Axes:
        """Bars for one `measure`: "kl", "loss_change" or "variance"."""
        names = {
            "kl": "KL from the clean model (nats)",
            "loss_change": "change in loss (nats)",
            "variance": "share of variance removed",
        }
        check_choice("measure", measure, names)
        title = f"Mean-ablation at {self.provenance.options['at']}"
        ax = plotting.axes(ax, "dimensions ablated", names[measure], title)
        colours = (*plotting.COLOURS[:2], plotting.GREY)
        for number, (name, rows) in enumerate(self.table.groupby("subspace", sort=False)):
            places = torch.arange(len(rows)).numpy() + 0.27 * (number - 1)
            spread = rows[f"{measure}_spread"] if name == "random" else None
            bars = ax.bar(places, rows[measure], 0.27, yerr=spread, label=name, color=colours[number])
            ax.bar_label(bars, fmt="%.2g", fontsize=7)
        ax.set_xticks(range(len(rows)), rows["k"])
        plotting.legend(ax)
        return ax


def ablate_channel(
    model: Any,
    channel: Subspace | Tensor,
    prompts: Prompts,
    *,
    at: str | None = None,
    ranks: Sequence[int] | None = None,
    draws: int = 5,
    max_tokens: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> ChannelAblation:
    """Mean-ablate the channel, against the top principal components and random subspaces of the same size.

    `ranks` ablates the channel's leading k directions for each k; by default, all of it. Each prompt's first
    token is neither edited nor counted: it often has a huge norm, and would be the first principal component.
    """
    host = Host(model)
    span, site = read_subspace(channel, at)
    sizes = sorted({check_int("each rank", k, 1, span.dim) for k in ranks or [span.dim]})
    draws = check_int("draws", draws, 1)
    tokens = read_prompts(host, prompts, max_tokens=max_tokens)
    if max(map(len, tokens)) < 3:
        raise ValueError("the loss after the first token needs a prompt of at least three tokens.")

    with host.measuring():
        moments = Moments(len(span.basis))
        for _, real, activations in read_activations(host, tokens, [site], progress):
            span.project(activations[site][0, 0])  # Raises if the widths differ.
            moments.add(activations[site][:, 1:][real[:, 1:]])
        generator = torch.Generator().manual_seed(seed)
        principal = Subspace(moments.principal_directions(span.dim))
        named = [("channel", span), ("principal components", principal)]
        named += [("random", span.random_like(generator)) for _ in range(draws)]
        variants = [(name, k, whole.leading(k)) for name, whole in named for k in sizes]
        changes: list[Change] = [torch.zeros_like, *(partial(_to_mean, part, moments.mean) for _, _, part in variants)]

        editor = EditSite(host, site, len(span.basis), None, last_only=False)
        totals = torch.zeros(len(changes), 2, dtype=torch.float64)
        with progress_bar(len(tokens) * len(changes), "Ablating", "pass", progress) as bar:
            for rows, batch in Batcher(host, tokens).batches(editor.batch_tokens):
                batch = batch.to(host.device)
                real = real_tokens(tokens, rows)
                for number, logits in enumerate(editor.each(editor.prepare(batch), changes)):
                    log_probs = logits[:, 1:].log_softmax(-1)
                    if not number:
                        clean = log_probs
                    losses = -log_probs[:, :-1].gather(-1, batch[:, 2:, None].to(logits.device))[..., 0].cpu()
                    totals[number, 0] += losses[real[:, 2:]].sum(dtype=torch.float64)
                    totals[number, 1] += kl_divergence(clean, log_probs).cpu()[real[:, 1:]].sum(dtype=torch.float64)
                    bar.update(len(rows))

    totals /= torch.tensor([sum(max(0, len(prompt) - skipped) for prompt in tokens) for skipped in (2, 1)])
    (clean_loss, _), *results = totals.tolist()
    each = pd.DataFrame(
        [
            (name, k, loss - clean_loss, kl, _variance_share(part, moments))
            for (name, k, part), (loss, kl) in zip(variants, results)
        ],
        columns=["subspace", "k", "loss_change", "kl", "variance"],
    ).groupby(["subspace", "k"], sort=False)
    table = each.mean().join(each.std().fillna(0.0).add_suffix("_spread")).reset_index()
    return ChannelAblation(table, host.provenance(len(tokens), at=site, draws=draws, seed=int(seed)), clean_loss)


def _to_mean(span: Subspace, mean: Float[Tensor, " d"], x: Float[Tensor, "batch pos d"]) -> Tensor:
    change = span.project(mean.to(x) - x)
    change[:, 0] = 0
    return change


def _variance_share(span: Subspace, moments: Moments) -> float:
    return float(span.project(moments.scatter).trace() / moments.scatter.trace())
