"""Text and tokens in the middle of a sequence.

A SentencePiece tokenizer puts a space before whatever it encodes, and takes it off whatever it decodes. That is right
only at the start of a text: after "cat", the future "." is not "▁.".
"""

from __future__ import annotations

from typing import Any

SPACE = "▁"
_ANCHORS = ("\n", "0", ".", "a")


def encode(tokenizer: Any, text: str) -> list[int]:
    """The text's own tokens, with no special token added."""
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def encode_continuation(tokenizer: Any, text: str) -> list[int]:
    """The tokens that spell `text` when they follow other text."""
    alone = encode(tokenizer, text)
    for anchor in _ANCHORS:
        lead, joined = encode(tokenizer, anchor), encode(tokenizer, anchor + text)
        if not lead:
            continue
        start = len(_decode(tokenizer, lead))
        unmerged = joined[len(lead) :] if joined[: len(lead)] == lead else []
        for tokens in (alone, unmerged):
            if tokens and _indent(_decode(tokenizer, lead + tokens)[start:]) == _indent(text):
                return tokens
    return alone  # The tokenizer does not keep spaces at all.


def spell(tokenizer: Any, token: int) -> str:
    """A token's text, with the space that it starts with."""
    piece = tokenizer.convert_ids_to_tokens(token)
    if isinstance(piece, str) and piece.startswith(SPACE):
        return piece.replace(SPACE, " ")
    return _decode(tokenizer, [token]) or piece or ""


def _decode(tokenizer: Any, tokens: list[int]) -> str:
    return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip(" "))
