"""Training a model on a world."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.checks import check_between, check_choice, check_fits, check_int, seeded
from tl_jacobian.core.result import Table
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.factors import plots
from tl_jacobian.factors.muon import Muon
from tl_jacobian.factors.report import probe_factors, with_current_world
from tl_jacobian.factors.toy import sequence_length
from tl_jacobian.host.model import Host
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
class TrainingHistory(Table, tag="TrainingHistory"):
    """A row for each `step`, from 0 for the untrained model, each measured on a fresh batch.

    `loss` is the cross-entropy against the targets, and `kl` is from the optimal predictor. At the probed steps
    there are also `dims` and `dims_99`, at 95% and 99% of the variance, `r2` beside `token_r2`, and `overlap` beside
    `chance_overlap`. No model that predicts its factors separately has a KL under `factored_gap`.
    """

    factored_gap: float | None = None

    @classmethod
    def _migrate(cls, fields: dict[str, Any], version: int) -> dict[str, Any]:
        return with_current_world(fields, version)

    def plot(self, ax: Axes | None = None) -> Axes:
        """The KL from the optimal predictor, against the factored gap."""
        return plots.training_curve(self.table, "kl", self.factored_gap, ax)

    def plot_probes(self) -> Figure:
        """The KL, dimension, R² and overlap over training."""
        return plots.training(self.table, self.factored_gap)

    def __repr__(self) -> str:
        last = self.table.iloc[-1]
        gap = f", factored gap {self.factored_gap:.4f}" if self.factored_gap else ""
        return f"TrainingHistory({last['step']:.0f} steps, final KL {last['kl']:.4f}{gap})"


def train_on_world(
    model: Any,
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
                # A seed far from the one that draws the batches.
                options: dict[str, Any] = {"frozen": 2, "length": length, "seed": seed + 2**31}
                n = max(1024, 2 * host.d_model)
                report = probe_factors(model, world, n=n, baseline=False, progress=False, **options)
                row |= {name: float(measure(report)) for name, measure in PROBED.items()}
            rows.append(row)
            if step < steps:
                share = min(1, (step + 1) / (0.05 * steps), 2 * (1 - step / steps)) if decay else 1
                _descend(loss, parameters, optimisers, learning_rate * share)
                bar.update()

    settings = {"steps": steps, "targets": targets, "batch_size": batch_size, "learning_rate": learning_rate}
    settings |= {"optimizer": optimizer}
    return TrainingHistory(
        pd.DataFrame(rows, columns=["step", "loss", "kl", *PROBED]),
        host.provenance(steps * batch_size, world=repr(world), length=length, decay=decay, seed=seed, **settings),
        gap,
    )


def _optimisers(model: Any, parameters: list[Tensor], name: str) -> list[torch.optim.Optimizer]:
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
    log_probs = logits.log_softmax(-1, dtype=optimal.dtype)[..., :-1]
    exact = -(optimal * log_probs).sum(-1).mean()
    entropy = -(optimal * optimal.clamp(min=1e-30).log()).sum(-1).mean()
    return exact if following is None else -log_probs.gather(-1, following[..., None]).mean(), exact - entropy


def training_batches(
    world: World, batch_size: int, length: int, seed: int, device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[Int[Tensor, "batch pos"], Int[Tensor, "batch pos"], Float[Tensor, "batch pos vocab"]]]:
    """Endless inputs, next tokens and their true distributions. Many batches are drawn at once."""
    seeds = seeded(seed)
    count = max(1, SEQUENCES_AT_ONCE // batch_size) * batch_size
    while True:
        sample = world.sample(count, length + 1, seed=int(torch.randint(2**62, (), generator=seeds)), device=device)
        tokens = sample.with_bos()
        for start in range(0, count, batch_size):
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
    with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if device.type == "cuda" else []):
        (torch.cuda if device.type == "cuda" else torch.default_generator).manual_seed(seed)
        try:
            yield
        finally:
            for parameter, gradient in zip(parameters, gradients):
                parameter.grad = gradient
