"""The options that several commands share. Each is checked as it is read, before any model loads."""

from __future__ import annotations

import math
import os
from enum import Enum
from pathlib import Path
from typing import Annotated

import torch
import typer

from tl_jacobian.core.text import read_prompts_file, sample_passages


class Precision(str, Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def read_texts(prompts: Path | None, field: str | None) -> list[str]:
    if field is not None and not prompts:
        raise ValueError("--field names a field of a prompts file. Pass the file with --prompts.")
    return read_prompts_file(prompts, field) if prompts else sample_passages()


def check_writable(folder: Path, option: str) -> None:
    parent = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise ValueError(f"cannot write to {folder}: {parent} is not a writable folder. Change {option}.")


def _usable_device(device: str | None) -> str | None:
    try:
        torch.zeros(1, device=device or "cpu").item()
    except (RuntimeError, AssertionError, ImportError) as error:  # What torch raises depends on the device's kind.
        raise typer.BadParameter(f"torch cannot use {device!r} here. Pass one that it can, such as cpu") from error
    return device


def _gigabytes(memory: float | None) -> float | None:
    if memory is not None and not 0 < memory < math.inf:
        raise typer.BadParameter(f"{memory} is not a positive number of gigabytes")
    return memory


def _writable_file(checkpoint: Path | None) -> Path | None:
    if checkpoint:
        check_writable(checkpoint.expanduser().parent, "--checkpoint")
    return checkpoint


Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A Hugging Face model name, such as gpt2, or a model folder.")
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of the model, such as step1000.")]
Dtype = Annotated[Precision, typer.Option(help="The precision to load the model in.")]
Device = Annotated[
    str | None,
    typer.Option(callback=_usable_device, help="Such as cpu or cuda. Default: the best at hand, or cpu for the toy."),
]
Prompts = Annotated[
    Path | None,
    typer.Option(help="A JSON, JSONL, CSV or TSV file, or text with one prompt a line. Default: 64 passages."),
]
Field = Annotated[str | None, typer.Option(help="The key or column of --prompts that holds the text.")]
MaxTokens = Annotated[int | None, typer.Option(min=1, help="Keep only this many tokens of each prompt or history.")]
Untrained = Annotated[bool, typer.Option(help="Measure an untrained twin of the model too, as the control.")]
Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Fixes all that is drawn at random.")]
Memory = Annotated[
    float | None,
    typer.Option(callback=_gigabytes, help="Gigabytes of working memory. Default: a share of what is free."),
]
Checkpoint = Annotated[
    Path | None,
    typer.Option(dir_okay=False, callback=_writable_file, help="A file that lets an interrupted run resume."),
]
Out = Annotated[
    Path | None, typer.Option(help="The folder for the results. Default: a new one whose name starts tl-jacobian-.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace this command's earlier results in the folder.")]
Progress = Annotated[bool, typer.Option(help="Show progress bars.")]
