"""Running a batch many times over, with the blocks before a site computed once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jaxtyping import Int
from torch import Tensor

from tl_jacobian.host.hooks import Tap, replaced
from tl_jacobian.host.model import Host
from tl_jacobian.host.sites import site_layer


class Resumable:
    """The bridge's own `start_at_layer` still runs the earlier blocks, so here they are stood in for.

    Nothing is skipped where a later block or a hook might need more from them than the stream.
    """

    def __init__(self, host: Host, tokens: Int[Tensor, "batch pos"], site: str) -> None:
        self.host, self.tokens = host, tokens
        self.layer = (site_layer(site) or 0) if host.chains and host.hooks.portable else 0
        if self.layer:
            outputs: list[Any] = []
            with Tap(host.model.blocks[0]).attach(outputs.append):
                self.stream = host.read(tokens, {0: Tap(host.stream(self.layer))})[0]
            self.n_extras = len(outputs[0]) - 1 if isinstance(outputs[0], tuple) else None

    @contextmanager
    def repeated(self, times: int) -> Iterator[Int[Tensor, "times*batch pos"]]:
        """Tokens for a pass on `times` copies of the batch, which must be made inside the `with` block."""
        tokens = self.tokens.repeat(times, 1)
        if not self.layer:
            yield tokens
            return
        stream = self.stream.repeat(times, 1, 1)
        output = stream if self.n_extras is None else (stream, *[None] * self.n_extras)
        skipped = [(block, "forward", lambda *_, **__: output) for block in self.host.model.blocks[: self.layer]]
        # The stream was read after the hooks at its site, so it replaces what they make of it now.
        with (
            replaced(skipped),
            Tap(self.host.stream(self.layer)).attach(lambda _: self.stream.repeat(times, 1, 1)),
        ):
            yield tokens
