"""Choosing the fastest derivative that agrees with the live model.

The truth is autograd through the real pass, which is slow because it carries every token backward. One
random vector through it is cheap, though, and tests the two fast routes: the closed form, and autograd
through a replay of the one token against cached keys and values.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from tl_jacobian.core.checks import check_choice
from tl_jacobian.core.gradients import depends_on
from tl_jacobian.host.blocks import Block, Undescribed, describe_block
from tl_jacobian.host.cache import CachedPass, CacheSupport
from tl_jacobian.host.hooks import Tap
from tl_jacobian.host.model import Host
from tl_jacobian.jacobian.routes.autograd import Graph
from tl_jacobian.jacobian.routes.closed_form import ClosedForm
from tl_jacobian.jacobian.routes.observer import Observer, Stream

Derivative = ClosedForm | Graph

# The error allowed in a check, relative to what the blocks add to the skip. float64 models are allowed
# more than their rounding, because their norms and softmax often run in float32.
TOLERANCE = {torch.float64: 1e-5, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


@dataclass(frozen=True)
class Batch:
    """The prompts of one pass. `numbers` name them in errors, and `real` is false on padding."""

    numbers: Sequence[int]
    tokens: Int[Tensor, "prompt pos"] | None
    real: Bool[Tensor, "prompt pos"]


class _Probe:
    """A random covector for each prompt, and what the live model makes of it."""

    def __init__(self, live: Graph, n_layers: int) -> None:
        dtype, d_model = live.source.dtype, live.source.shape[-1]
        self.live = live
        self.vectors = torch.randn(live.n_prompts, 1, d_model, generator=torch.Generator().manual_seed(0)).to(dtype)
        self.expected = live.left(self.vectors).cpu()
        size = self.expected.norm(dim=-1)
        added = torch.minimum((self.expected - self.vectors).norm(dim=-1), size)
        self.allowed = n_layers**0.5 * (TOLERANCE[dtype] * added + 2 * torch.finfo(dtype).eps * size)

    def accepts(self, derivative: Derivative, rows: Any = slice(None)) -> bool:
        error = (derivative.left(self.vectors[rows]).cpu() - self.expected[rows]).norm(dim=-1)
        excess = error - self.allowed[rows]
        return bool((excess <= 0).all() or (excess <= 4 * self._noise[rows]).all())

    @cached_property
    def _noise(self) -> Tensor:
        """The live backward pass's own rounding, which huge attention scores magnify. Rescaling reshuffles it."""
        repeats = [self.live.left(scale * self.vectors).cpu() / scale for scale in (0.7, 1.1, 1.7)]
        return (torch.stack(repeats) - self.expected).norm(dim=-1).amax(0)


class Router:
    """Derivatives of each span, batch by batch, over one run."""

    def __init__(self, host: Host, spans: Sequence[range], method: str) -> None:
        check_choice("method", method, ("auto", "closed_form", "autograd"))
        self.host, self.spans, self.method = host, spans, method
        self.described: dict[range, list[Block]] = {}
        self.checked: set[range] = set()
        self._cache = CacheSupport(host)
        for span in spans if method != "autograd" else []:
            try:
                if len(span) > 1 and not host.chains:
                    raise Undescribed("its blocks share keys and values, so their Jacobians do not multiply")
                self.described[span] = [describe_block(host, layer) for layer in span]
            except Undescribed as reason:
                self._give_up(span, str(reason))

    def traced(self) -> list[range]:
        """The spans that need a graph: all but those with a checked closed form and no hooks."""
        hooked = set().union(*self.host.hooked_layers().values())
        return [span for span in self.spans if span not in self.checked or not hooked.isdisjoint(span)]

    def observer(self, locate: Any, **options: Any) -> Observer:
        blocks = {n: block for span, blocks in self.described.items() for n, block in zip(span, blocks)}
        return Observer(
            self.host,
            self.spans,
            locate,
            blocks=blocks,
            traced=self.traced(),
            trusted=self.checked,
            **options,
        )

    def run(
        self, batch: Batch, columns: Int[Tensor, " prompt"], inject: Mapping[int, Stream] | None = None
    ) -> Iterator[tuple[range, Derivative]]:
        """Make a pass of our own, and differentiate it."""
        assert batch.tokens is not None
        observer = self.observer(lambda _: columns, inject=inject)
        self._pass(observer, batch.tokens)
        return self.derivatives(observer, batch, rerun_hooks=True)

    def derivatives(self, observer: Observer, batch: Batch, *, rerun_hooks: bool) -> Iterator[tuple[range, Derivative]]:
        """Derivatives that cover each span and prompt once. `rerun_hooks` lets replays call any hook."""
        self._check_finite(observer, batch)
        general: dict[range, tuple[Graph, _Probe]] = {}
        for span in self.spans:
            closed, stated = None, [self.host.removed_after(layer) for layer in span]
            if span in self.described and all(layer in observer.readings for layer in span):
                removed = [[one for subspaces in points.values() for one in subspaces] for points in stated]
                closed = ClosedForm(self.described[span], [observer.readings[layer] for layer in span], removed)
            if span not in observer.outputs:
                assert closed
                yield span, closed
                continue
            live = self._graph(observer, span, observer.width)
            probe = _Probe(live, len(span))
            self._check_rows(probe.expected.isfinite().all(-1)[:, 0], batch, f"the derivative of {_name(span)}")
            edited = not observer.edited.isdisjoint(span)
            explained = all(set(observer.bent.get(layer, [])) <= set(points) for layer, points in zip(span, stated))
            if closed and explained and probe.accepts(closed):
                self.checked.add(span)
                yield span, closed
                continue
            if span in self.described:
                reason = "an active hook changes its derivative" if edited else "it fails its check"
                self._give_up(span, reason, for_good=not edited)
            general[span] = live, probe
        yield from self._general(observer, batch, general, rerun_hooks)

    def _general(
        self, observer: Observer, batch: Batch, spans: dict[range, tuple[Graph, _Probe]], rerun_hooks: bool
    ) -> Iterator[tuple[range, Derivative]]:
        hooks = self.host.hooks
        attempts: list[AbstractContextManager[Any]] = []
        if spans and observer.width > 1 and batch.tokens is not None and self._cache.rows:
            attempts = [nullcontext()] if rerun_hooks and not hooks.portable else []
            attempts.append(hooks.muted(keep_portable=True))

        def checkable(span: range) -> bool:
            bent = [module for layer in span for module in observer.bent.get(layer, [])]
            return not self.host.is_half or all(map(hooks.portable_on, bent))

        for attempt in attempts:
            wanted = [span for span in spans if checkable(span)]
            if not wanted:
                break
            try:
                with attempt:
                    replays = list(self._replay(observer, batch, wanted))
            except (AssertionError, IndexError, RuntimeError, ValueError):  # A hook needs the whole prompt.
                continue
            for span in wanted:
                if all(spans[span][1].accepts(graphs[span], rows) for rows, graphs in replays):
                    del spans[span]
                    yield from ((span, graphs[span]) for _, graphs in replays)
        yield from ((span, live) for span, (live, _) in spans.items())

    def _replay(
        self, observer: Observer, batch: Batch, spans: list[range]
    ) -> Iterator[tuple[list[int], dict[range, Graph]]]:
        """For each group of like rows, graphs of the one token run against the cached rest."""
        assert batch.tokens is not None
        groups = defaultdict(list)
        for row, column in enumerate(observer.columns.tolist()):
            groups[int(batch.real[row].sum()), int(batch.real[row, :column].sum())].append(row)
        for (length, position), rows in groups.items():

            def unpadded(x: Tensor, rows: list[int] = rows, length: int = length) -> Tensor:
                return x.detach()[rows][batch.real[rows]].unflatten(0, (len(rows), length))

            tokens = unpadded(batch.tokens)
            streams = {span.start: unpadded(observer.sources[span]) for span in spans}
            whole = CachedPass(self.host, tokens)
            injections = [(Tap(self.host.stream(n)), lambda _, h=h: h.clone()) for n, h in streams.items()]
            self.host.read(tokens, {0: Tap(self.host.stream(spans[-1].stop))}, injections, **whole.options)

            token = slice(position, position + 1)
            replay = Observer(
                self.host,
                spans,
                lambda stream: torch.zeros(len(stream), dtype=torch.long),
                blocks={},
                traced=spans,
                inject={layer: stream[:, token] for layer, stream in streams.items()},
            )
            past = whole.extended().crop(position) if position else None
            self._pass(replay, tokens[:, token], **CachedPass(self.host, tokens[:, token], past).options)
            yield rows, {span: self._graph(replay, span, position + 1) for span in spans}

    def _pass(self, observer: Observer, tokens: Tensor, **options: Any) -> None:
        with observer.watching(), torch.enable_grad():
            self.host.run(tokens, [], **options)

    def _graph(self, observer: Observer, span: range, n_keys: int) -> Graph:
        source, output = observer.sources[span], observer.outputs[span]
        if not depends_on(output, source):
            raise ValueError(
                f"the output of {_name(span)} has no gradient path to its input, so there is nothing to "
                "measure. Remove the hook that detaches or replaces the residual stream there."
            )
        n_prompts, width, d_model = source.shape
        attention = 4 * n_keys * (d_model + width * self.host.cfg.n_heads) * source.element_size()
        return Graph(source, output, observer.columns, n_prompts * (width * self.host.token_bytes + attention))

    def _give_up(self, span: range, reason: str, *, for_good: bool = True) -> None:
        if self.method == "closed_form":
            raise ValueError(
                f"the closed form does not hold for {_name(span)} of {self.host.name}: {reason}. "
                'Pass method="auto" to use autograd there.'
            )
        if for_good:
            self.described.pop(span, None)
            self.checked.discard(span)

    def _check_finite(self, observer: Observer, batch: Batch) -> None:
        first, last = self.spans[0].start, self.spans[-1].stop
        for layer in range(first, last + 1):
            if layer not in observer.finite:
                raise ValueError(
                    f"the pass did not run all of blocks {first} to {last - 1}. Run them all, or pass the "
                    "start= and stop= that it covers."
                )
            where = f"the input of layer {layer}" if layer == first else f"the output of layer {layer - 1}"
            self._check_rows(observer.finite[layer], batch, where)

    def _check_rows(self, finite: Bool[Tensor, " prompt"], batch: Batch, where: str) -> None:
        if not finite.all():
            number = batch.numbers[int(finite.int().argmin())]
            raise ValueError(
                f"{where} is not finite (NaN or infinity) for prompt {number}. Check the weights and the "
                "active hooks, or load the model in a wider dtype."
            )


def _name(span: range) -> str:
    return f"layer {span.start}" if len(span) == 1 else f"layers {span.start} to {span.stop - 1}"
