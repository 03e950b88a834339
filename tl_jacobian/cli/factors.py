"""`tl-jacobian factors`."""

from __future__ import annotations

from enum import Enum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tl_jacobian import worlds
from tl_jacobian.cli import options
from tl_jacobian.cli.finding import Finding
from tl_jacobian.cli.folder import results_folder
from tl_jacobian.core.display import Shown, count
from tl_jacobian.factors.report import FactorReport, probe_factors
from tl_jacobian.factors.toy import save_toy, toy_transformer
from tl_jacobian.factors.training import RECIPES, TrainingHistory, train_on_world
from tl_jacobian.host.loading import quiet_host

FILES = (
    "training.safetensors",
    "toy.safetensors",
    "factors.safetensors",
    "training-clean.safetensors",
    "training.csv",
    "factors.csv",
    "training.png",
    "variance.png",
    "overlap.png",
    "beliefs.png",
)
READING = (
    "r2 is how well a linear map reads each factor's belief from the last residual stream, on held-out sequences. Only "
    "its gain over token_r2, from the current token alone, shows that the model tracks the past. The factors are kept "
    "apart if their subspaces overlap by much less than chance. The dimension collapses before the model is factored, "
    "so do not read it alone."
)
STEPS = ", ".join(f"{steps:,} for {name}" for name, (steps, *_) in RECIPES.items())


class Optimizer(str, Enum):
    adam = "adam"
    muon = "muon"


def _probability(noise: float) -> float:
    if not 0 <= noise < 1:
        raise typer.BadParameter(f"{noise} is not at least 0 and below 1")
    return noise


def factors(
    steps: Annotated[int | None, typer.Option(min=1, help=f"How many steps to train for. Default: {STEPS}.")] = None,
    noise: Annotated[
        float,
        typer.Option(
            callback=_probability,
            help="The chance that a token is replaced at random. A second toy, without noise, is the control.",
        ),
    ] = 0.0,
    optimizer: Annotated[
        Optimizer, typer.Option(help="adam is the paper's. muon is faster, but can change what the model learns.")
    ] = Optimizer.adam,
    seed: options.Seed = 0,
    device: options.Device = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    progress: options.Progress = True,
) -> None:
    """Does a toy model keep the parts of its world apart?

    Trains the paper's transformer on five hidden processes that emit one token together, and probes it for each.
    """
    clean = worlds.five_factors()
    world = worlds.noisy(clean, noise)
    with results_folder(out or Path("tl-jacobian-factors"), FILES, overwrite) as folder:
        quiet_host()
        new_toy = partial(toy_transformer, world, seed=seed, device=device or "cpu")
        train = partial(train_on_world, optimizer=optimizer.value, steps=steps, seed=seed, progress=progress)
        toy = new_toy()
        history = train(toy, world)
        folder.save("training.safetensors", history)
        save_toy(toy, folder.path / "toy.safetensors")
        probed = probe_factors(toy, world, seed=seed, progress=progress)
        folder.save("factors.safetensors", probed)
        control = train(new_toy(), clean) if noise else None
        if control:
            folder.save("training-clean.safetensors", control)

        trained = f"{count(history.provenance.options['steps'], 'step')} of {optimizer.value.title()}"
        subject = f"Five factors{f' with noise {noise:g}' if noise else ''}, {trained}, seed {seed}"
        finding = Finding(subject, answer(probed, history, control), probed.to_frame(), READING, probed.provenance)
        typer.echo(finding.text("%.4f"))
        folder.table("training.csv", history.to_frame())
        folder.table("factors.csv", finding.table)
        folder.figure("training.png", history.plot_probes().axes[0])
        finding.figures = [
            folder.figure("variance.png", probed.plot()),
            folder.figure("overlap.png", probed.plot_overlap()),
            folder.figure("beliefs.png", probed.plot_beliefs().axes[0]),
        ]
        sections: dict[str, Shown] = {"What the stream holds": finding, "Training": history}
        if control:
            sections["The control: training without noise"] = control
        folder.finish("The factors of a toy's world", sections, progress)


def answer(probed: FactorReport, history: TrainingHistory, control: TrainingHistory | None) -> str:
    """Each measure beside its controls. `control` is the same training without noise."""
    assert probed.token_r2 is not None
    assert probed.untrained_r2 is not None
    joint = f" and {probed.joint.dims()} if joint" if probed.joint else ""
    sentences = [
        f"The beliefs are read with R² {probed.r2.mean():.3f}, against {probed.token_r2.mean():.3f} from the token "
        f"alone and {probed.untrained_r2.mean():.3f} in an untrained twin.",
        f"The factors' subspaces overlap by {probed.mean_overlap:.4f}, against {probed.chance_overlap:.4f} by chance "
        f"and {probed.untrained_overlap:.4f} in the twin.",
        f"The stream has 95% of its variance in {probed.dims} dimensions, where the true beliefs need "
        f"{probed.factored.dims()} if factored{joint}.",
    ]
    if control:
        last, clean = history.table.iloc[-1], control.table.iloc[-1]
        sentences.append(
            f"At 99%, training ends on {last['dims_99']:.0f} dimensions, against {clean['dims_99']:.0f} without noise. "
            f"Its last KL is {last['kl']:.4f}; only a KL under the factored gap of {history.factored_gap:.4f} would "
            "show that it no longer predicts its factors separately."
        )
    return " ".join(sentences)
