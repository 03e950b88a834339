"""Singular values and left vectors of a wide matrix, in float64, without a float64 copy of it."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.devices import Device, widened

ENTRIES_AT_ONCE = 2**20


def row_root(blocks: Iterable[Float[Tensor, "row column"]], device: Device) -> Float[Tensor, "row rank"]:
    """L with LLᵀ = XXᵀ, where X is the blocks side by side. Unlike a Gram matrix, QR keeps every digit."""
    triangle: list[Tensor] = []
    for block in blocks:
        for part in block.split(max(4 * len(block), ENTRIES_AT_ONCE // len(block)), 1):
            triangle = [torch.linalg.qr(torch.cat([*triangle, widened(part.T, device)]), mode="r").R]
    return triangle[0].T


def decompose(
    entries: Float[Tensor, "history future column"], centred: bool, device: Device
) -> tuple[Float[Tensor, "history rank"], Float[Tensor, " rank"]]:
    """The left singular vectors and the singular values, on `device`, without the mean row if `centred`."""
    factor = row_root([entries.flatten(1)], device)
    left, values, _ = torch.linalg.svd(factor - factor.mean(0) if centred else factor, full_matrices=False)
    rank = max(1, len(entries) - centred)  # Rows that sum to zero span one dimension fewer.
    return left[:, :rank], values[:rank]


def mean_row_shares(directions: Float[Tensor, "history k"]) -> Float[Tensor, " k"]:
    """For each unit vector over the histories, its squared cosine with the constant one."""
    return directions.sum(0).square() / len(directions)


def spread_ranks(largest: int, n: int = 16) -> list[int]:
    """At most `n` ranks from 1 to `largest`, evenly spaced on a log scale."""
    return sorted({round(largest ** (step / (n - 1))) for step in range(n)})
