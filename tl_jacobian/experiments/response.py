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
from tl_jacobian.core.devices import CPU, converted, widened
from tl_jacobian.core.divergence import kl_divergence
from tl_jacobian.core.result import Table
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.core.subspace import Subspace
from tl_jacobian.experiments.edits import EditSite
from tl_jacobian.experiments.first_order import FirstOrder
from tl_jacobian.experiments.plots import Series
from tl_jacobian.host.activations import read_all
from tl_jacobian.host.batching import Batcher
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import Prompts, Tokens
from tl_jacobian.host.resume import Resumable
from tl_jacobian.logits.columns import centred
from tl_jacobian.steering import Positions, adding, read_direction, read_positions
from tl_jacobian.steering.positions import read_edited_prompts, recorded

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class SteeringResponse(Table, tag="SteeringResponse"):
    """For each `strength`, the sizes of the `predicted` and `actual` changes in the centred last logits.

    `error` is the size of their difference, and all three are root mean squares over prompts and tokens.
    `relative_error` is against the prediction, and `kl` is the mean KL from the clean distribution, in nats.
    `slope` is each raw logit's derivative by the strength.
    """

    slope: Float[Tensor, "prompt vocab"]

    _reading = (
        "Where the actual change lies on the prediction, the Jacobian describes the edit. The error grows with the "
        "square of the strength, and the edit is no longer linear once it nears the prediction."
    )

    def linear_until(self, tolerance: float = 0.1) -> float:
        """The largest size of strength tried up to which the relative error stays within `tolerance`, or 0."""
        tried = self.table[self.table["strength"] != 0]
        worst = tried.groupby(tried["strength"].abs())["relative_error"].max()
        # Below the best strength, the error is rounding and not curvature.
        passed = (worst.iloc[int(worst.to_numpy().argmin()) :] <= tolerance).cummin()
        return float(passed[passed].index.max()) if passed.any() else 0.0

    def plot(self, ax: Axes | None = None, *, label: str = "", **style: Any) -> Axes:
        """Draw the actual change, the prediction and its error against the strength, and return the axes.

        Args:
            ax: where to draw. By default, a new figure.
            label: a name for this result in the legend.
            style: keywords for matplotlib's `plot`.
        """
        title = f"Steering at {self.provenance.options['at']}"
        ax = plotting.axes(ax, "size of the strength", "change in the logits (RMS)", title, subject=self._subject())
        plotting.log_scale(ax, "x")
        plotting.log_scale(ax, "y")
        lines = {"actual": "actual change", "predicted": "first-order prediction", "error": "error of the prediction"}
        series = Series(ax, label, style)
        positive, negative = (self.table[sign * self.table["strength"] > 0].sort_values("strength") for sign in (1, -1))
        for kind, (column, name) in enumerate(lines.items() if len(positive) else ()):
            series.add(kind, name, positive["strength"], positive[column])
        for kind, (column, name) in enumerate(lines.items() if len(negative) else ()):
            entry = "open marks: negative strength" * (kind == 0) if len(positive) else f"{name}, negative strength"
            series.add(kind, entry, -negative["strength"], negative[column], fillstyle="none")
        if limit := self.linear_until():
            ax.axvline(limit, color=series.colour, linewidth=0.8, label=series.entry(f"within 10% up to {limit:.3g}"))
        return series.finish()

    def _answer(self) -> str:
        limit, site = self.linear_until(), self.provenance.options["at"]
        if not limit:
            return f"at {site}, linear to within 10% at none of the strengths tried"
        end = ", the largest tried" * bool(limit == self.table["strength"].abs().max())
        return f"at {site}, linear to within 10% up to strength {limit:.3g}{end}"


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
        model: a TransformerBridge or HookedTransformer. It is measured as it is hooked now.
        prompts: texts or token ids.
        direction, at, positions: as in `steer`. Each prompt may have its own positions.
        strengths: the multiples of `direction` to try. By default they double from 1/256 of the activation's norm
            to twice it.
        progress: show a progress bar.

    Returns:
        A `SteeringResponse`, with a row for each strength, and `linear_until()`.

    Example:
        >>> vector = model.W_E[model.to_single_token(" cold")]
        >>> response = tj.steering_response(model, prompts[:4], vector, at="blocks.2.hook_resid_pre", positions=-1)
        >>> response.linear_until()
    """
    host = Host(model)
    vector, site = read_direction(direction, at)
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
            unit = read_all(host, tokens[:16], site, -1, False).norm(dim=-1).median() / vector.norm()
            strengths = [float(unit) * 2.0**power for power in range(-8, 2)]
        sweep = real_tensor("strengths", strengths).flatten().tolist()
        if not any(sweep):
            raise ValueError("strengths must have at least one value that is not zero.")
        vector, first_order = converted(vector, host.device, host.work_dtype).clone(), FirstOrder(host, site)
        slopes = torch.empty(len(tokens), host.d_vocab_out, dtype=host.work_dtype, device=CPU)
        totals = torch.zeros(len(sweep), 4, dtype=torch.float64, device=CPU)
        with progress_bar(len(tokens), "Steering", "prompt", progress) as bar:
            for positions_here, rows, batch in _batches(host, tokens, chosen, editor.batch_tokens // 2):
                editor.positions = positions_here
                prepared = editor.prepare(batch)
                clean, slope = _logits_and_slope(first_order, editor, prepared, vector)
                slopes[rows], clean, slope = slope.cpu(), widened(clean).log_softmax(-1), centred(widened(slope))
                for number, logits in enumerate(editor.each(prepared, [adding(s * vector) for s in sweep])):
                    steered = widened(logits[:, -1]).log_softmax(-1)
                    predicted, actual = sweep[number] * slope, centred(steered - clean)
                    sizes = [x.square().mean(-1).sum() for x in (predicted, actual, actual - predicted)]
                    kl = kl_divergence(clean, steered).sum()
                    totals[number] += torch.stack([*sizes, kl]).cpu() / len(tokens)
                bar.update(len(rows))
    if not slopes.any():
        raise ValueError(f"this edit at {site} has no first-order effect on the last logits. Change at= or positions=.")
    table = pd.DataFrame(totals[:, :3].sqrt().numpy(), columns=["predicted", "actual", "error"])
    table.insert(0, "strength", sweep)
    table["relative_error"] = (table["error"] / table["predicted"]).where(table["strength"] != 0, 0.0)
    table["kl"] = totals[:, 3].numpy()
    provenance = first_order.routed(host.provenance(len(tokens), at=site, positions=recorded(selection, chosen)))
    return SteeringResponse(table, provenance, slopes)


def _logits_and_slope(
    first_order: FirstOrder, editor: EditSite, batch: Resumable, vector: Float[Tensor, " d"]
) -> tuple[Float[Tensor, "batch vocab"], Float[Tensor, "batch vocab"]]:
    expansion = first_order.expand(lambda strength: [editor.last_logits(batch, strength * vector)], len(batch.tokens))
    if (slope := expansion.slopes[0]) is None:
        raise editor.off_path()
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
