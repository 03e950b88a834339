"""Fitting a target's row of the logit matrix as a combination of the references' rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.checks import check_between
from tl_jacobian.host.prompts import Prompts, Tokens, read_prompt, read_prompts
from tl_jacobian.logits.compute import logit_matrix, read_futures
from tl_jacobian.logits.generator import LinearGenerator
from tl_jacobian.logits.matrix import LogitMatrix, row_factor
from tl_jacobian.logits.sources import open_source

FOLDS = 5
# Candidate penalties, as shares of the references' largest squared singular value.
RIDGES = (0.0, *(10.0 ** (power / 2) for power in range(-20, 1)))


def fit_linear_generator(
    model: Any, target: Prompts, references: Prompts, futures: Prompts, **options: Any
) -> LinearGenerator:
    """Fit c, so that the logits after `target` + f are Σ cᵢ · (the logits after referenceᵢ + f).

    f ranges over `futures` and all their prefixes. The options are those of `fit_linear_generators`.
    """
    tokens = read_prompt(open_source(model), target, "target")
    return fit_linear_generators(model, [tokens], references, futures, **options)[0]


def fit_linear_generators(
    model: Any,
    targets: Prompts,
    references: Prompts,
    futures: Prompts,
    *,
    columns: int | str = 50,
    ridge: float | None = None,
    memory: float | None = None,
    progress: bool = True,
) -> list[LinearGenerator]:
    """A generator for each target, with the references run once.

    `ridge` is the penalty as a share of the references' largest squared singular value. By default each
    target's is chosen on held-out futures. `columns` and `memory` are those of `logit_matrix`.
    """
    source = open_source(model)
    if ridge is not None:
        check_between("ridge", ridge, 0, math.inf)
    if columns == "all" and source.readout and source.readout.softcap:
        raise ValueError('a softcapped model cannot be fitted with columns="all". Pass a count of columns.')
    wanted = read_prompts(source, targets, noun="target")
    known = read_prompts(source, references, noun="reference")
    ends = read_futures(source, futures, known + wanted, prefixes=True)
    matrix: LogitMatrix = logit_matrix(model, known + wanted, ends, columns=columns, memory=memory, progress=progress)

    # Each fold shrinks to a few columns with the same inner products, which is all that least squares needs.
    folds = [row_factor([matrix.entries[:, fold].flatten(1)], len(matrix.entries)) for fold in _folds(ends)]
    floor = 16 * torch.finfo(matrix.entries.dtype).eps
    if ridge is None and len(folds) > 1:
        errors = torch.zeros(len(RIDGES), len(wanted), dtype=torch.float64)
        for index, held_out in enumerate(folds):
            fits = _solve(torch.cat(folds[:index] + folds[index + 1 :], 1), len(known), RIDGES, floor)
            errors += (fits @ held_out[: len(known)] - held_out[len(known) :]).square().sum(-1)
        ridges = [RIDGES[best] for best in errors.argmin(0).tolist()]
    else:
        ridges = [ridge or 0.0] * len(wanted)
    distinct = sorted(set(ridges))
    extended = _solve(torch.cat(folds, 1), len(known), distinct, floor)
    one_step = _solve(matrix.entries[:, ends.index(())].double(), len(known), distinct, floor)

    provenance = matrix.provenance
    return [
        LinearGenerator(
            extended[distinct.index(chosen), number].clone(),
            one_step[distinct.index(chosen), number].clone(),
            target,
            tuple(known),
            provenance.with_options(ridge=chosen),
        )
        for number, (target, chosen) in enumerate(zip(wanted, ridges))
    ]


def _folds(futures: Sequence[Tokens]) -> list[list[int]]:
    """Futures with one first token stay together, so that none is held out from its own prefixes."""
    firsts = {first: number for number, first in enumerate(dict.fromkeys(future[:1] for future in futures))}
    folds = [[i for i, f in enumerate(futures) if firsts[f[:1]] % FOLDS == fold] for fold in range(FOLDS)]
    return [fold for fold in folds if fold]


def _solve(
    rows: Float[Tensor, "reference+target column"], n_references: int, ridges: Sequence[float], floor: float
) -> Float[Tensor, "ridge target reference"]:
    """Ridge regression by SVD. Directions below `floor` are rounding, as between duplicates, and are dropped."""
    left, values, right = torch.linalg.svd(rows[:n_references], full_matrices=False)
    penalties = torch.tensor(ridges, dtype=torch.float64)[:, None] * values[0] ** 2
    inverse = torch.where(values > floor * values[0], values / (values**2 + penalties), 0)
    return ((rows[n_references:] @ right.T) * inverse[:, None]) @ left.T
