"""Putting prompts into batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from tl_jacobian.host.independence import Independence
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import Tokens
from tl_jacobian.host.taps import Tap

# Up to this many prompts, running each alone is cheaper than checking that they may share a pass.
MOST_RUN_ALONE = 4


class Batcher:
    """Batches in which each prompt gets the numbers that it would get alone, as far as block `stop − 1`.

    Prompts share a pass, or are padded or cropped, only where a check on these very prompts shows that it is
    harmless. Under a hook that is not portable they never are. `needed` is how many tokens of each are read.
    """

    def __init__(
        self, host: Host, prompts: Sequence[Tokens], *, stop: int | None = None, needed: Sequence[int] | None = None
    ) -> None:
        self.host, self.prompts, self.stacks, self.pads = host, prompts, False, False
        host.hooks.check_reach(min(map(len, prompts)))
        if len(prompts) <= MOST_RUN_ALONE or not host.hooks.portable:
            return
        tap = host.unembed_input if stop is None else Tap(host.stream(stop))
        longest = max(prompts, key=len)
        needed = needed or [len(prompt) for prompt in prompts]
        with torch.no_grad():
            checks = Independence(lambda tokens: host.read(tokens, {0: tap})[0].flatten(2), longest, host.dtype, host)
            self.stacks = checks.of_other_rows(next((p for p in prompts if p != longest), longest))
            self.pads = checks.of_later_tokens(min(needed))
        if self.pads:
            self.prompts = [prompt[:length] for prompt, length in zip(prompts, needed)]

    def batches(
        self, max_tokens: int, *, pad: bool = True, order: Sequence[int] | None = None
    ) -> Iterator[tuple[list[int], Int[Tensor, "batch pos"]]]:
        return batches(self.prompts, max_tokens if self.stacks else 1, pad=pad and self.pads, order=order)


def longest_first(prompts: Sequence[Tokens], rows: Sequence[int] | None = None) -> list[int]:
    """The indices of all the prompts, or these `rows`, in order of falling length."""
    return sorted(range(len(prompts)) if rows is None else rows, key=lambda index: -len(prompts[index]))


def batches(
    prompts: Sequence[Tokens], max_tokens: int, *, pad: bool, order: Sequence[int] | None = None
) -> Iterator[tuple[list[int], Int[Tensor, "batch pos"]]]:
    """Indices and right-padded tokens for each batch, in an `order` that is longest first.

    A causal model never looks to the right, so this padding needs no mask. Without `pad` there is none.
    """
    rows: list[int] = []
    padding = 0
    for index in longest_first(prompts) if order is None else order:
        width = len(prompts[rows[0]]) if rows else len(prompts[index])
        padding += width - len(prompts[index])
        # One more pass costs about as much as 32 more tokens.
        if rows and ((len(rows) + 1) * width > max_tokens or padding > (32 if pad else 0)):
            yield rows, padded([prompts[row] for row in rows])
            rows, padding = [], 0
        rows.append(index)
    if rows:
        yield rows, padded([prompts[row] for row in rows])


def real_tokens(prompts: Sequence[Tokens], rows: Sequence[int]) -> Bool[Tensor, "batch pos"]:
    """Which entries of the batch of these rows are not padding."""
    lengths = torch.tensor([len(prompts[row]) for row in rows], device="cpu")
    return torch.arange(int(lengths.max()), device="cpu") < lengths[:, None]


def padded(prompts: Sequence[Tokens]) -> Int[Tensor, "batch pos"]:
    width = max(map(len, prompts))
    return torch.tensor([[*p, *p[-1:] * (width - len(p))] for p in prompts], dtype=torch.long, device="cpu")
