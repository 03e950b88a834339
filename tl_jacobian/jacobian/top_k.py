"""The leading singular triplets of a matrix that is known only by its products."""

from __future__ import annotations

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.checks import seeded
from tl_jacobian.core.devices import CPU

Product = Callable[[Float[Tensor, "vector d"]], Float[Tensor, "vector d"]]

OVERSAMPLING = 8
# The residual ‖Pv − σu‖ allowed, relative to σ. The error in σ itself is about its square.
RESIDUAL = 3e-3


def top_singular(
    pull: Product, push: Product, d: int, rank: int, seed: int, noise: float
) -> tuple[Float[Tensor, "d rank"], Float[Tensor, " rank"], Float[Tensor, "rank d"]]:
    """U, σ and Vᵀ of P, from `pull` (rows y ↦ yP) and `push` (rows x ↦ xPᵀ), whose relative error is `noise`.

    A randomised block Krylov space grows until the triplets satisfy Pv = σu, so a flat spectrum takes
    more products instead of giving a worse answer.
    """
    size = min(d, rank + OVERSAMPLING)
    new = push(torch.randn(size, d, generator=seeded(seed), dtype=torch.float64, device=CPU))
    basis, images = new.new_zeros(0, new.shape[1]), new.new_zeros(0, d)
    limit = min(d, new.shape[1])
    while True:
        new = torch.linalg.qr(torch.cat([basis, new]).T).Q.T[len(basis) :]
        basis, images = torch.cat([basis, new]), torch.cat([images, pull(new)])
        mixing, values, inputs = torch.linalg.svd(images, full_matrices=False)
        outputs = mixing.T[:size] @ basis
        if len(basis) < limit:
            new = push(inputs[:size])
            residuals = (new - values[:size, None] * outputs).norm(dim=1)
        if len(basis) >= limit or (residuals <= RESIDUAL * values[:size] + noise * values[0])[:rank].all():
            return outputs[:rank].T, values[:rank], inputs[:rank]
