"""`tl-jacobian MODEL`."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import pandas as pd
import torch.distributed as dist
import typer

from tl_jacobian.cli import models, options
from tl_jacobian.cli.finding import Finding
from tl_jacobian.cli.folder import Folder, results_folder
from tl_jacobian.core import plotting
from tl_jacobian.core.devices import CPU
from tl_jacobian.core.display import Shown
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import read_prompts
from tl_jacobian.jacobian.api import layer_jacobians
from tl_jacobian.jacobian.stack import JacobianStack
from tl_jacobian.jacobian.surgery import schur_surgery, surgery_budget

if TYPE_CHECKING:
    from matplotlib.axes import Axes

STACK_FILES = ("stack.safetensors", "profile.csv", "ranks.png", "spectra.png", "profile.png", "eigenvalues.png")
SURGERY_FILES = ("surgery.safetensors", "surgery.csv", "surgery.png")
FILES = (*STACK_FILES, "untrained.safetensors", *SURGERY_FILES)
MEANS = "product of means"


class Context(str, Enum):
    full = "full"
    isolated = "isolated"


def jacobians(
    model: options.Model,
    prompts: options.Prompts = None,
    field: options.Field = None,
    max_tokens: options.MaxTokens = None,
    surgery: Annotated[bool, typer.Option("--surgery", help="Also run Schur surgery, with its controls.")] = False,
    context: Annotated[
        Context, typer.Option(help="isolated feeds each block a lone token, as the paper does.")
    ] = Context.full,
    position: Annotated[int, typer.Option(help="The token to differentiate at; -1 is each prompt's last.")] = -1,
    singles: Annotated[int, typer.Option(min=0, help="How many single prompts to show beside the mean.")] = 3,
    groups: Annotated[int, typer.Option(min=0, help="Groups of prompts for the error bars; 0 for none.")] = 8,
    untrained: options.Untrained = True,
    seed: options.Seed = 0,
    revision: options.Revision = None,
    dtype: options.Dtype = options.Precision.float32,
    device: options.Device = None,
    memory: options.Memory = None,
    checkpoint: options.Checkpoint = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    progress: options.Progress = True,
) -> None:
    """How few directions survive MODEL's residual stream?

    Computes every block's mean Jacobian, and the effective rank of their product from each block to the end.
    """
    texts = options.read_texts(prompts, field)
    if max_tokens is not None and not -max_tokens <= position < max_tokens:
        raise ValueError(f"--position {position} is beyond the {max_tokens} tokens that --max-tokens keeps.")
    name, first = models.short_name(model, revision), models.is_first_process()
    settings: dict[str, Any] = {"position": position, "context": context.value, "max_tokens": max_tokens}
    measure: Callable[..., JacobianStack] = partial(layer_jacobians, memory=memory, **settings)
    with results_folder(out or Path(f"tl-jacobian-{name}"), FILES, overwrite, first) as folder:
        with models.loaded(model, revision, device, dtype) as loaded:
            run = partial(measure, distributed=dist.is_initialized(), progress=progress)
            host = Host(loaded)
            if surgery and memory is not None:  # Refuse too little now, and not after the Jacobians.
                surgery_budget(host.stream_width, CPU, memory)
            distinct = set(read_prompts(host, texts, max_tokens=max_tokens))
            n_groups = groups if 1 < groups <= len(distinct) else None
            stack = run(loaded, texts, groups=n_groups, seed=seed, checkpoint=checkpoint)
            folder.save("stack.safetensors", stack)  # Now, so that it outlives any failure in what follows.
            control = None
            if untrained and (twin := models.twin_of(loaded, seed)) is not None:
                control = run(twin, texts, checkpoint=models.beside(checkpoint, "untrained"))
                folder.save("untrained.safetensors", control)
                del twin
        if not first:
            return
        alone = [measure(loaded, text, progress=False).cumulative_ranks() for text in texts[:singles] if len(texts) > 1]
        del loaded, host  # The spectra need its room on an accelerator.

        finding = _finding(stack, control, alone)
        typer.echo(finding.text("%.1f"))
        finding.figures = _write_figures(stack, finding.table, folder, progress)
        sections: dict[str, Shown] = {"The rank of the residual stream": finding}
        if surgery:
            response = schur_surgery(stack, untrained=control, seed=seed, memory=memory, progress=progress)
            folder.save("surgery.safetensors", response)
            folder.table("surgery.csv", response.to_frame())
            folder.figure("surgery.png", response.plot())
            typer.echo(f"\nSchur surgery on the {MEANS}. {response.summary()}")
            sections["Schur surgery"] = response
        folder.finish(f"The Jacobians of {name}", sections, progress)


def _finding(stack: JacobianStack, control: JacobianStack | None, alone: list[pd.Series]) -> Finding:
    origin, columns = stack.provenance, {MEANS: stack.cumulative_ranks()}
    answer = f"{columns[MEANS].iloc[0]:.1f}"
    notes = [f"For the {MEANS}, each block's Jacobian is averaged over the prompts, and the means are multiplied."]
    if stack.groups is None:
        notes.append("There are no error bars: they need --groups of 2 or more, and at least as many prompts.")
    else:
        columns["error"] = stack.rank_errors()
        answer += f" ± {columns['error'].iloc[0]:.1f}"
        notes.append(f"The error is its standard error, by a jackknife over {len(stack.groups)} groups of prompts.")
    answer = f"The whole {MEANS} has effective rank {answer} of {stack.matrices.shape[1]:,}"
    if control is None:
        answer += ". The untrained control was not run."
    else:
        columns["untrained"] = control.cumulative_ranks()
        answer += f", against {columns['untrained'].iloc[0]:.1f} in an untrained twin."
    if alone:
        columns |= {f"prompt {number} alone": ranks for number, ranks in enumerate(alone)}
        notes.append(f"A prompt alone gives {_single_prompt(stack)}")
    return Finding(
        f"{origin.subject()}, position {origin.options['position']}, {origin.options['context']} context, "
        f"route {origin.route}",
        answer,
        pd.DataFrame(columns).rename_axis("from block").reset_index(),
        " ".join(["Each row of the table has the effective rank from that block to the end.", *notes]),
        origin,
    )


def _single_prompt(stack: JacobianStack) -> str:
    if stack.provenance.options["context"] == "isolated":
        return "its own product. In isolated context that is not a derivative of the real pass."
    if not stack.chains:
        return "its own product. Something goes around the token's stream, so that is not a derivative."
    return "its exact end-to-end derivative. Averaging usually raises the rank a lot."


def _write_figures(stack: JacobianStack, table: pd.DataFrame, folder: Folder, progress: bool) -> list[Axes]:
    profile = stack.profile(progress=progress)
    if "error" in table:
        profile.insert(3, "rank_error", table["error"].to_numpy())
    folder.table("profile.csv", profile)
    return [
        folder.figure("ranks.png", _rank_figure(stack, table)),
        folder.figure("spectra.png", stack.plot_spectra()),
        folder.figure("profile.png", stack.plot_profile().axes[0]),
        folder.figure("eigenvalues.png", stack.plot_eigenvalues().axes[0]),
    ]


def _rank_figure(stack: JacobianStack, table: pd.DataFrame) -> Axes:
    ax = stack.plot(label=MEANS)
    for name in table.columns.difference(["from block", MEANS, "error"], sort=False):
        style = {"color": plotting.GREY, "linestyle": "--"} if name == "untrained" else {"linewidth": 1}
        plotting.curve_from_zero(ax, table["from block"], table[name], name, markersize=3, **style)
    plotting.legend(ax, loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=3)  # The lines can fill the axes.
    return ax
