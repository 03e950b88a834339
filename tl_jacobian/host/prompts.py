"""Turning what users pass as prompts into checked token ids. See docs/prompts.md."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from tl_jacobian.core.checks import check_int
from tl_jacobian.host.padding import unpadded
from tl_jacobian.host.spelling import encode, encode_continuation, spell

Tokens = tuple[int, ...]
Prompts = str | Tensor | np.ndarray | Mapping[str, Any] | Iterable[Any]
Position = int | np.integer | Sequence[int] | np.ndarray | Tensor  # For all prompts, or one for each.


class TextModel(Protocol):
    """What reading prompts needs to know about a model."""

    model: Any
    tokenizer: Any
    name: str
    n_ctx: int
    d_vocab: int


class Unpacked(NamedTuple):
    """Each prompt as text, messages or ids. If they came as one padded batch, `real` says where they stood in it."""

    items: list[Any]
    real: Bool[Tensor, "batch pos"] | None = None


def read_prompts(
    host: TextModel,
    prompts: Prompts,
    *,
    noun: str = "prompt",
    max_tokens: int | None = None,
    continuation: bool = False,
) -> list[Tokens]:
    """Token ids for each prompt, without padding, cut to `max_tokens`. A `continuation` gets no BOS, and may be empty.

    Lists of ids are taken as they are, so reading the result again changes nothing.
    """
    if max_tokens is not None:
        max_tokens = check_int("max_tokens", max_tokens, 1)
    items = unpack(host, prompts, noun).items
    if not items:
        raise ValueError(f"no {noun} was given: the list is empty. Pass at least one.")

    result = []
    for index, item in enumerate(items):
        label = f"{noun} {index}"
        tokens = _token_ids(host, item, label, continuation)[:max_tokens]
        if not tokens and not continuation:
            raise ValueError(f"{label} is empty. Remove it, or give it at least one token.")
        if tokens and not 0 <= min(tokens) <= max(tokens) < host.d_vocab:
            bad = next(t for t in tokens if not 0 <= t < host.d_vocab)
            raise ValueError(
                f"{label} has token id {bad:,}, but the vocabulary of {host.name} runs from 0 to {host.d_vocab - 1:,}."
            )
        if len(tokens) > host.n_ctx:
            remedy = f" or pass max_tokens={host.n_ctx}" if noun == "prompt" or max_tokens else ""
            raise ValueError(
                f"{label} has {len(tokens):,} tokens, but the context of {host.name} holds at most "
                f"{host.n_ctx:,}. Shorten it{remedy}."
            )
        result.append(tokens)
    return result


def read_prompt(host: TextModel, prompt: Prompts, noun: str, *, continuation: bool = False) -> Tokens:
    """The token ids of exactly one prompt."""
    items = unpack(host, prompt, noun).items
    if continuation and not items:
        return ()
    found = read_prompts(host, items, noun=noun, continuation=continuation)
    if len(found) != 1:
        raise ValueError(f"{noun} must be one sequence, but got {len(found)}.")
    return found[0]


def unpack(host: TextModel, prompts: Prompts, noun: str) -> Unpacked:
    """Split the input into its prompts, and take off their padding."""
    if _is_encoding(prompts):
        return _unpack_encoding(host, prompts, noun)
    if isinstance(prompts, Tensor | np.ndarray) and (ids := _id_tensor(prompts)) is not None:
        return _masked(ids, unpadded(host.tokenizer, ids, noun))
    items = listed(prompts, noun)
    if items and (_is_message(items[0]) or _is_number(items[0])):
        return Unpacked([items])
    rows = [_id_tensor(item) if isinstance(item, Tensor | np.ndarray) else None for item in items]
    if rows and all(row is not None for row in rows) and len({row.shape[1] for row in rows if row is not None}) == 1:
        return unpack(host, torch.cat([row for row in rows if row is not None]), noun)  # A batch, taken apart.
    prompts_of = (unpack(host, x, noun).items if _is_encoding(x) or y is not None else [x] for x, y in zip(items, rows))
    return Unpacked(list(itertools.chain.from_iterable(prompts_of)))


def listed(values: Any, noun: str) -> list[Any]:
    """The entries of any iterable, or a lone text. A table is refused: iterating it gives names or records."""
    if isinstance(values, str):
        return [values]
    columns = getattr(values, "column_names", getattr(values, "columns", None))
    if columns is not None or isinstance(values, Mapping):
        names = list(values if columns is None else columns)
        raise TypeError(
            f"each {noun} must be text or token ids, but got a whole {type(values).__name__} with {names!r:.200}. "
            'Pass the column that holds them, as data["text"].'
        )
    entries = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(entries, Iterable) or isinstance(entries, bytes):
        raise TypeError(f"each {noun} must be text or a list of token ids, but got {type(values).__name__}.")
    return [entries] if isinstance(entries, str) else list(entries)


def _unpack_encoding(host: TextModel, encoding: Any, noun: str) -> Unpacked:
    if encoding.get("attention_mask") is None:
        return unpack(host, encoding["input_ids"], noun)
    rows, masks = (_nested(encoding[key], noun) for key in ("input_ids", "attention_mask"))
    if [len(row) for row in rows] != [len(mask) for mask in masks] or not set(itertools.chain(*masks)) <= {0, 1}:
        raise ValueError("attention_mask must have the shape of input_ids, with 1 for a real token and 0 for padding.")
    real = torch.tensor(masks, device="cpu").bool() if len({len(mask) for mask in masks}) == 1 else None
    return Unpacked([list(itertools.compress(row, mask)) for row, mask in zip(rows, masks)], real)


def _nested(values: Any, noun: str) -> list[list[Any]]:
    entries = listed(values, noun)
    return [listed(row, noun) for row in ([entries] if entries and _is_number(entries[0]) else entries)]


def _masked(ids: Tensor, real: Tensor) -> Unpacked:
    return Unpacked([row[kept].tolist() for row, kept in zip(ids, real)], real)


def _id_tensor(values: Tensor | np.ndarray) -> Tensor | None:
    """A row or a batch of integers as `[batch, pos]`, and anything else as None."""
    if isinstance(values, np.ndarray):
        if values.dtype.kind not in "iu":
            return None
        values = torch.from_numpy(values.astype(np.int64))
    if values.ndim not in (1, 2) or not len(values) or values.is_floating_point() or values.dtype == torch.bool:
        return None
    return torch.atleast_2d(values.cpu().long())


def _is_encoding(value: Any) -> bool:
    return isinstance(value, Mapping) and "input_ids" in value


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) or (isinstance(value, Tensor | np.ndarray) and not value.ndim)


def _token_ids(host: TextModel, item: Any, label: str, continuation: bool) -> Tokens:
    if isinstance(item, str):
        return tuple(_tokenise(host, item, label, continuation))
    if isinstance(item, Mapping):
        raise TypeError(
            f"{label} is a record with the fields {list(item)!r:.200}. Pass the field that holds the text, as "
            '[row["text"] for row in data], or chat messages that have a "role" and a "content".'
        )
    if isinstance(item, Iterable) and not isinstance(item, bytes) and not _is_number(item):
        item = [entry.tolist() if hasattr(entry, "tolist") else entry for entry in item]
        if all(type(entry) is int for entry in item):
            return tuple(item)
        if all(map(_is_message, item)) and not continuation:
            return tuple(_tokenise_chat(host, item, label))
    raise TypeError(f"{label} must be text or a flat list of integer token ids, but is {item!r:.60}.")


def _tokenise(host: TextModel, text: str, label: str, continuation: bool) -> list[int]:
    """Exactly the tokens of `model(text)`, so that a position means the same token in both."""
    if not text:
        return []
    if host.tokenizer is None:
        raise ValueError(f"{label} is text, but {host.name} has no tokenizer. Pass token ids.")
    if continuation:
        return encode_continuation(host.tokenizer, text)
    return host.model.to_tokens(str(text), truncate=False)[0].tolist()


def _tokenise_chat(host: TextModel, messages: list[Any], label: str) -> list[int]:
    """The template writes its own special tokens, so none is added."""
    if not getattr(host.tokenizer, "chat_template", None):
        raise ValueError(f"{label} is a list of chat messages, but {host.name} has no chat template. Pass plain text.")
    return encode(
        host.tokenizer, host.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    )


def token_text(host: TextModel, token: int) -> str:
    """A token's label: its text, or its id if the model has no tokenizer."""
    return str(token) if host.tokenizer is None else spell(host.tokenizer, int(token))


def resolve_position(prompts: Sequence[Tokens], position: Position) -> list[int]:
    """`position` as an index into each prompt. It is one position for all of them, or one for each."""
    given: Any = position.tolist() if hasattr(position, "tolist") else position
    if not isinstance(given, Sequence) or isinstance(given, str):
        given = [given] * len(prompts)
    if len(given) != len(prompts):
        raise ValueError(
            f"position has {len(given):,} entries for {len(prompts):,} prompts. Pass one integer, or one for each."
        )
    columns = []
    for index, (prompt, entry) in enumerate(zip(prompts, given)):
        entry = entry.tolist() if hasattr(entry, "tolist") else entry
        wanted = check_int("position", entry[0] if isinstance(entry, list | tuple) and len(entry) == 1 else entry)
        columns.append(check_position(wanted, index, len(prompt)))
    return columns


def check_position(position: int, prompt: int, length: int) -> int:
    """`position` as an index into prompt number `prompt`, which has `length` tokens."""
    if not -length <= position < length:
        raise ValueError(
            f"position {position} is outside prompt {prompt}, which has {length:,} tokens. "
            f"Pass a position between {-length} and {length - 1}, or drop the prompt."
        )
    return position % length
