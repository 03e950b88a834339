"""Each block's route, and the reason for it."""

from __future__ import annotations

import warnings

from tl_jacobian.core.fallback import SlowRouteWarning
from tl_jacobian.host.blocks import Block
from tl_jacobian.host.freezing import Freezer
from tl_jacobian.host.model import Host
from tl_jacobian.jacobian.closed_form.probe import describe_blocks
from tl_jacobian.jacobian.request import Request


class Plan:
    """`described` has the blocks that may still take the closed form, and `reasons` says why others did not."""

    def __init__(self, host: Host, request: Request) -> None:
        self._host, self._method = host, request.method
        self.freeze, self.freezer = request.freeze, Freezer(host, request.freeze, request.layers)
        self.described: dict[int, Block] = {}
        self.reasons: dict[int, str] = {}
        self.unreplayable: set[int] = set()
        for layer in request.layers:
            host.stream(layer)  # Raises if the model has no such stream.
        if self._method == "autograd":
            self.reasons = dict.fromkeys(request.layers, 'method="autograd"')
        else:
            self.described = describe_blocks(host, request.layers, self.reject)

    def reject(self, layer: int, reason: str, *, for_good: bool = True) -> None:
        """Send a block to autograd, for the rest of the run or for one batch."""
        problem = f"the closed form does not hold for layer {layer} of {self._host.name}: {reason}."
        if self._method == "closed_form":
            raise ValueError(f'{problem} Pass method="auto" to use autograd there.')
        if not self.reasons:
            advice = "Autograd is used there instead, which is many times slower; see provenance.routes."
            warnings.warn(f"{problem} {advice}", SlowRouteWarning, stacklevel=2)
        self.reasons.setdefault(layer, reason)
        if for_good:
            self.described.pop(layer, None)
