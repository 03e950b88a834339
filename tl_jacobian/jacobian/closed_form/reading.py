"""From one pass's activations to the few numbers for each prompt that a block's Jacobian needs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.fallback import rounding
from tl_jacobian.host.blocks import Block, Branch, Mlp
from tl_jacobian.host.freezing import Frozen
from tl_jacobian.jacobian.closed_form.activations import Activations
from tl_jacobian.jacobian.closed_form.attention import AttentionReading, read_attention
from tl_jacobian.jacobian.closed_form.mlp import MlpReading, read_mlp

Token = Float[Tensor, "prompt d_model"]


@dataclass(frozen=True)
class BranchReading:
    """`before` and `after` are the directions that the norms remove, unless frozen. Their 1 / rms is in `core`."""

    core: AttentionReading | MlpReading
    before: Token | None
    after: Token | None


def read_block(
    block: Block, activations: Activations, stream: Token, output: Token, freeze: Collection[Frozen]
) -> tuple[BranchReading, ...]:
    """A reading for each branch. On the way it takes `stream` through the description, which should give `output`."""
    readings, x = [], stream
    for branch in block.branches:
        reading, added = _read_branch(branch, activations, stream if block.parallel else x, freeze)
        readings.append(reading)
        x = x + added
    # The skip would swamp the comparison, so it counts only through the rounding that it causes.
    slack = 2 * rounding(activations.model_dtype) * stream.norm(dim=-1)
    activations.expect("the output", x - stream, output / block.scale - stream, slack)
    return tuple(readings)


def _read_branch(
    branch: Branch, activations: Activations, x: Token, freeze: Collection[Frozen]
) -> tuple[BranchReading, Token]:
    scale, before, after = x.new_ones(len(x), 1), None, None
    if branch.before:
        live = activations.token(activations.at(branch.before.input))
        activations.expect("a norm's input", x, live)
        scale, before = branch.before.norm.linearise(live)
        x = branch.before.norm.output(before)
    if branch.after:
        live = activations.token(activations.at(branch.after.input))
        inverse_rms, after = branch.after.norm.linearise(live)
        scale = scale * inverse_rms
    core: AttentionReading | MlpReading
    if isinstance(branch.core, Mlp):
        core, added = read_mlp(branch.core, activations, x, scale, freeze)
    else:
        core, added = read_attention(branch.core, activations, x, scale, freeze)
    if branch.after and after is not None:
        activations.expect("a norm's input", added, live)
        added = branch.after.norm.output(after)
    return BranchReading(core, None, None) if "norms" in freeze else BranchReading(core, before, after), added


def map_tensors(function: Callable[..., Tensor], *readings: Any) -> Any:
    """Apply `function` to the matching tensors of readings of one structure. Each has the prompt as its first axis."""
    first = readings[0]
    if first is None or isinstance(first, Tensor):
        return None if first is None else function(*readings)
    if isinstance(first, tuple):
        return tuple(map_tensors(function, *parts) for parts in zip(*readings))
    names = (field.name for field in dataclasses.fields(first))
    return type(first)(*(map_tensors(function, *(getattr(r, name) for r in readings)) for name in names))


def leaves(reading: Any) -> Iterator[Tensor | None]:
    if reading is None or isinstance(reading, torch.Tensor):
        yield reading
        return
    for part in reading if isinstance(reading, tuple) else vars(reading).values():
        yield from leaves(part)
