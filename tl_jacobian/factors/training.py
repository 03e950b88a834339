"""Training a model on a world."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.checks import check_between, check_choice, check_fits, check_int, seeded
from tl_jacobian.core.devices import CPU
from tl_jacobian.core.display import count
from tl_jacobian.core.result import Table
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.factors import plots
from tl_jacobian.factors.muon import Muon
from tl_jacobian.factors.origin import beside, with_current_world, world_options, world_subject
from tl_jacobian.factors.report import factor_reports
from tl_jacobian.factors.toy import sequence_length
from tl_jacobian.host.model import Host, Model
from tl_jacobian.host.sites import resid_site
from tl_jacobian.host.toy import hidden_matrices
from tl_jacobian.worlds import World

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Each optimiser's default steps, batch size and learning rate.
RECIPES = {"adam": (1000, 128, 1e-3), "muon": (250, 64, 1e-2)}
PROBE_FRACTIONS = (0.0, 0.05, 0.1, 0.2, 0.3, 0.45, 0.7, 1.0)
SEQUENCES_AT_ONCE = 4096
PROBED = {
    "dims": lambda report: report.dims,
    "dims_99": lambda report: report.spectrum.dims(0.99),
    "r2": lambda report: report.r2.mean(),
    "token_r2": lambda report: report.token_r2.mean(),
    "overlap": lambda report: report.mean_overlap,
    "chance_overlap": lambda report: report.chance_overlap,
}


@dataclass(frozen=True, eq=False, repr=False)
class TrainingHistory(Table, tag="TrainingHistory", added_options={"optimizer": "adam"}):
    """How a model learned a world. `train_on_world` makes it.

    The table has a row for each `step`, from 0 for the untrained model, each measured on a fresh batch.
    `loss` is the cross-entropy against the targets, and `kl` is from the optimal predictor. At the probed steps
    there are also `dims` and `dims_99`, at 95% and 99% of the variance, `r2` beside `token_r2`, and `overlap` beside
    `chance_overlap`. No model that predicts its factors separately has a KL under `factored_gap`.
    """

    factored_gap: float | None = None

    _reading: ClassVar[str] = (
        "The KL is 0 for the best possible predictor. The dimension can collapse before the model is factored, so read "
        "it beside the R² and the overlap, and those against their controls."
    )

    @classmethod
    def _migrate(cls, fields: dict[str, Any], version: int) -> dict[str, Any]:
        return with_current_world(fields, version)

    def plot(self, ax: Axes | None = None, *, label: str = "", **style: Any) -> Axes:
        """Draw the KL from the optimal predictor at each step, against any factored gap, and return the axes.

        Args:
            ax: the axes to draw on, which other histories may share. By default, those of a new figure.
            label: the line's name in the legend.
            style: matplotlib's keywords for the line.
        """
        return plots.training_curve(self, "kl", self._subject(), ax, label, style)

    def plot_probes(self, axes: Sequence[Axes] | None = None, *, label: str = "", **style: Any) -> Figure:
        """Draw the KL, the dimension, the R² and the overlap over training, in four panels, and return the figure.

        Args:
            axes: four axes to draw on, such as `other.plot_probes().axes`. By default, those of a new figure.
            label: the lines' name in the legends.
            style: matplotlib's keywords for the lines.
        """
        return plots.training(self, self._subject(), axes, label, style)

    def _subject(self) -> str:
        return world_subject(self.provenance)

    def _answer(self) -> str:
        first, last = self.table.iloc[0], self.table.iloc[-1]
        steps = count(int(last["step"]), f"{self.provenance.options['optimizer'].title()} step")
        gap = beside({"factored gap": self.factored_gap or None}, ".2g")
        answer = f"KL from {first['kl']:.2g} to {last['kl']:.2g}{gap} in {steps}"
        if pd.notna(last["r2"]):
            answer += f", R² {last['r2']:.3f}" + beside({"token alone": last.get("token_r2")})
        if pd.notna(last["overlap"]):
            answer += f", overlap {last['overlap']:.2g}" + beside({"chance": last.get("chance_overlap")}, ".2g")
        return answer

    def _preview(self) -> pd.DataFrame:
        probed = self.table.dropna(subset="r2")
        return probed if len(probed) else self.table[["step", "loss", "kl"]]

    def _plots(self) -> Iterator[Axes]:
        yield self.plot_probes().axes[0] if self.table["r2"].notna().any() else self.plot()


def train_on_world(
    model: Model,
    world: World,
    *,
    optimizer: Literal["adam", "muon"] = "adam",
    steps: int | None = None,
    targets: Literal["exact", "sampled"] = "exact",
    batch_size: int | None = None,
    learning_rate: float | None = None,
    decay: bool = True,
    length: int | None = None,
    probe_at: Iterable[int] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> TrainingHistory:
    """Train a model in place to predict a world's next token, on fresh sequences at every step.

    After Ctrl-C the model is as its last whole step left it.

    Args:
        model: usually from `toy_transformer(world)`. Its vocabulary must be the world's tokens and BOS.
        world: the process that draws the sequences.
        optimizer: "adam" is the paper's. "muon" orthogonalises the updates of the matrices inside blocks, and leaves
            the other weights to Adam. It is several times as fast, but the optimiser can shape what a model learns.
        steps: how many updates; by default 1,000 for Adam and 250 for Muon.
        targets: "exact" uses the world's own next-token distribution, which has the same expected gradient as
            the "sampled" next token, and far less noise.
        batch_size: sequences in each step; by default 128 for Adam and 64 for Muon.
        learning_rate: its peak; by default 1e-3 for Adam and 1e-2 for Muon.
        decay: warm the learning rate up over 5% of the steps, and take it down to zero over the last half.
        length: tokens after BOS; by default, as many as the model reads.
        probe_at: the steps after which to run a small `probe_factors`; by default, eight from first to last.
        seed: fixes the sequences and any dropout.
        progress: show a progress bar.

    Returns:
        A `TrainingHistory`, with a row for each step.

    Example:
        >>> world = tj.worlds.independent([tj.worlds.mess3(), tj.worlds.bloch_walk()])
        >>> toy = tj.toy_transformer(world, n_layers=1, d_model=24)
        >>> history = tj.train_on_world(toy, world, optimizer="muon", steps=20, probe_at=[20])
        >>> history.plot()
    """
    host = Host(model)
    length = sequence_length(host, world, length)
    check_choice("targets", targets, ("exact", "sampled"))
    check_choice("optimizer", optimizer, RECIPES)
    usual_steps, usual_batch, usual_rate = RECIPES[optimizer]
    steps = usual_steps if steps is None else check_int("steps", steps, 1)
    batch_size = usual_batch if batch_size is None else check_int("batch_size", batch_size, 1)
    learning_rate = usual_rate if learning_rate is None else check_between("learning_rate", learning_rate, 0, math.inf)
    seed = check_int("seed", seed)
    token_bytes = 32 * host.d_vocab + host.n_layers * host.token_bytes // 2
    check_fits("a training step", batch_size * (length + 1) * token_bytes, "Lower batch_size.", host.device)
    if probe_at is None:
        has_beliefs = all(factor.n_states > 1 for factor in world.factors)
        probe_at = [round(fraction * steps) for fraction in PROBE_FRACTIONS if has_beliefs]
    probed = {check_int("each step in probe_at", step, 0, steps) for step in probe_at}
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ValueError("every parameter of the model is frozen. Call model.requires_grad_(True) first.")
    optimisers = _optimisers(model, parameters, optimizer)

    gap, rows = world.factored_gap(length + 1), []
    with (
        host.mode(training=True),
        torch.enable_grad(),
        _private_state(parameters, host.device, seed),
        progress_bar(steps, "Training", "step", progress) as bar,
    ):
        supply = training_batches(world, batch_size, length, seed, host.device, host.work_dtype)
        for step, (inputs, following, optimal) in zip(range(steps + 1), supply):
            loss, kl = batch_loss(host.forward(inputs), following if targets == "sampled" else None, optimal)
            row = {"step": step, "loss": loss.item(), "kl": kl.item()}
            if not math.isfinite(row["loss"]):
                raise ValueError(f"the loss is not finite at step {step}. Lower learning_rate.")
            if step in probed:
                row |= _probe(host, world, length, seed + 2**31)  # A seed far from the one that draws the batches.
            rows.append(row)
            if step < steps:
                share = min(1, (step + 1) / (0.05 * steps), 2 * (1 - step / steps)) if decay else 1
                _descend(loss, parameters, optimisers, learning_rate * share)
                bar.update()

    recipe = {"optimizer": optimizer, "steps": steps, "batch_size": batch_size, "learning_rate": learning_rate}
    settings = {**world_options(world), **recipe, "targets": targets, "length": length, "decay": decay, "seed": seed}
    return TrainingHistory(
        pd.DataFrame(rows, columns=["step", "loss", "kl", *PROBED]),
        host.provenance(steps * batch_size, **settings),
        gap,
    )


def _probe(host: Host, world: World, length: int, seed: int) -> dict[str, float]:
    site, n = resid_site(host.n_layers, host.n_layers), max(1024, 2 * host.d_model)
    report = factor_reports(host, world, [site], n, length, frozen=2, seed=seed)[site]
    return {name: float(measure(report)) for name, measure in PROBED.items()}


def _optimisers(model: Model, parameters: list[Tensor], name: str) -> list[torch.optim.Optimizer]:
    matrices = {w: axis for w, axis in hidden_matrices(model).items() if w.requires_grad} if name == "muon" else {}
    if name == "muon" and not matrices:
        raise ValueError('Muon trains the matrices inside blocks, but none is trainable. Use optimizer="adam".')
    others = [parameter for parameter in parameters if parameter not in matrices]
    return [
        *([torch.optim.Adam(others, betas=(0.9, 0.98), fused=True)] if others else []),
        *([Muon(matrices)] if matrices else []),
    ]


def _descend(loss: Tensor, parameters: list[Tensor], optimisers: list[torch.optim.Optimizer], rate: float) -> None:
    """Take a whole step, or after an interrupt none."""
    for parameter in parameters:
        parameter.grad = None
    loss.backward()
    before = [parameter.detach().clone() for parameter in parameters]
    try:
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = rate
            optimiser.step()
    except BaseException:
        for parameter, value in zip(parameters, before):
            parameter.detach().copy_(value)
        raise


def batch_loss(
    logits: Float[Tensor, "batch pos vocab+1"],
    following: Int[Tensor, "batch pos"] | None,
    optimal: Float[Tensor, "batch pos vocab"],
) -> tuple[Float[Tensor, ""], Float[Tensor, ""]]:
    """The cross-entropy against the `following` tokens, or without them against `optimal`; and the KL from it."""
    optimal = optimal.to(logits.device)
    log_probs = logits.log_softmax(-1, dtype=optimal.dtype)[..., :-1]
    exact = -(optimal * log_probs).sum(-1).mean()
    entropy = -(optimal * optimal.clamp(min=1e-30).log()).sum(-1).mean()
    loss = exact if following is None else -log_probs.gather(-1, following.to(logits.device)[..., None]).mean()
    return loss, exact - entropy


def training_batches(
    world: World, batch_size: int, length: int, seed: int, device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[Int[Tensor, "batch pos"], Int[Tensor, "batch pos"], Float[Tensor, "batch pos vocab"]]]:
    """Endless inputs, next tokens and their true distributions. Many batches are drawn at once."""
    seeds = seeded(seed)
    n = max(1, SEQUENCES_AT_ONCE // batch_size) * batch_size
    while True:
        draw = int(torch.randint(2**62, (), generator=seeds, device=CPU))
        sample = world.sample(n, length + 1, seed=draw, device=device)
        tokens = sample.with_bos()
        for start in range(0, n, batch_size):
            rows = slice(start, start + batch_size)
            yield (
                tokens[rows, :-1],
                tokens[rows, 1:],
                world.predict([s[rows, :-1] for s in sample.states], dtype),
            )


@contextmanager
def _private_state(parameters: list[Any], device: torch.device, seed: int) -> Iterator[None]:
    """Seed any dropout, and afterwards put back the user's gradients and random state."""
    gradients = [parameter.grad for parameter in parameters]
    accelerators = range(0 if device.type == "cpu" else torch.get_device_module(device).device_count())
    with torch.random.fork_rng(accelerators, device_type=device.type):
        (torch.manual_seed if accelerators else torch.default_generator.manual_seed)(seed)
        try:
            yield
        finally:
            for parameter, gradient in zip(parameters, gradients):
                parameter.grad = gradient
