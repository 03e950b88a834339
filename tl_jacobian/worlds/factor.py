"""One generalised hidden Markov model: P(z) = ηTᶻ1, and then η ← ηTᶻ / P(z)."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.storage import Savable

FREE = -1  # A subtoken that is left for the factor to draw.


def current_names(text: str, version: int) -> str:
    """Text from a file of format `version`, with each process named by the call that makes it today."""
    if version > 1:
        return text
    flipped = r"\b(zero_one_random|even_ones|no_consecutive_ones)\(([\d.e-]+)\)"  # Their p was the chance of a 0.
    return re.sub(flipped, lambda call: f"{call[1]}({1 - float(call[2]):g})", text)


@dataclass(frozen=True)
class Walk:
    """`beliefs[:, t]` is before subtoken t, which had probability `probs[:, t]`."""

    subtokens: Int[Tensor, "n length"]
    beliefs: Float[Tensor, "n length+1 d"]
    probs: Float[Tensor, "n length"]


@dataclass(frozen=True, eq=False, repr=False)
class Factor(Savable, tag="Factor"):
    """`control[z]` is the variant in use when the previous factor emits z. With no `control` there is one."""

    name: str
    operators: Float[Tensor, "variant token d d"]
    start: Float[Tensor, " d"]
    normaliser: Float[Tensor, " d"]
    control: tuple[int, ...] | None = None

    @classmethod
    def _migrate(cls, fields: dict[str, Any], version: int) -> dict[str, Any]:
        return fields | {"name": current_names(fields["name"], version)}

    @property
    def vocab_size(self) -> int:
        return self.operators.shape[1]

    @property
    def n_states(self) -> int:
        return len(self.start)

    @property
    def is_markov(self) -> bool:
        """Whether it is a plain hidden Markov model, with no negative entries."""
        return all(bool((x >= 0).all()) for x in (self.operators, self.start, self.normaliser))

    def by_cause(self, device: torch.device) -> Float[Tensor, "cause token d d"]:
        """The operators for each subtoken of the previous factor, or for all alike."""
        return self.operators[list(self.control or [0])].to(device)

    def emissions(self, device: torch.device) -> Float[Tensor, "d cause token"]:
        """η times this is the probability of each subtoken."""
        return rearrange(self.by_cause(device) @ self.normaliser.to(device), "cause token d -> d cause token")

    def walk(
        self,
        given: Int[Tensor, "n length"],
        causes: Int[Tensor, "n length"] | None,
        generator: torch.Generator | None = None,
    ) -> Walk:
        """Filter the `given` subtokens. With a `generator`, those that are FREE are drawn on the way."""
        (n, length), device = given.shape, given.device
        operators, normaliser = self.by_cause(device).flatten(0, 1), self.normaliser.to(device)
        thresholds = self.emissions(device).cumsum(-1)
        subtokens = given.T.contiguous().clone()
        beliefs = torch.empty(length + 1, n, self.n_states, dtype=torch.float64, device=device)
        probs = torch.empty(length, n, dtype=torch.float64, device=device)
        beliefs[0] = self.start
        for t in range(length):
            cause = causes[:, t] if self.control and causes is not None else None
            if generator is not None:
                bounds = (beliefs[t] @ thresholds.flatten(1)).view(n, -1, self.vocab_size)
                bounds = bounds[:, 0] if cause is None else bounds[torch.arange(n, device=device), cause]
                uniform = torch.rand(n, 1, generator=generator, dtype=torch.float64, device=device)
                drawn = (uniform * bounds[:, -1:] >= bounds[:, :-1]).sum(1)
                subtokens[t] = torch.where(subtokens[t] == FREE, drawn, subtokens[t])
            index = subtokens[t] if cause is None else cause * self.vocab_size + subtokens[t]
            moved = torch.bmm(beliefs[t, :, None], operators.index_select(0, index))[:, 0]
            probs[t] = moved @ normaliser
            # Entries can be negative, so there is no filtering in log space. Each step is normalised instead.
            torch.div(moved, probs[t, :, None], out=beliefs[t + 1])
        return Walk(subtokens.T, beliefs.transpose(0, 1), probs.T)

    def hidden_path(
        self, walk: Walk, causes: Int[Tensor, "n length"] | None, generator: torch.Generator
    ) -> Int[Tensor, "n length"]:
        """Draw the state after each subtoken, from the last one back.

        States and subtokens then have exactly the joint distribution of running the chain forwards.
        """
        operators, path = self.by_cause(walk.subtokens.device), torch.empty_like(walk.subtokens)
        onward = self.normaliser.to(path.device)
        for t in reversed(range(path.shape[1])):
            path[:, t] = torch.multinomial(walk.beliefs[:, t + 1] * onward, 1, generator=generator)[:, 0]
            cause = causes[:, t] if self.control and causes is not None else 0
            onward = operators.mT[cause, walk.subtokens[:, t], path[:, t]]
        return path
