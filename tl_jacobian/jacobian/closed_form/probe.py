"""Measuring what a block's names do not tell, in one pass of a few tokens.

Known values are put in at each step, so that the measurement does not depend on the weights. It gives the scale and
the bias of the scores, how the heads are rotated, where the norms stand, and how a router weighs its experts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tl_jacobian.core.fallback import Failed, agree, attempt, check_vectors, rounding
from tl_jacobian.host.blocks import AnyTap, Attention, Block, Branch, Heads, Mixture, Rotary
from tl_jacobian.host.describe import propose_block
from tl_jacobian.host.identity import fixed_prompt
from tl_jacobian.host.model import Host
from tl_jacobian.host.operands import AttentionTap, Operands
from tl_jacobian.host.parts import value_tolerance
from tl_jacobian.host.taps import Tap
from tl_jacobian.jacobian.closed_form.activations import Activations
from tl_jacobian.jacobian.closed_form.heads import TokenHeads, fit_rotations, measure_turns
from tl_jacobian.jacobian.closed_form.mixture import read_shared, routing_weights, run_experts

Seen = Mapping[AnyTap, Any]  # In the order in which the pass reached the taps.

ROWS, LENGTH = 2, 3


def describe_blocks(host: Host, layers: Iterable[int], reject: Callable[[int, str], object]) -> dict[int, Block]:
    """The description of each block that has one. `reject` is told why any other has none."""
    proposed, described = {}, {}
    with host.measuring(), host.unhooked():
        for layer in layers:
            with attempt(partial(reject, layer)):
                proposed[layer] = propose_block(host, layer)
        tokens = fixed_prompt(host.d_vocab, ROWS * min(LENGTH, host.n_ctx)).view(ROWS, -1)
        seen: dict[AnyTap, Any] = {}
        failures: list[str] = []
        with attempt(failures.append):
            _probe(host, tokens, proposed, seen)
        for layer, block in proposed.items():
            with attempt(partial(reject, layer)):
                if not block.taps() <= seen.keys():
                    raise Failed(failures[0] if failures else "the pass does not show all of its parts")
                taps = _taps(block)
                own = {tap: x for tap, x in seen.items() if tap in taps}
                activations = Activations.of_every_token(own, tokens.numel(), host.dtype, block.device)
                branches = tuple(_measured(branch, own, activations) for branch in block.branches)
                described[layer] = replace(block, branches=branches)
    return described


def _taps(block: Block) -> set[AnyTap]:
    cores = [branch.core for branch in block.branches]
    results = [core.output for core in cores if isinstance(core, Mixture)]
    return block.taps() | {*results, *(core.gated for core in cores if isinstance(core, Attention) and core.gated)}


def _probe(host: Host, tokens: Tensor, blocks: Mapping[int, Block], seen: dict[AnyTap, Any]) -> None:
    def randomise(tap: AnyTap, place: int, x: Tensor) -> Tensor:
        seen[tap] = check_vectors(place + 1, *x.shape, like=x)[place] / 4  # Small, because some models clip them.
        return seen[tap].clone()

    def keep(tap: AnyTap, x: Any) -> None:
        seen[tap] = x.clone() if isinstance(x, Tensor) else x

    with ExitStack() as stack:
        for block in blocks.values():
            attention = block.branches[0].core
            assert isinstance(attention, Attention)
            random = list(dict.fromkeys(linear.output for linear in attention.linears))
            for tap in _taps(block):
                if isinstance(tap, AttentionTap):
                    stack.enter_context(tap.attach(partial(keep, tap), swap=_known_factors))
                else:
                    note = partial(randomise, tap, random.index(tap)) if tap in random else partial(keep, tap)
                    stack.enter_context(tap.attach(note))
        if blocks:
            host.read(tokens, {0: Tap(host.block_output(max(blocks)))})


def _known_factors(queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Queries and transposed keys whose products are zero in the first row, and `_known_products` in the second."""
    left, right = queries.new_zeros(queries.shape), keys.new_zeros(keys.shape)
    left[..., 0] = 1
    right[len(right) // ROWS :, ..., 0, :] = _known_products(keys.shape[-2], keys.shape[-1], keys)
    return left, right


def _known_products(d_head: int, n_keys: int, like: Tensor) -> Tensor:
    """They are exact in any dtype, and near 1 after the usual scale."""
    return round(d_head**0.5) * (1 + torch.arange(n_keys, dtype=like.dtype, device=like.device) / 2)


def _measured(branch: Branch, seen: Seen, activations: Activations) -> Branch:
    core, order = branch.core, list(seen)
    if branch.before and order.index(branch.before.input) > order.index(core.linears[0].output):
        branch = replace(branch, before=None, on_sum=branch.before)
    if isinstance(core, Attention):
        live = seen[core.operands].by_head(ROWS)
        core = _with_turns(_with_scores(core, live, activations), live, activations)
        core = _with_gate(core, live, activations) if core.gate else core
    elif isinstance(core, Mixture):
        if branch.on_sum:
            raise Failed("it has a norm of the sum after a mixture of experts")
        core = _with_router(core, activations)
    return replace(branch, core=core)


def _with_scores(attention: Attention, live: Operands, activations: Activations) -> Attention:
    """The first row's scores are the bias alone. The second's differ from them by the scaled products."""
    assert live.scores is not None
    n_keys, d_head = live.keys.shape[2:]
    last = live.scores[:, :, -1].to(activations.device, activations.dtype)
    # With a sink, each row has been shifted by its maximum. The sink's own score is the same in both.
    bias, scores = last if attention.sinks is None else last[..., :n_keys] - last[..., n_keys:]
    visible, added = live.pattern[0, :, -1] > 0, scores - bias
    if attention.softcap:
        added = attention.softcap * torch.atanh(added / attention.softcap)
    scale = float((added / _known_products(d_head, n_keys, added))[visible].mean())
    slopes = bias[:, -1] - bias[:, -2] if n_keys > 1 and visible[:, -2].all() else None
    return replace(attention, scale=scale, slopes=slopes if slopes is not None and slopes.any() else None)


def _with_turns(attention: Attention, live: Operands, activations: Activations) -> Attention:
    """The first way of pairing coordinates, with the norm's gain before or after, that gives the live heads."""
    pairs = [(attention.query, live.queries), (attention.key, live.keys)]
    found = [(heads, _by_token(x, activations)) for heads, x in pairs if heads]
    orders = [[TokenHeads(heads, activations, x) for heads, x in found]]
    d_head, tolerance = live.keys.shape[3], value_tolerance(activations.model_dtype)
    if all(heads.norm and len(heads.norm.gain) == d_head for heads, _ in found):
        orders.append([TokenHeads(_gain_last(heads), activations, x) for heads, x in found])
    n_common = len(attention.key.common.map.bias) if attention.key and attention.key.common else 0
    for rotary in _pairings(d_head, n_common, activations.device):
        for parts in orders:
            heads = [_with_gain(part, rotary, activations.model_dtype) for part in parts]
            parts = [TokenHeads(each, activations, part.live) for each, part in zip(heads, parts)]
            described = [turn.push(part.normed) for turn, part in zip(measure_turns(rotary, parts), parts)]
            # Each coordinate is held to its own size, so that one pair that turns is not lost among the rest.
            if all(agree(x.flatten(0, 1).T, part.live.flatten(0, 1).T, tolerance) for x, part in zip(described, parts)):
                return replace(attention, query=heads[0], key=attention.key and heads[-1], rotary=rotary)
    raise Failed("its queries and keys are more than normed and rotated")


def _by_token(x: Tensor, activations: Activations) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1).to(activations.dtype)


def _gain_last(heads: Heads) -> Heads:
    """A rotation keeps lengths, so an RMSNorm after it is one before it, but for its gain."""
    assert heads.norm
    return replace(heads, norm=replace(heads.norm, gain=torch.ones_like(heads.norm.gain)), gain=heads.norm.gain)


def _with_gain(part: TokenHeads, rotary: Rotary | None, dtype: torch.dtype) -> Heads:
    """With any constant factor, as where the queries are scaled and not the scores."""
    after = part.live / part.heads.gain
    if rotary:
        factor = float(fit_rotations(rotary, part.normed, after).square().sum(2).mean().sqrt())
    else:
        factor = float((after * part.normed).sum() / part.normed.square().sum())
    return replace(part.heads, gain=part.heads.gain * _rounded(factor, dtype))


def _rounded(factor: float, dtype: torch.dtype) -> float:
    return 1.0 if abs(factor - 1) < rounding(dtype) else factor


def _pairings(d_head: int, n_common: int, device: torch.device) -> Iterator[Rotary | None]:
    """None, or neighbours, or the two halves of a span, which is the leading coordinates or else the common ones."""
    yield None
    if d_head % 2:
        return
    neighbours = torch.arange(d_head, device=device).view(-1, 2).T
    yield Rotary(neighbours, neighbours)
    usual_first = sorted(range(d_head, 2, -2), key=lambda width: d_head % width > 0)
    for start, width in [(d_head - n_common, n_common)] if n_common else [(0, width) for width in usual_first]:
        halves = neighbours.clone()
        halves[:, start // 2 : (start + width) // 2] = torch.arange(start, start + width, device=device).view(2, -1)
        yield Rotary(halves, halves)
        if n_common:
            yield Rotary(neighbours, halves)


def _with_gate(attention: Attention, live: Operands, activations: Activations) -> Attention:
    assert attention.gate
    assert attention.gated
    outputs = _by_token(live.pattern.to(live.values) @ live.values, activations).flatten(1)
    gate, gated = activations.output_of(attention.gate), activations.at(attention.gated)
    functions: list[Callable[[Tensor], Tensor]] = [torch.sigmoid, functional.softplus, functional.silu]
    return replace(attention, activation=min(functions, key=lambda f: float((outputs * f(gate) - gated).norm())))


def _with_router(mixture: Mixture, activations: Activations) -> Mixture:
    """The form of the weights that best gives the live output, and their scale."""
    x, router = activations.at(mixture.input), mixture.router
    chosen, logits = activations.at(router.chosen).long(), activations.output_of(router.logits)
    outputs, _ = run_experts(mixture, x, chosen)
    shared = read_shared(mixture, activations, torch.ones_like(x[:, :1]), ())[1].flatten() if mixture.shared else None

    def apart_from_shared(y: Tensor) -> Tensor:
        """The output that is tapped may or may not include the shared expert's."""
        return y if shared is None or not shared.any() else y - shared * (y @ shared) / (shared @ shared)

    live, fits = apart_from_shared(activations.at(mixture.output).flatten()), []
    for form in ("softmax", "softmax of chosen", "sigmoid", "share of sigmoids"):
        weights, _ = routing_weights(replace(router, form=form), logits, chosen)
        routed = apart_from_shared((weights[:, None] @ outputs).flatten())
        scale = float((routed @ live) / (routed @ routed)) if routed.any() else 1.0
        fits.append((float((scale * routed - live).norm()), form, _rounded(scale, activations.model_dtype)))
    _, form, scale = min(fits)
    return replace(mixture, router=replace(router, form=form, scale=scale))  # type: ignore[arg-type]
