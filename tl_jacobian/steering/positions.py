"""Which tokens an edit applies to. See docs/prompts.md."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from tl_jacobian.core.checks import check_fits, check_int
from tl_jacobian.core.devices import CPU
from tl_jacobian.host.layout import OWN_LAYOUT, Layout
from tl_jacobian.host.prompts import Prompts, TextModel, Tokens, check_position, read_prompts, unpack

Positions = int | np.integer | slice | Tensor | np.ndarray | Iterable[Any] | None
Indices = tuple[int, ...] | slice  # Among one prompt's real tokens.


@dataclass(frozen=True)
class PerPrompt:
    """Each prompt's own positions."""

    rows: tuple[Indices, ...]


@dataclass(frozen=True, eq=False)
class Mask:
    """A flag for each column of the batch as it was passed, padding included. One row serves every prompt."""

    flags: Bool[Tensor, "#batch column"]


Selection = Indices | PerPrompt | Mask


def read_positions(positions: Positions) -> Selection | None:
    """Check what the user passed, and copy it."""
    if positions is None:
        return None
    given = _plain(positions)
    if not isinstance(given, list):
        return _read_indices(given)
    nested = any(isinstance(entry, list | slice) for entry in given)
    rows = [entry if isinstance(entry, list) else [entry] for entry in given] if nested else [given]
    entries = [entry for row in rows for entry in row]
    if not entries:
        raise ValueError("positions is empty. Pass None for every position.")
    if all(isinstance(entry, bool) for entry in entries):
        if len({len(row) for row in rows}) > 1:
            raise ValueError("the rows of a mask must all have the width of the batch.")
        if not any(entries):
            raise ValueError("the mask given as positions is False everywhere, so it selects no token.")
        return Mask(torch.tensor(rows, device=CPU))
    if all(isinstance(entry, int | float) and entry in (0, 1) for entry in entries):
        is_matrix = getattr(positions, "ndim", 0) == 2 and len(rows[0]) > 1
        if is_matrix or any(len(set(row)) < len(row) for row in rows):
            raise ValueError(
                "positions holds only 0s and 1s, like a mask. Pass a mask as booleans, with mask.bool() or "
                "mask.astype(bool), or else list each position once."
            )
    return PerPrompt(tuple(map(_read_indices, given))) if nested else _read_indices(given)


def _plain(value: Any) -> Any:
    """Nested lists of Python's own numbers."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, range):
        check_fits(f"a list of {len(value):,} positions", 64 * len(value), "Pass a slice.")
    return list(map(_plain, value)) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else value


def _read_indices(given: Any) -> Indices:
    if not isinstance(given, slice):
        return tuple(check_int("each position", p) for p in (given if isinstance(given, list) else [given]))
    start = 0 if given.start is None else check_int("the start of positions", given.start)
    stop = None if given.stop is None else check_int("the stop of positions", given.stop)
    if stop is not None and (stop == 0 or (stop <= start and (start < 0) == (stop < 0))):
        raise ValueError(f"positions={given} is empty. Pass None for every position.")
    return slice(start, stop, 1 if given.step is None else check_int("the step of positions", given.step, 1))


def counts_from_end(selection: Selection) -> bool:
    """Whether it needs to know where each prompt ends."""
    if isinstance(selection, PerPrompt):
        return any(map(counts_from_end, selection.rows))
    if isinstance(selection, slice):
        return min(selection.start, selection.stop or 0) < 0
    return not isinstance(selection, Mask) and min(selection, default=0) < 0


def describe(selection: Selection | None) -> Any:
    """The selection as JSON values."""
    if isinstance(selection, PerPrompt):
        return {"per_prompt": [describe(row) for row in selection.rows]}
    if isinstance(selection, Mask):
        return {"mask": [row.nonzero().flatten().tolist() for row in selection.flags]}
    if isinstance(selection, slice):
        return {"slice": [selection.start, selection.stop, selection.step]}
    return None if selection is None else sorted(set(selection))


def select(selection: Selection, layout: Layout) -> Bool[Tensor, "batch pos"]:
    """The chosen tokens of the running pass. Padding is never among them."""
    if OWN_LAYOUT.get() is None:
        _check_against(selection, layout)
    elif isinstance(selection, PerPrompt | Mask):
        raise ValueError(
            "a mask, or a list of positions for each prompt, belongs to one batch, but analyses choose their own "
            "batches. Give the hook positions that hold for every prompt, or run one prompt at a time."
        )
    if isinstance(selection, Mask):
        flags = torch.nn.functional.pad(selection.flags, (0, 1))  # Columns past the mask's end read this False.
        chosen = flags[:, layout.columns.clamp(max=flags.shape[1] - 1)]
        chosen = chosen.repeat_interleave(layout.copies, 0) if len(flags) > 1 else chosen
    elif isinstance(selection, PerPrompt):
        groups = zip(selection.rows, layout.positions.split(layout.copies), layout.lengths.split(layout.copies))
        chosen = torch.cat([_match(*group) for group in groups])
    else:
        chosen = _match(selection, layout.positions, layout.lengths)
    return chosen & (layout.positions >= 0)


def _match(indices: Indices, positions: Tensor, lengths: Tensor) -> Bool[Tensor, "batch pos"]:
    from_end = positions - lengths[:, None]
    if isinstance(indices, slice):
        start = (lengths[:, None] + indices.start).clamp(min=0) if indices.start < 0 else indices.start
        chosen = (positions >= start) & ((positions - start) % indices.step == 0)
        if indices.stop is None:
            return chosen
        return chosen & ((from_end if indices.stop < 0 else positions) < indices.stop)
    wanted = torch.tensor(indices, dtype=torch.long, device=positions.device)
    return torch.isin(positions, wanted) | (torch.isin(from_end, wanted) & (from_end < 0))


def _check_against(selection: Selection, layout: Layout) -> None:
    """Refuse what does not fit a user's pass. A position past its end may still come, as a generated token."""
    lengths = layout.lengths[:: layout.copies].tolist()
    if isinstance(selection, Mask):
        _check_mask(selection, len(lengths), layout.prompt_width)
        return
    if counts_from_end(selection) and layout.prompt_width is None:
        raise ValueError(
            "a negative position counts from the end of the prompt, which a pass that continues a cache, or packs "
            "sequences, does not show. Count from the start, or use generate."
        )
    for index, (indices, length) in enumerate(zip(_each(selection, len(lengths)), lengths)):
        if isinstance(indices, slice):
            first = indices.start
            if indices.stop is not None and counts_from_end(indices) and not range(length)[indices]:
                raise _selects_nothing(indices, index, length)
        else:
            first = min(indices, default=0)
            if first < 0:
                check_position(first, index, length)
        if layout.context and first >= max(layout.context, int(layout.positions.max()) + 1):
            raise ValueError(f"position {first:,} can never come: the model reads at most {layout.context:,} tokens.")


def _check_mask(mask: Mask, n_prompts: int, width: int | None) -> None:
    if len(mask.flags) not in (1, n_prompts) or width not in (None, mask.flags.shape[1]):
        raise ValueError(
            f"the mask given as positions has shape {tuple(mask.flags.shape)}, but the prompts have shape "
            f"({n_prompts}, {width or 'pos'}). Give it a flag for each token, with BOS and padding."
        )


def _each(selection: Indices | PerPrompt, n_prompts: int) -> Sequence[Indices]:
    if not isinstance(selection, PerPrompt):
        return [selection] * n_prompts
    if len(selection.rows) != n_prompts:
        raise ValueError(
            f"positions has lists for {len(selection.rows):,} prompts, but there are {n_prompts:,}. Pass a list for "
            "each prompt, or a flat list for all of them."
        )
    return selection.rows


def _selects_nothing(indices: slice, index: int, length: int) -> ValueError:
    return ValueError(f"positions={indices} selects nothing in prompt {index}, which has {length:,} tokens.")


def read_edited_prompts(
    host: TextModel, prompts: Prompts, selection: Selection | None
) -> tuple[list[Tokens], Sequence[tuple[int, ...] | None]]:
    """Each prompt's tokens and chosen positions, for an analysis that runs whole prompts and generates nothing.

    A mask lies over the batch as it was passed, or else as the host would pad it.
    """
    items, real = unpack(host, prompts, "prompt")
    tokens = read_prompts(host, items)
    if selection is None:
        return tokens, [None] * len(tokens)
    return tokens, _resolve(selection, tokens, real, getattr(host.tokenizer, "padding_side", "right"))


def recorded(selection: Selection | None, chosen: Sequence[tuple[int, ...] | None]) -> Any:
    """The positions for a provenance: as they were given if they are plain indices, or else each prompt's own."""
    return selection if selection is None or isinstance(selection, tuple) else tuple(chosen)


def _resolve(
    selection: Selection, prompts: Sequence[Tokens], real: Bool[Tensor, "batch pos"] | None, side: str
) -> list[tuple[int, ...]]:
    if isinstance(selection, Mask):
        if real is None:
            lengths = torch.tensor([len(prompt) for prompt in prompts], device=CPU)
            real = torch.arange(int(lengths.max()), device=CPU) < lengths[:, None]
            real = real.flip(1) if side == "left" else real
        _check_mask(selection, *real.shape)
        flags = selection.flags.expand_as(real)
        return [tuple(row[kept].nonzero().flatten().tolist()) for row, kept in zip(flags, real)]
    found = []
    for index, (indices, prompt) in enumerate(zip(_each(selection, len(prompts)), prompts)):
        if isinstance(indices, slice):
            if not range(len(prompt))[indices]:
                raise _selects_nothing(indices, index, len(prompt))
            indices = tuple(range(len(prompt))[indices])
        for position in indices:
            check_position(position, index, len(prompt))
        found.append(indices)
    return found
