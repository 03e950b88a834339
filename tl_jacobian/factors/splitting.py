"""Dealing a probe's examples into those to fit, tune and score on, so that nothing scored was seen in fitting."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from tl_jacobian.core.devices import CPU
from tl_jacobian.factors.targets import Targets, number_labels, one_for_each
from tl_jacobian.host.prompts import Tokens

FIT, TUNE, SCORE, UNUSED = range(4)
MAX_SCORED = 2**15  # Their activations are kept until the probe is fitted.


@dataclass(frozen=True)
class Split:
    """Each example's role, and its *unit*: a set of related prompts, which stay on one side."""

    roles: Int[Tensor, " example"]
    units: Int[Tensor, " example"]

    def shuffle(self, generator: torch.Generator) -> Int[Tensor, " example"]:
        """A random permutation within each role, which so keeps its share of each class."""
        order = torch.arange(len(self.roles), device=CPU)
        for role in (FIT, TUNE, SCORE):
            members = order[self.roles == role]
            order[self.roles == role] = members[torch.randperm(len(members), generator=generator, device=CPU)]
        return order


def split_examples(
    seen: Sequence[Tokens], targets: Targets, groups: Any, held_out: float, generator: torch.Generator
) -> Split:
    """`seen` is each prompt up to the last token that the probe reads: all that its activations depend on."""
    units = _units(seen, groups)
    n_units = int(units.max()) + 1
    n_scored = max(2, round(held_out * n_units))
    if not held_out or n_units - n_scored < 3:
        what = "prompts that differ up to the position read" if groups is None else "groups with no prompt in common"
        raise ValueError(
            f"{n_units} {what}, with held_out={held_out:g}, leave too few to fit and score on. "
            "Pass at least five, and a held_out between 0 and 1."
        )
    ranks = torch.randperm(n_units, generator=generator, device=CPU)
    if targets.classes and not targets.per_token:
        ranks = _stratified(ranks, units, targets.values)
    n_tuned = max(1, (n_units - n_scored) // 4)
    roles = torch.where(ranks < n_scored, SCORE, torch.where(ranks < n_scored + n_tuned, TUNE, FIT))[units]

    if targets.per_token:  # Different prompts can still start alike.
        lengths = torch.tensor([len(prompt) for prompt in seen], device=CPU)
        in_fit, in_fit_or_tune = _shared_tokens(seen, roles == FIT), _shared_tokens(seen, roles != SCORE)
        roles, units = roles.repeat_interleave(lengths), units.repeat_interleave(lengths)
        roles[(roles == TUNE) & in_fit] = FIT
        roles[(roles == SCORE) & in_fit_or_tune] = UNUSED
    scored = (roles == SCORE).nonzero()[:, 0]
    roles[scored[torch.randperm(len(scored), generator=generator, device=CPU)[MAX_SCORED:]]] = UNUSED
    if len(units[roles == SCORE].unique()) < 2 or not (roles == TUNE).any():
        raise ValueError("the held-out prompts only repeat how the fitting ones start. Add different prompts.")
    if targets.classes:
        _check_classes(targets, roles)
    return Split(roles, units)


def _units(seen: Sequence[Tokens], groups: Any) -> Int[Tensor, " prompt"]:
    """Prompts are related if the probe sees the same in them, or they share a group, or a chain of those joins them."""
    distinct = {prompt: number for number, prompt in enumerate(dict.fromkeys(seen))}
    units = [distinct[prompt] for prompt in seen]
    if groups is None:
        return torch.tensor(units, device=CPU)
    from scipy.cluster.hierarchy import DisjointSet

    related, first = DisjointSet(units), dict[int, int]()
    for unit, group in zip(units, number_labels("groups", one_for_each("groups", groups, len(seen)))[0].tolist()):
        related.merge(unit, first.setdefault(group, unit))
    return torch.tensor([related[unit] for unit in units], device=CPU).unique(return_inverse=True)[1]


def _stratified(
    ranks: Int[Tensor, " unit"], units: Int[Tensor, " prompt"], labels: Int[Tensor, " prompt"]
) -> Int[Tensor, " unit"]:
    """Reorder the units so that every stretch of them has about its share of each class."""
    strata = pd.Series(labels.numpy()).groupby(units.numpy()).first().to_numpy()
    table = pd.DataFrame({"rank": ranks.numpy()})
    within = table["rank"].groupby(strata)
    table["quantile"] = (within.rank() - 0.5) / within.transform("size")
    return torch.tensor(table.sort_values(["quantile", "rank"]).index.to_numpy(), device=CPU).argsort()


def _shared_tokens(prompts: Sequence[Tokens], chosen: Bool[Tensor, " prompt"]) -> Bool[Tensor, " example"]:
    """For every token, whether one of the `chosen` prompts is the same up to and including it."""
    others = sorted(prompt for prompt, keep in zip(prompts, chosen.tolist()) if keep)
    shared = []
    for prompt in prompts:
        place = bisect.bisect(others, prompt)
        nearest = others[max(0, place - 1) : place + 1]
        length = max(sum(itertools.takewhile(bool, map(operator.eq, prompt, other))) for other in nearest)
        shared += [True] * length + [False] * (len(prompt) - length)
    return torch.tensor(shared, device=CPU)


def _check_classes(targets: Targets, roles: Int[Tensor, " example"]) -> None:
    classes = targets.classes or ()
    counts = targets.values.bincount(minlength=len(classes))
    fitted = targets.values[roles <= TUNE].bincount(minlength=len(classes))
    if len(rare := ((counts < 2) | (fitted == 0)).nonzero()):
        raise ValueError(
            f"the class {classes[rare[0]]!r} is in too few prompts or groups to be both fitted and scored. Add some, "
            "or drop the class. Text is read as classes, so convert any numbers first."
        )
    if len(targets.values[roles == SCORE].unique()) < 2:
        raise ValueError("the held-out prompts are too few to hold two classes. Add prompts, or raise held_out.")
