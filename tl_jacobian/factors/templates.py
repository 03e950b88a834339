"""Factor subspaces in a language model, from the slots of a text template."""

from __future__ import annotations

import itertools
import math
import random
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import Formatter
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.checks import check_fits, check_int
from tl_jacobian.core.devices import CPU, widened
from tl_jacobian.core.display import count
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.result import Result
from tl_jacobian.core.spectrum import Spectrum
from tl_jacobian.core.subspace import Subspace, overlap_matrix
from tl_jacobian.factors import plots
from tl_jacobian.factors.report import chance_overlap, off_diagonal_mean
from tl_jacobian.host.activations import read_all
from tl_jacobian.host.model import Host, Model
from tl_jacobian.host.prompts import read_prompts

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class TemplateFactors(Result, tag="TemplateFactors"):
    """Where a language model keeps each slot of a text template. `factor_subspaces` makes it.

    Attributes:
        subspaces: for each slot, the directions in which its values move the activation.
        spectra: for each slot, the spectrum of that variation, of which the subspace is the top.
        overlap: for each pair of slots, the mean squared cosine of their subspaces' principal angles.
    """

    subspaces: dict[str, Subspace]
    spectra: dict[str, Spectrum]
    overlap: Float[Tensor, "slot slot"]
    provenance: Provenance

    _reading: ClassVar[str] = (
        "An overlap of 0 means that two slots move the activation in orthogonal directions, and 1 that they share "
        "them. Random subspaces would give the chance value."
    )

    @property
    def mean_overlap(self) -> float:
        """The mean of `overlap` over pairs of different slots. With one slot it is NaN."""
        return off_diagonal_mean(self.overlap)

    @property
    def chance_overlap(self) -> float:
        """What `mean_overlap` would be for random subspaces of the same sizes."""
        return chance_overlap(self.subspaces.values())

    def to_frame(self) -> pd.DataFrame:
        """A row for each `slot`: its `dims`, the share of its variance `explained` by those, and `overlap_SLOT`."""
        rows = [(slot, span.dim, self.spectra[slot].energy(span.dim)) for slot, span in self.subspaces.items()]
        overlaps = pd.DataFrame(self.overlap.tolist(), columns=[f"overlap_{slot}" for slot in self.subspaces])
        return pd.DataFrame(rows, columns=["slot", "dims", "explained"]).join(overlaps)

    def plot(self, ax: Axes | None = None, *, label: str = "", **style: Any) -> Axes:
        """Draw the overlap of each pair of different slots as a map, and return the axes.

        Args:
            ax: the axes to draw on. By default, those of a new figure.
            label: a name for the title. By default, the site.
            style: matplotlib's keywords for `imshow`, such as a `vmax` that two maps share.
        """
        slots, controls = list(self.subspaces), {"chance": self.chance_overlap}
        return plots.overlap(self.overlap, "slot", slots, controls, self._subject(), ax, label or self._site, style)

    @property
    def _site(self) -> str:
        return str(self.provenance.options["at"])

    def _answer(self) -> str:
        slots = f"{textwrap.shorten(', '.join(self.subspaces), 80, placeholder=' ...')} at {self._site}"
        if len(self.subspaces) == 1:
            return f"{slots}, {count(next(iter(self.subspaces.values())).dim, 'dimension')}"
        return f"{slots}, mean overlap {self.mean_overlap:.3f} (chance {self.chance_overlap:.2g})"

    def _preview(self) -> pd.DataFrame:
        return self.to_frame()


def factor_subspaces(
    model: Model,
    template: str,
    factors: Mapping[str, Sequence[Any]],
    *,
    at: str,
    k: int | None = None,
    frozen: int = 64,
    seed: int = 0,
    progress: bool = True,
) -> TemplateFactors:
    """Ask whether a language model keeps the parts of a sentence apart.

    For each slot, it finds the directions in which the last token's activation moves when that slot varies and the
    rest are frozen.

    Args:
        model: a TransformerBridge or HookedTransformer with a tokenizer.
        template: text with a `{slot}` for each key of `factors`.
        factors: for each slot, a list of at least two values.
        at: the site to read, such as "blocks.8.hook_resid_post".
        k: the most directions to keep for a slot; by default, one fewer than its values.
        frozen: settings of the other slots to try. If there are no more than this, all are used.
        seed: fixes which settings are tried, if not all are.
        progress: show a progress bar.

    Returns:
        A `TemplateFactors`, with the `subspaces` by slot, and their `overlap`.

    Example:
        >>> slots = {"colour": ["red", "blue", "green"], "animal": ["cat", "dog", "horse"]}
        >>> found = tj.factor_subspaces(model, "The {colour} {animal} is", slots, at="blocks.2.hook_resid_post")
        >>> found.mean_overlap, found.chance_overlap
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
        states = read_all(host, read_prompts(host, list(texts)), at, -1, progress)
    options = {"template": template, "at": at, "k": k, "frozen": frozen, "seed": int(seed)}
    provenance = host.provenance(len(texts), **options)

    subspaces, spectra = {}, {}
    for slot, group in groups.items():
        varied = widened(
            states[torch.tensor([[numbers[text] for text in row] for row in group], device=CPU)], host.device
        )
        _, singular, directions = torch.linalg.svd(
            (varied - varied.mean(1, keepdim=True)).flatten(0, 1), full_matrices=False
        )
        moving = int((singular > 4 * torch.finfo(host.work_dtype).eps * varied.norm()).sum())
        if not moving:
            raise ValueError(
                f"the slot {slot!r} does not change the last token's activation at {at}. Read a later site."
            )
        subspaces[slot] = Subspace(directions[: int(min(most, moving, len(values[slot]) - 1))].T.cpu(), at)
        spectra[slot] = Spectrum(singular, subject=provenance.subject())
    return TemplateFactors(subspaces, spectra, overlap_matrix(list(subspaces.values())), provenance)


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
