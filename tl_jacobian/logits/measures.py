"""The tables that are measured on a logit matrix. `LogitMatrix` checks their arguments and describes their columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.devices import CPU, widened
from tl_jacobian.core.divergence import kl_divergence
from tl_jacobian.core.subspace import Subspace
from tl_jacobian.core.uncertainty import p_value
from tl_jacobian.logits.decomposition import ENTRIES_AT_ONCE, mean_row_shares


def history_angles(mine: Subspace, theirs: Subspace, draws: int, generator: torch.Generator) -> pd.DataFrame:
    n = len(mine.basis)
    angles, overlap = mine.principal_angles(theirs), mine.overlap(theirs)
    # A shuffle keeps the constant direction, and on average spreads the rest evenly over the other n − 1.
    a, b = (float(mean_row_shares(span.basis).sum()) for span in (mine, theirs))
    chance = (a * b + (mine.dim - a) * (mine.dim - b) / max(1, n - 1)) / mine.dim
    shuffles = (theirs.basis[torch.randperm(n, generator=generator, device=CPU)] for _ in range(draws))
    null = [mine.overlap(replace(theirs, basis=basis)) for basis in shuffles]
    return pd.DataFrame({"angle": angles.numpy(), "cosine": angles.cos().numpy()}).assign(
        chance=chance, overlap=overlap, chance_spread=np.std(null, ddof=1), p_value=p_value(overlap, null, 1e-9)
    )


def kl_curve(
    values: Float[Tensor, "history future column"],
    left: Float[Tensor, "history rank"],
    singular: Float[Tensor, " rank"],
    ranks: Sequence[int],
) -> pd.DataFrame:
    totals = left.new_zeros(len(ranks) + 1)
    for part in values.split(max(1, ENTRIES_AT_ONCE // values[:, 0].numel()), 1):
        block = widened(part, left.device)
        truth = block.log_softmax(-1)
        coordinates = left[:, : max(ranks, default=0)].T @ block.flatten(1)
        for index, rank in enumerate([*ranks, None]):
            guess = block.mean(0) if rank is None else (left[:, :rank] @ coordinates[:rank]).view_as(block)
            totals[index] += kl_divergence(truth, guess.log_softmax(-1)).sum()
    pairs = values.shape[0] * values.shape[1]
    *kl, baseline = (totals / pairs).clamp(min=0).tolist()
    bound = [float(singular[rank:].square().sum()) / (4 * pairs) for rank in ranks]
    return pd.DataFrame({"rank": ranks, "kl": kl, "baseline": baseline, "bound": bound})
