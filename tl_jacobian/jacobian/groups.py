"""Groups of prompts, from which a mean gets its error bars."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.checks import check_int, seeded
from tl_jacobian.core.devices import CPU
from tl_jacobian.core.storage import Savable
from tl_jacobian.core.uncertainty import jackknife_variance
from tl_jacobian.host.prompts import Tokens
from tl_jacobian.jacobian.cumulative import weighted_mean

Stack = Float[Tensor, "layer d_out d_in"]


def deal(prompts: Sequence[Tokens], n_groups: int, seed: int) -> list[int]:
    """Each prompt's group, by a seeded shuffle. Copies of a prompt stay together, as they are not independent."""
    n_groups = check_int("groups", n_groups, 2)
    distinct = list(dict.fromkeys(prompts))
    if len(distinct) < n_groups:
        raise ValueError(
            f"{len(distinct)} distinct prompts are too few for groups={n_groups}. Pass more prompts, or fewer groups."
        )
    places = dict(zip(distinct, torch.randperm(len(distinct), generator=seeded(seed), device=CPU).tolist()))
    return [places[prompt] % n_groups for prompt in prompts]


@dataclass(frozen=True, eq=False, repr=False)
class Groups(Savable, tag="Groups"):
    """The mean stack of each group, and its number of prompts."""

    means: Float[Tensor, "group layer d_out d_in"]
    sizes: Int[Tensor, " group"]

    def __len__(self) -> int:
        return len(self.sizes)

    def mean(self, groups: Iterable[int]) -> Stack:
        return weighted_mean([(self.means[group], int(self.sizes[group])) for group in groups])

    def halves(self) -> tuple[Stack, Stack]:
        return self.mean(range(0, len(self), 2)), self.mean(range(1, len(self), 2))

    def standard_error(self, statistic: Callable[[Stack], Sequence[float]]) -> list[float]:
        """The error of each value of `statistic`, by the delete-a-group jackknife.

        A bootstrap would not do: the rank grows with the number of distinct prompts, so resamples run low.
        """
        everyone = range(len(self))
        without = [statistic(self.mean(set(everyone) - {group})) for group in everyone]
        return [math.sqrt(jackknife_variance(values, self.sizes.tolist())) for values in zip(*without)]

    def __repr__(self) -> str:
        return f"Groups({len(self)} groups, {int(self.sizes.sum())} prompts)"


def merge_groups(parts: Sequence[Groups | None]) -> Groups | None:
    """Each group is joined with its namesakes."""
    found = [part for part in parts if part is not None]
    if not found:
        return None
    if len(found) < len(parts) or len(set(map(len, found))) > 1:
        raise ValueError("the stacks have different numbers of groups. Compute each with the same groups=.")
    means = [weighted_mean([(part.means[g], int(part.sizes[g])) for part in found]) for g in range(len(found[0]))]
    return Groups(torch.stack(means), torch.stack([part.sizes.cpu() for part in found]).sum(0))
