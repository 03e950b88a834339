"""Autograd through the one token, run again against cached keys and values. The live graph carries every token."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tl_jacobian.core.fallback import agree, attempt
from tl_jacobian.host.cache import CachedPass
from tl_jacobian.host.independence import pass_tolerance
from tl_jacobian.host.model import Host
from tl_jacobian.host.taps import Tap
from tl_jacobian.jacobian.linearise.capture import Batch, BlockPass, Capture
from tl_jacobian.jacobian.linearise.graph import Graph
from tl_jacobian.jacobian.linearise.plan import Plan
from tl_jacobian.jacobian.linearise.verify import LiveCheck
from tl_jacobian.jacobian.operator import Gathered, Operator


def replays(
    host: Host, plan: Plan, general: Sequence[tuple[BlockPass, LiveCheck]], *, rerun_hooks: bool, graph_bytes: int
) -> dict[int, Operator]:
    """A replay for each block where it matches the live pass, in value and in derivative, on every prompt.

    Hooks that are not portable are tried in the replay if `rerun_hooks`, and then left out of it.
    """
    checks = {
        block.layer: (block, live)
        for block, live in general
        if block.layer not in plan.unreplayable and _can_be_checked(host, block)
    }
    found: dict[int, Operator] = {}
    for mute in (False, True) if rerun_hooks and not host.hooks.portable else (True,):
        blocks = [block for layer, (block, _) in checks.items() if layer not in found]
        if not blocks:
            break
        with attempt(), host.hooks.muted(lambda hook, mute=mute: mute and not hook.portable):  # type: ignore[misc]
            groups = list(_replay(host, plan, blocks, graph_bytes))
            for block in blocks:
                parts = [(rows, graphs[block.layer]) for rows, graphs in groups]
                values = block.batch.token(block.graph.output)
                same = all(agree(g.output.flatten(1), values[rows], pass_tolerance(host.dtype)) for rows, g in parts)
                if same and checks[block.layer][1].accepts(Gathered(parts)):
                    found[block.layer] = Gathered(parts)
    if host.hooks.portable:
        plan.unreplayable |= checks.keys() - found.keys()
    return found


def _can_be_checked(host: Host, block: BlockPass) -> bool:
    doubtful = block.effects.nonlinear + block.effects.opaque
    vouched = not host.is_half or all(hook.portable for hook in doubtful)
    return vouched and block.batch.tokens is not None and block.stream.shape[1] > 1


def _replay(
    host: Host, plan: Plan, blocks: Sequence[BlockPass], graph_bytes: int
) -> Iterator[tuple[list[int], dict[int, Graph]]]:
    """For each group of rows with one length and position, each block's graph."""
    batch = blocks[0].batch
    assert batch.tokens is not None
    groups = defaultdict(list)
    for row, index in enumerate(batch.indices.tolist()):
        groups[int(batch.real[row].sum()), int(batch.real[row, :index].sum())].append(row)
    for (length, position), rows in groups.items():

        def unpadded(x: Tensor, rows: list[int] = rows, length: int = length) -> Tensor:
            return x[rows][batch.real[rows]].unflatten(0, (len(rows), length))

        tokens, streams = unpadded(batch.tokens), {block.layer: unpadded(block.stream) for block in blocks}
        whole = CachedPass(host, tokens)
        injections = [(Tap(host.stream(layer)), lambda _, h=h: h.clone()) for layer, h in streams.items()]
        host.read(tokens, {0: Tap(host.stream(max(streams) + 1))}, injections, **whole.options)

        token = tokens[:, position, None]
        alone = Batch(
            [batch.numbers[row] for row in rows],
            torch.zeros(len(rows), dtype=torch.long, device="cpu"),
            token >= 0,
            token,
        )
        replayed: list[BlockPass] = []
        capture = Capture(
            host,
            list(streams),
            lambda _, alone=alone: alone,  # type: ignore[misc]
            replayed.append,
            inject={layer: stream[:, position, None] for layer, stream in streams.items()},
            graph_bytes=graph_bytes,
            n_keys=position + 1,
        )
        past = whole.extended().crop(position) if position else None
        with capture.watching(), plan.freezer.frozen(), torch.enable_grad():
            host.run(token, **CachedPass(host, token, past).options)
        yield rows, {block.layer: block.graph for block in replayed}
