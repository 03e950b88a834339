"""Building extended logit matrices."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.checks import check_choice, check_fits
from tl_jacobian.core.runs import Run, digest
from tl_jacobian.core.storage import PathLike
from tl_jacobian.host.batching import longest_first
from tl_jacobian.host.prompts import Prompts, Tokens, read_prompts
from tl_jacobian.logits.columns import LOGITS_AT_ONCE, Entries, centred, read_columns, top_tokens
from tl_jacobian.logits.grid import Grid
from tl_jacobian.logits.matrix import LogitMatrix, row_root
from tl_jacobian.logits.predictors import Predictor, open_predictor


def logit_matrix(
    model: Any,
    histories: Prompts,
    futures: Prompts,
    *,
    columns: int | str | Tensor | Sequence[int] = 50,
    choose: str = "probable",
    prefixes: bool = False,
    at: str | Sequence[str] | None = None,
    max_tokens: int | None = None,
    memory: float | None = None,
    checkpoint: PathLike | None = None,
    distributed: bool = False,
    progress: bool = True,
) -> Any:
    """The logit of each token after each history and future, less the mean over the whole vocabulary.

    `model` is a TransformerLens model, or any function from tokens to logits. History and future are tokenised
    apart and joined as tokens. Futures get no BOS, and `""` or `[]` is the empty future.

    Args:
        columns: how many tokens to keep for each future, or their ids, or "all". With "all", a transformer's
            exact whole-vocabulary spectrum is found without building the matrix.
        choose: how a count picks its tokens. "probable" takes the most probable after the future alone, and
            "largest" those with the largest entries over these histories, which costs a second pass.
        prefixes: add every prefix of each future, the empty one included, after the given futures.
        at: read a residual site through the final norm and unembedding. For a list of sites, the result is a
            dict with a `LogitMatrix` for each, from one pass.
        max_tokens: keep only this many tokens of each history.
        memory, checkpoint, distributed: as in `layer_jacobians`.
    """
    check_choice("choose", choose, ("probable", "largest"))
    sites: list[Any] = [at] if at is None or isinstance(at, str) else list(dict.fromkeys(at))
    if not sites:
        raise ValueError("at is empty. Pass at least one site, or None for the model's output.")
    predictor = open_predictor(model, sites)
    rows = read_prompts(predictor, histories, noun="history", max_tokens=max_tokens)
    ends = read_futures(predictor, futures, rows, prefixes)
    if predictor.host:
        predictor.host.hooks.check_reach(min(map(len, rows)) + min(map(len, ends)))
    wanted = read_columns(columns, len(ends), predictor.d_vocab_out)
    if wanted is None and predictor.readout is None:  # Nothing to exploit, so the matrix is built.
        wanted = torch.arange(predictor.d_vocab_out).expand(len(ends), -1)
    capped = predictor.readout is not None and bool(predictor.readout.softcap)
    width = predictor.width + (not capped) if wanted is None else wanted if isinstance(wanted, int) else wanted.shape[1]
    shape = (len(sites), len(rows), len(ends), width)
    check_fits(
        f"a logit matrix of {len(rows):,} histories x {len(ends):,} futures x {width:,} columns",
        torch.Size(shape).numel() * predictor.dtype.itemsize,
        "Pass fewer histories, futures or columns=.",
    )

    with predictor.measuring():
        token_ids = wanted
        if isinstance(wanted, int):
            ranked_after = rows if choose == "largest" else [(predictor.bos or 0,)]
            output = predictor if sites == [None] else open_predictor(model)
            token_ids = top_tokens(output, ranked_after, ends, wanted, memory)
        assert not isinstance(token_ids, int)
        grid, entries = Grid(predictor, rows, ends, memory), Entries(predictor, token_ids)
        values = torch.zeros(shape, dtype=predictor.dtype)

        def work(order: Sequence[int], tick: Callable[[int], Any]) -> Iterator[int]:
            for batch in grid.batches(order):
                pairs = 0
                for tile in grid.tiles(batch):
                    block = entries(tile).cpu()
                    if not block.isfinite().all():
                        _, row, future, _ = (~block.isfinite()).nonzero()[0].tolist()
                        raise ValueError(
                            f"the logits after history {tile.histories[row]} and future {tile.futures[future]} "
                            "are not finite (NaN or infinity). Check the weights and the active hooks."
                        )
                    values[:, torch.tensor(tile.histories)[:, None], torch.tensor(tile.futures)] = block
                    shown, pairs = pairs // len(ends), pairs + len(tile.histories) * len(tile.futures)
                    tick(pairs // len(ends) - shown)
                yield len(batch)

        provenance = predictor.provenance(
            len(rows),
            # Every history and every future is in one of these, and the longest pair is too.
            [row + max(ends, key=len) for row in rows] + [rows[0] + end for end in ends],
            futures=digest(ends),
            columns="all" if token_ids is None else width,
            vocabulary=predictor.d_vocab_out,
        )
        run = Run(
            provenance,
            [rows, sites, None if token_ids is None or width == predictor.d_vocab_out else token_ids.tolist()],
            checkpoint=checkpoint,
            distributed=distributed,
            progress=progress,
        )
        run.add_up(longest_first(rows), {"values": values}, work, "Logits", "history")

        grid.warn_if_slow()
        results = {}
        for site, numbers in zip(sites, values):
            found = dataclasses.replace(provenance.with_options(at=site), route=grid.route, routes=grid.passed_over)
            if token_ids is None and capped:
                numbers = row_root(_softcapped_blocks(predictor, numbers), len(rows))[:, None]
                found = found.with_options(gram_only=True)
            results[site] = LogitMatrix(numbers, token_ids, tuple(rows), tuple(ends), found)
    return results[at] if at is None or isinstance(at, str) else results


def read_futures(predictor: Predictor, futures: Prompts, histories: Sequence[Tokens], prefixes: bool) -> list[Tokens]:
    ends = read_prompts(predictor, futures, noun="future", continuation=True)
    row, end = (max(range(len(parts)), key=lambda i: len(parts[i])) for parts in (histories, ends))
    if (length := len(histories[row]) + len(ends[end])) > predictor.n_ctx:
        raise ValueError(
            f"history {row} and future {end} have {length:,} tokens together, but the context of "
            f"{predictor.name} holds at most {predictor.n_ctx:,}. Shorten the histories or the futures."
        )
    if not prefixes:
        return ends
    given = set(ends)
    shorter = dict.fromkeys(future[:length] for future in ends for length in range(len(future)))
    return ends + [prefix for prefix in shorter if prefix not in given]


def _softcapped_blocks(
    predictor: Predictor, states: Float[Tensor, "history future width"]
) -> Iterator[Float[Tensor, "history column"]]:
    """The whole-vocabulary matrix, a future at a time."""
    step = max(1, LOGITS_AT_ONCE // predictor.d_vocab_out)
    for future in states.unbind(1):
        yield torch.cat([centred(predictor.logits(some)).cpu() for some in future.split(step)])
