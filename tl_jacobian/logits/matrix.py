"""The extended logit matrix, and what is measured on it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.checks import check_between, check_int
from tl_jacobian.core.divergence import kl_divergence
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.spectrum import Spectrum
from tl_jacobian.core.storage import Savable
from tl_jacobian.core.subspace import Subspace
from tl_jacobian.host.prompts import Tokens
from tl_jacobian.logits import plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ENTRIES_AT_ONCE = 2**22


@dataclass(frozen=True, eq=False, repr=False)
class LogitMatrix(Savable):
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

    @cached_property
    def spectrum(self) -> Spectrum:
        return Spectrum(self._svd[1])

    def history_subspace(self, k: int) -> Subspace:
        """The top k left singular vectors: the combinations of histories that span the matrix best."""
        return Subspace(self._svd[0][:, : check_int("k", k, 1, len(self._svd[1]))], of_histories=True)

    def history_angles(self, other: LogitMatrix, k: int) -> pd.DataFrame:
        """Principal angles between the two top-k history subspaces, as for two sets of futures or two models.

        The mean of `cosine` squared is their overlap, and `chance` is its value for random subspaces.
        """
        if len(self.histories) != len(other.histories):
            raise ValueError(
                f"the matrices have {len(self.histories)} and {len(other.histories)} histories. "
                "Build both on the same histories, in the same order."
            )
        angles = self.history_subspace(k).principal_angles(other.history_subspace(k))
        table = {"angle": angles.numpy(), "cosine": angles.cos().numpy(), "chance": k / len(self.histories)}
        return pd.DataFrame(table)

    def kl_curve(self, ranks: Iterable[int] | None = None) -> pd.DataFrame:
        """For each rank, the mean KL from the softmax over the kept columns to that of the truncated matrix.

        `baseline` ignores the history, and uses the mean row. `bound` is Σ_{i>r} σᵢ² / (4·histories·futures).
        """
        values = self._built("kl_curve")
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
        The default is high because on real models the first value, which is nearly the mean row, holds over 95%.
        """
        self._check_rows_are_comparable("persistence")
        generator = torch.Generator().manual_seed(seed)
        rows, ends = (torch.randperm(size, generator=generator) for size in self.entries.shape[:2])
        width = self.provenance.options["vocabulary"] if self.token_ids is None else self.entries.shape[2]
        shares = [check_between("each fraction", fraction, 0, 1) for fraction in sorted(fractions)]
        tables = []
        for n_rows, n_ends in dict.fromkeys(tuple(max(1, round(s * len(x))) for x in (rows, ends)) for s in shares):
            if (n_rows, n_ends) == self.entries.shape[:2]:
                spectrum = self.spectrum
            else:
                spectrum = Spectrum(_decompose(self.entries[rows[:n_rows, None], ends[:n_ends]])[1])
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
        return plots.heat_map(self.values[:, : check_int("max_futures", max_futures, 1)], labels, ax)

    def plot_kl(self, ax: Axes | None = None, *, ranks: Iterable[int] | None = None) -> Axes:
        return plots.kl_curve(self.kl_curve(ranks), ax)

    def plot_persistence(self, ax: Axes | None = None, **options: Any) -> Axes:
        return plots.persistence(self.persistence(**options), ax)

    @cached_property
    def _svd(self) -> tuple[Tensor, Tensor]:
        return _decompose(self.entries)

    def _built(self, what: str) -> Tensor:
        if self.values is None:
            raise ValueError(f'{what} needs the logits, which columns="all" does not keep. Pass a count of columns.')
        return self.values

    def _check_rows_are_comparable(self, what: str) -> None:
        if self.provenance.options.get("gram_only"):
            raise ValueError(
                f'with columns="all", a softcapped model keeps only the Gram matrix of its rows, and {what} '
                "needs more. Pass a count of columns."
            )

    def _merge(self, parts: Sequence[LogitMatrix]) -> dict[str, Any]:
        self._check_rows_are_comparable("merge")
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
            f"x {columns} columns{site})"
        )


def row_factor(blocks: Iterable[Float[Tensor, "row column"]], n_rows: int) -> Float[Tensor, "row rank"]:
    """L with LLᵀ = XXᵀ, where X is the blocks side by side. Unlike a Gram matrix, QR keeps every digit."""
    triangle = torch.zeros(0, n_rows, dtype=torch.float64)
    for block in blocks:
        for part in block.split(max(4 * n_rows, ENTRIES_AT_ONCE // n_rows), 1):
            triangle = torch.linalg.qr(torch.cat([triangle, part.T.double()]), mode="r").R
    return triangle.T


def _decompose(entries: Float[Tensor, "history future column"]) -> tuple[Tensor, Tensor]:
    """Left singular vectors and singular values, in float64, without a float64 copy of the matrix."""
    left, values, _ = torch.linalg.svd(row_factor([entries.flatten(1)], len(entries)), full_matrices=False)
    return left, values
