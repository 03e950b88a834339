"""One Jacobian per block."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import InitVar, dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import pandas as pd
import torch
from jaxtyping import Complex, Inexact
from torch import Tensor

from tl_jacobian.core.checks import check_int, real_tensor
from tl_jacobian.core.devices import Device, precise_device, widened
from tl_jacobian.core.display import QUICK_FLOPS
from tl_jacobian.core.limits import free_memory
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.result import Solved
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.core.spectrum import Spectrum
from tl_jacobian.core.threads import in_rounds, round_size
from tl_jacobian.host.lens import jacobian_lens_class
from tl_jacobian.jacobian import plots, profile, schur, single
from tl_jacobian.jacobian.cumulative import (
    PRODUCT,
    UNCHAINED_PRODUCT,
    CumulativeJacobian,
    check_not_carried,
    describe_subject,
    name_blocks,
    rescaled,
    weighted_mean,
)
from tl_jacobian.jacobian.groups import Groups, merge_groups
from tl_jacobian.jacobian.request import ADDED_OPTIONS

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from tl_jacobian.jacobian.lens.api import JacobianLens

Found = TypeVar("Found")
SOLVING = 80  # The most working memory that a solver takes, in bytes for each entry of its matrix.


@dataclass(frozen=True, eq=False, repr=False)
class JacobianStack(Solved, tag="JacobianStack", added_options=ADDED_OPTIONS):
    """The mean Jacobian of each block, from `layer_jacobians`. `JacobianStack(matrices)` takes any square matrices.

    Attributes:
        matrices: `matrices[i]` belongs to block `start + i`. It includes the skip, and has outputs as rows.
        start: the first block.
        depth: the model's number of blocks.
        chains: whether the blocks talk through the token's stream alone, so that their product is a derivative.
        carried: the blocks into which a hook brings a tensor from an earlier one.
        groups: the mean of each group of prompts, for error bars.
        device: where spectra, profiles and surgery run, a layer at a time: the model's device, or else that of the
            matrices. It is not saved, so a reopened stack works on the CPU until it is moved with `to`.
    """

    matrices: Inexact[Tensor, "layer d_out d_in"]
    provenance: Provenance = field(default_factory=lambda: Provenance("your matrices"))
    start: int = 0
    depth: int | None = None
    chains: bool = True
    carried: tuple[int, ...] = ()
    groups: Groups | None = None
    device: InitVar[Device | None] = None

    _reading: ClassVar[str] = (
        "The effective rank counts the directions of a small change that survive from a block to the end. Read it "
        "against d_model, and against the same measurement on an untrained twin."
    )

    def __post_init__(self, device: Device | None) -> None:
        matrices = self.matrices
        if isinstance(matrices, Tensor) and matrices.is_complex():
            matrices = torch.view_as_complex(real_tensor("matrices", torch.view_as_real(matrices.resolve_conj())))
        else:
            matrices = real_tensor("matrices", matrices)
        if matrices.ndim != 3 or matrices.shape[1] != matrices.shape[2] or not matrices.numel():
            raise ValueError(f"matrices must be [layer, d, d], but has shape {tuple(matrices.shape)}.")
        object.__setattr__(self, "matrices", matrices)
        self._solve_on(device, matrices)

    @property
    def n_prompts(self) -> int:
        """The number of prompts in the mean, or 0 for your own matrices."""
        return self.provenance.n_prompts

    @property
    def layers(self) -> range:
        """The block numbers."""
        return range(self.start, self.start + len(self.matrices))

    def cumulative(
        self, start: int | None = None, stop: int | None = None, *, truncate: int | None = None
    ) -> CumulativeJacobian:
        """The product of the mean Jacobians, J_{stop−1} ⋯ J_start, in float64, as a `CumulativeJacobian`.

        Args:
            start, stop: the blocks, as a range. By default, the whole stack.
            truncate: keep only this rank after each product, as the paper does with 512.

        Example:
            >>> product = tj.layer_jacobians(model, prompts).cumulative(start=2)
            >>> rank, channel = product.effective_rank(), product.input_subspace(4)
        """
        first, last = self.layers.start, self.layers.stop
        start = check_int("start", first if start is None else start, first, last - 1)
        stop = check_int("stop", last if stop is None else stop, start + 1, last)
        provenance = self.provenance
        if truncate is not None:
            provenance = provenance.with_options(truncate=check_int("truncate", truncate, 1))
        for layer, product in self._products(range(start, stop), truncate=truncate):
            if not product.isfinite().all():
                raise ValueError(f"the product overflows float64 at layer {layer}. Use a later start=.")
        kind = PRODUCT if self.chains else UNCHAINED_PRODUCT
        product = widened(product, self.matrices.device)
        return CumulativeJacobian(product, kind, start, stop, self.depth, provenance, device=self._device)

    def cumulative_ranks(self) -> pd.Series:
        """By layer, the effective rank of the product from that layer to the end."""
        return self._by_layer(self._ranks, "cumulative_effective_rank")

    def rank_errors(self) -> pd.Series:
        """The standard error of `cumulative_ranks()`, by layer, from leaving out one group of prompts at a time.

        It shows how much the rank would change on another sample of the same size, and not how the rank grows with
        the sample: see `convergence_curve`. The stack must come from `layer_jacobians(..., groups=8)`.
        """
        return self._by_layer(self._rank_errors, "rank_error")

    def stability(self, k: int, start: int | None = None) -> float:
        """How far two halves of the prompts agree on the top `k` input directions, from block `start` to the end.

        It is their overlap: 1 if the directions are settled, and k / d_model by chance. With twice the prompts, the
        whole sample's directions are somewhat steadier. The stack must come from `layer_jacobians(..., groups=8)`.
        """
        first, second = (self._with(half).cumulative(start).input_subspace(k) for half in self._groups().halves())
        return first.overlap(second)

    @cached_property
    def cumulative_spectra(self) -> tuple[Spectrum, ...]:
        """By layer, the spectrum of the product from that layer to the end, up to scale."""
        products = (product for _, product in self._products(self.layers, rescale=True))
        found = self._solve_each(torch.linalg.svdvals, products)
        return tuple(Spectrum(values, subject=self._subject()) for values in found)[::-1]

    def profile(self, *, k: int | None = None, progress: bool = True) -> pd.DataFrame:
        """Spectral measures of each layer.

        Args:
            k: how many directions `self_alignment` compares: by default an eighth of them, and at most 32.
            progress: show a progress bar.

        Returns:
            A row for each `layer`, with its `effective_rank` and the `cumulative_effective_rank` from it to the end;
            its `spectral_radius`, `spectral_norm` and `condition_number`; `henrici`, its departure from normality, from
            0 to 1; `self_alignment`, the overlap of its top input and output directions, beside
            `self_alignment_chance`; and the `complex_fraction` of its eigenvalues.

        Example:
            >>> table = tj.layer_jacobians(model, prompts).profile()
        """
        k = check_int("k", min(32, max(1, self._d_model // 8)) if k is None else k, 1, self._d_model)
        if k not in self._profiles:
            ranks = self._ranks
            with progress_bar(len(self.layers), "Profile", "layer", progress) as bar:
                rows, eigenvalues = zip(*self._solve_each(partial(profile.measure, k=k), self.matrices, bar.update))
            table = pd.DataFrame(rows)
            table.insert(0, "layer", self.layers)
            table.insert(2, "cumulative_effective_rank", ranks)
            self._profiles[k], vars(self)["eigenvalues"] = table, torch.stack(eigenvalues)
        return self._profiles[k].copy()

    @cached_property
    def eigenvalues(self) -> Complex[Tensor, "layer d"]:
        """Each layer's eigenvalues, in no particular order, on the CPU."""
        return torch.stack(self._solve_each(profile.eigenvalues, self.matrices))

    def operated(self, dose: float, order: schur.Order = "descending") -> JacobianStack:
        """The complex stack Q(Λ + `dose`·N)Qᴴ, with the same eigenvalues, in this `order`. See `schur_surgery`."""
        (dose,), (order,) = schur.check_doses([dose]), schur.check_orders([order])
        matrices = torch.empty(self.matrices.shape, dtype=torch.complex128, device=precise_device(self.matrices.device))
        for result, matrix in zip(matrices, self.matrices):
            wide = widened(matrix, self._device)
            result.copy_((1 - dose) * schur.decompose(wide, [order])[order].normal(result.dtype) + dose * wide)
        operations = (*self.provenance.options.get("surgery", ()), (dose, order))
        return replace(
            self, matrices=matrices, groups=None, provenance=self.provenance.with_options(surgery=operations)
        )

    def to_jacobian_lens(self) -> JacobianLens:
        """The host's `JacobianLens`, for its token readout and steering, with these matrices in place of its fit.

        Its layer ℓ starts at the output of block ℓ, so it gets the product from block ℓ + 1 to the end.
        """
        origin = self.provenance
        if self.layers.stop != self.depth or self.depth == 1 or self.matrices.is_complex():
            raise ValueError("a lens needs a model's own Jacobians, up to the last of at least two blocks.")
        if not self.chains or "center_writing_weights" in origin.processing:
            raise ValueError("a lens needs raw weights, and blocks whose Jacobians chain.")
        lens = jacobian_lens_class()
        metadata = {
            "model_name": origin.model,
            "target_layer": self.layers[-1],
            "estimator": "tl_jacobian_product_of_means",
            "matrices": f"{PRODUCT}, at one position; not the lens's own sum over later positions",
            "position": origin.options["position"],
            "context": origin.options["context"],
            "hooks": list(origin.hooks),
        }
        matrices = {layer - 1: product.cpu() for layer, product in self._products(self.layers) if layer}
        return lens(matrices, n_prompts=self.n_prompts, d_model=self._d_model, metadata=metadata)

    def to_frame(self) -> pd.DataFrame:
        """The table that `profile()` gives."""
        return self.profile()

    def plot(self, ax: Axes | None = None, *, label: str = "", **style: Any) -> Axes:
        """Draw the cumulative effective rank against the block where the product starts, and return the axes.

        A stack with groups gets a band of one standard error.

        Args:
            ax: the axes to draw on. By default, those of a new figure.
            label: the line's name in the legend.
            style: matplotlib's keywords for the line.
        """
        errors = None if self.groups is None else self.rank_errors()
        return plots.rank_by_depth(
            self.cumulative_ranks(), ax, label, errors=errors, d_model=self._d_model, subject=self._subject(), **style
        )

    def plot_profile(self, **style: Any) -> Figure:
        """A new figure of every column of `profile` against depth. `style` is matplotlib's keywords for the lines."""
        return plots.profiles({"": self.profile()}, self._subject(), style)

    def plot_eigenvalues(self, **style: Any) -> Figure:
        """A new figure of each layer's eigenvalues in the complex plane. `style` is matplotlib's, for the points."""
        return plots.eigenvalues(self.eigenvalues, self.layers, self._subject(), style)

    def plot_spectra(self, ax: Axes | None = None, *, label: str = "", **style: Any) -> Axes:
        """Draw the spectrum of the product from each block to the end, coloured by block, and return the axes.

        `ax`, `label` and `style` are as in `plot`. Tell two stacks apart by `linestyle=`.
        """
        return plots.cumulative_spectra(self.cumulative_spectra, self.layers, ax, label, style)

    @property
    def _d_model(self) -> int:
        return self.matrices.shape[1]

    def _by_layer(self, values: Sequence[float], name: str) -> pd.Series:
        return pd.Series(values, pd.Index(self.layers, name="layer"), name=name)

    def _solve_each(
        self, solve: Callable[[Tensor], Found], matrices: Iterable[Tensor], tick: Callable[[], Any] = lambda: None
    ) -> list[Found]:
        """`solve` of each matrix, on the stack's device."""
        size = round_size(self._device, SOLVING * self._d_model**2, free_memory(self._device) // 4)
        found = []
        with single.unrounded(self._device):
            for result in in_rounds(solve, (matrix.to(self._device) for matrix in matrices), size):
                found.append(result)
                tick()
        return found

    def _products(
        self, layers: range, *, rescale: bool = False, truncate: int | None = None
    ) -> Iterator[tuple[int, Tensor]]:
        """Each of the layers, from the last, with the product from it through the last."""
        check_not_carried(self.carried, layers)
        product = None
        for layer in reversed(layers):
            matrix = widened(self.matrices[layer - self.start], self._device)
            product = matrix.clone() if product is None else product @ matrix
            if truncate is not None and truncate < len(product) and layer != layers[-1]:
                left = torch.linalg.svd(product).U[:, :truncate]
                product = left @ (left.mH @ product)
            yield layer, rescaled(product) if rescale else product

    def _with(self, matrices: Tensor) -> JacobianStack:
        return replace(self, matrices=matrices, groups=None)

    def _groups(self) -> Groups:
        if self.groups is None:
            raise ValueError("this stack has no groups of prompts. Compute it with layer_jacobians(..., groups=8).")
        return self.groups

    @cached_property
    def _ranks(self) -> list[float]:
        products = (product for _, product in self._products(self.layers, rescale=True))
        rank_of = partial(single.effective_rank, try_single=single.is_single(self.matrices))
        return self._solve_each(rank_of, products)[::-1]

    @cached_property
    def _rank_errors(self) -> list[float]:
        return self._groups().standard_error(lambda matrices: self._with(matrices)._ranks)

    @cached_property
    def _profiles(self) -> dict[int, pd.DataFrame]:
        return {}

    def _merge(self, parts: Sequence[JacobianStack]) -> dict[str, Any]:
        if "surgery" in self.provenance.options:
            raise ValueError("surgery does not commute with averaging. Merge the stacks, and then operate.")
        return {
            "matrices": weighted_mean([(part.matrices, part.n_prompts) for part in parts]),
            "chains": all(part.chains for part in parts),
            "carried": tuple(sorted({layer for part in parts for layer in part.carried})),
            "groups": merge_groups([part.groups for part in parts]),
        }

    @property
    def _multiplies(self) -> bool:
        return not set(self.carried) & set(self.layers[1:])

    def _known(self) -> list[pd.Series]:
        """The cumulative ranks and their errors, as far as they are cached or quick."""
        flops = 6 * len(self.layers) * self._d_model**3
        if not self._multiplies or not ("_ranks" in vars(self) or flops <= QUICK_FLOPS):
            return []
        if self.groups is None or not ("_rank_errors" in vars(self) or flops * (1 + len(self.groups)) <= QUICK_FLOPS):
            return [self.cumulative_ranks()]
        return [self.cumulative_ranks(), self.rank_errors()]

    def _subject(self) -> str:
        return describe_subject(self.provenance)

    def _answer(self) -> str:
        blocks, known = name_blocks(self.layers), self._known()
        if not self._multiplies:
            return f"{blocks}, which do not multiply, because a hook goes around some; call tj.cumulative_jacobian"
        if not known:
            return f"{blocks}, d_model {self._d_model:,}; call cumulative_ranks() for the rank of their product"
        rank = " ± ".join(f"{series.iloc[0]:.1f}" for series in known)
        caveat = "" if self.chains else ", and is not a derivative"
        return f"{blocks}, whose product has effective rank {rank} of {self._d_model:,}{caveat}"

    def _preview(self) -> pd.DataFrame | None:
        return pd.concat(known, axis=1) if (known := self._known()) else None

    def _prepare(self) -> None:
        if self._multiplies:
            self.cumulative_ranks()
            if self.groups is not None:
                self.rank_errors()

    def _plots(self) -> Iterator[Axes]:
        if self._multiplies:
            yield self.plot()
            yield self.plot_spectra()
            yield self.plot_profile().axes[0]
        yield self.plot_eigenvalues().axes[0]
