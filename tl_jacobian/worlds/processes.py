"""One-factor worlds."""

from __future__ import annotations

import math
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.checks import check_between, real_tensor
from tl_jacobian.core.devices import CPU
from tl_jacobian.worlds.factor import Factor
from tl_jacobian.worlds.world import IMPOSSIBLE, World

CHECKED_BELIEFS = 4096  # How many reachable beliefs are searched for a negative probability.


def from_operators(operators: Any, *, start: Any = None, normaliser: Any = None, name: str = "custom") -> World:
    """A one-factor world of your own: a hidden Markov model, or a generalised one with negative entries.

    With a belief η as a row, token z has probability ηTᶻ1, and then η becomes ηTᶻ divided by that.

    Args:
        operators: `[token, d, d]`. `operators[z, i, j]` is the chance of going from state i to j and emitting z.
        start: the belief before the first token. By default it is the stationary one, with η·ΣTᶻ = η.
        normaliser: the vector 1, with ΣTᶻ·1 = 1. It is all ones for a hidden Markov model, and is found otherwise.
        name: what reprs and figures call the factor.

    Example:
        >>> world = tj.worlds.from_operators([[[0.6, 0.2], [0.1, 0.1]], [[0.1, 0.1], [0.3, 0.5]]], name="coin")
    """
    matrices = real_tensor("operators", operators).cpu()
    tolerance = 1e-9 if matrices.dtype == torch.float64 else 1e-5
    matrices = matrices.double().clone()
    if matrices.ndim != 3 or matrices.shape[1] != matrices.shape[2] or not matrices.numel():
        raise ValueError(f"operators must be [token, d, d], but has shape {tuple(matrices.shape)}.")
    net = matrices.sum(0)

    def vector(label: str, value: Any) -> Tensor:
        found = real_tensor(label, value).cpu().double().clone()
        if found.shape != net.shape[:1]:
            raise ValueError(f"{label} must have {len(net)} entries, but has shape {tuple(found.shape)}.")
        return found

    one = torch.ones_like(net[0]) if normaliser is None else vector("normaliser", normaliser)
    if normaliser is None and (matrices < 0).any() and (net @ one - one).abs().max() > tolerance:
        one = _fixed_vector(net, "normaliser", tolerance)
    if not one.any() or (net @ one - one).abs().max() > tolerance:
        raise ValueError(
            "the operators define no process: the probabilities of the next token must sum to 1, but Σ Tᶻ maps "
            f"{one.tolist()} to {(net @ one).tolist()}. Rescale the operators, or pass their normaliser=."
        )
    eta = _fixed_vector(net.T, "start", tolerance) if start is None else vector("start", start)
    mass = float(eta @ one)
    if abs(mass) < tolerance or (start is not None and abs(mass - 1) > 1e-5):
        raise ValueError(f"start times the normaliser must be 1, but is {mass:g}. Change start=.")
    if start is None and (matrices >= 0).all():
        eta = (eta / mass).clamp(min=0) * mass  # Rounding leaves transient states slightly negative.
    factor = Factor(name, matrices[None], eta / mass, one)
    _check_probabilities(factor, tolerance)
    return World((factor,))


def mess3(x: float = 0.15, a: float = 0.6) -> World:
    """A world of three states and three tokens, whose beliefs fill a fractal in a triangle.

    At each step it moves to each other state with probability `x`, and then names its state with probability `a`.
    """
    x, a = check_between("x", x, 0, 0.5), check_between("a", a, 0, 1)
    identity = torch.eye(3, dtype=torch.float64, device=CPU)
    moves = x + (1 - 3 * x) * identity
    emissions = (1 - a) / 2 + (3 * a - 1) / 2 * identity
    return from_operators(moves * emissions[:, None], start=[1 / 3] * 3, name=f"mess3({x:g}, {a:g})")


def bloch_walk(alpha: float = 1.0, beta: float = 3.0) -> World:
    """A world of four tokens: the outcomes of weakly measuring a qubit along one of two axes.

    Only the ratio of `alpha` to `beta` matters: the nearer it is to 1, the sharper each measurement. Beliefs are
    (1, x, z), with (x, z) in the unit disc.
    """
    alpha, beta = float(alpha), float(beta)
    size = alpha**2 + beta**2
    if not 0 < size < math.inf:
        raise ValueError(f"alpha and beta must be finite and not both zero, but got {alpha!r} and {beta!r}.")
    c, m = alpha * beta / (2 * size), (alpha**2 - beta**2) / (4 * size)
    operators = [[[0.25, 0, s], [0, m, 0], [s, 0, 0.25]] for s in (c, -c)]
    operators += [[[0.25, s, 0], [s, 0.25, 0], [0, 0, m]] for s in (c, -c)]
    return from_operators(operators, start=[1, 0, 0], normaliser=[1, 0, 0], name=f"bloch_walk({alpha:g}, {beta:g})")


def rrxor(p1: float = 0.5, p2: float = 0.5) -> World:
    """A world that repeats two random bits, each 0 with probabilities `p1` and `p2`, then their exclusive or."""
    p1, p2 = check_between("p1", p1, 0, 1), check_between("p2", p2, 0, 1)
    edges = [
        (0, 0, 1, p1),
        (1, 0, 2, 1 - p1),
        (0, 1, 4, p2),
        (1, 1, 3, 1 - p2),
        (0, 2, 3, p2),
        (1, 2, 4, 1 - p2),
    ]
    return _binary("rrxor", [*edges, (1, 3, 0, 1), (0, 4, 0, 1)], p1, p2)


def zero_one_random(p: float = 0.5) -> World:
    """A world that repeats 0, then 1, then a bit that is 1 with probability `p`."""
    p = check_between("p", p, 0, 1)
    return _binary("zero_one_random", [(0, 0, 1, 1), (1, 1, 2, 1), (0, 2, 0, 1 - p), (1, 2, 0, p)], p)


def even_ones(p: float = 0.5) -> World:
    """A world of bits whose ones come in pairs. Between pairs, the next bit is 1 with probability `p`."""
    p = check_between("p", p, 0, 1)
    return _binary("even_ones", [(0, 0, 0, 1 - p), (1, 0, 1, p), (1, 1, 0, 1)], p)


def no_consecutive_ones(p: float = 0.5) -> World:
    """A world of bits in which a 0 follows every 1. Otherwise the next bit is 1 with probability `p`."""
    p = check_between("p", p, 0, 1)
    return _binary("no_consecutive_ones", [(0, 0, 0, 1 - p), (1, 0, 1, p), (0, 1, 0, 1)], p)


def sns(p: float = 0.5, q: float = 0.5) -> World:
    """The simple non-unifilar source: a world of bits with two states, and infinitely many beliefs.

    It leaves state 0 with probability `p`, and returns with probability `q`. It emits a 1 as it returns, and else 0.
    """
    p, q = check_between("p", p, 0, 1), check_between("q", q, 0, 1)
    return _binary("sns", [(0, 0, 0, 1 - p), (0, 0, 1, p), (0, 1, 1, 1 - q), (1, 1, 0, q)], p, q)


def _binary(name: str, edges: list[tuple[int, int, int, float]], *parameters: float) -> World:
    """A process from its edges: the token, the old state, the new state and the probability."""
    size = 1 + max(edge[1] for edge in edges)
    operators = torch.zeros(2, size, size, dtype=torch.float64, device=CPU)
    for token, old, new, probability in edges:
        operators[token, old, new] = probability
    return from_operators(operators, name=f"{name}({', '.join(f'{value:g}' for value in parameters)})")


def _fixed_vector(matrix: Float[Tensor, "d d"], name: str, tolerance: float) -> Float[Tensor, " d"]:
    _, values, vectors = torch.linalg.svd(matrix - torch.eye(len(matrix), device=CPU))
    count = int((values < tolerance).sum())
    if not count:
        raise ValueError("the operators define no process: Σ Tᶻ must have an eigenvalue of 1. Rescale them.")
    if count > 1:
        raise ValueError(f"the operators have {count} stationary vectors, so the {name} is ambiguous. Pass {name}=.")
    return vectors[-1] / vectors[-1, vectors[-1].abs().argmax()]


def _check_probabilities(factor: Factor, tolerance: float) -> None:
    """Negative entries are allowed, but not negative probabilities. No finite test settles that in general."""
    operators, beliefs = factor.operators[0], factor.start[None]
    if factor.is_markov:
        return
    for depth in range(1, 13):
        moved = (beliefs @ operators).transpose(0, 1).flatten(0, 1)
        probs = moved @ factor.normaliser
        if probs.min() < -tolerance:
            raise ValueError(
                f"the operators define no process: a token at position {depth - 1} gets the negative "
                f"probability {probs.min():.3g}."
            )
        beliefs = (moved / probs[:, None])[probs > max(IMPOSSIBLE, tolerance)]
        beliefs = beliefs[:: (len(beliefs) * len(operators) // CHECKED_BELIEFS) | 1]
