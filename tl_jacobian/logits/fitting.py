"""Fitting a target's row of the logit matrix as a combination of the references' rows."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.checks import check_between, check_fits
from tl_jacobian.core.devices import precise_device
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.host.prompts import Prompts, Tokens, read_prompt, read_prompts
from tl_jacobian.logits.columns import Entries, read_columns, top_tokens
from tl_jacobian.logits.compute import describe, fill, read_futures
from tl_jacobian.logits.decomposition import row_root
from tl_jacobian.logits.generator import LinearGenerator
from tl_jacobian.logits.grid import Grid
from tl_jacobian.logits.predictors import Predictor, open_predictor
from tl_jacobian.logits.samplers import start_tokens

FOLDS = 5
PASS_SHARE = 0.5  # Of the memory. As much again holds what the passes give.
# Candidate penalties, as shares of the references' largest squared singular value.
RIDGES = (0.0, *(10.0 ** (power / 2) for power in range(-20, 1)))

Root = Float[Tensor, "reference+target column"]


def fit_linear_generator(
    model: Any,
    target: Prompts,
    references: Prompts,
    futures: Prompts,
    *,
    columns: int | Literal["all"] = "all",
    ridge: float | None = None,
    memory: float | None = None,
    progress: bool = True,
) -> LinearGenerator:
    """Fit c, so that the logits after the target and a future f are Σ cᵢ · (the logits after referenceᵢ and f).

    The result can then continue the target while showing the model only the references.

    Args:
        model: a TransformerLens model, or any function from tokens to logits.
        target: the prompt whose continuation is to be generated.
        references: the prompts that the model will be shown instead.
        futures: the continuations to fit on, with all their prefixes.
        columns: how many of each future's likeliest tokens to fit on, or "all". The one-step baseline always gets the
            whole vocabulary: it has one future, and on a few columns it would lose even at that step.
        ridge: the penalty, as a share of the references' largest squared singular value. By default it is chosen on
            held-out futures, and the baseline, which has no future to hold out, has none.
        memory: gigabytes of working memory for the passes and their logits. By default, a quarter of what is free.
            The least squares take about 160 · references² bytes more.
        progress: show a bar if it takes over a second.

    Example:
        >>> generator = tj.fit_linear_generator(model, prompts[0], prompts[1:9], [" and", " but then"])
        >>> trace = generator.trace(model, 4)
    """
    predictor = open_predictor(model, memory=memory, share=PASS_SHARE)
    return _fit(predictor, [read_prompt(predictor, target, "target")], references, futures, columns, ridge, progress)[0]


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
    """A `LinearGenerator` for each target, with the references run once for all of them.

    Args:
        targets: the prompts whose continuations are to be generated. Each gets its own default ridge.
        model, references, futures, columns, ridge, memory, progress: as in `fit_linear_generator`.

    Example:
        >>> first, second = tj.fit_linear_generators(model, prompts[:2], prompts[2:10], [" and", " but then"])
    """
    predictor = open_predictor(model, memory=memory, share=PASS_SHARE)
    wanted = read_prompts(predictor, targets, noun="target")
    return _fit(predictor, wanted, references, futures, columns, ridge, progress)


def _fit(
    predictor: Predictor,
    targets: list[Tokens],
    references: Prompts,
    futures: Prompts,
    columns: Any,
    ridge: float | None,
    progress: bool,
) -> list[LinearGenerator]:
    if ridge is not None:
        ridge = check_between("ridge", ridge, 0, math.inf)
    known = read_prompts(predictor, references, noun="reference")
    rows, n = known + targets, len(known)
    ends = read_futures(predictor, futures, rows, prefixes=True)
    ids = read_columns(columns, len(ends), predictor.d_vocab_out)
    check_fits(
        f"fitting {len(targets):,} targets on {n:,} references",
        8 * len(rows) * (4 * FOLDS * len(rows) + 3 * len(RIDGES) * len(targets)),
        "Pass fewer references or targets.",
        precise_device(predictor.device),
    )
    with predictor.measuring():
        token_ids = top_tokens(predictor, [start_tokens(predictor)], ends, ids) if isinstance(ids, int) else ids
        provenance = describe(predictor, rows, ends, token_ids).with_options(at=None)
        folds, first_step, grid = _roots(predictor, rows, ends, token_ids, progress)
        grid.warn_if_slow(stacklevel=4)
        if token_ids is not None:
            first_step = _roots(predictor, rows, [()], None, progress)[1]

    ridges, errors = [ridge or 0.0] * len(targets), [None] * len(targets)
    if ridge is None and len(folds) > 1:
        ridges, errors = _choose_ridges(folds, n)
    distinct = sorted(set(ridges))
    extended = _solve(torch.cat(folds, 1), n, distinct, predictor.dtype).cpu()
    (one_step,) = _solve(first_step, n, [ridge or 0.0], predictor.dtype).cpu()
    provenance = replace(provenance, route=grid.route, routes=grid.passed_over)
    return [
        LinearGenerator(
            extended[distinct.index(chosen), number].clone(),
            one_step[number].clone(),
            target,
            tuple(known),
            provenance.with_options(ridge=chosen),
            error,
        )
        for number, (target, chosen, error) in enumerate(zip(targets, ridges, errors))
    ]


def _roots(
    predictor: Predictor,
    rows: Sequence[Tokens],
    ends: Sequence[Tokens],
    token_ids: Int[Tensor, "future column"] | None,
    progress: bool,
) -> tuple[list[Root], Root, Grid]:
    """Each fold of the logit matrix, the empty future's part of it, and the grid that took the slowest route.

    Least squares needs only the rows' inner products, so each part shrinks to at most a column for each row. The
    matrix is never whole: it is built for as many futures at a time as the budget holds.
    """
    # Futures with one first token stay together, so that none is held out from its own prefixes.
    fold_of = {first: number % FOLDS for number, first in enumerate(dict.fromkeys(future[:1] for future in ends))}
    # In this order each fold is one slice, and the empty future comes first.
    order = sorted(range(len(ends)), key=lambda i: ((fold_of[ends[i][:1]] - fold_of[()]) % FOLDS, ends[i]))
    width = Entries(predictor, token_ids).width
    step = max(1, predictor.budget // (len(rows) * width * predictor.dtype.itemsize))
    chunks = [order[start : start + step] for start in range(0, len(order), step)]
    folds: dict[int, list[Root]] = {fold: [] for fold in fold_of.values()}
    grids = []
    with progress_bar(len(chunks) * len(rows), "Logits", "history", progress) as bar:
        for chunk in chunks:
            grids.append(grid := Grid(predictor, rows, [ends[index] for index in chunk]))
            entries = Entries(predictor, None if token_ids is None else token_ids[chunk])
            values = torch.zeros(1, len(rows), len(chunk), width, dtype=predictor.dtype, device=predictor.device)
            sum(fill(values, grid, entries, None, bar.update, chunk))
            if chunk is chunks[0]:
                first_step = row_root(entries.blocks(values[0, :, :1]), predictor.device)
            sizes = Counter(fold_of[future[:1]] for future in grid.futures)
            for fold, part in zip(sizes, values[0].split(list(sizes.values()), 1)):
                folds[fold] = [row_root(chain(folds[fold], entries.blocks(part)), predictor.device)]
            del values, part
    return [root for (root,) in folds.values()], first_step, max(grids, key=lambda grid: len(grid.passed_over))


def _choose_ridges(folds: Sequence[Root], n_references: int) -> tuple[list[float], list[Any]]:
    """For each target, the ridge with the least held-out error, and that error as a share of the references' mean's."""
    errors = baseline = folds[0].new_zeros(())
    for index, fold in enumerate(folds):
        references, targets = fold[:n_references], fold[n_references:]
        # Single precision is enough to choose between ridges, whatever the model's.
        fits = _solve(torch.cat([*folds[:index], *folds[index + 1 :]], 1), n_references, RIDGES, torch.float32)
        errors = errors + (fits @ references - targets).square().sum(-1)
        baseline = baseline + (references.mean(0) - targets).square().sum(-1)
    least, best = errors.min(0)
    return [RIDGES[index] for index in best.tolist()], (least / baseline).nan_to_num(1.0).tolist()


def _solve(
    rows: Root, n_references: int, ridges: Sequence[float], dtype: torch.dtype
) -> Float[Tensor, "ridge target reference"]:
    """Ridge regression on logits of this `dtype`. Directions below its rounding, as between duplicates, are dropped.

    A float64 Gram matrix keeps every digit of float32 logits, and its eigenvectors cost a tenth of an SVD.
    `core.regression` always uses one, which would lose half the digits of float64 logits, and it fits an intercept.
    """
    references, targets = rows[:n_references], rows[n_references:]
    if dtype == torch.float64 or 2 * rows.shape[1] < n_references:
        left, values, right = torch.linalg.svd(references, full_matrices=False)
        squares, overlaps = values**2, (targets @ right.T) * values
    else:
        squares, left = torch.linalg.eigh(references @ references.T)
        overlaps = (targets @ references.T) @ left
    penalties = rows.new_tensor(ridges)[:, None] * squares.max()
    inverse = torch.where(squares > (16 * torch.finfo(dtype).eps) ** 2 * squares.max(), 1 / (squares + penalties), 0)
    return (overlaps * inverse[:, None]) @ left.T
