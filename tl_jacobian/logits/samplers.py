"""Histories and futures to build a logit matrix on. Each sampler returns lists of token ids."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tl_jacobian.core.checks import check_int
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.host.prompts import Prompts, read_prompts
from tl_jacobian.logits.continuation import Continuation, draw
from tl_jacobian.logits.sources import Source, open_source


def sample_from_model(
    model: Any,
    n: int,
    length: int,
    *,
    futures: bool = False,
    temperature: float = 1.0,
    seed: int = 0,
    progress: bool = True,
) -> list[list[int]]:
    """`n` sequences of `length` tokens that the model writes from scratch.

    Histories start with BOS as well, if the model has one. `futures` do not.
    """
    source = open_source(model)
    n, length = check_int("n", n, 1), check_int("length", length, 1, source.n_ctx - 1)
    generator = torch.Generator().manual_seed(seed)
    lead = _lead(source, futures)
    samples: list[list[int]] = []
    step = max(1, 16 * source.batch_tokens(None) // (length + 32))
    with source.measuring(), progress_bar(n * length, "Sampling", "token", progress) as bar:
        while len(samples) < n:
            count = min(step, n - len(samples))
            run = Continuation(source, [(source.bos or 0,)] * count)
            drawn = []
            for position in range(length):
                drawn.append(draw(source.logits(run.states), temperature, generator))
                if position + 1 < length:
                    run.extend(drawn[-1])
                bar.update(count)
            samples += [lead + row for row in torch.stack(drawn, 1).tolist()]
    return samples


def sample_from_corpus(
    model: Any,
    corpus: str | Sequence[str],
    n: int,
    *,
    characters: tuple[int, int] = (50, 200),
    futures: bool = False,
    seed: int = 0,
) -> list[list[int]]:
    """`n` snippets of the text, with lengths drawn between the two counts of `characters`.

    A snippet starts at a word and lies within one passage. Histories get BOS as any prompt does. `futures` do
    not, and keep the space before their first word. Snippets share a start only if the corpus is running out.
    """
    source = open_source(model)
    n = check_int("n", n, 1)
    shortest = check_int("the shortest of characters", characters[0], 1)
    longest = check_int("the longest of characters", characters[1], shortest)
    passages = [corpus] if isinstance(corpus, str) else list(corpus)
    if not all(isinstance(passage, str) for passage in passages):
        raise TypeError("corpus must be a text or a list of texts.")
    room = torch.tensor([max(0, len(passage) - shortest + 1) for passage in passages], dtype=torch.float64)
    if not room.any():
        raise ValueError(
            f"no passage of the corpus has {shortest} characters. Pass the text itself, or lower characters=."
        )
    generator = torch.Generator().manual_seed(seed)
    places = torch.rand(4 * n, generator=generator, dtype=torch.float64) * room.sum()
    numbers = torch.searchsorted(room.cumsum(0), places, right=True)
    offsets = (places - (room.cumsum(0) - room)[numbers]).long()
    starts = []
    for number, offset in zip(numbers.tolist(), offsets.tolist()):
        text, earliest = passages[number], max(0, offset - 30)
        space = text.rfind(" ", earliest, offset + 1)
        start = space + (not futures) if 0 <= space < len(text) - shortest else offset if earliest else 0
        starts.append((number, start))
    lengths = torch.randint(shortest, longest + 1, (n,), generator=generator)
    snippets = []
    for (number, start), length in zip([*dict.fromkeys(starts), *starts], lengths.tolist()):
        snippet = passages[number][start : start + length]
        snippets.append(snippet.rstrip() or snippet)  # A trailing space would become a token of its own.
    return [list(tokens) for tokens in read_prompts(source, snippets, noun="snippet", continuation=futures)]


def sample_nonsense(model: Any, sequences: Prompts, *, futures: bool = False, seed: int = 0) -> list[list[int]]:
    """The same tokens, permuted across the whole set. Lengths stay, and so does a history's leading BOS."""
    source = open_source(model)
    rows = read_prompts(source, sequences, noun="sequence", continuation=futures)
    kept = [int(not futures and row[0] == source.bos) for row in rows]
    pool = [token for row, start in zip(rows, kept) for token in row[start:]]
    order = iter(torch.randperm(len(pool), generator=torch.Generator().manual_seed(seed)).tolist())
    return [[*row[:start], *(pool[next(order)] for _ in row[start:])] for row, start in zip(rows, kept)]


def _lead(source: Source, futures: bool) -> list[int]:
    return [] if futures or source.bos is None else [source.bos]
