"""Histories and futures to build a logit matrix on. Each sampler returns lists of token ids."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from tl_jacobian.core.checks import check_fits, check_int, seeded
from tl_jacobian.core.devices import CPU
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.host.prompts import Prompts, Tokens, listed, read_prompts
from tl_jacobian.logits.continuation import Continuation, check_temperature, draw
from tl_jacobian.logits.predictors import Predictor, open_predictor, rows_at_once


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
    """`n` sequences of `length` tokens that the model writes from scratch, as lists of token ids.

    Args:
        model: a TransformerLens model, or any function from tokens to logits.
        futures: leave out the BOS that histories start with. A model whose `cfg.default_prepend_bos` is off gets
            none in either, as its texts get none.
        temperature: divides the logits. At 0 every sequence is the greedy one.
        seed: fixes the sample.
        progress: show a bar if it takes over a second.

    Example:
        >>> histories = tj.sample_from_model(model, 16, 8)
    """
    predictor = open_predictor(model)
    n, length = check_int("n", n, 1), check_int("length", length, 1, predictor.n_ctx - 1)
    _check_room(n, length)
    generator, lead = seeded(seed), lead_tokens(predictor)
    samples: list[list[int]] = []
    step = max(1, 16 * predictor.batch_tokens // (length + 32))
    temperature, at_once = check_temperature(temperature), rows_at_once(predictor, predictor.d_vocab_out)
    with predictor.measuring(), progress_bar(n * length, "Sampling", "token", progress) as bar:
        while len(samples) < n:
            count = min(step, n - len(samples))
            run = Continuation(predictor, [start_tokens(predictor)] * count)
            drawn = []
            for position in range(length):
                parts = map(predictor.logits, run.states.split(at_once))
                drawn.append(torch.cat([draw(logits, temperature, generator) for logits in parts]))
                if position == 0 and length > 1 and predictor.bos is not None and not lead:
                    # BOS served only to draw a first token. The model will read the sequence without it.
                    run = Continuation(predictor, [(token,) for token in drawn[0].tolist()])
                elif position + 1 < length:
                    run.extend(drawn[-1])
                bar.update(count)
            samples += [row if futures else [*lead, *row] for row in torch.stack(drawn, 1).tolist()]
    return samples


def sample_from_corpus(
    model: Any,
    corpus: str | Iterable[str],
    n: int,
    *,
    characters: tuple[int, int] = (50, 200),
    futures: bool = False,
    seed: int = 0,
) -> list[list[int]]:
    """`n` snippets of the text, as lists of token ids, with lengths drawn between the two counts of `characters`.

    A snippet starts at a word and lies within one passage. Histories get BOS as any prompt does. `futures` do
    not, and keep the space before their first word. Snippets share a start only if the corpus is running out.

    Args:
        model: the model whose tokenizer reads the snippets.
        corpus: a text, or any iterable of passages.
        seed: fixes the sample.

    Example:
        >>> futures = tj.sample_from_corpus(model, tj.sample_passages(), 64, characters=(20, 40), futures=True)
    """
    predictor = open_predictor(model)
    n = check_int("n", n, 1)
    shortest = check_int("the shortest of characters", characters[0], 1)
    longest = check_int("the longest of characters", characters[1], shortest)
    passages = listed(corpus, "passage")
    if not all(isinstance(passage, str) for passage in passages):
        raise TypeError("corpus must be a text or a list of texts.")
    room = torch.tensor([max(0, len(passage) - shortest + 1) for passage in passages], dtype=torch.float64, device=CPU)
    if not room.any():
        raise ValueError(
            f"no passage of the corpus has {shortest} characters. Pass the text itself, or lower characters=."
        )
    _check_room(n, min(longest, max(map(len, passages))) // 2)  # A token has several characters.
    generator = seeded(seed)
    places = torch.rand(4 * n, generator=generator, dtype=torch.float64, device=CPU) * room.sum()
    numbers = torch.searchsorted(room.cumsum(0), places, right=True)
    offsets = (places - (room.cumsum(0) - room)[numbers]).long()
    starts = []
    for number, offset in zip(numbers.tolist(), offsets.tolist()):
        text, earliest = passages[number], max(0, offset - 30)
        space = text.rfind(" ", earliest, offset + 1)
        start = space + (not futures) if 0 <= space < len(text) - shortest else offset if earliest else 0
        starts.append((number, start))
    lengths = torch.randint(shortest, longest + 1, (n,), generator=generator, device=CPU)
    snippets = []
    for (number, start), length in zip([*dict.fromkeys(starts), *starts], lengths.tolist()):
        snippet = passages[number][start : start + length]
        snippets.append(snippet.rstrip() or snippet)  # A trailing space would become a token of its own.
    return [list(tokens) for tokens in read_prompts(predictor, snippets, noun="snippet", continuation=futures)]


def sample_nonsense(model: Any, sequences: Prompts, *, futures: bool = False, seed: int = 0) -> list[list[int]]:
    """The same tokens, permuted across the whole set, as lists of ids. Lengths stay, and so does a leading BOS.

    Args:
        model: the model whose tokenizer reads any texts.
        sequences: the histories or futures to shuffle, in any form that prompts take.
        futures: read texts as futures, which get no BOS.
        seed: fixes the permutation.

    Example:
        >>> nonsense = tj.sample_nonsense(model, prompts)
    """
    predictor = open_predictor(model)
    rows = read_prompts(predictor, sequences, noun="sequence", continuation=futures)
    kept = [int(not futures and row[0] == predictor.bos) for row in rows]
    pool = [token for row, start in zip(rows, kept) for token in row[start:]]
    order = iter(torch.randperm(len(pool), generator=seeded(seed), device=CPU).tolist())
    return [[*row[:start], *(pool[next(order)] for _ in row[start:])] for row, start in zip(rows, kept)]


def lead_tokens(predictor: Predictor) -> Tokens:
    """What a history starts with: BOS, unless the model has none or its `default_prepend_bos` is off."""
    prepends = getattr(getattr(predictor.model, "cfg", None), "default_prepend_bos", True)
    return (predictor.bos,) if prepends and predictor.bos is not None else ()


def start_tokens(predictor: Predictor) -> Tokens:
    """What to predict a first token from, since a model needs some input."""
    return (predictor.bos or 0,)


def _check_room(n: int, length: int) -> None:
    """A token in a Python list takes about 40 bytes, and drawing a sequence several hundred."""
    check_fits(f"a sample of {n:,} sequences", n * (40 * length + 400), "Pass a smaller n.")
