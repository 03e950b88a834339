"""Derivatives that no product of one-token Jacobians gives: from other tokens, or through an unusual head."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Literal

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.autograd.graph import GradientEdge

from tl_jacobian.core.fallback import attempt
from tl_jacobian.core.forward_mode import by_forward_mode
from tl_jacobian.core.gradients import ancestors
from tl_jacobian.host.batching import Batcher, real_tokens
from tl_jacobian.host.freezing import Freezer
from tl_jacobian.host.independence import pass_tolerance
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import Tokens
from tl_jacobian.host.taps import Edit, Tap, attached
from tl_jacobian.jacobian.guards import branch_guards
from tl_jacobian.jacobian.head import Head
from tl_jacobian.jacobian.linearise.capture import Batch
from tl_jacobian.jacobian.linearise.graph import BlockInput, Graph, Stream, unit_sized, vectors_at_once
from tl_jacobian.jacobian.linearise.linearised import Linearised
from tl_jacobian.jacobian.linearise.verify import no_path
from tl_jacobian.jacobian.operator import Vectors
from tl_jacobian.jacobian.request import Request


class Across:
    """Supplies autograd through whole passes. `sources` has the nudged token of each prompt."""

    def __init__(
        self,
        host: Host,
        request: Request,
        prompts: Sequence[Tokens],
        positions: Sequence[int],
        sources: Sequence[int] | Literal["all"],
        head: Head | None,
        memory: float | None,
    ) -> None:
        reason = "it crosses tokens" if sources != positions else "the model's head is hooked or unusual"
        if request.method == "closed_form":
            raise ValueError(f'this derivative has no closed form, because {reason}. Pass method="auto".')
        self.reasons = dict.fromkeys(request.layers, reason)
        self._host, self._request, self._head, self._memory = host, request, head, memory
        self._positions, self._sources = positions, sources
        self._freezer = Freezer(host, request.freeze, request.layers)
        self._to_own_logits = head is not None and not head.has_formula
        stop = None if self._to_own_logits else request.layers.stop
        self._batcher = Batcher(host, prompts, stop=stop, needed=[position + 1 for position in positions])
        self.prompts = self._batcher.prompts
        self._tries_forward_mode = all(hook.description for hook in host.hooks.all)
        self._forward_mode_is_checked = False

    def graph_bytes(self, order: Sequence[int]) -> int:
        return sum(len(self.prompts[row]) for row in order) * self._token_bytes

    def linearise(self, order: Sequence[int], *, for_matrices: bool = True) -> Iterator[Linearised]:
        """A graph for each batch of these prompts, which must come longest first."""
        if not order:
            return
        host, shortest = self._host, len(self.prompts[order[-1]])
        matrix_size = host.stream_width * (host.d_vocab_out if self._to_own_logits else host.stream_width)
        extra_bytes = self._token_bytes + self._logit_bytes
        size = host.graph_tokens(self._memory, extra_bytes, for_matrices * matrix_size, shortest)
        yield from map(self._linearise, self._batches(order, size))

    def push(
        self, order: Sequence[int], vectors: Callable[[list[int]], Vectors]
    ) -> Iterator[tuple[list[int], Vectors]]:
        """J @ v for each batch. One vector goes in forward mode, once the first prompt has shown that to be right."""
        rest = list(order)
        size = self._host.batch_tokens(self._memory, self._logit_bytes)
        size = min(size, 1024) if self._host.device.type == "cpu" else size  # Tangents double every buffer.
        while rest and self._tries_forward_mode and vectors(rest[:1]).shape[1] == 1:
            batch = next(self._batches(rest[:size], size if self._forward_mode_is_checked else 1))
            pushed = None
            with attempt():
                pushed = self._push_forward(batch, vectors(batch.numbers))
            self._tries_forward_mode = self._forward_mode_is_checked = pushed is not None
            if pushed is not None:
                rest = rest[len(batch.numbers) :]
                yield batch.numbers, pushed
        for part in self.linearise(rest, for_matrices=False):
            yield part.batch.numbers, part.end_to_end().push(vectors(part.batch.numbers))

    @property
    def _token_bytes(self) -> int:
        return len(self._request.layers) * self._host.token_bytes

    @property
    def _logit_bytes(self) -> int:
        return 16 * self._host.d_vocab_out if self._to_own_logits else 0

    def _batches(self, order: Sequence[int], size: int) -> Iterator[Batch]:
        for rows, tokens in self._batcher.batches(size, order=order):
            indices = torch.tensor([self._positions[row] for row in rows], device="cpu")
            yield Batch(rows, indices, real_tokens(self.prompts, rows), tokens)

    def _nudged(self, batch: Batch) -> Bool[Tensor, "prompt pos"]:
        if isinstance(self._sources, str):
            return batch.real
        return (
            torch.arange(batch.real.shape[1], device="cpu")
            == torch.tensor([self._sources[row] for row in batch.numbers], device="cpu")[:, None]
        )

    def _run(self, batch: Batch, edits: Sequence[tuple[Tap, Edit]]) -> Float[Tensor, "prompt 1 width"]:
        """The token's final stream, or its centred logits if the head has no formula."""
        host, rows = self._host, torch.arange(len(batch.numbers), device="cpu")
        assert batch.tokens is not None
        with self._freezer.frozen():
            if self._to_own_logits:
                with attached(edits):
                    output = host.forward(batch.tokens)[rows, batch.indices].to(host.work_dtype)
                output = output - output.mean(-1, keepdim=True)
            else:
                output = host.read(batch.tokens, {0: Tap(host.stream(self._request.layers.stop))}, edits)[0]
                output = output[rows, batch.indices].flatten(1)
        batch.check_finite(output.detach(), "the output")
        return output[:, None]

    def _linearise(self, batch: Batch) -> Linearised:
        host, layers = self._host, self._request.layers
        inputs: dict[int, GradientEdge] = {}
        streams: list[Stream] = []

        def mark(layer: int, block_input: BlockInput, stream: Stream) -> Stream:
            streams[:] = [stream.detach()]
            copy, inputs[layer] = block_input.after_hooks(stream)
            return copy

        block_inputs = {layer: BlockInput(connected=layer > layers.start) for layer in layers}
        marks = [(Tap(host.stream(layer)), partial(mark, layer, one)) for layer, one in block_inputs.items()]
        guards = [] if self._request.freeze else branch_guards(host, layers)
        with ExitStack() as stack, torch.enable_grad():
            for layer, one in () if host.hooks.portable else block_inputs.items():
                stack.enter_context(Tap(host.stream(layer)).attach(one.before_hooks, first=True))
            output = self._run(batch, [*marks, *guards])
        first = inputs[layers.start]
        if not any(node is first.node for node in ancestors(output)):
            raise no_path(f"layers {layers[0]} to {layers[-1]}")
        at_once = vectors_at_once(host, streams[0], host.budget(self._memory))
        whole = Graph(first, streams[0].shape, self._nudged(batch), output, 0 * batch.indices, at_once, inputs)
        head = self._head.operators(output.detach()[:, 0]) if self._head and self._head.has_formula else None
        return Linearised(batch, whole=whole, head=head)

    def _push_forward(self, batch: Batch, v: Vectors) -> Vectors:
        host, nudged, (v, sizes) = self._host, self._nudged(batch), unit_sized(v)

        def function(size: Tensor) -> list[Tensor]:
            def nudge(stream: Stream) -> Stream:
                return stream + (nudged.to(stream)[..., None] * (size * v.to(size)).to(stream)).view(stream.shape)

            return [self._run(batch, [(Tap(host.stream(self._request.layers.start)), nudge)])]

        like = torch.zeros((), dtype=host.work_dtype, device=host.device)
        found = by_forward_mode(function, like, None if self._forward_mode_is_checked else pass_tolerance(host.dtype))
        (value,), (slope,) = found.values, found.slopes
        assert slope is not None
        slope = slope.to(host.work_dtype) * sizes.to(slope.device, host.work_dtype)
        for operator in self._head.operators(value[:, 0]) if self._head and self._head.has_formula else ():
            slope = operator.push(slope)
        return slope
