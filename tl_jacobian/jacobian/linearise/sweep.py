"""Supplying passes over a set of prompts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Int
from torch import Tensor

from tl_jacobian.host.batching import Batcher, real_tokens
from tl_jacobian.host.layout import Layout
from tl_jacobian.host.prompts import Tokens
from tl_jacobian.host.taps import Tap
from tl_jacobian.jacobian.head import Head
from tl_jacobian.jacobian.linearise.capture import Batch
from tl_jacobian.jacobian.linearise.linearised import Linearised
from tl_jacobian.jacobian.linearise.lineariser import Lineariser


class Sweep:
    """`positions` has the token of interest in each prompt."""

    def __init__(
        self, lineariser: Lineariser, prompts: Sequence[Tokens], positions: Sequence[int], head: Head | None
    ) -> None:
        self._lineariser, self._positions, self._head = lineariser, positions, head
        self.reasons = lineariser.plan.reasons
        needed = [position + 1 for position in positions]
        self._batcher = Batcher(lineariser.host, prompts, stop=lineariser.request.layers.stop, needed=needed)
        self.prompts = self._batcher.prompts

    def linearise(self, order: Sequence[int], *, for_matrices: bool = True) -> Iterator[Linearised]:
        """Operators for these prompts, which must come longest first, a batch at a time."""
        done = 0
        while done < len(order):
            size = self._batch_tokens(for_matrices, len(self.prompts[order[-1]]))
            rows, tokens = next(self._batcher.batches(size, order=order[done : done + size]))
            done += len(rows)
            batch = self._linearise(rows, tokens)
            if self._head and batch.final_stream is not None:
                batch.head = self._head.operators(batch.final_stream)
            yield batch

    def _batch_tokens(self, for_matrices: bool, shortest: int) -> int:
        """Each batch is sized by what the earlier ones have shown."""
        lineariser, host = self._lineariser, self._lineariser.host
        if lineariser.check_is_due:  # It costs a backward pass, so it gets one prompt.
            return 1
        n_layers = len(lineariser.request.layers)
        n_graphs = n_layers if lineariser.needs_whole_graph else len(lineariser.plan.reasons)
        extra_bytes = (n_graphs + 1) * host.token_bytes
        if n_graphs:
            return host.graph_tokens(lineariser.memory, extra_bytes, for_matrices * host.stream_width**2, shortest)
        return host.batch_tokens(lineariser.memory, extra_bytes)

    def _linearise(self, rows: list[int], tokens: Int[Tensor, "prompt pos"]) -> Linearised:
        lineariser, host = self._lineariser, self._lineariser.host
        indices = torch.tensor([self._positions[row] for row in rows], device="cpu")
        real = real_tokens(self.prompts, rows)
        if lineariser.request.context == "full":
            return lineariser.own_pass(Batch(rows, indices, real, tokens))
        here = torch.arange(len(rows), device="cpu")[:, None], indices[:, None]
        streams = host.read(tokens, {n: Tap(host.stream(n)) for n in range(lineariser.request.layers.stop)})
        alone = {layer: stream[here] for layer, stream in streams.items()}
        lone = Batch(rows, 0 * indices, real[here], tokens[here], Layout(indices[:, None], real.sum(1)))
        try:
            return lineariser.own_pass(lone, alone)
        except IndexError as error:
            if host.hooks.portable:
                raise
            raise ValueError(
                f"isolated context shows the hooks a lone token, and one of them failed on it ({error}). Use "
                'context="full", or choose positions with steer, ablate or clamp.'
            ) from error
