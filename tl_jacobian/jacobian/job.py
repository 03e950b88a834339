"""One request on one set of prompts: request → linearise → operators → reducer → result."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from tl_jacobian.core.checks import check_fits
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.runs import Run
from tl_jacobian.core.storage import PathLike
from tl_jacobian.host.batching import longest_first
from tl_jacobian.host.identity import identified
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import Tokens
from tl_jacobian.host.taps import Tap
from tl_jacobian.jacobian.cumulative import END_TO_END, CumulativeJacobian
from tl_jacobian.jacobian.head import Head
from tl_jacobian.jacobian.linearise.across import Across
from tl_jacobian.jacobian.linearise.lineariser import Lineariser
from tl_jacobian.jacobian.linearise.sweep import Sweep
from tl_jacobian.jacobian.reduce import Sums
from tl_jacobian.jacobian.request import Request


class Job:
    """Make and use it inside `host.measuring()`. `supplier.linearise(order)` gives the operators of those prompts."""

    def __init__(self, host: Host, request: Request, prompts: Sequence[Tokens], memory: float | None) -> None:
        self.host, self.request, self.prompts = host, request, prompts
        self._memory, self.budget = memory, host.budget(memory)
        self.positions, self.sources = request.locate(prompts)
        if request.to == "logits" and request.layers.stop != host.n_layers:
            raise ValueError('to="logits" runs through the last block, so drop stop=.')
        self.head = Head(host, frozen_norm="norms" in request.freeze) if request.to == "logits" else None
        self.d_in = host.stream_width
        self.d_out = self.head.d_out if self.head else self.d_in
        self.matrices_at_once = host.matrices_at_once(memory, self.d_in**2)
        self.supplier: Sweep | Across
        if self.sources is None and (self.head is None or self.head.has_formula):
            self.supplier = Sweep(Lineariser(host, request, memory), prompts, self.positions, self.head)
        else:
            sources = self.sources or self.positions
            self.supplier = Across(host, request, prompts, self.positions, sources, self.head, memory)
        self.provenance = self.identify()

    def longest_first(self, rows: Sequence[int]) -> list[int]:
        return longest_first(self.supplier.prompts, rows)

    def new_sums(self, n_groups: int = 1) -> Sums:
        """A linear unembedding is applied once, to the mean, and so is left out of the sums."""
        is_linear = self.head is not None and self.head.is_linear
        if self.head:
            check_fits(f"a Jacobian of {self.d_out:,} logits", 16 * self.d_out * self.d_in, "Use prompt_jacobians.")
        shape = (self.d_in if is_linear else self.d_out, self.d_in)
        return Sums(self.host, self.request, shape, self._memory, n_groups, unembed=not is_linear)

    def add_up(
        self, group_of: Sequence[int], checkpoint: PathLike | None, distributed: bool, progress: bool
    ) -> tuple[Sums, Provenance]:
        sums = self.new_sums(max(group_of) + 1)

        def work(order: Sequence[int], tick: Callable[[int], Any]) -> Iterator[int]:
            for group, members in groupby(order, group_of.__getitem__):
                for batch in self.supplier.linearise(list(members)):
                    finished = sums.update(batch, group)
                    tick(len(batch.batch.numbers))
                    if finished:
                        yield finished
                yield sums.flush()

        order = sorted(self.longest_first(range(len(self.prompts))), key=group_of.__getitem__)
        inputs = [self.prompts, self.positions, self.sources, group_of, order]
        run = Run(self.provenance, inputs, checkpoint=checkpoint, distributed=distributed, progress=progress)
        run.add_up(order, sums.state, work, "Jacobians", "prompt")
        return sums, sums.tally.routed(self.provenance, self.supplier.reasons)

    def mean(self, sums: Sums, provenance: Provenance) -> CumulativeJacobian:
        """The mean end-to-end derivative."""
        matrix = sums.result()[0, 0].div_(provenance.n_prompts)
        if self.head and self.head.is_linear:
            return self.result(self.head.expand(matrix), provenance, compact=self.head.root.cpu() @ matrix)
        return self.result(matrix, provenance)

    def result(self, matrix: Tensor, provenance: Provenance, **fields: Tensor) -> CumulativeJacobian:
        layers = self.request.layers
        return CumulativeJacobian(
            matrix,
            END_TO_END,
            layers.start,
            layers.stop,
            depth(self.host),
            provenance,
            device=self.host.device,
            **fields,
        )

    def identify(self) -> Provenance:
        """The provenance of the request, for the model as it responds now."""
        host, layers = self.host, self.request.layers
        provenance = host.provenance(len(self.prompts), **self.request.options())
        own_logits = self.head is not None and not self.head.has_formula
        run = host.forward if own_logits else stream_reader(host, layers.stop)
        return identified(host, provenance, run, self.prompts, derivative_by=Tap(host.stream(layers.start)))


def stream_reader(host: Host, layer: int) -> Callable[[torch.Tensor], Tensor]:
    return lambda tokens: host.read(tokens, {0: Tap(host.stream(layer))})[0]


def depth(host: Host) -> int | None:
    """Without it, a result's subspaces have no site."""
    return host.n_layers if host.has_named_stream else None
