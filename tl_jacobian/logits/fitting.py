"""Fitting a target's row of the logit matrix as a combination of the references' rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.checks import check_between, check_fits
from tl_jacobian.core.runs import digest
from tl_jacobian.host.prompts import Prompts, Tokens, read_prompt, read_prompts
from tl_jacobian.logits.compute import logit_matrix, read_futures
from tl_jacobian.logits.generator import LinearGenerator
from tl_jacobian.logits.matrix import LogitMatrix, row_root
from tl_jacobian.logits.predictors import open_predictor

FOLDS = 5
# Candidate penalties, as shares of the references' largest squared singular value.
RIDGES = (0.0, *(10.0 ** (power / 2) for power in range(-20, 1)))


def fit_linear_generator(
    model: Any, target: Prompts, references: Prompts, futures: Prompts, **options: Any
) -> LinearGenerator:
    """Fit c, so that the logits after `target` + f are Σ cᵢ · (the logits after referenceᵢ + f).

    f ranges over `futures` and all their prefixes. The options are those of `fit_linear_generators`.
    """
    tokens = read_prompt(open_predictor(model), target, "target")
    return fit_linear_generators(model, [tokens], references, futures, **options)[0]


def fit_linear_generators(
    model: Any,
    targets: Prompts,
    references: Prompts,
    futures: Prompts,
    *,
    columns: int | Literal["all"] = "all",
    ridge: float | None = None,
    memory: float | None = None,
    progress: bool = True,
) -> list[LinearGenerator]:
    """A generator for each target, with the references run once for all of them.

    Args:
        targets: the prompts whose continuations are to be generated.
        references: the prompts that the model will be shown instead.
        futures: the continuations to fit on, with all their prefixes.
        columns: the tokens to fit on, as in `logit_matrix`. The one-step baseline always gets the whole vocabulary:
            it has one future, and on a few columns it would lose even at the step that it was fitted on.
        ridge: the penalty, as a share of the references' largest squared singular value. By default each target's
            is chosen on held-out futures, and the baseline, which has no future to hold out, has none.
        memory: as in `logit_matrix`.
    """
    predictor = open_predictor(model)
    if ridge is not None:
        ridge = check_between("ridge", ridge, 0, math.inf)
    wanted = read_prompts(predictor, targets, noun="target")
    known = read_prompts(predictor, references, noun="reference")
    rows = known + wanted
    ends = read_futures(predictor, futures, rows, prefixes=True)
    check_fits(
        f"fitting {len(wanted):,} targets on {len(known):,} references",
        8 * len(rows) * (4 * FOLDS * len(rows) + 3 * len(RIDGES) * len(wanted)),
        "Pass fewer references or targets.",
    )

    def build(some: Sequence[Tokens], columns: Any) -> LogitMatrix:
        return logit_matrix(model, rows, some, columns=columns, memory=memory, progress=progress)

    # Each fold shrinks to a few columns with the same inner products, which is all that least squares needs.
    def shrunk(entries: Tensor) -> Tensor:
        return row_root([entries.flatten(1)], len(rows))

    whole_vocabulary = isinstance(columns, str)
    if whole_vocabulary and (predictor.readout is None or predictor.readout.softcap):
        # These have no narrow form of each future's logits, so their folds are built apart.
        folds = [shrunk(build([ends[index] for index in fold], columns).entries) for fold in _folds(ends)]
        matrix = build([()], "all")
        first_step = matrix.entries
    else:
        matrix = build(ends, columns)
        folds = [shrunk(matrix.entries[:, fold]) for fold in _folds(ends)]
        first_step = matrix.entries[:, ends.index(())] if whole_vocabulary else build([()], "all").entries

    floor = 16 * torch.finfo(predictor.dtype).eps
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
    (one_step,) = _solve(shrunk(first_step), len(known), [ridge or 0.0], floor)

    provenance = matrix.provenance.with_options(futures=digest(ends))
    return [
        LinearGenerator(
            extended[distinct.index(chosen), number].clone(),
            one_step[number].clone(),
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
    """Ridge regression by SVD. Directions below `floor` are rounding, as between duplicates, and are dropped.

    `core.regression` works from a scatter matrix, which would lose half the digits, and it fits an intercept.
    """
    left, values, right = torch.linalg.svd(rows[:n_references], full_matrices=False)
    penalties = torch.tensor(ridges, dtype=torch.float64)[:, None] * values[0] ** 2
    inverse = torch.where(values > floor * values[0], values / (values**2 + penalties), 0)
    return ((rows[n_references:] @ right.T) * inverse[:, None]) @ left.T
