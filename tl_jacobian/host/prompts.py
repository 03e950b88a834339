"""Turning what users pass as prompts into checked token ids."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from tl_jacobian.core.checks import check_int

Tokens = tuple[int, ...]
Prompts = str | Tensor | Sequence[str | int | Tensor | Sequence[int]]


class TextModel(Protocol):
    """What reading prompts needs to know about a model."""

    model: Any
    tokenizer: Any
    name: str
    n_ctx: int
    d_vocab: int


def read_prompts(
    host: TextModel,
    prompts: Prompts,
    *,
    noun: str = "prompt",
    max_tokens: int | None = None,
    continuation: bool = False,
) -> list[Tokens]:
    """Token ids for each prompt, cut to `max_tokens`. A `continuation` gets no BOS, and may be empty."""
    if max_tokens is not None:
        check_int("max_tokens", max_tokens, 1)
    items: Any = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if isinstance(items, str):
        items = [items]
    if not isinstance(items, Sequence) or isinstance(items, bytes):
        raise TypeError(f"each {noun} must be text or a list of token ids, but got {type(prompts).__name__}.")
    items = [item.tolist() if hasattr(item, "tolist") else item for item in items]
    if not items:
        raise ValueError(f"no {noun} was given: the list is empty. Pass at least one.")
    if isinstance(items[0], int | float):
        items = [items]

    result = []
    for index, item in enumerate(items):
        label = f"{noun} {index}"
        if isinstance(item, Sequence) and not item and not continuation:
            raise ValueError(f"{label} is empty. Remove it, or give it at least one token.")
        if isinstance(item, str):
            item = _tokenise(host, item, label, continuation)
        if not isinstance(item, Sequence) or any(type(t) is bool or not hasattr(t, "__index__") for t in item):
            raise TypeError(f"{label} must be text or a flat list of integer token ids, but is {item!r:.60}.")
        tokens = tuple(map(int, item[:max_tokens]))
        if tokens and not 0 <= min(tokens) <= max(tokens) < host.d_vocab:
            bad = next(t for t in tokens if not 0 <= t < host.d_vocab)
            raise ValueError(
                f"{label} has token id {bad:,}, but the vocabulary of {host.name} runs from 0 to {host.d_vocab - 1:,}."
            )
        if len(tokens) > host.n_ctx:
            remedy = f" or pass max_tokens={host.n_ctx}" if noun == "prompt" else ""
            raise ValueError(
                f"{label} has {len(tokens):,} tokens, but the context of {host.name} holds at most "
                f"{host.n_ctx:,}. Shorten it{remedy}."
            )
        result.append(tokens)
    return result


def read_prompt(host: TextModel, prompt: Prompts, noun: str, *, continuation: bool = False) -> Tokens:
    """The token ids of exactly one prompt."""
    if continuation and not len(prompt):
        return ()
    found = read_prompts(host, prompt, noun=noun, continuation=continuation)
    if len(found) != 1:
        raise ValueError(f"{noun} must be one sequence, but got {len(found)}.")
    return found[0]


def _tokenise(host: TextModel, text: str, label: str, continuation: bool) -> list[int]:
    if not text:
        return []
    if host.tokenizer is None:
        raise ValueError(f"{label} is text, but {host.name} has no tokenizer. Pass token ids.")
    if continuation:
        return host.tokenizer(text, add_special_tokens=False)["input_ids"]
    tokens = host.model.to_tokens(text, truncate=False)[0].tolist()
    return tokens[1:] if tokens[:2] == [host.tokenizer.bos_token_id] * 2 else tokens


def token_text(host: TextModel, token: int) -> str:
    return str(token) if host.tokenizer is None else host.tokenizer.decode([token])


def resolve_position(prompts: Sequence[Tokens], position: int) -> list[int]:
    """`position` as an index into each prompt."""
    position = check_int("position", position)
    for index, prompt in enumerate(prompts):
        if not -len(prompt) <= position < len(prompt):
            raise ValueError(
                f"position {position} is outside prompt {index}, which has {len(prompt):,} tokens. "
                f"Pass a position between {-len(prompt)} and {len(prompt) - 1}, or drop the prompt."
            )
    return [position % len(prompt) for prompt in prompts]
