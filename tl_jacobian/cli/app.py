"""Choosing a command, and turning its errors into one line."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import typer

from tl_jacobian.cli.factors import factors
from tl_jacobian.cli.jacobians import jacobians
from tl_jacobian.cli.logits import logits

PROGRAM = "tl-jacobian"
COMMANDS: dict[str, Callable[..., None]] = {"jacobians": jacobians, "logits": logits, "factors": factors}
# typer does not export this class, which is click's in some releases and its own in others.
UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(
    help="Jacobians, logit rank and factor probes. Each command prints its answer beside a control, and writes its "
    "results and a report.html.\n\n"
    "tl-jacobian MODEL is short for tl-jacobian jacobians MODEL. For a command's options, add --help after its name.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in COMMANDS.values():
    app.command()(_command)


def main() -> NoReturn:
    os.environ["MPLBACKEND"] = "Agg"
    arguments = sys.argv[1:]
    named = bool(arguments) and arguments[0] in (*COMMANDS, "--help")
    try:
        sys.exit(app(arguments if named else ["jacobians", *arguments], PROGRAM, standalone_mode=False) or 0)
    except UsageError as error:
        command = f"{PROGRAM} {arguments[0]}" if named and arguments[0] in COMMANDS else PROGRAM
        _fail(f"{error.format_message().rstrip('.')}. See {command} --help.", error.exit_code)
    except (ValueError, TypeError, OSError, torch.OutOfMemoryError, torch.distributed.DistError) as error:
        _fail(_in_options(str(error)), 1)


def _in_options(message: str) -> str:
    """The library's advice, such as "pass max_tokens=8", as a command's user would type it."""
    return re.sub(
        r"(?<=\s)(max_tokens|field|memory|columns)=(\w?)",
        lambda found: f"--{found[1].replace('_', '-')} {found[2]}".strip(),
        message,
    )


def _fail(message: str, status: int) -> NoReturn:
    typer.echo(f"{PROGRAM}: {' '.join(message.split())}", err=True)
    sys.exit(status)
