"""Building extended logit matrices."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, overload

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.checks import check_choice, check_fits
from tl_jacobian.core.devices import CPU
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.runs import Run, digest
from tl_jacobian.core.storage import PathLike
from tl_jacobian.core.team import in_a_team
from tl_jacobian.host.batching import longest_first
from tl_jacobian.host.prompts import Prompts, Tokens, read_prompts, token_text
from tl_jacobian.logits.columns import Entries, read_columns, top_tokens
from tl_jacobian.logits.decomposition import row_root
from tl_jacobian.logits.grid import Grid
from tl_jacobian.logits.matrix import LogitMatrix
from tl_jacobian.logits.predictors import Predictor, open_predictor
from tl_jacobian.logits.samplers import start_tokens
from tl_jacobian.logits.texts import decoded

Columns = int | Literal["all"] | Tensor | Sequence[int]


@overload
def logit_matrix(
    model: Any,
    histories: Prompts,
    futures: Prompts,
    *,
    columns: Columns = ...,
    choose: Literal["probable", "largest"] = ...,
    prefixes: bool = ...,
    at: str | None = ...,
    max_tokens: int | None = ...,
    memory: float | None = ...,
    checkpoint: PathLike | None = ...,
    distributed: bool = ...,
    progress: bool = ...,
) -> LogitMatrix: ...


@overload
def logit_matrix(
    model: Any,
    histories: Prompts,
    futures: Prompts,
    *,
    columns: Columns = ...,
    choose: Literal["probable", "largest"] = ...,
    prefixes: bool = ...,
    at: list[str] | tuple[str, ...],
    max_tokens: int | None = ...,
    memory: float | None = ...,
    checkpoint: PathLike | None = ...,
    distributed: bool = ...,
    progress: bool = ...,
) -> dict[str, LogitMatrix]: ...


@in_a_team
def logit_matrix(
    model: Any,
    histories: Prompts,
    futures: Prompts,
    *,
    columns: Columns = 50,
    choose: Literal["probable", "largest"] = "probable",
    prefixes: bool = False,
    at: str | Sequence[str] | None = None,
    max_tokens: int | None = None,
    memory: float | None = None,
    checkpoint: PathLike | None = None,
    distributed: bool = False,
    progress: bool = True,
) -> LogitMatrix | dict[str, LogitMatrix]:
    """The logit of each token after each history and future, less the mean over the whole vocabulary.

    Its rank says how many numbers about a history are enough to predict what follows it. History and future are
    tokenised apart and joined as tokens.

    Args:
        model: a TransformerLens model, or any function from [batch, pos] tokens to [batch, pos, vocab] logits.
        histories: the prompts, one for each row.
        futures: the continuations to put after each history. They get no BOS, and `""` or `[]` is the empty one.
        columns: how many tokens to keep for each future, or their ids, or "all". With "all", a transformer's
            exact whole-vocabulary spectrum is found without building the matrix.
        choose: how a count picks its tokens. "probable" takes the most probable after the future alone, and
            "largest" those with the largest entries over these histories, which costs a second pass.
        prefixes: add every prefix of each future, the empty one included, after the given futures.
        at: read this residual site, or each of a list of them, through the final norm and unembedding.
        max_tokens: keep only this many tokens of each history.
        memory: gigabytes of working memory, beside the model and the result. By default, a quarter of what is free.
        checkpoint: a file that keeps the progress, so that the same call can resume.
        distributed: share the histories among the processes of `torch.distributed`.
        progress: show a bar if it takes over a second.

    Returns:
        A `LogitMatrix` on the CPU, or for a list of sites a dict with one for each, from one pass.

    Example:
        >>> matrix = tj.logit_matrix(model, prompts, ["", " and", " but then"])
        >>> rank = matrix.centred().spectrum.effective_rank()
    """
    check_choice("choose", choose, ("probable", "largest"))
    sites: list[Any] = [at] if at is None or isinstance(at, str) else list(dict.fromkeys(at))
    if not sites:
        raise ValueError("at is empty. Pass at least one site, or None for the model's output.")
    predictor = open_predictor(model, sites, memory)
    rows = read_prompts(predictor, histories, noun="history", max_tokens=max_tokens)
    ends = read_futures(predictor, futures, rows, prefixes)
    wanted = read_columns(columns, len(ends), predictor.d_vocab_out)
    if wanted is None and predictor.readout is None:  # Nothing to exploit, so the matrix is built.
        wanted = torch.arange(predictor.d_vocab_out, device=CPU).expand(len(ends), -1)
    width = wanted if isinstance(wanted, int) else Entries(predictor, wanted).width
    shape = (len(sites), len(rows), len(ends), width)
    check_fits(
        f"a logit matrix of {len(rows):,} histories x {len(ends):,} futures x {width:,} columns",
        torch.Size(shape).numel() * predictor.dtype.itemsize,
        "Pass fewer histories, futures or columns=.",
    )

    with predictor.measuring():
        token_ids = wanted
        if isinstance(wanted, int):
            output = predictor if sites == [None] else open_predictor(model, memory=memory)
            token_ids = top_tokens(output, rows if choose == "largest" else [start_tokens(predictor)], ends, wanted)
        assert not isinstance(token_ids, int)
        grid, entries = Grid(predictor, rows, ends), Entries(predictor, token_ids)
        values = torch.zeros(shape, dtype=predictor.dtype, device=CPU)
        provenance = describe(predictor, rows, ends, token_ids)
        run = Run(
            provenance,
            [rows, sites, None if token_ids is None or width == predictor.d_vocab_out else token_ids.tolist()],
            checkpoint=checkpoint,
            distributed=distributed,
            progress=progress,
        )
        run.add_up(longest_first(rows), {"values": values}, partial(fill, values, grid, entries), "Logits", "history")

        grid.warn_if_slow()
        provenance = dataclasses.replace(provenance, route=grid.route, routes=grid.passed_over)
        kept = [] if token_ids is None or predictor.tokenizer is None else token_ids.unique().tolist()
        spelled = {token: token_text(predictor, token) for token in kept}
        texts = decoded(predictor, rows), decoded(predictor, ends, futures=True), spelled
        results = {}
        for site, numbers in zip(sites, values):
            found = provenance.with_options(at=site)
            if entries.are_states:
                numbers = row_root(entries.blocks(numbers), predictor.device)[:, None].cpu()
                found = found.with_options(gram_only=True)
            results[site] = LogitMatrix(numbers, token_ids, tuple(rows), tuple(ends), found, *texts, predictor.device)
    return results[at] if at is None or isinstance(at, str) else results


def fill(
    values: Float[Tensor, "site history future column"],
    grid: Grid,
    entries: Entries,
    order: Sequence[int] | None,
    tick: Callable[[int], Any],
    numbers: Sequence[int] | None = None,
) -> Iterator[int]:
    """Write these histories' entries into `values`, ticking for each history, and yield the size of each batch.

    `numbers` are the user's indices of the grid's futures, if it has only some of them.
    """
    n_futures = len(grid.futures)
    numbers = numbers or range(n_futures)
    for batch in grid.batches(order):
        pairs = 0
        for tile in grid.tiles(batch):
            block = entries(tile).to(values.device)
            if not block.isfinite().all():
                _, row, future, _ = (~block.isfinite()).nonzero()[0].tolist()
                raise ValueError(
                    f"the logits after history {tile.histories[row]} and future {numbers[tile.futures[future]]} "
                    "are not finite (NaN or infinity). Check the weights and the active hooks."
                )
            histories, futures = (torch.tensor(x, device=values.device) for x in (tile.histories, tile.futures))
            values[:, histories[:, None], futures] = block
            shown, pairs = pairs // n_futures, pairs + len(histories) * len(futures)
            tick(pairs // n_futures - shown)
        yield len(batch)


def describe(
    predictor: Predictor, rows: Sequence[Tokens], ends: Sequence[Tokens], token_ids: Int[Tensor, "future column"] | None
) -> Provenance:
    longest = max(ends, key=len)
    return predictor.provenance(
        len(rows),
        # Every history and every future is in one of these, and the longest pair is too.
        [row + longest for row in rows] + [rows[0] + end for end in ends],
        futures=digest(ends),
        columns="all" if token_ids is None else token_ids.shape[1],
        vocabulary=predictor.d_vocab_out,
    )


def read_futures(predictor: Predictor, futures: Prompts, histories: Sequence[Tokens], prefixes: bool) -> list[Tokens]:
    ends = read_prompts(predictor, futures, noun="future", continuation=True)
    row, end = (max(range(len(parts)), key=lambda i: len(parts[i])) for parts in (histories, ends))
    if (length := len(histories[row]) + len(ends[end])) > predictor.n_ctx:
        raise ValueError(
            f"history {row} and future {end} have {length:,} tokens together, but the context of "
            f"{predictor.name} holds at most {predictor.n_ctx:,}. Shorten the histories or the futures."
        )
    if prefixes:
        given = set(ends)
        shorter = dict.fromkeys(future[:length] for future in ends for length in range(len(future)))
        ends = ends + [prefix for prefix in shorter if prefix not in given]
    if predictor.host:
        predictor.host.hooks.check_reach(min(map(len, histories)) + min(map(len, ends)))
    return ends
