"""Do the directions that survive the bottleneck matter to the model?"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from tl_jacobian.core import plotting
from tl_jacobian.core.checks import check_choice, check_fits, check_int, seeded
from tl_jacobian.core.devices import CPU, converted, widened
from tl_jacobian.core.display import count
from tl_jacobian.core.divergence import kl_divergence
from tl_jacobian.core.moments import Moments
from tl_jacobian.core.result import Table
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.core.subspace import Subspace
from tl_jacobian.experiments.edits import Change, EditSite
from tl_jacobian.experiments.plots import Series
from tl_jacobian.host.activations import read_activations
from tl_jacobian.host.batching import Batcher, real_tokens
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import Prompts, Tokens, read_prompts
from tl_jacobian.steering import read_subspace

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class ChannelAblation(Table, tag="ChannelAblation"):
    """For each `subspace` and size `k`: `loss_change` and `kl` in nats a token, and the `variance` share removed.

    `loss_change_error` and `kl_error` are standard errors over the prompts, for this channel. The random rows are
    means over draws, with their standard deviations in the `_spread` columns, and their errors cover the draws too.
    An error is NaN where there is only one prompt or one draw to estimate it from. `clean_loss` is the loss with no
    edit.
    """

    clean_loss: float

    _reading = (
        "The channel matters if ablating it costs more than ablating random directions, and it is enough if keeping it "
        "costs little. The principal components show what the directions of most variance do. Bars are standard errors."
    )

    def plot(
        self,
        ax: Axes | None = None,
        *,
        measure: Literal["kl", "loss_change", "variance"] = "kl",
        label: str = "",
        **style: Any,
    ) -> Axes:
        """Draw the channel and its controls against the number of dimensions, and return the axes.

        Args:
            ax: where to draw. By default, a new figure.
            measure: the column to draw, with its standard error. The variance has none, and shows the draws' spread.
            label: a name for this result in the legend.
            style: keywords for matplotlib's `plot`.
        """
        names = {
            "kl": "KL from the clean model (nats)",
            "loss_change": "change in loss (nats)",
            "variance": "share of variance removed",
        }
        check_choice("measure", measure, names)
        title, table = f"Mean-ablation at {self.provenance.options['at']}", self.table
        ax = plotting.axes(ax, f"dimensions {self._action}", names[measure], title, subject=self._subject())
        whiskers = f"{measure}_error" if f"{measure}_error" in table else f"{measure}_spread"
        sizes = {*table["k"], *(k for k in ax.get_xticks() if ax.has_data() and k >= 1)}
        plotting.log_scale(ax, "x")
        series = Series(ax, label, style)
        for kind, (name, rows) in enumerate(table.groupby("subspace", sort=False)):
            places = rows["k"] * 1.03 ** (kind - 1)  # Side by side, so that their errors do not hide each other.
            series.add(kind, str(name), places, rows[measure], rows[whiskers].fillna(0))
            if len(rows) == 1:
                point = places.iloc[0], rows[measure].iloc[0]
                ax.annotate(f"{point[1]:.2g}", point, (6, 2), textcoords="offset points", fontsize=8)
        ax.set_xticks(sorted(sizes))
        ax.set_xticks([], minor=True)
        ax.set_xlim(min(sizes) / 1.06, max(sizes) * 1.06)
        values = np.concatenate([line.get_ydata() for line in ax.lines]).astype(float)
        if 0 < 10 * values.min() < values.max():  # The principal components would flatten the rest.
            plotting.log_scale(ax, "y")
        else:
            ax.set_yscale("linear")
            ax.update_datalim([(min(sizes), 0)])
            ax.autoscale_view()
        return series.finish()

    @property
    def _action(self) -> str:
        return "kept" if self.provenance.options.get("keep") else "ablated"

    def _answer(self) -> str:
        k = self.table["k"].max()
        kls = ", ".join(
            f"{row['subspace']} {row['kl']:.3g}" + (f" ± {row['kl_error']:.1g}" if row.get("kl_error", 0) > 0 else "")
            for _, row in self.table[self.table["k"] == k].iterrows()
        )
        return f"KL with {count(k, 'dimension')} {self._action}: {kls}"

    def _preview(self) -> pd.DataFrame:
        return self.table.drop(columns=self.table.filter(like="_spread").columns)


def ablate_channel(
    model: Any,
    channel: Subspace | Tensor,
    prompts: Prompts,
    *,
    at: str | None = None,
    ranks: Sequence[int] | None = None,
    keep: bool = False,
    fit_on: Prompts | None = None,
    draws: int = 5,
    max_tokens: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> ChannelAblation:
    """Mean-ablate the channel, or all but the channel, against principal components and random subspaces.

    Each prompt's first token is neither edited nor counted: it often has a huge norm, and would be the first
    principal component.

    Args:
        model: a TransformerBridge or HookedTransformer. It is measured as it is hooked now.
        channel: a subspace, or a tensor whose rows span one. `at` is its site, if it does not know that.
        prompts: the text to measure the loss and the KL on.
        ranks: for each k, use the leading k directions of every subspace. By default, the channel's own size.
        keep: keep those directions, and mean-ablate the rest. That asks whether they are enough, not just needed.
        fit_on: the prompts that give the mean and the principal components. By default they are `prompts`, which
            flatters the components unless there are many more tokens than directions.
        draws, seed: how many random subspaces to average over, and their seed.
        max_tokens: keep only this many tokens of each prompt.
        progress: show a progress bar.

    Returns:
        A `ChannelAblation`, with a row for each subspace and k.

    Example:
        >>> channel = tj.layer_jacobians(model, prompts[:16], start=2).cumulative().input_subspace(4)
        >>> ablation = tj.ablate_channel(model, channel, prompts[-2:], ranks=[1, 4], fit_on=prompts[:16], draws=2)
    """
    host = Host(model)
    span, site = read_subspace(channel, at)
    sizes, width = _read_ranks(ranks, span.dim), len(span.basis)
    draws, generator = check_int("draws", draws, 1), seeded(seed)
    tokens = read_prompts(host, prompts, max_tokens=max_tokens)
    fitting = tokens if fit_on is None else read_prompts(host, fit_on, max_tokens=max_tokens)
    if max(map(len, tokens)) < 3:
        raise ValueError("the loss after the first token needs a prompt of at least three tokens.")
    if (n_fitted := sum(len(prompt) - 1 for prompt in fitting)) <= sizes[-1]:
        raise ValueError(
            f"{sizes[-1]} principal components need more than {sizes[-1]} tokens, but the prompts have {n_fitted} "
            "after their first. Pass more prompts, or lower ranks=."
        )
    check_fits(
        f"ablating with {draws:,} random subspaces in {width:,} dimensions",
        8 * (draws + 2) * (width * (span.dim + sum(sizes)) + 4 * len(sizes) * len(tokens)) + 40 * width**2,
        "Pass fewer draws= or ranks=.",
    )

    with host.measuring():
        moments = Moments(width)
        for _, real, activations in read_activations(host, fitting, [site], progress):
            span.project(activations[site][0, 0])  # Raises if the widths differ.
            moments.add(activations[site][:, 1:][real[:, 1:]].to(host.device))
        moments = moments.to(host.device)
        named = [("channel", span), ("principal components", Subspace(moments.principal_directions(span.dim)))]
        named += [("random", span.random_like(generator)) for _ in range(draws)]
        variants = [(name, k, whole.leading(k)) for name, whole in named for k in sizes]
        changes = [partial(_to_mean, part.to(host.device), moments.mean, keep) for _, _, part in variants]
        sums = _sums(EditSite(host, site, width, None, last_only=False), tokens, changes, progress)

    # A toy may read tokens that it cannot predict. They have no loss, and with no others the loss is NaN.
    counts = torch.tensor(
        [[sum(t < host.d_vocab_out for t in prompt[2:]), len(prompt) - 1] for prompt in tokens], device=CPU
    )
    clean_loss = float(sums[0, :, 0].sum() / counts[:, 0].sum())
    effects = sums[1:] - sums[0]
    each = pd.DataFrame(
        [
            (name, k, *(effect.sum(0) / counts.sum(0)).tolist(), _variance_removed(part, moments, keep))
            for (name, k, part), effect in zip(variants, effects)
        ],
        columns=["subspace", "k", "loss_change", "kl", "variance"],
    ).groupby(["subspace", "k"], sort=False)
    table = each.mean().join(each.std().fillna(0.0).add_suffix("_spread")).reset_index()
    by_draw = effects.unflatten(0, (-1, len(sizes)))
    over_prompts = _standard_error(torch.cat([by_draw[0], by_draw[1], by_draw[2:].mean(0)]), counts)
    for measure, errors in zip(("loss_change", "kl"), over_prompts.T.numpy()):
        over_draws = (each[measure].var() / draws).where(table["subspace"].to_numpy() == "random", 0.0)
        table[f"{measure}_error"] = (errors**2 + over_draws.to_numpy()) ** 0.5
    options = {"at": site, "draws": draws, "seed": int(seed), "keep": bool(keep), "held_out": fit_on is not None}
    return ChannelAblation(table, host.provenance(len(tokens), **options), clean_loss)


def _read_ranks(ranks: Sequence[int] | None, dim: int) -> list[int]:
    sizes = sorted({check_int("each rank", k, 1, dim) for k in ([] if ranks is None else ranks)})
    return sizes or [dim]


def _sums(
    editor: EditSite, tokens: Sequence[Tokens], changes: Sequence[Change], progress: bool
) -> Float[Tensor, "1+change prompt 2"]:
    """Each prompt's summed loss and KL: first with no change, and then under each."""
    host, changes = editor.host, [torch.zeros_like, *changes]
    sums = torch.zeros(len(changes), len(tokens), 2, dtype=torch.float64, device=CPU)
    with progress_bar(len(tokens) * len(changes), "Ablating", "pass", progress) as bar:
        for rows, batch in Batcher(host, tokens).batches(editor.batch_tokens):
            if batch.shape[1] < 2:  # First tokens are not counted.
                bar.update(len(rows) * len(changes))
                continue
            real = real_tokens(tokens, rows)
            scored = real[:, 2:] & (batch[:, 2:] < host.d_vocab_out)
            counted = torch.stack([pad(scored, (0, 1)), real[:, 1:]], -1)
            following = pad(batch[:, 2:] * scored, (0, 1))
            for number, logits in enumerate(editor.each(editor.prepare(batch), changes)):
                if not number:
                    clean, following = logits[:, 1:].log_softmax(-1), following.to(logits.device)
                scores = torch.stack([_scores(*row) for row in zip(clean, logits[:, 1:], following)])
                sums[number, rows] = widened(scores, CPU).where(counted, 0).sum(1)
                bar.update(len(rows))
    return sums


def _scores(
    clean: Float[Tensor, "pos vocab"], logits: Float[Tensor, "pos vocab"], following: Int[Tensor, " pos"]
) -> Float[Tensor, "pos 2"]:
    """The loss on each `following` token, and the KL from the `clean` log-probabilities."""
    step = max(1, 2**19 // clean.shape[-1] if clean.is_cpu else len(clean))  # A CPU is fastest within its cache.
    found = []
    for truth, part, tokens in zip(clean.split(step), logits.split(step), following.split(step)):
        log_probs = part.log_softmax(-1)
        found.append(torch.stack([-log_probs.gather(-1, tokens[:, None])[:, 0], kl_divergence(truth, log_probs)], -1))
    return torch.cat(found)


def _standard_error(
    sums: Float[Tensor, "row prompt measure"], counts: Float[Tensor, "prompt measure"]
) -> Float[Tensor, "row measure"]:
    """Of each mean over tokens. A prompt's tokens are related, so the prompts are the independent draws."""
    residuals = sums - counts * sums.sum(1, keepdim=True) / counts.sum(0)
    n = (counts > 0).sum(0)
    return ((residuals.square().sum(1) * n / (n - 1)).sqrt() / counts.sum(0)).where(n > 1, math.nan)


def _to_mean(span: Subspace, mean: Float[Tensor, " d"], keep: bool, x: Float[Tensor, "batch pos d"]) -> Tensor:
    gap = converted(mean, x.device, x.dtype) - x
    change = gap - span.project(gap) if keep else span.project(gap)
    change[:, 0] = 0
    return change


def _variance_removed(span: Subspace, moments: Moments, keep: bool) -> float:
    share = float(span.project(moments.scatter).trace() / moments.scatter.trace())
    return max(0.0, 1 - share) if keep else share
