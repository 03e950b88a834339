"""Running a batch many times over, with the blocks before a site computed once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Int
from torch import Tensor

from tl_jacobian.core.fallback import agree, attempt, rounding
from tl_jacobian.host.independence import pass_tolerance
from tl_jacobian.host.model import Host
from tl_jacobian.host.sites import site_layer
from tl_jacobian.host.taps import Tap, replaced

# For each analysis and layer, whether the blocks before it may be skipped, and whether copies may share a pass.
_FINDINGS: WeakKeyDictionary[Host, dict[int, tuple[bool, bool]]] = WeakKeyDictionary()


class Resumable:
    """The bridge's own `start_at_layer` still runs the earlier blocks, so here they are stood in for.

    Nothing is skipped where a later block or a hook needs more from them than the stream, and `stacks` says whether
    copies of the batch may share a pass. The first batch of an analysis is the check of both, unless `Batcher` has
    already stacked it.
    """

    def __init__(self, host: Host, tokens: Int[Tensor, "batch pos"], site: str) -> None:
        self.host, self.tokens, self.layer, self.stacks = host, tokens, 0, False
        if not host.hooks.portable:
            return
        layer, findings = site_layer(site) or 0, _FINDINGS.setdefault(host, {})
        taps = {} if layer in findings else {"end": host.unembed_input}
        outputs: list[Any] = []
        with ExitStack() as stack, torch.no_grad():
            if layer and findings.get(layer, (True, True))[0]:
                taps["stream"] = Tap(host.stream(layer))
                stack.enter_context(Tap(host.model.blocks[0]).attach(outputs.append))
            found = host.read(tokens, taps) if taps else {}
        if "stream" in found:
            self.layer, self.stream = layer, found["stream"]
            self.n_extras = len(outputs[0]) - 1 if isinstance(outputs[0], tuple | list) else None
        if layer not in findings:
            # Passes of one shape agree to the last digit, if the stream is all that matters.
            skips = self._reproduces(found["end"], 1, rounding(torch.float32)) if layer else False
            self.layer *= skips
            findings[layer] = skips, len(tokens) > 1 or self._reproduces(found["end"], 2, pass_tolerance(host.dtype))
        self.stacks = findings[layer][1]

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

    def _reproduces(self, states: Tensor, times: int, tolerance: float) -> bool:
        with attempt(), torch.no_grad(), self.repeated(times) as tokens:
            return agree(self.host.read(tokens, {0: self.host.unembed_input})[0][-len(states) :], states, tolerance)
        return False
