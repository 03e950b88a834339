"""Watching one forward pass, a block at a time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.autograd.graph import GradientEdge

from tl_jacobian.core.fallback import Failed
from tl_jacobian.host.blocks import AnyTap, Block
from tl_jacobian.host.freezing import thawed
from tl_jacobian.host.layout import Layout
from tl_jacobian.host.model import Host, StopPass
from tl_jacobian.host.products import fast_linears
from tl_jacobian.host.taps import BlockCall, Tap, on_call
from tl_jacobian.jacobian.closed_form.activations import Activations
from tl_jacobian.jacobian.linearise.audit import Effects, HookAudit
from tl_jacobian.jacobian.linearise.graph import BlockInput, Graph, Stream, vectors_at_once
from tl_jacobian.jacobian.operator import Rows

Token = Float[Tensor, "prompt width"]


@dataclass(frozen=True)
class Batch:
    """The prompts of one pass. `numbers` name them in errors, and `indices` point at the token of interest."""

    numbers: list[int]
    indices: Int[Tensor, " prompt"]
    real: Bool[Tensor, "prompt pos"]
    tokens: Int[Tensor, "prompt pos"] | None
    layout: Layout | None = None  # Where the tokens stand, if they are not whole prompts.

    def select(self, rows: Rows) -> Batch:
        numbers = torch.tensor(self.numbers, device="cpu")[rows].tolist()
        return Batch(numbers, self.indices[rows], self.real[rows], None if self.tokens is None else self.tokens[rows])

    def token(self, stream: Stream) -> Token:
        return stream.detach()[torch.arange(len(stream), device="cpu"), self.indices].flatten(1)

    def check_finite(self, x: Float[Tensor, "prompt ..."], where: str) -> None:
        if not (finite := x.isfinite().flatten(1).all(1)).all():
            raise ValueError(
                f"{where} is not finite (NaN or infinity) for prompt {self.numbers[int(finite.int().argmin())]}. "
                "Check the weights and the active hooks, or load the model in a wider dtype."
            )


@dataclass(frozen=True)
class BlockPass:
    """One block's part of a pass. `written` is its output at the token, before any hook between blocks."""

    layer: int
    batch: Batch
    stream: Stream
    written: Token
    graph_if_built: Graph | None
    activations: Activations
    effects: Effects

    @property
    def graph(self) -> Graph:
        if self.graph_if_built is None:
            raise Failed("the pass built no graph")
        return self.graph_if_built


class Capture:
    """Hooks that hand each block's `BlockPass` to `on_block` as soon as it has run. Its graph lives only if kept.

    Args:
        locate: gives the batch, from the first stream.
        described: the blocks whose parts are tapped.
        inject: streams to put in place of those that blocks read.
        connected: keep one graph through all the blocks.
        stop: end the pass after the last block.
        graph_bytes: the memory for one backward pass.
        n_keys: how many tokens the pass attends to, if it continues a cache.
    """

    def __init__(
        self,
        host: Host,
        layers: Collection[int],
        locate: Callable[[Stream], Batch],
        on_block: Callable[[BlockPass], object],
        *,
        described: Mapping[int, Block] | None = None,
        inject: Mapping[int, Stream] | None = None,
        connected: bool = False,
        stop: bool = True,
        graph_bytes: int = 2**28,
        n_keys: int = 0,
    ) -> None:
        self._host, self._layers, self._locate, self._on_block = host, layers, locate, on_block
        self._described, self._inject = described or {}, inject or {}
        self._connected, self._stop, self._graph_bytes, self._n_keys = connected, stop, graph_bytes, n_keys
        self._inputs = {layer: BlockInput(connected=connected) for layer in layers}
        self.batch: Batch | None = None
        self._open: tuple[int, Stream, GradientEdge | None] | None = None
        self._written: Token | None = None
        self._seen: dict[AnyTap, Any] = {}
        self._calls: dict[int, BlockCall] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        host = self._host
        with ExitStack() as stack:
            self.audit = HookAudit(host, stack, lambda: self._written is not None)
            for layer in self._layers:
                stack.enter_context(Tap(host.block_output(layer)).attach(self._at_output, first=True))
            for layer, block_input in self._inputs.items():
                # A cut before the hooks would take their edits from the block before, unless there is none.
                if (
                    not host.hooks.portable
                    and layer not in self._inject
                    and (self._connected or layer == min(self._layers))
                ):
                    stack.enter_context(Tap(host.stream(layer)).attach(block_input.before_hooks, first=True))
            for layer in sorted({*self._inject, *self._layers, *(layer + 1 for layer in self._layers)}):
                stack.enter_context(Tap(host.stream(layer)).attach(partial(self._at_stream, layer)))
            stack.enter_context(fast_linears(host.modules if self._described else ()))
            for layer, block in self._described.items():
                stack.enter_context(on_call(host.model.blocks[layer], partial(self._keep_call, layer)))
                for tap in block.taps():
                    stack.enter_context(tap.attach(partial(self._keep, tap)))
            yield

    def _at_output(self, stream: Stream) -> None:
        if self.batch:
            self._written = self.batch.token(stream)

    def _at_stream(self, layer: int, stream: Stream) -> Stream:
        batch = self.batch = self.batch or self._locate(stream)
        self._host.check_rows(stream, len(batch.numbers))
        effects = self.audit.take()
        if layer in self._inputs:
            stream = self._inputs[layer].settle(stream)
        if self._open:
            self._close_block(batch, stream, effects)
        if layer > max(self._layers) and self._stop:
            raise StopPass
        if layer in self._inject:
            stream = self._inject[layer].to(stream, copy=True)
        if layer not in self._layers:
            return stream.clone() if self._connected else stream.detach().clone()  # Later hooks may edit in place.
        batch.check_finite(batch.token(stream), f"the input of layer {layer}")
        copy, edge = self._inputs[layer].after_hooks(stream) if torch.is_grad_enabled() else (stream.clone(), None)
        self._open = layer, stream.detach(), edge
        return copy

    def _close_block(self, batch: Batch, output: Stream, effects: Effects) -> None:
        assert self._open
        (layer, stream, edge), written, seen = self._open, self._written, self._seen
        self._open, self._written, self._seen = None, None, {}
        batch.check_finite(batch.token(output), f"the output of layer {layer}")
        at_once = vectors_at_once(self._host, output, self._graph_bytes, self._n_keys)
        nudged = torch.arange(stream.shape[1], device=batch.indices.device) == batch.indices[:, None]
        graph = Graph(edge, stream.shape, nudged, output, batch.indices, at_once) if edge else None
        device = self._described[layer].device if layer in self._described else output.device
        activations = Activations(seen, self._calls.pop(layer, {}), batch.indices, self._host.dtype, device)
        written = batch.token(output) if written is None else written
        with torch.no_grad(), thawed():
            self._on_block(BlockPass(layer, batch, stream, written, graph, activations, effects))

    def _keep(self, tap: AnyTap, activation: Any) -> None:
        self._seen[tap] = activation.detach()

    def _keep_call(self, layer: int, call: BlockCall) -> None:
        self._calls[layer] = call
