"""Choosing, for each block of a pass, the fastest operator that agrees with the live model."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import partial

from tl_jacobian.core.fallback import Failed, attempt
from tl_jacobian.host.model import Host
from tl_jacobian.jacobian.closed_form.operator import ClosedForm
from tl_jacobian.jacobian.closed_form.reading import read_block
from tl_jacobian.jacobian.linearise.capture import Batch, BlockPass
from tl_jacobian.jacobian.linearise.graph import Graph
from tl_jacobian.jacobian.linearise.plan import Plan
from tl_jacobian.jacobian.linearise.verify import LiveCheck
from tl_jacobian.jacobian.operator import Chain, Operator


@dataclass
class Linearised:
    """An operator for each block, for the prompts of one batch.

    A product of them is the derivative only if nothing goes around the token's stream. Blocks where something does
    are `unchained`, or `carried` if a hook brings it from an earlier block. `whole` is the graph across all blocks.
    """

    batch: Batch
    blocks: dict[int, Operator] = field(default_factory=dict)
    unchained: set[int] = field(default_factory=set)
    carried: set[int] = field(default_factory=set)
    whole: Graph | None = None

    @property
    def chains(self) -> bool:
        return len(self.blocks) == 1 or not (self.unchained or self.carried)

    @property
    def n_bytes(self) -> float:
        """What it costs to keep. A graph holds on to far too much."""
        sizes = [op.n_bytes if isinstance(op, ClosedForm) else math.inf for op in self.blocks.values()]
        return sum(sizes) if self.whole is None else math.inf

    def end_to_end(self) -> Operator:
        if self.chains:
            return Chain(list(self.blocks.values()))
        assert self.whole
        return self.whole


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
        graph, effects = block.graph, block.effects
        self._trace_paths(block, result)
        if self._keep_whole:
            first = (result.whole or graph).input
            result.whole = Graph(first, graph.output, graph.indices, graph.vectors_at_once)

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

    def _trace_paths(self, block: BlockPass, result: Linearised) -> None:
        reached = block.graph.inputs_reached()
        if not any(node is block.graph.input.node for node in reached):
            raise ValueError(
                f"the output of layer {block.layer} has no gradient path to its input, so there is nothing to "
                "measure. Remove the hook that detaches or replaces the residual stream there."
            )
        if len(reached) > 1:
            by_hook = block.effects.nonlinear or block.effects.opaque
            (result.carried if by_hook else result.unchained).add(block.layer)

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
        with attempt(reject):
            stream, written = (x.to(activations.dtype) for x in (block.batch.token(block.stream), block.written))
            readings = read_block(description, activations, stream, written)
            if activations.mismatches and not effects.editors:
                raise Failed(f"it does not reproduce {activations.mismatches[0]}")
            return ClosedForm(description, readings, tuple(effects.removed), reject)
        return None


_BY_HOOK = "an active hook changes its derivative"
