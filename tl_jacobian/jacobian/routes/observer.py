"""Watching one forward pass: the factors for the closed form, and the graph for autograd."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from tl_jacobian.host.blocks import Block, BlockCall
from tl_jacobian.host.hooks import Tap
from tl_jacobian.host.model import Host, StopPass
from tl_jacobian.jacobian.routes.readings import Activations, Reading, read_branch

Stream = Float[Tensor, "prompt pos d_model"]


class Observer:
    """Hooks for one pass, and what they found. A *span* is a run of blocks with one derivative.

    `blocks` are read for the closed form. `traced` spans keep their graph, but the `trusted` among them
    drop it unless a hook edits them. `inject` replaces the stream that a block reads. A pass that is `ours`
    is cut short. In a user's pass, their own graph stays whole if they `differentiate` it.
    """

    def __init__(
        self,
        host: Host,
        spans: Sequence[range],
        locate: Callable[[Stream], Int[Tensor, " prompt"]],
        *,
        blocks: Mapping[int, Block],
        traced: Collection[range],
        trusted: Collection[range] = (),
        inject: Mapping[int, Stream] | None = None,
        ours: bool = True,
        differentiate: bool = False,
    ) -> None:
        self.host, self.spans, self.blocks = host, spans, blocks
        self._locate, self._traced, self._trusted = locate, traced, trusted
        self._inject, self._ours, self._differentiate = inject or {}, ours, differentiate
        self.columns = torch.empty(0, dtype=torch.long)
        self.width = 0
        self.finite: dict[int, Tensor] = {}
        self.readings: dict[int, list[Reading]] = {}
        self.sources: dict[range, Stream] = {}
        self.outputs: dict[range, Stream] = {}
        self.edited: set[int] = set()  # Layers where a hook changed something.
        self.bent: dict[int, list[nn.Module]] = {}  # Those where its own derivative is not the identity.
        self.editors: set[nn.Module] = set()
        self._seen: dict[Tap, Tensor] = {}
        self._calls: dict[int, BlockCall] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        host, first, last = self.host, self.spans[0].start, self.spans[-1].stop
        with ExitStack() as hooks:
            for module, layers in host.hooked_layers().items():
                self._watch_edits(module, layers, hooks)
            for layer in sorted({*self._inject, *range(first, last + 1)}):
                hooks.enter_context(Tap(host.stream(layer)).attach(partial(self._at_stream, layer)))
            for layer, block in self.blocks.items():
                for tap in {tap for branch in block.branches for tap in branch.taps()}:
                    hooks.enter_context(tap.attach(partial(self._keep, tap)))
                module = host.model.blocks[layer]
                keep_call = partial(self._keep_call, layer)
                hooks.enter_context(module.register_forward_pre_hook(keep_call, with_kwargs=True))
            final = self.blocks.get(last - 1)
            if self._ours and self.spans[-1] not in self._traced and final and final.mlp_input:
                # No later block will look at the other tokens, so the last MLP skips them.
                hooks.enter_context(final.mlp_input.attach(lambda x: self._token(x)[:, None]))
            yield

    def _at_stream(self, layer: int, stream: Stream) -> Stream:
        if not self.width:
            self.columns, self.width = self._locate(stream), stream.shape[1]
        self.finite[layer] = self._token(stream).isfinite().all(-1)
        self._read_block(layer - 1)
        for span in self.spans:
            if span.stop == layer and span in self.sources:
                if span in self._trusted and self.edited.isdisjoint(span):
                    del self.sources[span]
                else:
                    self.outputs[span] = stream
                stream = stream if self._differentiate else stream.detach()
                stream = stream.clone()  # Later hooks may edit in place.
        if layer == self.spans[-1].stop and self._ours:
            raise StopPass
        if layer in self._inject:
            stream = self._inject[layer].to(stream, copy=True)
        for span in self._traced:
            if span.start == layer:
                # A node of its own, because the embeddings can also reach a block by other paths.
                connected = self._differentiate and stream.requires_grad
                stream = stream.clone() if connected else stream.detach().requires_grad_()
                self.sources[span] = stream
                return stream.clone()
        return stream

    def _keep(self, tap: Tap, activation: Tensor) -> None:
        self._seen[tap] = activation.detach()

    def _keep_call(self, layer: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._calls[layer] = dict([*enumerate(args), *kwargs.items()])

    def _read_block(self, layer: int) -> None:
        block = self.blocks.get(layer)
        if block and all(tap in self._seen for branch in block.branches for tap in branch.taps()):
            activations = Activations(self._seen, self._calls.pop(layer), self.columns, self.host.work_dtype)
            with torch.no_grad():
                self.readings[layer] = [read_branch(branch, activations) for branch in block.branches]
        self._seen = {}

    def _token(self, x: Tensor) -> Tensor:
        return x[torch.arange(len(x)), self.columns]

    def _watch_edits(self, module: nn.Module, layers: set[int], hooks: ExitStack) -> None:
        """Find out exactly, at any precision, whether the hooks here read, add to or bend the activation."""

        def bend() -> None:
            for layer in layers:
                self.bent.setdefault(layer, []).append(module)

        def edit() -> None:
            self.edited |= layers
            self.editors.add(module)

        if not self.host.hooks.edits_output_only(module):
            edit()
            if self.host.is_half:  # The check of the whole block is too coarse to vouch for it.
                bend()
            return
        before: list[Any] = []

        def note(x: Any) -> None:
            on_graph = isinstance(x, Tensor) and x.requires_grad
            edge = torch.autograd.graph.get_gradient_edge(x) if on_graph else None
            before[:] = x, getattr(x, "_version", None), edge

        def compare(y: Any) -> None:
            x, version, edge = before
            before.clear()
            untouched = getattr(y, "_version", None) == version
            if untouched and y is x:
                return
            if edge is not None and not _passes_gradient_unchanged(y, edge):
                edit()
                bend()
            elif not (untouched and isinstance(y, Tensor) and y.is_set_to(x)):  # The bridge returns views.
                edit()

        hooks.enter_context(Tap(module).attach(note, first=True))
        hooks.enter_context(Tap(module).attach(compare))


def _passes_gradient_unchanged(output: Tensor, source: Any) -> bool:
    if not output.requires_grad:
        return False
    generator = torch.Generator(output.device).manual_seed(0)
    probe = torch.empty_like(output).normal_(generator=generator)
    (gradient,) = torch.autograd.grad(output, [source], probe, retain_graph=True, allow_unused=True)
    return gradient is not None and torch.equal(gradient, probe)
