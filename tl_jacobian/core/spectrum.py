"""Singular values, and the ways of counting how many matter."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core import plotting
from tl_jacobian.core.checks import check_between, check_int, real_tensor
from tl_jacobian.core.devices import CPU, precise_device, widened
from tl_jacobian.core.display import Shown
from tl_jacobian.core.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False)
class PowerLaw(Shown):
    """σᵢ ≈ `scale` · i^(−`exponent`), fitted on log-log axes over ranks `first` to `last` inclusive.

    `r2` says how straight the line is, and not how well the sample settles the exponent. For a logit matrix,
    `LogitMatrix.exponent` says that.
    """

    exponent: float
    scale: float
    first: int
    last: int
    r2: float

    _reading: ClassVar[str] = (
        "The larger the exponent, the faster the singular values fall. R² says how straight the line is, and not how "
        "well the sample settles the exponent."
    )

    def _answer(self) -> str:
        ranks = f"ranks {self.first} to {self.last}"
        return f"exponent {self.exponent:.2f} and scale {self.scale:.3g} over {ranks}, R² {self.r2:.3f}"


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum(Result, tag="Spectrum"):
    """Singular `values` in descending order, in float64 on the CPU.

    A `truncated` spectrum holds only the leading values, and refuses every measure that needs the rest.
    `mean_share`, where it is known, is the share of Σσ² that the matrix's mean row holds. `subject` names the model
    and the sample, for figures.
    """

    values: Float[Tensor, " rank"]
    truncated: bool = False
    mean_share: float | None = None
    subject: str = ""

    _reading: ClassVar[str] = (
        "Each singular value is the gain of one direction. The faster they fall, the fewer directions matter."
    )

    def __post_init__(self) -> None:
        values = widened(real_tensor("values", self.values), CPU)
        if values.ndim != 1 or not len(values):
            raise ValueError(f"values must be a non-empty vector, but has shape {tuple(values.shape)}.")
        if (values < 0).any():
            raise ValueError("values must be singular values, but some are negative.")
        object.__setattr__(self, "values", values.sort(descending=True).values)

    def shares(self) -> Float[Tensor, " rank"]:
        """Each value's share of the energy, pᵢ = σᵢ² / Σσ², or zeros for a zero matrix."""
        if self.truncated:
            raise ValueError(
                f"this spectrum is truncated to its top {len(self.values)} values, and this measure needs "
                "all of them. Compute it again without rank=."
            )
        if self.values[0] == 0:
            return self.values
        squares = (self.values / self.values[0]).square()  # Scaled first: σ² can overflow.
        return squares / squares.sum()

    def effective_rank(self) -> float:
        """How many directions matter, by entropy: exp(−Σ pᵢ ln pᵢ), with pᵢ = σᵢ² / Σσ². A zero matrix has rank 0."""
        shares = self.shares()
        return math.exp(torch.special.entr(shares).sum()) if shares[0] else 0.0

    def stable_rank(self) -> float:
        """Σσ² / σ₁²: the energy in units of the strongest direction's. It is at most the effective rank."""
        largest = float(self.shares()[0])
        return 1 / largest if largest else 0.0

    def participation_ratio(self) -> float:
        """(Σσ²)² / Σσ⁴, a count of directions that lies between the stable and the effective rank."""
        concentration = float(self.shares().square().sum())
        return 1 / concentration if concentration else 0.0

    def energy(self, rank: int) -> float:
        """The share of Σσ² that the best approximation of this `rank` keeps."""
        return float(self.shares()[: check_int("rank", rank, 0)].sum())

    def dims(self, fraction: float = 0.95) -> int:
        """The smallest rank that keeps this `fraction` of Σσ²."""
        fraction = check_between("fraction", fraction, 0, 1)
        # Rounding leaves the full sum a little short of 1, and exact ties a little short of each other.
        return int((self._tails() > 1 - fraction + 1e-13).sum())

    def power_law(self, first: int | None = None, last: int | None = None) -> PowerLaw:
        """Fit σᵢ ≈ C·i^(−α) over ranks `first` to `last`, counted from 1.

        The default is ranks 5 to 50, which skips the few dominant values, and it stops at half the
        spectrum, beyond which a finite sample bends the curve down. Short spectra are fitted whole.
        """
        size = int((self.values > 1e-12 * self.values[0]).sum())
        if size < 2:
            raise ValueError("a power law needs at least two non-zero singular values.")
        if last is None:
            last = size if size < 20 else min(50, size if self.truncated else size // 2)
        last = check_int("last", last, 2, size)
        first = check_int("first", (5 if last >= 10 else 1) if first is None else first, 1, last - 1)
        x = torch.arange(first, last + 1, dtype=torch.float64, device=CPU).log()
        y = self.values[first - 1 : last].log()
        (var_x, covariance), (_, var_y) = torch.stack([x, y]).cov().tolist()
        slope = covariance / var_x
        r2 = slope * covariance / var_y if var_y else 1.0
        return PowerLaw(-slope, math.exp(y.mean() - slope * x.mean()), first, last, r2)

    def to_frame(self) -> pd.DataFrame:
        """A row per `rank`: its `value`, the `energy` kept up to it, and the relative Frobenius `residual` left."""
        table = pd.DataFrame({"rank": range(1, len(self.values) + 1), "value": self.values.numpy()})
        if not self.truncated:
            table["energy"] = self.shares().cumsum(0).numpy()
            table["residual"] = [*self._tails()[1:].sqrt().tolist(), 0.0]
        return table

    def plot(
        self, ax: Axes | None = None, *, label: str = "", rank: int | None = None, fit: bool = False, **style: Any
    ) -> Axes:
        """Draw the values against their rank on a log scale, and return the axes.

        Args:
            ax: the axes to draw on. By default, those of a new figure.
            label: the line's name in the legend.
            rank: mark a truncation at this rank, with the energy that it keeps.
            fit: add the fitted power law, and put the ranks on a log scale too.
            style: matplotlib's keywords for the line.
        """
        ax = plotting.axes(ax, "rank", "singular value", subject=self.subject, whole_x=True)
        ranks = np.arange(1, len(self.values) + 1)
        (line,) = ax.plot(ranks, self.values.numpy(), **plotting.line_style(style, marker=".", markersize=4))
        if self.values[0]:
            plotting.log_scale(ax, "y")
        if fit:
            law = self.power_law()
            fitted = ranks[law.first - 1 : law.last]
            ax.plot(fitted, law.scale * fitted**-law.exponent, color="black", linestyle="--", linewidth=1)
            plotting.log_scale(ax, "x")
            label = f"{label} (α = {law.exponent:.2f}, ranks {law.first} to {law.last})".lstrip()
        line.set_label(plotting.legend_label(label))
        if rank is not None:
            rank = check_int("rank", rank, 0)
            note = f"rank {rank}" + ("" if self.truncated else f" keeps {self.energy(rank):.1%}")
            ax.axvline(rank + 0.5, label=note, **plotting.REFERENCE_LINE)
        if label or rank is not None:
            plotting.legend(ax)
        return ax

    def _tails(self) -> Float[Tensor, " rank"]:
        """The share of energy from each value onward, summed from the small end for precision."""
        return self.shares().flip(0).cumsum(0).flip(0)

    def _subject(self) -> str:
        return self.subject

    def _answer(self) -> str:
        if self.truncated:
            return f"truncated to the top {len(self.values):,} values, largest {self.values[0]:.3g}"
        if self.mean_share is not None:  # The effective rank would measure little but the mean row.
            return f"{len(self.values):,} values, {self.mean_share:.1%} of the energy in the mean row"
        return f"{len(self.values):,} values, effective rank {self.effective_rank():.1f}"

    def _preview(self) -> pd.DataFrame:
        return self.to_frame()


def gram_spectrum(gram: Tensor) -> Spectrum:
    """The spectrum of X, given XᴴX. It is faster than an SVD, and blind below √eps of the largest value."""
    return Spectrum(torch.linalg.eigvalsh(gram.to(precise_device(gram.device))).clamp(min=0).sqrt())
