"""From one forward pass, ours or the user's, to checked operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch

from tl_jacobian.core.fallback import attempt
from tl_jacobian.host.model import Host
from tl_jacobian.host.sites import site_layer
from tl_jacobian.host.taps import Edit, Tap
from tl_jacobian.jacobian.guards import branch_guards
from tl_jacobian.jacobian.linearise.capture import Batch, Capture
from tl_jacobian.jacobian.linearise.choose import Chooser
from tl_jacobian.jacobian.linearise.graph import Stream
from tl_jacobian.jacobian.linearise.linearised import Linearised
from tl_jacobian.jacobian.linearise.plan import Plan
from tl_jacobian.jacobian.linearise.replay import replays
from tl_jacobian.jacobian.request import Request

# The closed form faces autograd once in this many prompts. Its values are guarded on every prompt.
CHECK_EVERY = 256


class Lineariser:
    """Lasts for one run, and remembers what its passes have shown."""

    def __init__(self, host: Host, request: Request, memory: float | None) -> None:
        self.host, self.request, self.memory = host, request, memory
        self.budget = host.budget(memory)
        self.plan = Plan(host, request)
        self._unchecked = CHECK_EVERY
        self.needs_whole_graph = request.end_to_end and not host.hooks.portable
        self._trim_last_mlp = True

    @property
    def check_is_due(self) -> bool:
        return self._unchecked >= CHECK_EVERY

    def own_pass(self, batch: Batch, inject: Mapping[int, Stream] | None = None) -> Linearised:
        """Run the batch, as far as the last block."""
        result = self._own_pass(batch, inject)
        if self.request.end_to_end and not result.chains and not self.needs_whole_graph:
            self.needs_whole_graph = True
            result = self._own_pass(batch, inject)
        return result

    def watch(
        self,
        locate: Callable[[Stream], Batch],
        *,
        connected: bool,
        stop: bool,
        inject: Mapping[int, Stream] | None = None,
    ) -> tuple[Capture, Chooser]:
        """Hooks for one pass. Run it inside `capture.watching()`, and then call `finish`."""
        chooser = Chooser(self.host, self.plan, check=self.check_is_due, keep_whole=self.needs_whole_graph)
        capture = Capture(
            self.host,
            self.request.layers,
            locate,
            chooser,
            described=dict(self.plan.described),
            inject=inject,
            connected=connected,
            stop=stop,
            graph_bytes=self.budget,
        )
        return capture, chooser

    def finish(self, chooser: Chooser, *, rerun_hooks: bool) -> Linearised:
        result, layers = chooser.result, self.request.layers
        if result is None or list(result.blocks) != list(layers):
            raise ValueError(
                f"the pass did not run all of blocks {layers[0]} to {layers[-1]}. Run them all, or pass the "
                "start= and stop= that it covers."
            )
        self._unchecked = (0 if self.check_is_due else self._unchecked) + len(result.batch.numbers)
        if result.chains or not self.request.end_to_end:
            result.whole = None
            result.blocks |= replays(
                self.host, self.plan, chooser.general, rerun_hooks=rerun_hooks, graph_bytes=self.budget
            )
        return result

    def _own_pass(self, batch: Batch, inject: Mapping[int, Stream] | None) -> Linearised:
        def run(edits: Sequence[tuple[Tap, Edit]], *, graphs: bool = True) -> Chooser:
            assert batch.tokens is not None
            capture, chooser = self.watch(
                lambda _: batch,
                connected=self.needs_whole_graph or not self.host.hooks.portable,
                stop=True,
                inject=inject,
            )
            with capture.watching(), self.plan.freezer.frozen(), torch.set_grad_enabled(graphs):
                self.host.run(batch.tokens, edits, layout=batch.layout)
            return chooser

        # No later block will look at the other tokens, so the last MLP skips them. The guard checks its output.
        mlp_input = self._last_mlp_input()
        trim = (
            [(mlp_input, lambda x: x[torch.arange(len(x), device="cpu"), batch.indices][:, None])] if mlp_input else []
        )
        # Graphs take a tenth of the time, and with no hook, check or fallback in sight nothing will use them.
        graphs = bool(self.host.hooks.all or self.plan.reasons or self.check_is_due or self.needs_whole_graph)
        if trim or not graphs:
            with attempt():
                chooser = run(trim, graphs=graphs)
                if all(block.layer != self.request.layers[-1] for block, _ in chooser.general):
                    return self.finish(chooser, rerun_hooks=True)
            self._trim_last_mlp = False
        return self.finish(
            run([] if self.request.freeze else branch_guards(self.host, self.request.layers)), rerun_hooks=True
        )

    def _last_mlp_input(self) -> Tap | None:
        layer, hooks = self.request.layers[-1], self.host.hooks
        undisturbed = hooks.portable and layer not in map(site_layer, hooks.sites)
        if self._trim_last_mlp and undisturbed and not (self.check_is_due or self.needs_whole_graph):
            return self.plan.described[layer].mlp_input if layer in self.plan.described else None
        return None
