"""Running a batch many times over, with the blocks before a site computed once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Int
from torch import Tensor

from tl_jacobian.core.fallback import agree, attempt, rounding
from tl_jacobian.host.model import Host
from tl_jacobian.host.sites import site_layer
from tl_jacobian.host.taps import Tap, replaced

# For each analysis, whether the blocks before a layer may be skipped.
_SKIPPABLE: WeakKeyDictionary[Host, dict[int, bool]] = WeakKeyDictionary()


class Resumable:
    """The bridge's own `start_at_layer` still runs the earlier blocks, so here they are stood in for.

    Nothing is skipped where a later block or a hook needs more from them than the stream. The first batch of an
    analysis shows whether a block does.
    """

    def __init__(self, host: Host, tokens: Int[Tensor, "batch pos"], site: str) -> None:
        self.host, self.tokens = host, tokens
        self.layer = (site_layer(site) or 0) if host.hooks.portable else 0
        known = _SKIPPABLE.setdefault(host, {})
        if self.layer and known.get(self.layer, True):
            outputs: list[Any] = []
            with Tap(host.model.blocks[0]).attach(outputs.append), torch.no_grad():
                self.stream = host.read(tokens, {0: Tap(host.stream(self.layer))})[0]
            self.n_extras = len(outputs[0]) - 1 if isinstance(outputs[0], tuple | list) else None
            if self.layer not in known:
                known[self.layer] = self._skipping_agrees()
        if not known.get(self.layer):
            self.layer = 0

    @contextmanager
    def repeated(self, times: int) -> Iterator[Int[Tensor, "times*batch pos"]]:
        """Tokens for a pass on `times` copies of the batch, which must be made inside the `with` block."""
        with self._skipping(self.stream.repeat(times, *[1] * (self.stream.ndim - 1)) if self.layer else None):
            yield self.tokens.repeat(times, 1)

    @contextmanager
    def _skipping(self, stream: Tensor | None) -> Iterator[None]:
        if stream is None:
            yield
            return
        output = stream.clone() if self.n_extras is None else (stream.clone(), *[None] * self.n_extras)
        skipped = [(block, "forward", lambda *_, **__: output) for block in self.host.model.blocks[: self.layer]]
        # The stream was read after the hooks at its site, so it replaces what they make of it now.
        with replaced(skipped), Tap(self.host.stream(self.layer)).attach(lambda _: stream.clone()):
            yield

    def _skipping_agrees(self) -> bool:
        """Both passes have one shape, so they agree to the last digit if the stream is all that matters."""
        host, row = self.host, self.tokens[:1]
        with attempt(), torch.no_grad():
            whole = host.read(row, {"stream": Tap(host.stream(self.layer)), "end": host.unembed_input})
            with self._skipping(whole["stream"]):
                return agree(host.read(row, {0: host.unembed_input})[0], whole["end"], rounding(torch.float32))
        return False
