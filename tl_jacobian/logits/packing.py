"""Laying futures out in rows, so that each distinct prefix is run once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from jaxtyping import Bool
from torch import Tensor

from tl_jacobian.core.devices import CPU
from tl_jacobian.host.prompts import Tokens


@dataclass
class Pack:
    """A tree of tokens in one row. Future `futures[i]` ends at token `ends[i]`."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    futures: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)

    @cached_property
    def visible(self) -> Bool[Tensor, "pos pos"]:
        """Each token sees itself and its ancestors."""
        visible = torch.eye(len(self.tokens), dtype=torch.bool, device=CPU)
        for index, parent in enumerate(self.parents):
            if parent >= 0:
                visible[index] |= visible[parent]
        return visible


def pack(futures: Sequence[Tokens], capacity: int) -> list[Pack]:
    """Packs that hold every non-empty future. A pack branches only while it fits in `capacity` tokens.

    With a capacity of 0 each pack is a plain sequence, which serves every future that is a prefix of it.
    """
    packs: list[Pack] = []
    path: list[int] = []  # The places of the previous future's tokens.
    for index in sorted((i for i, future in enumerate(futures) if future), key=futures.__getitem__):
        future, shared = futures[index], 0
        while shared < min(len(path), len(future)) and packs[-1].tokens[path[shared]] == future[shared]:
            shared += 1
        if not packs or (shared < len(path) and len(packs[-1].tokens) + len(future) - shared > capacity):
            packs.append(Pack())
            shared = 0
        current = packs[-1]
        del path[shared:]
        for token in future[shared:]:
            current.parents.append(path[-1] if path else -1)
            path.append(len(current.tokens))
            current.tokens.append(token)
        current.futures.append(index)
        current.ends.append(path[-1])
    return packs
