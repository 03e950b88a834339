"""The exponent of a logit matrix's spectrum, and how far the sample settles it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.checks import check_fits
from tl_jacobian.core.devices import CPU, widened
from tl_jacobian.core.display import Shown
from tl_jacobian.core.spectrum import PowerLaw, Spectrum, gram_spectrum
from tl_jacobian.core.uncertainty import jackknife_variance, margin
from tl_jacobian.host.prompts import Tokens

GROUPS = 10
FEWEST_GROUPS = 4
FEWEST_HISTORIES = 20
HALVES = 4
ROUNDING = 1e-6  # Singular values below this share of the largest are float32 rounding.


@dataclass(frozen=True, repr=False)
class Exponent(Shown):
    """α in σᵢ ≈ C·i^(−α) over ranks `first` to `last`, for one choice of columns.

    `error` is the standard error of `value` over samples of this size, and `margin` is half the width of its 95%
    interval. `half_sample` is what half the histories and half the futures give: α also drifts with the size.
    """

    value: float
    error: float
    margin: float
    half_sample: float
    first: int
    last: int

    _reading: ClassVar[str] = (
        "Above ½, the rank needed for a given relative error would not grow with the sample. A side of ½ is named only "
        "if the exponent clears it by its 95% margin plus its drift from the half sample."
    )

    @property
    def side(self) -> Literal["above", "below"] | None:
        """The side of ½ that α is on, or None unless it clears ½ by its margin plus its drift from the half sample."""
        if abs(self.value - 0.5) <= self.margin + abs(self.value - self.half_sample):
            return None
        return "above" if self.value > 0.5 else "below"

    def _answer(self) -> str:
        side = f"{self.side} ½ on these columns" if self.side else "no side of ½ is settled"
        return (
            f"{self.value:.3f} ± {self.error:.3f} over ranks {self.first} to {self.last}, "
            f"{self.half_sample:.3f} at half the sample: {side}"
        )


def measure(
    entries: Float[Tensor, "history future column"],
    histories: Sequence[Tokens],
    futures: Sequence[Tokens],
    law: PowerLaw,
    centred: bool,
    generator: torch.Generator,
    device: torch.device,
) -> Exponent:
    """Add a two-way jackknife and the half sample to the whole matrix's power law.

    Copies of a history are one draw, and so are futures with one first token, since a future brings its prefixes.
    The empty future is not a draw, and is never left out.
    """
    n_histories, starts = len(set(histories)), {future[:1] for future in futures if future}
    if n_histories < FEWEST_HISTORIES or 0 < len(starts) < FEWEST_GROUPS:
        raise ValueError(
            f"the exponent's error needs {FEWEST_HISTORIES} different histories, and futures with {FEWEST_GROUPS} "
            f"different first tokens, but there are {n_histories} and {len(starts)}. Pass more."
        )
    check_fits("the exponent's error", 8 * (GROUPS + 4) * len(entries) ** 2, "Pass fewer histories.", device)
    row_groups = _deal(histories, GROUPS, generator)
    n_groups = min(GROUPS, len(starts)) // 2 * 2  # Even, so that they have halves.
    future_groups = _deal([future[:1] for future in futures], n_groups, generator)
    # The last is never left out.
    grams = torch.zeros(n_groups + 1, len(entries), len(entries), dtype=torch.float64, device=device)
    for future, group in zip(entries.unbind(1), future_groups.tolist()):
        block = widened(future, device)
        grams[group].addmm_(block, block.T)
    whole = grams.sum(0)

    def fit(gram: Tensor, rows: Tensor, first: int = law.first, last: int = law.last) -> float:
        gram = gram[rows][:, rows]
        if centred:
            gram = gram - gram.mean(0) - gram.mean(1, keepdim=True) + gram.mean()
        return _exponent(gram_spectrum(gram), first, last)

    variance = jackknife_variance([fit(whole, row_groups != group) for group in range(GROUPS)])
    if n_groups:
        variance += jackknife_variance([fit(whole - gram, row_groups >= 0) for gram in grams[:-1]])

    # Beyond half its length a sample's spectrum bends down, so the half sample may have to stop earlier.
    last = min(law.last, n_histories // 4)
    first = law.first if last == law.last else min(law.first, last // 2)
    halves = []
    for _ in range(HALVES):
        rows, ends = (torch.randperm(size, generator=generator, device=CPU) for size in (GROUPS, n_groups))
        for some_rows, some_ends in zip(rows.view(2, -1), ends.view(2, n_groups // 2)):
            halves.append(fit(grams[some_ends].sum(0) + grams[-1], torch.isin(row_groups, some_rows), first, last))
    error = math.sqrt(variance)
    return Exponent(
        law.exponent, error, margin(error, n_groups or GROUPS), statistics.fmean(halves), law.first, law.last
    )


def _deal(keys: Sequence[Tokens], n_groups: int, generator: torch.Generator) -> Int[Tensor, " key"]:
    """A random group for each key, the same for equal keys, and −1 for the empty one."""
    distinct = [key for key in dict.fromkeys(keys) if key]
    places = dict(zip(distinct, torch.randperm(len(distinct), generator=generator, device=CPU).tolist()))
    return torch.tensor([places[key] % n_groups if key else -1 for key in keys], device=CPU)


def _exponent(spectrum: Spectrum, first: int, last: int) -> float:
    size = int((spectrum.values > ROUNDING * spectrum.values[0]).sum())
    if size < last:
        raise ValueError(
            f"the exponent is fitted up to rank {last}, but a part of this sample has only {size} singular values "
            "above rounding. Pass a lower first= and last=, or more histories, futures or columns."
        )
    return spectrum.power_law(first, last).exponent
