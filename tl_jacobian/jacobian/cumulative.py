"""The Jacobian across several blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import InitVar, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd
import torch
from jaxtyping import Float, Inexact
from torch import Tensor

from tl_jacobian.core import plotting
from tl_jacobian.core.checks import check_int
from tl_jacobian.core.devices import Device, converted
from tl_jacobian.core.display import QUICK_FLOPS
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.result import Solved
from tl_jacobian.core.spectrum import Spectrum
from tl_jacobian.core.subspace import Subspace
from tl_jacobian.host.sites import resid_site
from tl_jacobian.jacobian import single
from tl_jacobian.jacobian.request import ADDED_OPTIONS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

END_TO_END = "mean end-to-end derivative"
PRODUCT = "product of mean layer Jacobians"
UNCHAINED_PRODUCT = f"{PRODUCT} (not a derivative: something, such as shared keys, goes around the token's stream)"


@dataclass(frozen=True, eq=False, repr=False)
class CumulativeJacobian(Solved, tag="CumulativeJacobian", added_options=ADDED_OPTIONS):
    """The linear map from the stream that block `start` reads to the stream that block `stop − 1` writes.

    Attributes:
        matrix: the map, with outputs as rows. A map to the logits has a row for each token.
        kind: which object it is, because a product of means and a mean of products can differ tenfold in rank.
        depth: the model's number of blocks.
        kept: if only the top singular values were computed, their output directions. `matrix` is then the
            approximation of that rank.
        compact: for a map to the logits, a square matrix with the same singular values and input directions.
        device: where its spectrum and directions are computed: the model's, or else the matrix's. It is not saved.
    """

    matrix: Inexact[Tensor, "d_out d_in"]
    kind: str
    start: int
    stop: int
    depth: int | None
    provenance: Provenance
    kept: Float[Tensor, "d_out rank"] | None = None
    compact: Float[Tensor, "d_in d_in"] | None = None
    _rank: Any = None  # For the repr alone: a wide map's effective rank, which is saved with it.
    device: InitVar[Device | None] = None

    _reading: ClassVar[str] = (
        "The effective rank counts the directions of a small change that survive these blocks. A map that kept them "
        "all equally would have its full width."
    )

    def __post_init__(self, device: Device | None) -> None:
        self._solve_on(device, self.matrix)
        # A repr may not start a long computation, so a wide map finds its rank now, for a small part of its own cost.
        if self._rank is None and not (self._is_truncated or self._is_quick()):
            with single.unrounded(self._device):
                vars(self)["_rank"] = single.effective_rank(rescaled(self._small_matrix().clone()), try_single=True)

    @property
    def n_prompts(self) -> int:
        """The number of prompts in the mean."""
        return self.provenance.n_prompts

    @cached_property
    def spectrum(self) -> Spectrum:
        """The singular values. If only the top ones were computed, it is `truncated`."""
        if self.kept is None:
            values = torch.linalg.svdvals(self._small_matrix())[: min(self.matrix.shape)]
            return Spectrum(values, subject=self._subject())
        return Spectrum(self._svd[1], truncated=self._is_truncated, subject=self._subject())

    def effective_rank(self) -> float:
        """How many directions survive: exp(−Σ pᵢ ln pᵢ), with pᵢ = σᵢ² / Σσ²."""
        return self.spectrum.effective_rank()

    def input_subspace(self, k: int) -> Subspace:
        """The `k` directions at the start that survive best, strongest first."""
        return self._subspace(self._svd[2].mH, k, self.start)

    def output_subspace(self, k: int) -> Subspace:
        """The `k` directions at the end that those become, with matching signs. At the logits they have no site."""
        outputs = self._svd[0]
        if self.provenance.options.get("to") != "logits":
            return self._subspace(outputs, k, self.stop)
        k = check_int("k", k, 1, outputs.shape[1])
        return Subspace(outputs[:, :k] if self.compact is None else self.matrix @ self._svd[2][:k].T)

    def to_frame(self) -> pd.DataFrame:
        """A row per `rank`: its singular `value`, the `energy` kept up to it, and the relative `residual` left."""
        return self.spectrum.to_frame()

    def plot(self, ax: Axes | None = None, *, label: str = "", **style: Any) -> Axes:
        """Draw the singular values on `ax` or a new figure, under `label`, with matplotlib's `style` keywords."""
        label = label or f"{name_blocks(range(self.start, self.stop))}: {self.kind}"
        ax = self.spectrum.plot(ax, label=label, **style)
        plotting.log_scale(ax, "x")
        return ax

    def _small_matrix(self) -> Tensor:
        """The smallest matrix at hand with these singular values and input directions, where it can be solved."""
        if self.kept is not None:
            return (self.kept.T @ self.matrix).to(self._device)
        return (self.matrix if self.compact is None else self.compact).to(self._device)

    @cached_property
    def _svd(self) -> tuple[Tensor, Tensor, Tensor]:
        parts = torch.linalg.svd(self._small_matrix(), full_matrices=False)
        outputs, values, inputs = (part.to(self.matrix.device) for part in parts)
        return outputs if self.kept is None else self.kept @ outputs, values, inputs

    def _subspace(self, directions: Tensor, k: int, layer: int) -> Subspace:
        if directions.is_complex():
            raise ValueError("an operated stack is complex, so its directions are not in the residual stream.")
        site = None if self.depth is None else resid_site(layer, self.depth)
        return Subspace(directions[:, : check_int("k", k, 1, directions.shape[1])], site)

    def _merge(self, parts: Sequence[CumulativeJacobian]) -> dict[str, Any]:
        if self.kind != END_TO_END or self.kept is not None:
            raise ValueError(
                "only whole end-to-end derivatives can be averaged. For a product of means, merge the stacks."
            )
        names = ["matrix"] if self.compact is None else ["matrix", "compact"]
        means = {name: weighted_mean([(getattr(part, name), part.n_prompts) for part in parts]) for name in names}
        return {**means, "_rank": None}

    @property
    def _is_truncated(self) -> bool:
        return self.kept is not None and self.kept.shape[1] < min(self.matrix.shape)

    def _is_quick(self) -> bool:
        rows, columns = self.matrix.shape if self.compact is None else self.compact.shape
        rank = min(rows, columns) if self.kept is None else self.kept.shape[1]
        return "spectrum" in vars(self) or 4 * rows * columns * rank <= QUICK_FLOPS

    def _subject(self) -> str:
        return describe_subject(self.provenance)

    def _answer(self) -> str:
        what = f"{name_blocks(range(self.start, self.stop))}, {self.kind}"
        size = min(self.matrix.shape)
        if self.kept is not None and self._is_truncated:
            values = self.spectrum.values if self._is_quick() else None
            found = "" if values is None else f", from {values[0]:.3g} to {values[-1]:.3g}"
            return f"{what}, top {self.kept.shape[1]} only of {size:,} singular values{found}"
        return f"{what}, effective rank {self.effective_rank() if self._rank is None else self._rank:.1f} of {size:,}"

    def _preview(self) -> pd.DataFrame | None:
        return self.to_frame() if self._is_quick() else None

    def _prepare(self) -> None:
        self.to_frame()


def name_blocks(layers: range) -> str:
    return f"blocks {layers[0]} to {layers[-1]}" if len(layers) > 1 else f"block {layers[0]}"


def describe_subject(provenance: Provenance) -> str:
    return provenance.subject() + describe_options(provenance)


def describe_options(provenance: Provenance) -> str:
    """The options that make a Jacobian other than the usual one, each after a comma."""
    options, source, position = provenance.options, *map(provenance.options.get, ("source", "position"))
    notes = {
        "at chosen tokens" if position == "per prompt" else f"at token {position}": position not in (None, -1),
        "isolated context": options.get("context") == "isolated",
        {"all": "from all tokens", "per prompt": "from chosen tokens"}.get(str(source), f"from token {source}"): source
        is not None,
        "to the logits": options.get("to") == "logits",
        f"frozen {' and '.join(options.get('freeze', ()))}": options.get("freeze"),
        "operated": "surgery" in options,
        f"truncated to rank {options.get('truncate')}": "truncate" in options,
    }
    return "".join(f", {note}" for note, applies in notes.items() if applies)


def check_not_carried(carried: Sequence[int], layers: range) -> None:
    if bypassed := [layer for layer in carried if layer in layers[1:]]:
        raise ValueError(
            f"a hook carries a tensor into block {bypassed[0]} from an earlier block, and a product of layers "
            "leaves that path out. Use cumulative_jacobian, which includes it."
        )


def weighted_mean(parts: Sequence[tuple[Tensor, int]]) -> Tensor:
    count = sum(weight for _, weight in parts)
    mean = torch.zeros_like(parts[0][0])
    for tensor, weight in parts:
        mean.add_(converted(tensor, mean.device, mean.dtype), alpha=weight / count)
    return mean


def rescaled(matrix: Tensor) -> Tensor:
    """Divide by the largest entry, in place. Ranks ignore scale, and long products overflow without this."""
    parts = torch.view_as_real(matrix) if matrix.is_complex() else matrix
    low, high = parts.aminmax()
    parts.div_(torch.maximum(-low, high).clamp(min=torch.finfo(parts.dtype).tiny))
    return matrix
