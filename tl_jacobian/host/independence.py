"""Whether a token's numbers depend on the rest of its pass. Batching, padding and caching need them not to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tl_jacobian.core.fallback import agree, attempt, rounding
from tl_jacobian.host.model import Host, StopPass
from tl_jacobian.host.taps import BlockCall, on_call

RunTokens = Callable[[Int[Tensor, "batch pos"]], Float[Tensor, "batch pos width"]]

SHORT_PREFIX, LONG_PREFIX = 16, 64


def pass_tolerance(dtype: torch.dtype) -> float:
    """How far two passes of different shapes may differ by rounding alone. Pythia's huge scores set the float32 one."""
    return {torch.float64: 1e-5, torch.float32: 1e-3, torch.float16: 1e-2}.get(dtype, 5e-2)


class Independence:
    """Checks on the real work, against one plain pass over its `longest` prompt.

    `run` gives the states that the analysis reads. `host` is None for a black box.
    """

    def __init__(self, run: RunTokens, longest: Sequence[int], dtype: torch.dtype, host: Host | None) -> None:
        self._run, self._host, self.tolerance = run, host, pass_tolerance(dtype)
        self.tokens = torch.tensor([longest], device="cpu")
        self.plain = run(self.tokens)

    def of_other_rows(self, other: Sequence[int]) -> bool:
        """Whether the prompt, or the start of a long one, gives the same states as the second row of a batch."""
        tokens = self.tokens[:, :LONG_PREFIX]
        width = tokens.shape[1]
        first = torch.tensor([(*other, *[other[-1]] * width)[:width]], device="cpu")
        with attempt():
            alone = self.plain if width == self.tokens.shape[1] else self._run(tokens)
            return agree(self._run(torch.cat([first, tokens]))[1:], alone, self.tolerance)
        return False

    def of_later_tokens(self, shortest: int) -> bool:
        """Whether passes as short as `shortest` give the same states. With LongRoPE, for one, they do not."""
        width = self.tokens.shape[1]
        if shortest >= width:
            return True
        # A lone token has no position to get wrong, and two have little.
        lengths = {min(max(shortest, 2), SHORT_PREFIX, width - 1), min(SHORT_PREFIX, width - 1)}
        with attempt():
            return all(
                agree(self._run(self.tokens[:, :length]), self.plain[:, :length], self.tolerance)
                and self._same_position_tables(length)
                for length in lengths
            )
        return False

    def _same_position_tables(self, length: int) -> bool:
        """Half precision can hide a change of tables in the states' rounding, but not in the tables themselves."""
        host = self._host
        if host is None or not host.is_half:
            return True
        short, whole = (_first_block_inputs(host, tokens) for tokens in (self.tokens[:, :length], self.tokens))
        return len(short) == len(whole) and all(
            agree(part.clamp(min=-1e4), table[tuple(map(slice, part.shape))].clamp(min=-1e4), 2 * rounding(host.dtype))
            for part, table in zip(short, whole)
        )


def _first_block_inputs(host: Host, tokens: Tensor) -> list[Tensor]:
    found: list[Any] = []

    def note(call: BlockCall) -> None:
        found.extend(tree_leaves(list(call.values())))
        raise StopPass

    with ExitStack() as stack:
        for block in getattr(host.model, "blocks", [])[:1]:
            stack.enter_context(on_call(block, note))
            host.run(tokens)
    return [x for x in found if isinstance(x, Tensor) and x.is_floating_point() and x.ndim]
