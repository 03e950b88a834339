"""The `tl-jacobian` command."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import torch
import torch.distributed as dist
import typer

from tl_jacobian.core.files import sole_use
from tl_jacobian.core.text import read_prompts_file, sample_passages
from tl_jacobian.host.loading import load_model, quiet_host
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import read_prompts
from tl_jacobian.host.twin import untrained_twin
from tl_jacobian.jacobian.api import layer_jacobians
from tl_jacobian.jacobian.plots import rank_by_depth
from tl_jacobian.jacobian.stack import JacobianStack
from tl_jacobian.jacobian.surgery import schur_surgery

STACK_FILES = (
    "stack.safetensors",
    "profile.csv",
    "ranks.png",
    "spectra.png",
    "profile.png",
    "eigenvalues.png",
)
SURGERY_FILES = ("surgery.safetensors", "surgery.csv", "surgery.png")


class Context(str, Enum):
    full = "full"
    isolated = "isolated"


class Precision(str, Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def analyse(
    model: Annotated[str, typer.Argument(help="A Hugging Face model name, such as gpt2, or a model folder.")],
    prompts: Annotated[
        Path | None,
        typer.Option(help="A JSON, JSONL, CSV or TSV file, or text with one prompt a line. Default: 64 passages."),
    ] = None,
    field: Annotated[str | None, typer.Option(help="The key or column of --prompts that holds the text.")] = None,
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit of the model, such as step1000.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The folder for the results. Default: tl-jacobian-MODEL.")] = None,
    surgery: Annotated[
        bool, typer.Option("--surgery", help="Also run Schur surgery, with its controls and an untrained twin.")
    ] = False,
    context: Annotated[
        Context, typer.Option(help="isolated feeds each block a lone token, as the paper does.")
    ] = Context.full,
    position: Annotated[int, typer.Option(help="The token to differentiate at; -1 is each prompt's last.")] = -1,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="Keep only this many tokens of each prompt.")] = None,
    singles: Annotated[int, typer.Option(min=0, help="How many single prompts to show beside the mean.")] = 3,
    groups: Annotated[int, typer.Option(min=0, help="Groups of prompts for the error bars; 0 for none.")] = 8,
    dtype: Annotated[Precision, typer.Option(help="The precision to load the model in.")] = Precision.float32,
    device: Annotated[str | None, typer.Option(help="Such as cpu or cuda. Default: the best at hand.")] = None,
    checkpoint: Annotated[Path | None, typer.Option(help="A file that lets an interrupted run resume.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace earlier results in the folder.")] = False,
    progress: Annotated[bool, typer.Option(help="Show progress bars.")] = True,
) -> None:
    """Compute every block's mean Jacobian, and show how few directions survive the residual stream."""
    if field is not None and not prompts:
        raise ValueError("--field names a field of a prompts file. Pass the file with --prompts.")
    texts = read_prompts_file(prompts, field) if prompts else sample_passages()
    name = Path(model).name + (f"-{revision.replace('/', '-')}" if revision else "")
    folder = (out or Path(f"tl-jacobian-{name}")).expanduser()
    with _results_folder(folder, overwrite) as earlier:
        with _processes(device) as (rank, device):
            quiet_host()
            try:
                loaded = load_model(model, revision=revision, device=device, dtype=getattr(torch, dtype.value))
            except Exception as error:  # The hub, the loaders and the host each have their own kinds.
                raise ValueError(f"cannot load the model {model!r}: {error}") from error
            options: dict[str, Any] = {"position": position, "context": context.value, "max_tokens": max_tokens}
            run: Callable[..., JacobianStack] = partial(
                layer_jacobians, distributed=dist.is_initialized(), progress=progress, **options
            )
            distinct = set(read_prompts(Host(loaded), texts, max_tokens=max_tokens))
            n_groups = groups if 1 < groups <= len(distinct) else None
            stack = run(loaded, texts, groups=n_groups, checkpoint=checkpoint)
            if not rank:  # Now, so that it outlives any failure in what follows.
                stack.save(folder / "stack.safetensors")
                for path in earlier:
                    if path.name != "stack.safetensors":  # Left in place, they would pass for this run's.
                        path.unlink()
            if surgery:
                twin_checkpoint = checkpoint and checkpoint.with_name(f"{checkpoint.name}.untrained")
                twin = run(untrained_twin(loaded), texts, checkpoint=twin_checkpoint)
        if rank:
            return

        ranks = {"product of means": stack.cumulative_ranks()}
        for number, text in enumerate(texts[:singles] if len(texts) > 1 else []):
            ranks[f"prompt {number} alone"] = layer_jacobians(
                loaded, text, progress=False, **options
            ).cumulative_ranks()
        typer.echo(_describe(stack, pd.DataFrame(ranks)))
        _write_figures(stack, ranks, folder, progress)
        if surgery:
            response = schur_surgery(stack, untrained=twin, progress=progress)
            response.save(folder / "surgery.safetensors")
            response.to_frame().to_csv(folder / "surgery.csv", index=False)
            _save_figure(response.plot(), folder / "surgery.png")
            typer.echo(f"\nSchur surgery on the product of means. {response.summary()}")
        typer.echo(f"\nWrote the results and figures to {folder}")


@contextmanager
def _results_folder(folder: Path, overwrite: bool) -> Iterator[list[Path]]:
    """Keep other commands out of the folder until this one ends, and list the earlier results in it."""
    if dist.is_torchelastic_launched() and int(os.environ["RANK"]):  # Only the first process writes.
        yield []
        return
    parent = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise ValueError(f"cannot write results to {folder}: {parent} is not a writable folder. Change --out.")
    with ExitStack() as held:
        try:
            held.enter_context(sole_use(folder))
        except TimeoutError as error:
            raise ValueError(f"another command is writing to {folder}. Pass another --out.") from error
        earlier = [folder / name for name in STACK_FILES + SURGERY_FILES if (folder / name).exists()]
        if earlier and not overwrite:
            raise ValueError(f"{folder} already holds results. Pass another --out, or --overwrite to replace them.")
        yield earlier


def _describe(stack: JacobianStack, ranks: pd.DataFrame) -> str:
    origin = stack.provenance
    if origin.options["context"] == "isolated":
        single = "that prompt's own product. In isolated context it is not a derivative of the real pass."
    elif not stack.chains:
        single = "that prompt's own product. Something goes around the token's stream, so it is not a derivative."
    else:
        single = "that prompt's exact end-to-end derivative. Averaging usually raises the rank a lot."
    singles, errors = ranks.shape[1] > 1, "There are no error bars: they need at least as many prompts as --groups."
    if stack.groups is not None:
        ranks.insert(1, "error", stack.rank_errors())
        errors = f"error:            its standard error, by a jackknife over {len(stack.groups)} groups of prompts."
    return "\n".join(
        [
            f"{origin.model}: {stack.n_prompts} prompts, position {origin.options['position']}, "
            f"{origin.options['context']} context, route {origin.route}",
            f"\nCumulative effective rank, out of {stack.matrices.shape[1]}, from each block to the end:\n",
            ranks.rename_axis("from block").reset_index().to_string(index=False, float_format="%.1f"),
            "\nproduct of means: each block's Jacobian is averaged over the prompts, and the means are multiplied.",
            errors,
            *([f"prompt N alone:   {single}"] if singles else []),
        ]
    )


def _write_figures(stack: JacobianStack, ranks: dict[str, pd.Series], folder: Path, progress: bool) -> None:
    mean, *singles = ranks.items()
    ax = stack.plot(label=mean[0])
    for label, series in singles:
        ax = rank_by_depth(series, ax, label)
    _save_figure(ax, folder / "ranks.png")
    _save_figure(stack.plot_spectra(), folder / "spectra.png")
    profile = stack.profile(progress=progress)
    if stack.groups is not None:
        profile.insert(3, "rank_error", stack.rank_errors().to_numpy())
    profile.to_csv(folder / "profile.csv", index=False)
    _save_figure(stack.plot_profile(), folder / "profile.png")
    _save_figure(stack.plot_eigenvalues(), folder / "eigenvalues.png")


def _save_figure(drawn: Any, path: Path) -> None:
    drawn.figure.savefig(path, dpi=150)


@contextmanager
def _processes(device: str | None) -> Iterator[tuple[int, str | None]]:
    """This process's rank and device. Under torchrun it joins the others, each on a GPU of its own."""
    if not dist.is_torchelastic_launched():
        yield 0, device
        return
    if device in (None, "cuda") and torch.cuda.is_available():
        device = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    dist.init_process_group("gloo", timeout=timedelta(days=1))  # The sums are on the CPU, and shards can be uneven.
    try:
        yield dist.get_rank(), device
        dist.barrier()  # Gloo can abort a process that exits straight after a reduction.
    finally:
        dist.destroy_process_group()


def main() -> None:
    os.environ["MPLBACKEND"] = "Agg"
    try:
        app()
    except (ValueError, TypeError, OSError, torch.OutOfMemoryError) as error:
        message = " ".join(str(error).split()).replace("pass max_tokens=", "pass --max-tokens ")
        message = message.replace(" field=.", " --field.")
        sys.exit(f"tl-jacobian: {message}")
