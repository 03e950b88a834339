"""Taking a set of prompts through the router, batch by batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from tl_jacobian.core.checks import check_choice
from tl_jacobian.host.batching import batches, longest_first, real_tokens
from tl_jacobian.host.hooks import Tap
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import Tokens, resolve_position
from tl_jacobian.jacobian.routes.router import Batch, Derivative, Router


class Sweep:
    def __init__(
        self,
        host: Host,
        prompts: Sequence[Tokens],
        spans: Sequence[range],
        *,
        position: int,
        context: str,
        method: str,
        memory: float | None,
    ) -> None:
        check_choice("context", context, ("full", "isolated"))
        self.host, self.context, self.memory = host, context, memory
        self.budget = host.budget(memory)
        self.columns = resolve_position(prompts, position)
        if host.hooks.portable:  # Later tokens cannot matter, unless a hook looks at them.
            prompts = [prompt[: column + 1] for prompt, column in zip(prompts, self.columns)]
        self.prompts = prompts
        self.order = longest_first(prompts)
        self.router = Router(host, spans, method)

    def derivatives(self, order: Sequence[int]) -> Iterator[tuple[Iterator[tuple[range, Derivative]], int]]:
        """For each batch of these prompts, its derivatives and its size."""
        if order and self.router.described and not self.router.checked:
            # The check costs a backward pass, so it gets a batch of its own: the longest prompt.
            yield from self._batches(order[:1])
            order = order[1:]
        yield from self._batches(order)

    def _batches(self, order: Sequence[int]) -> Iterator[tuple[Iterator[tuple[range, Derivative]], int]]:
        host, router = self.host, self.router
        graphs = sum(map(len, router.traced())) * host.token_bytes
        size = host.batch_tokens(self.memory, graphs)
        if len(router.described) < len(router.spans):  # Autograd gains little from a batch.
            size = min(size, max(1, 2**14 // host.d_model))
        for rows, tokens in batches(self.prompts, size, pad=host.hooks.portable, order=order):
            columns = torch.tensor([self.columns[row] for row in rows])
            real = real_tokens(self.prompts, rows)
            if self.context == "full":
                yield router.run(Batch(rows, tokens, real), columns), len(rows)
                continue
            here = torch.arange(len(rows))[:, None], columns[:, None]
            streams = host.read(tokens, {n: Tap(host.stream(n)) for n in range(router.spans[-1].stop)})
            alone = {layer: stream[here] for layer, stream in streams.items()}
            yield router.run(Batch(rows, tokens[here], real[here]), 0 * columns, alone), len(rows)
