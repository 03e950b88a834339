"""The text that a result keeps, so that its figures can name histories, futures and tokens without the model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tl_jacobian.host.prompts import Tokens, token_text
from tl_jacobian.logits.predictors import Predictor


def decoded(predictor: Predictor, sequences: Sequence[Tokens], *, futures: bool = False) -> tuple[str, ...]:
    """Each sequence's text, without a history's BOS, or nothing at all if the model has no tokenizer."""
    tokenizer: Any = predictor.tokenizer
    if tokenizer is None:
        return ()

    def text(tokens: Tokens) -> str:
        if not futures and len(tokens) > 1 and tokens[0] == predictor.bos:
            tokens = tokens[1:]
        whole = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        # SentencePiece drops the space before the first word.
        lost = tokens and not whole.startswith(" ") and token_text(predictor, tokens[0]).startswith(" ")
        return " " + whole if lost else whole

    return tuple(map(text, sequences))


def named(sequences: Sequence[Tokens], texts: Sequence[str], index: int, width: int) -> str:
    """One sequence, as its text in quotes or else as its ids. Only its last `width` characters are kept."""
    if not sequences[index]:
        return "(empty)"
    if texts:
        return quoted(texts[index], width)
    return f"[{_end(', '.join(map(str, sequences[index])), width)}]"


def quoted(text: str, width: int = 80) -> str:
    return f"“{_end(text, width)}”"


def _end(text: str, width: int) -> str:
    return text if len(text) <= width else "…" + text[1 - width :]
