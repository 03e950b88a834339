"""From one pass's activations to the few numbers for each prompt that a block's Jacobian needs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.fallback import rounding
from tl_jacobian.host.blocks import Block, Branch, Mixture, Mlp, StreamNorm
from tl_jacobian.host.freezing import Frozen
from tl_jacobian.jacobian.closed_form.activations import Activations
from tl_jacobian.jacobian.closed_form.attention import AttentionReading, read_attention
from tl_jacobian.jacobian.closed_form.mixture import MixtureReading, read_mixture
from tl_jacobian.jacobian.closed_form.mlp import MlpReading, read_mlp

Token = Float[Tensor, "prompt d_model"]


@dataclass(frozen=True)
class BranchReading:
    """The direction that each of the branch's norms removes, unless frozen.

    Their 1 / rms is in `core`, but for that of a norm of the sum, which scales the skip too and is `sum_scale`.
    """

    core: AttentionReading | MlpReading | MixtureReading
    before: Token | None
    inner: Float[Tensor, "prompt width"] | None
    after: Token | None
    on_sum: Token | None
    sum_scale: Float[Tensor, "prompt 1"] | None


def read_block(
    block: Block, activations: Activations, stream: Token, output: Token, freeze: Collection[Frozen]
) -> tuple[BranchReading, ...]:
    """A reading for each branch. On the way it takes `stream` through the description, which should give `output`."""
    readings, x = [], stream

    def expect_sum(step: str, live: Token) -> None:
        # The skip would swamp the comparison, so it counts only through the rounding that it causes.
        slack = 2 * rounding(activations.model_dtype) * stream.norm(dim=-1)
        activations.expect(step, x - stream, live - stream, slack)

    for branch in block.branches:
        reading, added = read_branch(branch, activations, stream if block.parallel else x, freeze)
        readings.append(reading)
        x = x + added
        if branch.on_sum:
            live = activations.at(branch.on_sum.input)
            expect_sum("a norm's input", live)
            x = stream = branch.on_sum.norm.output(branch.on_sum.norm.linearise(live)[1])
    expect_sum("the output", output / block.scale)
    return tuple(readings)


def read_branch(
    branch: Branch, activations: Activations, x: Token, freeze: Collection[Frozen]
) -> tuple[BranchReading, Token]:
    """The reading, and what the branch adds to the stream `x`."""
    norms = [norm for norm in (branch.before, branch.inner, branch.after, branch.on_sum) if norm]
    inputs = {norm: activations.at(norm.input) for norm in norms}
    scales, units = {}, {}
    for norm, live in inputs.items():
        scales[norm], units[norm] = norm.norm.linearise(live)
    sum_scale = scales.pop(branch.on_sum) if branch.on_sum else None
    scale = math.prod(scales.values(), start=x.new_full((len(x), 1), branch.gain))

    def through(norm: StreamNorm | None, described: Tensor) -> Tensor:
        if not norm:
            return described
        activations.expect("a norm's input", described, inputs[norm])
        return norm.norm.output(units[norm])

    x, core = through(branch.before, x), branch.core
    for linear in core.linears:
        activations.expect_output(linear, x)
    reading: AttentionReading | MlpReading | MixtureReading
    if isinstance(core, Mixture):
        activations.expect("the experts' input", x, activations.at(core.input))
        reading, added = read_mixture(core, activations, scale, freeze)
    else:
        if isinstance(core, Mlp):
            reading, hidden = read_mlp(core, activations, scale, freeze)
        else:
            reading, hidden = read_attention(core, activations, scale, freeze)
        added = core.out(through(branch.inner, hidden))
    before, inner, after, on_sum = (
        units[norm] if norm and "norms" not in freeze else None
        for norm in (branch.before, branch.inner, branch.after, branch.on_sum)
    )
    return BranchReading(reading, before, inner, after, on_sum, sum_scale), branch.gain * through(branch.after, added)


def map_tensors(function: Callable[..., Tensor], *readings: Any) -> Any:
    """Apply `function` to the matching tensors of readings of one structure. Each has the prompt as its first axis."""
    first = readings[0]
    if first is None or isinstance(first, Tensor):
        return None if first is None else function(*readings)
    if isinstance(first, tuple):
        return tuple(map_tensors(function, *parts) for parts in zip(*readings))
    names = (field.name for field in dataclasses.fields(first))
    return type(first)(*(map_tensors(function, *(getattr(r, name) for r in readings)) for name in names))


def first_tensor(reading: Any) -> Tensor:
    """It shows the number of prompts, the dtype and the device."""
    return next(x for x in leaves(reading) if x is not None)


def leaves(reading: Any) -> Iterator[Tensor | None]:
    if reading is None or isinstance(reading, torch.Tensor):
        yield reading
        return
    for part in reading if isinstance(reading, tuple) else vars(reading).values():
        yield from leaves(part)
