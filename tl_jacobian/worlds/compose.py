"""Worlds made of other worlds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from tl_jacobian.core.checks import check_between, check_choice, check_int
from tl_jacobian.core.devices import CPU
from tl_jacobian.worlds import joint
from tl_jacobian.worlds.factor import Factor
from tl_jacobian.worlds.processes import bloch_walk, mess3
from tl_jacobian.worlds.world import World


def independent(factors: Sequence[World]) -> World:
    """A world in which the worlds in `factors` run side by side, and emit one token together.

    Example:
        >>> world = tj.worlds.independent([tj.worlds.mess3(), tj.worlds.bloch_walk()])
    """
    return _world([factor for world in _worlds("factors", factors) for factor in _noiseless(world)])


def chain(variants: Sequence[Sequence[World]], control_maps: Sequence[Sequence[int] | None] | None = None) -> World:
    """A world in which each factor's dynamics depend on what the factor before it emits at the same step.

    Factor n runs `variants[n][control_maps[n][z]]` when factor n − 1 emits z. It starts where its first variant does.

    Args:
        variants: for each factor, a list of one-factor worlds with the same tokens and states. The first has one.
        control_maps: for each factor, the variant that each subtoken of the one before selects. `None` selects
            variant z for subtoken z, and is also the entry for a factor with one variant.

    Example:
        >>> walks = [tj.worlds.bloch_walk(1, beta) for beta in (2, 3, 4)]
        >>> world = tj.worlds.chain([[tj.worlds.mess3()], walks])
    """
    maps = [None] * len(variants) if control_maps is None else list(control_maps)
    if len(maps) != len(variants):
        raise ValueError(
            f"control_maps must have one entry for each of the {len(variants)} factors, but has {len(maps)}."
        )
    factors: list[Factor] = []
    for n, (worlds, control) in enumerate(zip(variants, maps)):
        options = [_noiseless(world) for world in _worlds(f"variants[{n}]", worlds)]
        first = options[0][0]
        for option in options:
            alike = option[0].operators.shape == first.operators.shape
            if len(option) > 1 or not alike or not torch.allclose(option[0].normaliser, first.normaliser):
                raise ValueError(
                    f"variants[{n}] must be one-factor worlds with the same tokens, states and normaliser."
                )
        if not n and (len(options) > 1 or control is not None):
            raise ValueError("nothing controls the first factor, so give it one variant and the control map None.")
        if len(options) == 1 and control is None:
            factors.append(first)
            continue
        causes = factors[-1].vocab_size
        chosen = tuple(range(len(options)) if control is None else control)
        if len(chosen) != causes:
            raise ValueError(
                f"factor {n - 1} has {causes} subtokens, so factor {n} needs that many variants, or a control map "
                f"of that length in control_maps. It has {len(chosen)}."
            )
        chosen = tuple(check_int(f"each entry of control_maps[{n}]", z, 0, len(options) - 1) for z in chosen)
        operators = torch.cat([option[0].operators for option in options])
        name = f"{first.name.split('(')[0]}({len(options)} variants)"
        factors.append(replace(first, name=name, operators=operators, control=chosen))
    return _world(factors)


def noisy(world: World, epsilon: float, kind: Literal["channel", "mixture"] = "channel") -> World:
    """A copy of a world in which some tokens are uniformly random. Add noise last, after composing.

    Args:
        world: a world with no noise.
        epsilon: the probability that a token is random. At 0, `world` itself comes back.
        kind: in the "channel", the token is replaced after the world has moved, so beliefs need the joint space. In
            the "mixture", each factor moves as if it had emitted the random token, so beliefs stay a product.
    """
    check_choice("kind", kind, ("channel", "mixture"))
    factors = _noiseless(_worlds("world", [world])[0])
    if not check_between("epsilon", epsilon, 0, 1):
        return world
    if kind == "channel":
        joint.check_joint_fits(factors, 32, CPU)
    return World(factors, kind, float(epsilon))


def five_factors() -> World:
    """The paper's world: three Mess3 factors and two Bloch walks, with 432 tokens."""
    return independent([mess3(0.15, 0.6)] * 3 + [bloch_walk(1, 3)] * 2)


def five_factor_chain() -> World:
    """The paper's chain: the same five factors, each with its parameters set by the one before."""
    messes = [mess3(0.15, 0.6), mess3(0.11, 0.79), mess3(0.5, 0.6)]
    walks = [bloch_walk(1, beta) for beta in (2, 2.5, 3, 3.5)]
    return chain([messes[:1], messes, messes, walks[1:], walks])


def _worlds(name: str, worlds: Any) -> Sequence[World]:
    if not isinstance(worlds, Sequence) or not all(isinstance(world, World) for world in worlds):
        raise TypeError(f"{name} must be made of worlds, such as [mess3(), bloch_walk()], but got {worlds!r}.")
    if not worlds:
        raise ValueError(f"{name} is empty. Pass at least one world.")
    return worlds


def _noiseless(world: World) -> tuple[Factor, ...]:
    if world.noise:
        raise ValueError("a noisy world cannot be composed further. Compose first, and add the noise last.")
    return world.to(CPU).factors


def _world(factors: Sequence[Factor]) -> World:
    if not factors:
        raise ValueError("a world needs at least one factor.")
    world = World(tuple(factors))
    if world.vocab_size >= 2**62:
        raise ValueError(
            f"{len(factors)} factors give {world.vocab_size:.3g} tokens, too many for 64-bit ids. Use fewer."
        )
    return world
