"""`tl-jacobian logits MODEL`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import pandas as pd
import torch.distributed as dist
import typer

from tl_jacobian.cli import models, options
from tl_jacobian.cli.finding import Finding
from tl_jacobian.cli.folder import results_folder
from tl_jacobian.core import plotting
from tl_jacobian.logits.compute import logit_matrix
from tl_jacobian.logits.exponent import FEWEST_GROUPS, FEWEST_HISTORIES, Exponent
from tl_jacobian.logits.matrix import LogitMatrix
from tl_jacobian.logits.predictors import open_predictor
from tl_jacobian.logits.samplers import sample_from_corpus

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Kind = tuple[str, str]  # The weights, and the columns.

MATRIX_FILES = {
    ("trained", "likeliest"): "logits.safetensors",
    ("trained", "all"): "logits-all.safetensors",
    ("untrained", "likeliest"): "logits-untrained.safetensors",
    ("untrained", "all"): "logits-untrained-all.safetensors",
}
FILES = (*MATRIX_FILES.values(), "exponents.csv", "exponents.png")
HISTORY_TOKENS, FUTURE_TOKENS = 16, 3
CHARACTERS_PER_TOKEN = (4, 8)  # The lengths of the snippets that are drawn. Those with too few tokens are dropped.
READING = (
    "The exponent says how fast the singular values fall with their rank. Above ½, the rank needed for a given "
    "relative error does not grow with the sample. The error is a standard error, and a side of ½ is named only where "
    "the exponent clears ½ by its 95% margin plus its drift from half the sample. The choice of columns can move it as "
    "much as training does. The centred rank is the effective rank without the mean row."
)


def logits(
    model: options.Model,
    prompts: options.Prompts = None,
    field: options.Field = None,
    max_tokens: options.MaxTokens = HISTORY_TOKENS,
    histories: Annotated[
        int, typer.Option(min=FEWEST_HISTORIES, help="How many histories to draw from the text.")
    ] = 100,
    futures: Annotated[
        int, typer.Option(min=FEWEST_GROUPS, help="How many futures of three tokens to draw. Prefixes are added.")
    ] = 16,
    columns: Annotated[int, typer.Option(min=2, help="How many of each future's likeliest next tokens to keep.")] = 50,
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
    """How low is the rank of MODEL's logits?

    Builds the matrix of logits over histories and futures, and fits the exponent of its spectrum, on the likeliest
    tokens and on the whole vocabulary.
    """
    texts, length = options.read_texts(prompts, field), max_tokens or HISTORY_TOKENS
    if max(map(len, texts)) < (needed := CHARACTERS_PER_TOKEN[0] * max(length, FUTURE_TOKENS)):
        raise ValueError(
            f"no prompt has the {needed} characters to draw from. Pass longer ones, or lower --max-tokens."
        )
    name, first = models.short_name(model, revision), models.is_first_process()
    with results_folder(out or Path(f"tl-jacobian-logits-{name}"), FILES, overwrite, first) as folder:
        with models.loaded(model, revision, device, dtype) as loaded:
            rows, ends = _sample(loaded, texts, histories, futures, length, seed)
            # Without a linear readout, the whole vocabulary is far too slow, or leaves nothing to find an error from.
            readout = open_predictor(loaded).readout
            choices: dict[str, Any] = {"likeliest": columns} | (
                {"all": "all"} if readout and not readout.softcap else {}
            )
            matrices: dict[Kind, LogitMatrix] = {}

            def measure(weights: str, subject: Any) -> None:
                for choice, kept in choices.items():
                    matrices[weights, choice] = logit_matrix(
                        subject,
                        rows,
                        ends,
                        columns=kept,
                        prefixes=True,
                        memory=memory,
                        checkpoint=models.beside(checkpoint, weights, choice),
                        distributed=dist.is_initialized(),
                        progress=progress,
                    )
                    folder.save(MATRIX_FILES[weights, choice], matrices[weights, choice])

            measure("trained", loaded)
            if untrained and (twin := models.twin_of(loaded, seed)) is not None:
                measure("untrained", twin)
        if not first:
            return

        main = matrices["trained", "likeliest"]
        exponents = {kind: matrix.exponent(seed=seed) for kind, matrix in matrices.items()}
        subject = (
            f"{main.provenance.model}, {len(rows):,} histories of {length} tokens, "
            f"{len(ends):,} futures of {FUTURE_TOKENS} and their prefixes"
        )
        finding = Finding(subject, answer(exponents, columns), _table(matrices, exponents), READING, main.provenance)
        typer.echo(finding.text("%.3f"))
        folder.table("exponents.csv", finding.table)
        finding.figures = [folder.figure("exponents.png", _spectra(matrices, subject))]
        sections = {"The exponent of the spectrum": finding, "The logit matrix": main}
        folder.finish(f"The logit rank of {name}", sections, progress)


def _sample(
    model: Any, texts: list[str], histories: int, futures: int, length: int, seed: int
) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
    """Different histories and futures. Each kind has one length, or length itself could show in the matrix."""

    def draw(n: int, tokens: int, are_futures: bool) -> list[tuple[int, ...]]:
        shortest, longest = (tokens * characters for characters in CHARACTERS_PER_TOKEN)
        snippets = sample_from_corpus(
            model, texts, 4 * n, characters=(shortest, longest), futures=are_futures, seed=2 * seed + are_futures
        )
        return list(dict.fromkeys(tuple(snippet[:tokens]) for snippet in snippets if len(snippet) >= tokens))[:n]

    rows, ends = draw(histories, length, False), draw(futures, FUTURE_TOKENS, True)
    if len(rows) < FEWEST_HISTORIES or len({end[0] for end in ends}) < FEWEST_GROUPS:
        raise ValueError(
            f"the text gave {len(rows)} different histories of {length} tokens and {len(ends)} futures, but the "
            f"exponent needs {FEWEST_HISTORIES}, and futures with {FEWEST_GROUPS} different first tokens. "
            "Pass more text, raise --futures, or change --max-tokens."
        )
    return rows, ends


def answer(exponents: Mapping[Kind, Exponent], columns: int) -> str:
    """Each exponent beside its control, and only those conclusions that hold on both choices of columns."""
    names = {"likeliest": f"On each future's {columns} likeliest tokens", "all": "On the whole vocabulary"}
    sentences, sides, effects = [], set(), set()
    for choice, name in names.items():
        own, control = exponents.get(("trained", choice)), exponents.get(("untrained", choice))
        if own is None:
            sentences.append("The whole vocabulary was not tried, because the logits are not linear in the last state.")
            continue
        against = f", against {control.value:.3f} ± {control.error:.3f} in an untrained twin" if control else ""
        sentences.append(f"{name}, the exponent is {own.value:.3f} ± {own.error:.3f}{against}.")
        sides.add(own.side)
        if control:
            clear = abs(own.value - control.value) > math.hypot(own.margin, control.margin)
            effects.add(("higher" if own.value > control.value else "lower") if clear else None)
    where = "on both choices of columns" if ("trained", "all") in exponents else "on these columns"
    side, effect = (next(iter(found)) if len(found) == 1 else None for found in (sides, effects))
    sentences.append(f"It is {side} ½ {where}." if side else "This sample does not settle which side of ½ it is on.")
    if not effects:
        sentences.append("The untrained control was not run.")
    elif effect:
        sentences.append(f"It is {effect} than the twin's {where}, by more than the 95% margin.")
    else:
        sentences.append(f"This sample does not settle whether it differs from the twin's {where}.")
    return " ".join(sentences)


def _table(matrices: Mapping[Kind, LogitMatrix], exponents: Mapping[Kind, Exponent]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "weights": kind[0],
            "columns": kind[1],
            "exponent": exponent.value,
            "error": exponent.error,
            "half_sample": exponent.half_sample,
            "side": exponent.side or "not settled",
            "mean_row_energy": matrices[kind].spectrum.mean_share,
            "centred_rank": matrices[kind].centred().spectrum.effective_rank(),
        }
        for kind, exponent in exponents.items()
    )


def _spectra(matrices: Mapping[Kind, LogitMatrix], subject: str) -> Axes:
    ax = None
    for (weights, choice), matrix in matrices.items():
        unnamed = replace(matrix.spectrum, subject="")  # One line names the sample for all four.
        ax = unnamed.plot(ax, label=f"{weights}, {choice} tokens", fit=True)
    return plotting.axes(ax, "rank", "singular value", "Spectra of the logit matrices", subject=subject)
