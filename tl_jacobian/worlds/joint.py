"""Exact filtering in the joint space, for the noisy channel, under which beliefs stop being a product.

The joint operators are never built. Each factor's operator acts on its own axis of the state in turn.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.checks import check_fits
from tl_jacobian.worlds.factor import Factor

Joint = Float[Tensor, "n joint"]


def check_joint_fits(factors: Sequence[Factor], n_vectors: int, device: torch.device) -> None:
    size = math.prod(factor.n_states for factor in factors)
    check_fits(
        f"the joint space of {size:,} dimensions, for {n_vectors:,} beliefs,",
        8 * size * n_vectors,
        'Use fewer factors or sequences, or noise of kind="mixture", whose beliefs stay a product.',
        device,
    )


def kronecker(vectors: Sequence[Float[Tensor, "... d"]]) -> Float[Tensor, "... joint"]:
    joint = vectors[0]
    for vector in vectors[1:]:
        joint = (joint[..., :, None] * vector[..., None, :]).flatten(-2)
    return joint


def filter_channel(
    factors: Sequence[Factor], epsilon: float, subtokens: Sequence[Int[Tensor, "n length"]]
) -> tuple[Float[Tensor, "n length+1 joint"], Float[Tensor, "n length"]]:
    """Joint beliefs and token probabilities under T′ᶻ = (1 − ε)Tᶻ + (ε/V)·Σ_w Tʷ."""
    (n, length), device = subtokens[0].shape, subtokens[0].device
    check_joint_fits(factors, n * (length + 4 * max(factor.vocab_size for factor in factors)), device)
    vocab_size = math.prod(factor.vocab_size for factor in factors)
    normaliser = kronecker([factor.normaliser.to(device) for factor in factors])
    beliefs = normaliser.new_empty(n, length + 1, len(normaliser))
    beliefs[:, 0] = kronecker([factor.start.to(device) for factor in factors])
    probs = normaliser.new_empty(n, length)
    for t in range(length):
        moved = (1 - epsilon) * _observe(factors, beliefs[:, t], [z[:, t] for z in subtokens])
        moved += epsilon / vocab_size * _advance(factors, beliefs[:, t])
        probs[:, t] = moved @ normaliser
        beliefs[:, t + 1] = moved / probs[:, t, None]
    return beliefs, probs


def marginals(factors: Sequence[Factor], joint: Float[Tensor, "... joint"]) -> list[Float[Tensor, "... d"]]:
    """Contract every other factor with its normalising vector."""
    one, found = joint.new_ones(1), []
    normalisers = [factor.normaliser.to(joint.device) for factor in factors]
    for index, factor in enumerate(factors):
        before, after = kronecker([one, *normalisers[:index]]), kronecker([one, *normalisers[index + 1 :]])
        found.append(before @ (joint.unflatten(-1, (len(before), factor.n_states, -1)) @ after))
    return found


def emit(factors: Sequence[Factor], joint: Joint) -> Float[Tensor, "n vocab"]:
    """The noiseless distribution of the next token."""
    state = joint[:, None]
    for factor in factors:
        emissions = factor.emissions(joint.device)
        split = state.reshape(len(joint), -1, emissions.shape[1], factor.n_states, state.shape[-1] // factor.n_states)
        state = einsum(split, emissions, "n earlier cause d rest, d cause token -> n earlier cause token rest")
    return state.reshape(len(joint), -1)


def _observe(factors: Sequence[Factor], joint: Joint, subtokens: Sequence[Int[Tensor, " n"]]) -> Joint:
    """ηTᶻ. Each factor's axis leaves at the front and returns at the back, so a full round keeps the order."""
    for index, factor in enumerate(factors):
        operators = factor.by_cause(joint.device)[subtokens[index - 1] if factor.control else 0, subtokens[index]]
        joint = (joint.unflatten(1, (factor.n_states, -1)).mT @ operators).flatten(1)
    return joint


def _advance(factors: Sequence[Factor], joint: Joint) -> Joint:
    """η·Σ_w Tʷ. A factor's subtoken is summed over as soon as the next factor no longer needs it."""
    state = joint[:, None]
    for factor, following in zip(factors, [*factors[1:], None]):
        operators = factor.by_cause(joint.device)
        if not (following and following.control):
            operators = operators.sum(1, keepdim=True)
        split = state.unflatten(2, (factor.n_states, -1))
        state = einsum(split, operators, "n cause old rest, cause token old new -> n token rest new").flatten(2)
    return state[:, 0]
