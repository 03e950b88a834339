"""The extended logit matrix, and what is measured on it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import InitVar, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.checks import check_between, check_fits, check_int, seeded
from tl_jacobian.core.devices import CPU, Device, precise_device
from tl_jacobian.core.display import QUICK_FLOPS, count
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.result import Solved
from tl_jacobian.core.spectrum import Spectrum
from tl_jacobian.core.subspace import Subspace
from tl_jacobian.host.prompts import Tokens
from tl_jacobian.logits import explore_matrix, measures, plots
from tl_jacobian.logits.decomposition import decompose, mean_row_shares, spread_ranks
from tl_jacobian.logits.exponent import Exponent, measure
from tl_jacobian.logits.texts import named

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from plotly.graph_objects import Figure

FRACTIONS = (0.125, 0.25, 0.5, 1.0)


@dataclass(frozen=True, eq=False, repr=False)
class LogitMatrix(Solved, tag="LogitMatrix"):
    """Rows are histories, and columns are pairs of a future and a token.

    Attributes:
        entries: the centred logits of `token_ids`. For a transformer's whole vocabulary, they are narrower rows with
            the same inner products.
        token_ids: the tokens that each future keeps, or None for a transformer's whole vocabulary.
        histories, futures: the token ids of each.
        history_texts, future_texts, token_texts: what those spell, for figures. They are empty if the model has no
            tokenizer, and figures then show ids.
        device: where its spectra and KL curves are computed: the model's, or else that of `entries`. It is not saved.
    """

    entries: Float[Tensor, "history future column"]
    token_ids: Int[Tensor, "future column"] | None
    histories: tuple[Tokens, ...]
    futures: tuple[Tokens, ...]
    provenance: Provenance
    history_texts: tuple[str, ...] = ()
    future_texts: tuple[str, ...] = ()
    token_texts: dict[int, str] = field(default_factory=dict)
    device: InitVar[Device | None] = None

    _reading: ClassVar[str] = (
        "A row holds the logits that follow one history, after each future. The mean row is what every history shares. "
        "The lower the rank of the rest, against the most that this sample allows, the better one history's row can "
        "be made from the others'."
    )

    def __post_init__(self, device: Device | None) -> None:
        self._solve_on(device, self.entries)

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
        spectrum = Spectrum(values, subject=self._subject())
        if self.is_centred or not values.any():
            return spectrum
        return replace(spectrum, mean_share=float(spectrum.shares() @ mean_row_shares(left).cpu()))

    def centred(self) -> LogitMatrix:
        """The matrix less its mean row: only what depends on the history.

        On real models the mean row holds most of the energy. It makes the effective rank about 1, and gives any two
        matrices one direction in common. The result has no `kl_curve`, and cannot be merged.
        """
        if len(self.entries) < 2:
            raise ValueError("one history is its own mean row, so nothing would be left. Pass more histories.")
        remedy = "Pass fewer histories, futures or columns=."
        check_fits("a centred copy of the matrix", self.entries.nbytes, remedy, self.entries.device)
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
        return measure(self.entries, self.histories, self.futures, law, self.is_centred, seeded(seed), self._device)

    def history_subspace(self, k: int) -> Subspace:
        """The top `k` left singular vectors: the combinations of histories that span the matrix best."""
        basis = self._svd[0][:, : check_int("k", k, 1, len(self._svd[1]))]
        return Subspace(basis.to(precise_device(self.entries.device)), of_histories=True)

    def history_angles(self, other: LogitMatrix, k: int, *, draws: int = 200, seed: int = 0) -> pd.DataFrame:
        """Do two matrices, as for two sets of futures or two models, group the same histories in the same way?

        No shuffle moves the mean row, so it adds about 1 / k to both the overlap and its chance level. To leave it
        out, compare `centred()` matrices.

        Args:
            other: a matrix on the same histories, in the same order.
            k: how many of each matrix's top history directions to compare.
            draws: how many shuffles of one matrix's histories give `chance_spread` and `p_value`.
            seed: fixes the shuffles.

        Returns:
            A row for each principal `angle`, with its `cosine`. The other columns are the same in every row: `overlap`
            is the mean squared cosine, and `chance` is its exact mean over all shuffles.
        """
        if not isinstance(other, LogitMatrix):
            raise TypeError(f"other must be a LogitMatrix, but got {type(other).__name__}.")
        if len(self.histories) != len(other.histories):
            raise ValueError(
                f"the matrices have {len(self.histories)} and {len(other.histories)} histories. "
                "Build both on the same histories, in the same order."
            )
        if self.is_centred != other.is_centred:
            raise ValueError("only one of the matrices has its mean row. Call centred() on both, or on neither.")
        draws, generator = check_int("draws", draws, 2), seeded(seed)
        return measures.history_angles(self.history_subspace(k), other.history_subspace(k), draws, generator)

    def kl_curve(self, ranks: Iterable[int] | None = None) -> pd.DataFrame:
        """What truncating the matrix costs, at each of `ranks`: by default up to 16, from 1 to the full rank.

        `kl` is the mean KL from the softmax over the kept columns to that of the truncated matrix. `baseline` ignores
        the history, and uses the mean row. `bound` is Σ_{i>r} σᵢ² / (4·histories·futures).
        """
        if self.values is None:
            raise ValueError('kl_curve needs the logits, which columns="all" does not keep. Pass a count of columns.')
        self._check_has_mean_row("kl_curve")
        chosen = spread_ranks(self._largest_rank) if ranks is None else [check_int("each rank", r, 0) for r in ranks]
        return measures.kl_curve(self.values, *self._svd, chosen)

    def persistence(
        self, fractions: Sequence[float] = FRACTIONS, *, energy: float = 0.999, seed: int = 0
    ) -> pd.DataFrame:
        """Does the spectrum stay as the sample grows? It compares nested random samples of the histories and futures.

        Args:
            fractions: the share of the histories, and of the futures, in each sample.
            energy: the share of a sample's energy that `rank_needed` keeps. The default is high because on real models
                the mean row holds most of it. See `centred`.
            seed: fixes the samples.

        Returns:
            A row for each sample and `rank`, with its singular `value` over √(rows · columns), and the sample's
            `histories`, `futures` and `rank_needed`.
        """
        self._check_rows_are_comparable("persistence")
        generator = seeded(seed)
        rows, ends = (torch.randperm(size, generator=generator, device=CPU) for size in self.entries.shape[:2])
        shares = [check_between("each fraction", fraction, 0, 1) for fraction in sorted(fractions)]
        if not shares:
            raise ValueError("fractions is empty. Pass at least one.")
        tables = []
        for n_rows, n_ends in dict.fromkeys(tuple(max(1, round(s * len(x))) for x in (rows, ends)) for s in shares):
            if (n_rows, n_ends) == self.entries.shape[:2]:
                spectrum = self.spectrum
            else:
                sample = self.entries[rows[:n_rows, None], ends[:n_ends]]
                spectrum = Spectrum(decompose(sample, self.is_centred, self._device)[1])
            table = {
                "histories": n_rows,
                "futures": n_ends,
                "rank": range(1, len(spectrum.values) + 1),
                "value": (spectrum.values / (n_rows * n_ends * self._width) ** 0.5).numpy(),
                "rank_needed": spectrum.dims(energy),
            }
            tables.append(pd.DataFrame(table))
        return pd.concat(tables, ignore_index=True)

    def to_frame(self) -> pd.DataFrame:
        """The spectrum: each `rank`, its singular `value`, the `energy` kept up to it and the relative `residual`."""
        return self.spectrum.to_frame()

    def plot(
        self,
        ax: Axes | None = None,
        *,
        max_futures: int = 12,
        labels: Sequence[str] | None = None,
        mean_row: bool = False,
        label: str = "",
        **style: Any,
    ) -> Axes:
        """Draw a heat map of how the logits vary with the history, and return the axes.

        The largest 1% of the entries share the strongest colours. Where `values` is None, this draws the spectrum.

        Args:
            ax: the axes to draw on. By default, those of a new figure.
            max_futures: how many futures to show, from the first, in a block each.
            labels: a name for each future, in place of its text.
            mean_row: keep each column's mean. On a real model it hides everything else.
            label: names this matrix in the title.
            style: matplotlib's keywords for `imshow`.
        """
        if self.values is None:
            return self.spectrum.plot(ax, label=label, **style)
        values = self.values[:, : check_int("max_futures", max_futures, 1)].cpu()
        without_mean = self.is_centred or (not mean_row and len(values) > 1)
        title = "Extended logit matrix" + ", less its mean row" * without_mean + (f": {label}" if label else "")
        futures = range(values.shape[1])
        names = [named(self.futures, self.future_texts, i, 16) for i in futures] if labels is None else map(str, labels)
        shown = values - values.mean(0) if without_mean else values
        return plots.heat_map(shown, list(names)[: len(futures)], ax, title, self._subject(), style)

    def plot_kl(
        self, ax: Axes | None = None, *, ranks: Iterable[int] | None = None, label: str = "", **style: Any
    ) -> Axes:
        """Draw `kl_curve(ranks)` against its baseline, and return the axes.

        Args:
            ax: the axes to draw on. By default, those of a new figure.
            ranks: as in `kl_curve`.
            label: names this matrix in the legend.
            style: matplotlib's keywords for the line.
        """
        return plots.kl_curve(self.kl_curve(ranks), ax, self._subject(), label, style)

    def plot_persistence(
        self,
        ax: Axes | None = None,
        *,
        fractions: Sequence[float] = FRACTIONS,
        energy: float = 0.999,
        seed: int = 0,
        label: str = "",
        **style: Any,
    ) -> Axes:
        """Draw the spectrum of each sample of `persistence`, and return the axes.

        Args:
            ax: the axes to draw on. By default, those of a new figure.
            fractions, energy, seed: as in `persistence`.
            label: names this matrix in the legend.
            style: matplotlib's keywords for the lines.
        """
        table = self.persistence(fractions, energy=energy, seed=seed)
        return plots.persistence(table, ax, self._subject(), label, style)

    def explore(
        self,
        *,
        histories: int | Sequence[int] = 50,
        futures: int | Sequence[int] = 8,
        columns: int | Sequence[int] = 16,
        ranks: Iterable[int] | None = None,
    ) -> Figure:
        """A plotly figure: hover a cell for its history, future and token, and slide the rank to see what it leaves.

        The maps show a window of the matrix, while the truncation and its energy are those of the whole. With
        `columns="all"` a cell is the root mean square over the vocabulary. The figure needs no Python or network
        behind it: show it in a notebook, or keep it with `write_html(path)`.

        Args:
            histories, futures, columns: the window. Each is a count from the first, or a list of indices.
            ranks: the slider's stops. By default 1 to 6, and then about eight more up to the full rank.

        Example:
            >>> figure = tj.logit_matrix(model, prompts, ["", " and", " but then"]).explore()
        """
        return explore_matrix.explore(self, explore_matrix.Window(self, histories, futures, columns), ranks)

    @cached_property
    def _svd(self) -> tuple[Tensor, Tensor]:
        return decompose(self.entries, self.is_centred, self._device)

    @cached_property
    def _centred_spectrum(self) -> Spectrum:
        """`centred().spectrum`, without a second pass over the entries."""
        left, values = self._svd
        if self.is_centred:
            return self.spectrum
        return Spectrum(torch.linalg.svdvals((left - left.mean(0)) * values)[: len(left) - 1])

    @property
    def _width(self) -> int:
        """The number of tokens for each future."""
        return self.provenance.options["vocabulary"] if self.token_ids is None else self.entries.shape[2]

    @property
    def _largest_rank(self) -> int:
        return min(len(self.entries) - self.is_centred, self.entries[0].numel())

    @property
    def _is_gram_only(self) -> bool:
        return bool(self.provenance.options.get("gram_only"))

    def _check_has_mean_row(self, what: str) -> None:
        if self.is_centred:
            raise ValueError(f"{what} needs the logits with their mean row. Use it before centred().")

    def _check_rows_are_comparable(self, what: str) -> None:
        if self._is_gram_only:
            raise ValueError(
                f'with columns="all", a softcapped model keeps only the Gram matrix of its rows, and {what} '
                "needs more. Pass a count of columns."
            )

    def _merge(self, parts: Sequence[LogitMatrix]) -> dict[str, Any]:
        self._check_rows_are_comparable("merge")
        self._check_has_mean_row("merge")
        mine = self.token_ids
        if mine is not None and not all(
            part.token_ids is not None and torch.equal(part.token_ids.to(mine.device), mine) for part in parts
        ):
            raise ValueError("the matrices keep different columns. Build each with columns=first.token_ids.")
        texts = [part.history_texts for part in parts]
        return {
            "entries": torch.cat([part.entries.to(self.entries.device) for part in parts]),
            "histories": tuple(history for part in parts for history in part.histories),
            "history_texts": tuple(text for some in texts for text in some) if all(texts) else (),
        }

    def _subject(self) -> str:
        columns = "all columns" if self.token_ids is None else count(self._width, "column")
        shape = plots.sample_size(len(self.histories), len(self.futures))
        site = f", at {at}" if (at := self.provenance.options.get("at")) else ""
        model = replace(self.provenance, n_prompts=0).subject()
        return f"{model}, {shape} x {columns}{site}{', without its mean row' * self.is_centred}"

    def _is_quick(self) -> bool:
        n, rank = len(self.entries), self._largest_rank
        flops = 4 * n * rank**2 + (0 if "_svd" in vars(self) else 2 * self.entries.numel() * rank + 20 * n * rank**2)
        return "_centred_spectrum" in vars(self) or flops <= QUICK_FLOPS

    def _answer(self) -> str:
        if len(self.entries) == 1:
            return "one history, so rank 1 at most"
        if not self._is_quick():
            return f"`{'' if self.is_centred else 'centred().'}spectrum` gives its effective rank"
        rest = self._centred_spectrum
        if rest.values[0] <= torch.finfo(self.entries.dtype).eps * self.spectrum.values[0]:
            return "every history has the same row"
        rank = f"effective rank {rest.effective_rank():.1f} of a possible {len(rest.values):,}"
        if self.is_centred:
            return rank
        return f"the mean row holds {self.spectrum.mean_share:.2%} of the energy, and the rest has {rank}"

    def _preview(self) -> pd.DataFrame | None:
        return self.to_frame() if "_svd" in vars(self) or self._is_quick() else None

    def _prepare(self) -> None:
        if len(self.entries) > 1:
            self._centred_spectrum  # noqa: B018

    def _plots(self) -> Iterator[Axes]:
        yield self.spectrum.plot()
        if self.values is not None and not self.is_centred:
            yield self.plot_kl()
