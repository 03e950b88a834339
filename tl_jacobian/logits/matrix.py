"""The extended logit matrix, and what is measured on it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.checks import check_between, check_fits, check_int, seeded
from tl_jacobian.core.divergence import kl_divergence
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.spectrum import Spectrum
from tl_jacobian.core.storage import Savable
from tl_jacobian.core.subspace import Subspace
from tl_jacobian.core.uncertainty import p_value
from tl_jacobian.host.prompts import Tokens
from tl_jacobian.logits import plots
from tl_jacobian.logits.exponent import Exponent, measure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ENTRIES_AT_ONCE = 2**22


@dataclass(frozen=True, eq=False, repr=False)
class LogitMatrix(Savable, tag="LogitMatrix"):
    """Rows are histories, and columns are pairs of a future and a token.

    `entries` are the centred logits of `token_ids`. For a transformer's whole vocabulary there are no
    `token_ids`, and `entries` are narrower rows with the same inner products.
    """

    entries: Float[Tensor, "history future column"]
    token_ids: Int[Tensor, "future column"] | None
    histories: tuple[Tokens, ...]
    futures: tuple[Tokens, ...]
    provenance: Provenance

    @property
    def values(self) -> Float[Tensor, "history future column"] | None:
        """The centred logits, or None where `columns="all"` did not build them."""
        return None if self.token_ids is None else self.entries

    @property
    def is_centred(self) -> bool:
        """Whether this came from `centred()`."""
        return bool(self.provenance.options.get("centred"))

    @cached_property
    def spectrum(self) -> Spectrum:
        """The singular values. The mean row dominates them, so count dimensions on `centred().spectrum`."""
        left, values = self._svd
        if self.is_centred or not values.any():
            return Spectrum(values)
        return Spectrum(values, mean_share=float(Spectrum(values).shares() @ _mean_row_shares(left)))

    def centred(self) -> LogitMatrix:
        """The matrix less its mean row: only what depends on the history.

        On real models the mean row holds most of the energy. It makes the effective rank about 1, and gives any two
        matrices one direction in common. The result has no `kl_curve`, and cannot be merged.
        """
        if len(self.entries) < 2:
            raise ValueError("one history is its own mean row, so nothing would be left. Pass more histories.")
        check_fits("a centred copy of the matrix", self.entries.nbytes, "Pass fewer histories, futures or columns=.")
        entries = self.entries - self.entries.mean(0)
        return replace(self, entries=entries, provenance=self.provenance.with_options(centred=True))

    def exponent(self, first: int | None = None, last: int | None = None, *, seed: int = 0) -> Exponent:
        """α in σᵢ ≈ C·i^(−α), with its standard error and its value on half the sample.

        Above α = ½, the rank needed for a given relative error does not grow with the sample. The result names a
        `side` of ½ only if the sample settles it. The error comes from leaving out a tenth of the histories, and then
        of the futures, at a time. It does not cover the choice of columns, which can move α further.

        Args:
            first, last: the ranks to fit, as in `Spectrum.power_law`.
            seed: fixes how the histories and futures are dealt into groups.
        """
        self._check_rows_are_comparable("exponent")
        law = self.spectrum.power_law(first, last)
        return measure(self.entries, self.histories, self.futures, law, self.is_centred, seeded(seed))

    def history_subspace(self, k: int) -> Subspace:
        """The top k left singular vectors: the combinations of histories that span the matrix best."""
        return Subspace(self._svd[0][:, : check_int("k", k, 1, len(self._svd[1]))], of_histories=True)

    def history_angles(self, other: LogitMatrix, k: int, *, draws: int = 200, seed: int = 0) -> pd.DataFrame:
        """Do two matrices, as for two sets of futures or two models, group the same histories in the same way?

        There is a row for each principal `angle` between the top-k history subspaces, with its `cosine`. The other
        columns are the same in every row. `overlap` is the mean squared cosine, and `chance` is its exact mean when
        one matrix's histories are shuffled. `chance_spread` and `p_value` come from `draws` such shuffles.

        No shuffle moves the mean row, so it adds about 1 / k to both. To leave it out, compare `centred()` matrices.
        """
        if not isinstance(other, LogitMatrix):
            raise TypeError(f"other must be a LogitMatrix, but got {type(other).__name__}.")
        n = len(self.histories)
        if n != len(other.histories):
            raise ValueError(
                f"the matrices have {n} and {len(other.histories)} histories. "
                "Build both on the same histories, in the same order."
            )
        if self.is_centred != other.is_centred:
            raise ValueError("only one of the matrices has its mean row. Call centred() on both, or on neither.")
        draws, generator = check_int("draws", draws, 2), seeded(seed)
        mine, theirs = self.history_subspace(k), other.history_subspace(k)
        angles, overlap = mine.principal_angles(theirs), mine.overlap(theirs)
        # A shuffle keeps the constant direction, and on average spreads the rest evenly over the other n − 1.
        a, b = (float(_mean_row_shares(span.basis).sum()) for span in (mine, theirs))
        chance = (a * b + (mine.dim - a) * (mine.dim - b) / max(1, n - 1)) / mine.dim
        shuffles = (theirs.basis[torch.randperm(n, generator=generator)] for _ in range(draws))
        null = [mine.overlap(replace(theirs, basis=basis)) for basis in shuffles]
        return pd.DataFrame({"angle": angles.numpy(), "cosine": angles.cos().numpy()}).assign(
            chance=chance, overlap=overlap, chance_spread=np.std(null, ddof=1), p_value=p_value(overlap, null, 1e-9)
        )

    def kl_curve(self, ranks: Iterable[int] | None = None) -> pd.DataFrame:
        """For each rank, the mean KL from the softmax over the kept columns to that of the truncated matrix.

        `baseline` ignores the history, and uses the mean row. `bound` is Σ_{i>r} σᵢ² / (4·histories·futures).
        """
        values = self._built("kl_curve")
        self._check_has_mean_row("kl_curve")
        left, singular = self._svd
        if ranks is None:
            ranks = sorted({round(len(singular) ** (step / 15)) for step in range(16)})
        chosen = [check_int("each rank", rank, 0) for rank in ranks]
        totals = torch.zeros(len(chosen) + 1, dtype=torch.float64)
        for part in values.split(max(1, ENTRIES_AT_ONCE // values[:, 0].numel()), 1):
            block = part.double()
            truth = block.log_softmax(-1)
            coordinates = left[:, : max(chosen, default=0)].T @ block.flatten(1)
            for index, rank in enumerate([*chosen, None]):
                guess = block.mean(0) if rank is None else (left[:, :rank] @ coordinates[:rank]).view_as(block)
                totals[index] += kl_divergence(truth, guess.log_softmax(-1)).sum()
        pairs = values.shape[0] * values.shape[1]
        *kl, baseline = (totals / pairs).clamp(min=0).tolist()
        bound = [float(singular[rank:].square().sum()) / (4 * pairs) for rank in chosen]
        return pd.DataFrame({"rank": chosen, "kl": kl, "baseline": baseline, "bound": bound})

    def persistence(
        self, fractions: Sequence[float] = (0.125, 0.25, 0.5, 1.0), *, energy: float = 0.999, seed: int = 0
    ) -> pd.DataFrame:
        """Spectra of nested random samples of the histories and futures, scaled by √(rows · columns).

        There is a row for each sample and rank. `rank_needed` is the rank that keeps `energy` of the sample.
        The default is high because on real models the mean row holds most of the energy. See `centred`.
        """
        self._check_rows_are_comparable("persistence")
        generator = seeded(seed)
        rows, ends = (torch.randperm(size, generator=generator) for size in self.entries.shape[:2])
        width = self.provenance.options["vocabulary"] if self.token_ids is None else self.entries.shape[2]
        shares = [check_between("each fraction", fraction, 0, 1) for fraction in sorted(fractions)]
        if not shares:
            raise ValueError("fractions is empty. Pass at least one.")
        tables = []
        for n_rows, n_ends in dict.fromkeys(tuple(max(1, round(s * len(x))) for x in (rows, ends)) for s in shares):
            if (n_rows, n_ends) == self.entries.shape[:2]:
                spectrum = self.spectrum
            else:
                spectrum = Spectrum(_decompose(self.entries[rows[:n_rows, None], ends[:n_ends]], self.is_centred)[1])
            table = {
                "histories": n_rows,
                "futures": n_ends,
                "rank": range(1, len(spectrum.values) + 1),
                "value": (spectrum.values / (n_rows * n_ends * width) ** 0.5).numpy(),
                "rank_needed": spectrum.dims(energy),
            }
            tables.append(pd.DataFrame(table))
        return pd.concat(tables, ignore_index=True)

    def to_frame(self) -> pd.DataFrame:
        return self.spectrum.to_frame()

    def plot(self, ax: Axes | None = None, *, max_futures: int = 12, labels: Sequence[str] | None = None) -> Axes:
        """A heat map of the first futures, in a block each. Without built values, the spectrum."""
        if self.values is None:
            return self.spectrum.plot(ax)
        return plots.heat_map(self.values[:, : check_int("max_futures", max_futures, 1)], labels, self.is_centred, ax)

    def plot_kl(self, ax: Axes | None = None, *, ranks: Iterable[int] | None = None) -> Axes:
        """The curve of `kl_curve(ranks)`, against its baseline."""
        return plots.kl_curve(self.kl_curve(ranks), ax)

    def plot_persistence(self, ax: Axes | None = None, **options: Any) -> Axes:
        """The spectra of `persistence(**options)`."""
        return plots.persistence(self.persistence(**options), ax)

    @cached_property
    def _svd(self) -> tuple[Tensor, Tensor]:
        return _decompose(self.entries, self.is_centred)

    def _built(self, what: str) -> Tensor:
        if self.values is None:
            raise ValueError(f'{what} needs the logits, which columns="all" does not keep. Pass a count of columns.')
        return self.values

    def _check_has_mean_row(self, what: str) -> None:
        if self.is_centred:
            raise ValueError(f"{what} needs the logits with their mean row. Use it before centred().")

    def _check_rows_are_comparable(self, what: str) -> None:
        if self.provenance.options.get("gram_only"):
            raise ValueError(
                f'with columns="all", a softcapped model keeps only the Gram matrix of its rows, and {what} '
                "needs more. Pass a count of columns."
            )

    def _merge(self, parts: Sequence[LogitMatrix]) -> dict[str, Any]:
        self._check_rows_are_comparable("merge")
        self._check_has_mean_row("merge")
        mine = self.token_ids
        if mine is not None and not all(p.token_ids is not None and torch.equal(p.token_ids, mine) for p in parts):
            raise ValueError("the matrices keep different columns. Build each with columns=first.token_ids.")
        return {
            "entries": torch.cat([part.entries for part in parts]),
            "histories": tuple(history for part in parts for history in part.histories),
        }

    def __repr__(self) -> str:
        columns = "all" if self.token_ids is None else self.entries.shape[2]
        site = f", at {at}" if (at := self.provenance.options.get("at")) else ""
        return (
            f"LogitMatrix({self.provenance.model}, {len(self.histories)} histories x {len(self.futures)} futures "
            f"x {columns} columns{site}{', without its mean row' if self.is_centred else ''})"
        )


def row_root(blocks: Iterable[Float[Tensor, "row column"]], n_rows: int) -> Float[Tensor, "row rank"]:
    """L with LLᵀ = XXᵀ, where X is the blocks side by side. Unlike a Gram matrix, QR keeps every digit."""
    triangle = torch.zeros(0, n_rows, dtype=torch.float64)
    for block in blocks:
        for part in block.split(max(4 * n_rows, ENTRIES_AT_ONCE // n_rows), 1):
            triangle = torch.linalg.qr(torch.cat([triangle, part.T.double()]), mode="r").R
    return triangle.T


def _decompose(entries: Float[Tensor, "history future column"], centred: bool) -> tuple[Tensor, Tensor]:
    """Left singular vectors and singular values, in float64, without a float64 copy of the matrix."""
    factor = row_root([entries.flatten(1)], len(entries))
    left, values, _ = torch.linalg.svd(factor - factor.mean(0) if centred else factor, full_matrices=False)
    rank = max(1, len(entries) - centred)  # Rows that sum to zero span one dimension fewer.
    return left[:, :rank], values[:rank]


def _mean_row_shares(directions: Float[Tensor, "history k"]) -> Float[Tensor, " k"]:
    """For each unit vector over the histories, its squared cosine with the constant one."""
    return directions.sum(0).square() / len(directions)
