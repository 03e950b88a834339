"""One Jacobian per block."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import InitVar, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Complex, Inexact
from torch import Tensor

from tl_jacobian.core.checks import check_int, real_tensor
from tl_jacobian.core.devices import Device, widened
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.spectrum import Spectrum, gram_spectrum
from tl_jacobian.host.lens import jacobian_lens_class
from tl_jacobian.jacobian import plots, profile, schur
from tl_jacobian.jacobian.cumulative import (
    PRODUCT,
    UNCHAINED_PRODUCT,
    CumulativeJacobian,
    Solved,
    check_not_carried,
    rescaled,
    weighted_mean,
)
from tl_jacobian.jacobian.groups import Groups, merge_groups
from tl_jacobian.jacobian.request import ADDED_OPTIONS

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class JacobianStack(Solved, tag="JacobianStack", added_options=ADDED_OPTIONS):
    """`matrices[i]` is the mean Jacobian of block `start + i`, skip included, with outputs as rows.

    `JacobianStack(matrices)` makes one from any square matrices, with no model. `depth` is the model's
    number of blocks, and `chains` says whether they talk through the token's stream alone. `carried` lists the
    blocks into which a hook brings a tensor from an earlier one. `groups` has the mean of each group of prompts.
    """

    matrices: Inexact[Tensor, "layer d_out d_in"]
    provenance: Provenance = field(default_factory=lambda: Provenance("your matrices"))
    start: int = 0
    depth: int | None = None
    chains: bool = True
    carried: tuple[int, ...] = ()
    groups: Groups | None = None
    device: InitVar[Device | None] = None

    def __post_init__(self, device: Device | None) -> None:
        matrices = self.matrices
        if not (isinstance(matrices, Tensor) and matrices.is_complex()):
            matrices = real_tensor("matrices", matrices)
        if matrices.ndim != 3 or matrices.shape[1] != matrices.shape[2] or not matrices.numel():
            raise ValueError(f"matrices must be [layer, d, d], but has shape {tuple(matrices.shape)}.")
        object.__setattr__(self, "matrices", matrices)
        self._solve_on(device, matrices)

    @property
    def n_prompts(self) -> int:
        return self.provenance.n_prompts

    @property
    def layers(self) -> range:
        """The block numbers."""
        return range(self.start, self.start + len(self.matrices))

    def cumulative(
        self, start: int | None = None, stop: int | None = None, *, truncate: int | None = None
    ) -> CumulativeJacobian:
        """J_{stop−1} ⋯ J_start in float64, by default over the whole stack.

        `truncate` keeps only that rank after each product, as the paper does with 512.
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
        ranks = [spectrum.effective_rank() for spectrum in self.cumulative_spectra]
        return pd.Series(ranks, pd.Index(self.layers, name="layer"), name="cumulative_effective_rank")

    def rank_errors(self) -> pd.Series:
        """The standard error of `cumulative_ranks()`, by layer, from leaving out one group of prompts at a time.

        It shows how much the rank would change on another sample of the same size, and not how the rank grows with
        the sample: see `convergence_curve`. The stack must come from `layer_jacobians(..., groups=8)`.
        """
        return pd.Series(self._rank_errors, pd.Index(self.layers, name="layer"), name="rank_error", copy=True)

    def stability(self, k: int, start: int | None = None) -> float:
        """How far two halves of the prompts agree on the top-k input subspace, from block `start` to the end.

        It is their overlap: 1 if the directions are settled, and k / d_model by chance. With twice the prompts, the
        whole sample's directions are somewhat steadier. The stack must come from `layer_jacobians(..., groups=8)`.
        """
        first, second = (self._with(half).cumulative(start).input_subspace(k) for half in self._groups().halves())
        return first.overlap(second)

    @cached_property
    def cumulative_spectra(self) -> tuple[Spectrum, ...]:
        """By layer, the spectrum of the product from that layer to the end, up to scale."""
        return tuple(
            Spectrum(torch.linalg.svdvals(product)) for _, product in self._products(self.layers, rescale=True)
        )[::-1]

    def profile(self, *, k: int | None = None, progress: bool = True) -> pd.DataFrame:
        """A row of spectral measures for each layer; docs/jacobians.md defines the columns.

        `self_alignment` compares the top `k` directions: by default an eighth of them, and at most 32.
        """
        d_model = self.matrices.shape[1]
        k = check_int("k", min(32, max(1, d_model // 8)) if k is None else k, 1, d_model)
        if k not in self._profiles:
            table, vars(self)["eigenvalues"] = profile.measure(self.matrices, self.layers, k, progress)
            table.insert(2, "cumulative_effective_rank", self.cumulative_ranks().to_numpy())
            self._profiles[k] = table
        return self._profiles[k].copy()

    @cached_property
    def eigenvalues(self) -> Complex[Tensor, "layer d"]:
        return torch.stack([torch.linalg.eigvals(widened(matrix)).cpu() for matrix in self.matrices])

    def operated(self, dose: float, order: str = "descending") -> JacobianStack:
        """The complex stack Q(Λ + dose·N)Qᴴ, which has the same eigenvalues. See `schur_surgery`."""
        (dose,), _ = schur.check_doses([dose]), schur.check_orders([order])
        matrices = torch.empty_like(self.matrices, dtype=torch.complex128)
        for layer, matrix in enumerate(self.matrices):
            (form,) = schur.decompose(matrix, [order])
            matrices[layer] = form.at(dose)
        operations = (*self.provenance.options.get("surgery", ()), (dose, order))
        return replace(
            self, matrices=matrices, groups=None, provenance=self.provenance.with_options(surgery=operations)
        )

    def to_jacobian_lens(self) -> Any:
        """The host's `JacobianLens`, for its token readout and steering, with these matrices in place of its fit.

        Its layer ℓ starts at the output of block ℓ, so it gets the product from block ℓ + 1 to the end.
        """
        origin = self.provenance
        if self.layers.stop != self.depth or self.depth == 1 or self.matrices.is_complex():
            raise ValueError("a lens needs a model's own Jacobians, up to the last of at least two blocks.")
        if not self.chains or "center_writing_weights" in origin.processing:
            raise ValueError("a lens needs raw weights, and blocks whose Jacobians chain.")
        lens, products = jacobian_lens_class(), dict(self._products(self.layers))
        metadata = {
            "model_name": origin.model,
            "target_layer": self.layers[-1],
            "estimator": "tl_jacobian_product_of_means",
            "matrices": f"{PRODUCT}, at one position; not the lens's own sum over later positions",
            "position": origin.options["position"],
            "context": origin.options["context"],
            "hooks": list(origin.hooks),
        }
        matrices = {layer - 1: product for layer, product in products.items() if layer}
        return lens(matrices, n_prompts=self.n_prompts, d_model=self.matrices.shape[1], metadata=metadata)

    def to_frame(self) -> pd.DataFrame:
        return self.profile()

    def plot(self, ax: Axes | None = None, *, label: str = "") -> Axes:
        """The cumulative effective rank against the layer where the product starts, with its error if it has one."""
        ranks = self.cumulative_ranks()
        ax = plots.rank_by_depth(ranks, ax, label)
        if self.groups is not None:
            errors, colour = self.rank_errors(), ax.lines[-1].get_color()
            ax.fill_between(ranks.index, ranks - errors, ranks + errors, color=colour, alpha=0.25, linewidth=0)
            ax.set_ylabel("effective rank (band: ± 1 standard error)")
        return ax

    def plot_profile(self) -> Figure:
        """Every column of `profile` against depth."""
        return plots.profiles({"": self.profile()})

    def plot_eigenvalues(self) -> Figure:
        """Each layer's eigenvalues in the complex plane."""
        return plots.eigenvalues(self.eigenvalues, self.layers)

    def plot_spectra(self, ax: Axes | None = None) -> Axes:
        """The cumulative spectrum from each layer to the end."""
        return plots.cumulative_spectra(self.cumulative_spectra, self.layers, ax)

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
    def _rank_errors(self) -> list[float]:
        def ranks(matrices: Tensor) -> list[float]:
            products = self._with(matrices)._products(self.layers, rescale=True)
            return [gram_spectrum(p.mH @ p).effective_rank() for _, p in products][::-1]

        return self._groups().standard_error(ranks)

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

    def _answer(self) -> str:
        return f"{len(self.layers)} blocks"

    def __repr__(self) -> str:
        d_model, layers = self.matrices.shape[1], self.layers
        shape = f"blocks {layers[0]} to {layers[-1]}, {d_model} x {d_model}"
        if not self.n_prompts:
            return f"JacobianStack({shape})"
        origin = self.provenance
        context = f"{origin.options['context']} context" + (", operated" if "surgery" in origin.options else "")
        context += f", frozen {' and '.join(frozen)}" if (frozen := origin.options.get("freeze")) else ""
        return f"JacobianStack({origin.model}, {shape}, mean of {self.n_prompts} prompts, {context}, {origin.route})"
