"""How far does the Jacobian predict what a steering vector does?"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core import plotting
from tl_jacobian.core.checks import check_fits, real_tensor
from tl_jacobian.core.divergence import kl_divergence
from tl_jacobian.core.result import Table
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.core.subspace import Subspace
from tl_jacobian.experiments.edits import EditSite
from tl_jacobian.experiments.first_order import FirstOrder
from tl_jacobian.host.activations import read_all
from tl_jacobian.host.batching import Batcher
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import Prompts, Tokens
from tl_jacobian.host.resume import Resumable
from tl_jacobian.logits.columns import centred
from tl_jacobian.steering import Positions, read_direction, read_positions
from tl_jacobian.steering.positions import read_edited_prompts

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class SteeringResponse(Table, tag="SteeringResponse"):
    """For each `strength`, the sizes of the `predicted` and `actual` changes in the centred last logits.

    `error` is the size of their difference, and all three are root mean squares over prompts and tokens.
    `relative_error` is against the prediction. `slope` is each raw logit's derivative by the strength.
    """

    slope: Float[Tensor, "prompt vocab"]

    def linear_until(self, tolerance: float = 0.1) -> float:
        """The largest size of strength tried up to which the relative error stays within `tolerance`, or 0."""
        tried = self.table[self.table["strength"] != 0]
        worst = tried.groupby(tried["strength"].abs())["relative_error"].max()
        # Below the best strength, the error is rounding and not curvature.
        passed = (worst.iloc[int(worst.to_numpy().argmin()) :] <= tolerance).cummin()
        return float(passed[passed].index.max()) if passed.any() else 0.0

    def plot(self, ax: Axes | None = None) -> Axes:
        ax = plotting.axes(
            ax,
            "size of the strength",
            "change in the logits (RMS)",
            f"Steering at {self.provenance.options['at']}",
        )
        lines = {
            "predicted": "first-order prediction",
            "actual": "actual change",
            "error": "error of the prediction",
        }
        for sign, suffix, style in ((1, "", "-"), (-1, ", negative strength", "--")):
            side = self.table[sign * self.table["strength"] > 0].sort_values("strength")
            for (column, label), colour in zip(lines.items() if len(side) else (), plotting.COLOURS):
                ax.loglog(
                    side["strength"].abs(),
                    side[column],
                    marker=".",
                    color=colour,
                    linestyle=style,
                    label=label + suffix,
                )
        if limit := self.linear_until():
            ax.axvline(limit, label=f"within 10% up to {limit:.3g}", **plotting.REFERENCE_LINE)
        plotting.legend(ax)
        return ax

    def __repr__(self) -> str:
        return (
            f"SteeringResponse({self.provenance.model}, linear to within 10% up to strength {self.linear_until():.3g})"
        )


def steering_response(
    model: Any,
    prompts: Prompts,
    direction: Float[Tensor, " d"] | Subspace,
    *,
    at: str | None = None,
    strengths: Sequence[float] | None = None,
    positions: Positions = None,
    progress: bool = True,
) -> SteeringResponse:
    """Predict the effect of `steer` on each prompt's last logits to first order, and compare with the real one.

    Args:
        direction, at, positions: as in `steer`. Each prompt may have its own positions.
        strengths: the multiples of `direction` to try. By default they double from 1/256 of the activation's norm
            to twice it.

    Returns:
        A table with a row for each strength, and `linear_until()`.

    Example:
        >>> response = tj.steering_response(model, prompts, vector, at="blocks.6.hook_resid_pre", positions=-1)
        >>> response.linear_until()
    """
    host = Host(model)
    vector, site = read_direction(direction, at)
    if not vector.any():
        raise ValueError("direction is zero, and steers nothing.")
    selection = read_positions(positions)
    tokens, chosen = read_edited_prompts(host, prompts, selection)
    check_fits(
        f"the slopes of {len(tokens):,} prompts x {host.d_vocab_out:,} tokens",
        len(tokens) * host.d_vocab_out * host.work_dtype.itemsize,
        "Pass fewer prompts.",
    )
    with host.measuring():
        editor = EditSite(host, site, len(vector), None, last_only=True)
        if strengths is None:
            unit = read_all(host, tokens[:16], site, -1, False).norm(dim=-1).median() / vector.cpu().norm()
            strengths = [float(unit) * 2.0**power for power in range(-8, 2)]
        sweep = real_tensor("strengths", strengths).flatten().tolist()
        if not any(sweep):
            raise ValueError("strengths must have at least one value that is not zero.")
        vector, first_order = vector.to(host.work_dtype, copy=True), FirstOrder(host, site)
        slopes = torch.empty(len(tokens), host.d_vocab_out, dtype=host.work_dtype)
        totals = torch.zeros(len(sweep), 4, dtype=torch.float64)
        with progress_bar(len(tokens), "Steering", "prompt", progress) as bar:
            for positions_here, rows, batch in _batches(host, tokens, chosen, editor.batch_tokens // 2):
                editor.positions = positions_here
                prepared = editor.prepare(batch)
                clean, slope = _logits_and_slope(first_order, editor, prepared, vector)
                slopes[rows], clean = slope.cpu(), clean.double()
                for number, logits in enumerate(editor.each(prepared, [(s * vector).to for s in sweep])):
                    steered = logits[:, -1].double()
                    predicted, actual = centred(sweep[number] * slope.double()), centred(steered - clean)
                    sizes = [x.square().mean(-1).sum() for x in (predicted, actual, actual - predicted)]
                    kl = kl_divergence(clean.log_softmax(-1), steered.log_softmax(-1)).sum()
                    totals[number] += torch.stack([*sizes, kl]).cpu() / len(tokens)
                bar.update(len(rows))
    if not slopes.any():
        raise ValueError(f"this edit at {site} has no first-order effect on the last logits. Change at= or positions=.")
    table = pd.DataFrame(totals[:, :3].sqrt().numpy(), columns=["predicted", "actual", "error"])
    table.insert(0, "strength", sweep)
    table["relative_error"] = (table["error"] / table["predicted"]).where(table["strength"] != 0, 0.0)
    table["kl"] = totals[:, 3].numpy()
    recorded = selection if selection is None or isinstance(selection, tuple) else tuple(chosen)
    provenance = first_order.routed(host.provenance(len(tokens), at=site, positions=recorded))
    return SteeringResponse(table, provenance, slopes)


def _logits_and_slope(
    first_order: FirstOrder, editor: EditSite, batch: Resumable, vector: Float[Tensor, " d"]
) -> tuple[Float[Tensor, "batch vocab"], Float[Tensor, "batch vocab"]]:
    expansion = first_order.expand(
        lambda strength: [editor.logits(batch, [(strength * vector).to])[0, :, -1]], len(batch.tokens)
    )
    if (slope := expansion.slopes[0]) is None:
        raise ValueError(
            f"{editor.site} is not on the gradient's path to the logits. Change at=, or remove the hook that cuts it."
        )
    return expansion.values[0], slope


def _batches(
    host: Host, prompts: Sequence[Tokens], chosen: Sequence[tuple[int, ...] | None], max_tokens: int
) -> Iterator[tuple[tuple[int, ...] | None, list[int], Int[Tensor, "batch pos"]]]:
    """The positions, indices and tokens of each batch. Its prompts are edited at the same positions."""
    groups = defaultdict(list)
    for index, positions in enumerate(chosen):
        groups[positions].append(index)
    for positions, members in groups.items():
        for rows, batch in Batcher(host, [prompts[index] for index in members]).batches(max_tokens, pad=False):
            yield positions, [members[row] for row in rows], batch
