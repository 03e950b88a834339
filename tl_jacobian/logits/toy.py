"""A small language model whose logit rank is known exactly."""

from __future__ import annotations

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.checks import check_int, seeded
from tl_jacobian.core.devices import CPU


class LowRankToy:
    """Token z moves a hidden state by x ← A_z x + b_z, and the logits are u + ε·tanh(u), with u = Bx + c.

    At ε = 0 every logit after any future is affine in the history's state, so the extended logit matrix has rank
    `d_state` + 1. B hides one direction of the state, so a fit on the next token alone cannot see all of it.

    Args:
        epsilon: ε, the size of the nonlinearity.
        vocab_size: the number of tokens.
        d_state: the size of the hidden state.
        seed: fixes the random matrices.

    Example:
        >>> toy = tj.LowRankToy()
        >>> matrix = tj.logit_matrix(toy, tj.sample_from_model(toy, 20, 6), [[], [3], [5, 1]])
    """

    device = CPU

    def __init__(self, *, epsilon: float = 0.0, vocab_size: int = 29, d_state: int = 3, seed: int = 0) -> None:
        self.epsilon = float(epsilon)
        self.vocab_size, d_state = check_int("vocab_size", vocab_size, 2), check_int("d_state", d_state, 2)
        generator = seeded(seed)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float64, device=CPU)

        self.transitions = 0.95 * torch.linalg.qr(normal(vocab_size, d_state, d_state)).Q
        self.shifts = 0.4 * normal(vocab_size, d_state)
        self.readout = normal(vocab_size, d_state)
        self.readout[:, -1] = 0
        self.offset = 0.5 * normal(vocab_size)

    def __call__(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
        state = self.shifts.new_zeros(len(tokens), self.shifts.shape[1])
        states = []
        for token in tokens.cpu().T:
            state = (self.transitions[token] @ state[..., None])[..., 0] + self.shifts[token]
            states.append(state)
        linear = torch.stack(states, 1) @ self.readout.T + self.offset
        return linear + self.epsilon * linear.tanh()

    def __repr__(self) -> str:
        return f"LowRankToy({self.vocab_size} tokens, rank {self.shifts.shape[1] + 1}, epsilon={self.epsilon:g})"
