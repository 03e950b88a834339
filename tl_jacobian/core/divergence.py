"""The divergence between two next-token distributions."""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor


def kl_divergence(log_p: Float[Tensor, "... vocab"], log_q: Float[Tensor, "... vocab"]) -> Float[Tensor, "..."]:
    """KL(p ‖ q) in nats, from log-probabilities that broadcast. A token that p rules out adds nothing."""
    log_ratio = (log_p - log_q).masked_fill_(log_p.isneginf(), 0)
    return torch.linalg.vecdot(log_p.exp(), log_ratio)
