"""Factor subspaces in a language model, from the slots of a text template."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import Formatter
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.checks import check_fits, check_int
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.spectrum import Spectrum
from tl_jacobian.core.storage import Savable
from tl_jacobian.core.subspace import Subspace, overlap_matrix
from tl_jacobian.factors import plots
from tl_jacobian.factors.report import chance_overlap, off_diagonal_mean
from tl_jacobian.host.activations import read_all
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import read_prompts

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class TemplateFactors(Savable, tag="TemplateFactors"):
    """A subspace for each slot, and the `spectra` of the variation that each was cut from."""

    subspaces: dict[str, Subspace]
    spectra: dict[str, Spectrum]
    overlap: Float[Tensor, "slot slot"]
    provenance: Provenance

    @property
    def mean_overlap(self) -> float:
        """Over pairs of different slots."""
        return off_diagonal_mean(self.overlap)

    @property
    def chance_overlap(self) -> float:
        return chance_overlap(self.subspaces.values())

    def to_frame(self) -> pd.DataFrame:
        """For each slot: its dimension, the share of its variance that those hold, and its overlaps."""
        rows = [(slot, span.dim, self.spectra[slot].energy(span.dim)) for slot, span in self.subspaces.items()]
        overlaps = pd.DataFrame(self.overlap.numpy(), columns=[f"overlap_{slot}" for slot in self.subspaces])
        return pd.DataFrame(rows, columns=["slot", "dims", "explained"]).join(overlaps)

    def plot(self, ax: Axes | None = None) -> Axes:
        return plots.overlap(self.overlap, list(self.subspaces), self.chance_overlap, None, ax)

    def __repr__(self) -> str:
        return (
            f"TemplateFactors({', '.join(self.subspaces)}; mean overlap {self.mean_overlap:.3f}, "
            f"chance {self.chance_overlap:.3f})"
        )


def factor_subspaces(
    model: Any,
    template: str,
    factors: Mapping[str, Sequence[Any]],
    *,
    at: str,
    k: int | None = None,
    frozen: int = 64,
    seed: int = 0,
    progress: bool = True,
) -> TemplateFactors:
    """The directions in which the last token's activation moves when one slot varies and the rest are frozen.

    Args:
        template: text with a `{slot}` for each key of `factors`, which lists that slot's values.
        k: the most directions to keep for a slot; by default, one fewer than its values.
        frozen: settings of the other slots to try. If there are no more than this, all are used.
    """
    host = Host(model)
    host.point(at)
    values = _read_factors(template, factors)
    frozen = check_int("frozen", frozen, 1)
    most = math.inf if k is None else check_int("k", k, 1)
    generator = random.Random(check_int("seed", seed))
    n_combinations = math.prod(map(len, values.values()))
    n_texts = sum(min(n_combinations, frozen * len(listed)) for listed in values.values())
    check_fits(f"reading {n_texts:,} texts", 32 * n_texts * host.d_model, "Lower frozen, or list fewer values.")

    groups: dict[str, list[list[str]]] = {}
    for slot in values:
        others = {name: listed for name, listed in values.items() if name != slot}
        settings: Any = itertools.product(*others.values())
        if math.prod(map(len, others.values())) > frozen:
            settings = [[generator.choice(listed) for listed in others.values()] for _ in range(frozen)]
        groups[slot] = [
            [template.format_map({**dict(zip(others, setting)), slot: value}) for value in values[slot]]
            for setting in settings
        ]
    texts = dict.fromkeys(text for group in groups.values() for row in group for text in row)
    numbers = {text: number for number, text in enumerate(texts)}
    with host.measuring():
        states = read_all(host, read_prompts(host, list(texts)), at, -1, progress).double()

    subspaces, spectra = {}, {}
    for slot, group in groups.items():
        varied = states[torch.tensor([[numbers[text] for text in row] for row in group])]
        _, singular, directions = torch.linalg.svd(
            (varied - varied.mean(1, keepdim=True)).flatten(0, 1), full_matrices=False
        )
        moving = int((singular > 4 * torch.finfo(host.work_dtype).eps * varied.norm()).sum())
        if not moving:
            raise ValueError(
                f"the slot {slot!r} does not change the last token's activation at {at}. Read a later site."
            )
        subspaces[slot] = Subspace(directions[: int(min(most, moving, len(values[slot]) - 1))].T, at)
        spectra[slot] = Spectrum(singular)
    options = {"template": template, "at": at, "k": k, "frozen": frozen, "seed": int(seed)}
    return TemplateFactors(
        subspaces, spectra, overlap_matrix(list(subspaces.values())), host.provenance(len(texts), **options)
    )


def _read_factors(template: str, factors: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
    if not isinstance(factors, Mapping) or any(isinstance(values, str) for values in factors.values()):
        raise TypeError("factors must map each slot to a list of values, as in {'colour': ['red', 'blue']}.")
    slots = {slot for _, slot, _, _ in Formatter().parse(template) if slot is not None}
    if not slots or slots != set(factors):
        raise ValueError(
            f"the template has the slots {sorted(slots)}, but factors has {sorted(factors)}. Make them match."
        )
    values = {slot: list(dict.fromkeys(listed)) for slot, listed in factors.items()}
    for slot, listed in values.items():
        if len(listed) < 2:
            raise ValueError(f"the slot {slot!r} needs at least two different values, but has {len(listed)}.")
    return values
