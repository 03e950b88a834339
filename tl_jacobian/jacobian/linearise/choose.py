"""Choosing, for each block of a pass, the fastest operator that agrees with the live model."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tl_jacobian.core.fallback import Failed, attempt
from tl_jacobian.host.model import Host
from tl_jacobian.jacobian.closed_form.attention import NO_ANGLE
from tl_jacobian.jacobian.closed_form.operator import ClosedForm
from tl_jacobian.jacobian.closed_form.reading import read_block
from tl_jacobian.jacobian.linearise.capture import BlockPass
from tl_jacobian.jacobian.linearise.linearised import Linearised
from tl_jacobian.jacobian.linearise.plan import Plan
from tl_jacobian.jacobian.linearise.verify import LiveCheck, no_path


class Chooser:
    """Takes one pass's blocks as they come. With `check`, even a block that nothing disturbed faces autograd.

    Blocks that are left with their live graph are kept in `general`, so that a replay can be tried on them.
    """

    def __init__(self, host: Host, plan: Plan, *, check: bool, keep_whole: bool) -> None:
        self._host, self._plan, self._check, self._keep_whole = host, plan, check, keep_whole
        self.result: Linearised | None = None
        self.general: list[tuple[BlockPass, LiveCheck]] = []

    def __call__(self, block: BlockPass) -> None:
        result = self.result = self.result or Linearised(block.batch)
        if block.graph_if_built is None and (closed := self._closed_form(block)):
            result.blocks[block.layer], result.final_stream = closed, block.written
            return
        graph, effects = block.graph, block.effects
        has_path = self._trace_paths(block, result)
        if self._keep_whole:
            first = result.whole or graph
            result.whole = replace(
                graph, input=first.input, layer_inputs={**first.layer_inputs, block.layer: graph.input}
            )
        result.final_stream = block.batch.token(graph.output)
        if not has_path:
            result.blocks[block.layer] = graph
            return

        closed = self._closed_form(block)
        if closed and not (self._check or effects.opaque or block.activations.mismatches):
            result.blocks[block.layer] = closed
            return
        live = LiveCheck(block)
        if closed:
            with attempt(partial(self._plan.reject, block.layer, for_good=not effects.editors)):
                if not live.accepts(closed):
                    raise Failed(_BY_HOOK if effects.editors else "it fails its check against autograd")
                result.blocks[block.layer] = closed
                return
        if graph.looks_ahead(block.batch.real):
            result.unchained.add(block.layer)
        result.blocks[block.layer] = graph
        self.general.append((block, live))

    def _trace_paths(self, block: BlockPass, result: Linearised) -> bool:
        """Note any path around the stream. False if it is the only one, which only a whole graph can follow."""
        reached, effects = block.graph.inputs_reached(), block.effects
        has_path = any(node is block.graph.input.node for node in reached)
        if not (has_path or (reached and self._keep_whole)):
            raise no_path(f"layer {block.layer}")
        if len(reached) > has_path or effects.spans_blocks:
            (result.carried if effects.nonlinear or effects.opaque else result.unchained).add(block.layer)
        return has_path

    def _closed_form(self, block: BlockPass) -> ClosedForm | None:
        """The closed form, unless the hooks or the guard rule it out. A hook's constant may excuse a mismatch."""
        layer, effects, activations = block.layer, block.effects, block.activations
        if layer not in self._plan.described:
            return None
        # In half precision, the check of a whole block is too coarse to vouch for a hook.
        if effects.nonlinear or (effects.opaque and self._host.is_half):
            self._plan.reject(layer, _BY_HOOK, for_good=False)
            return None
        description, reject = self._plan.described[layer], partial(self._plan.reject, layer)
        with attempt(lambda reason: reject(reason, for_good=NO_ANGLE not in activations.mismatches)):
            ends = block.batch.token(block.stream), block.written
            stream, written = (x.to(activations.device, activations.dtype) for x in ends)
            readings = read_block(description, activations, stream, written, self._plan.freeze)
            if NO_ANGLE in activations.mismatches or (activations.mismatches and not effects.editors):
                raise Failed(f"it does not reproduce {activations.mismatches[0]}")
            return ClosedForm(description, readings, tuple(effects.removed), reject)
        return None


_BY_HOOK = "an active hook changes its derivative"
