"""The Jacobian across several blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float, Inexact
from torch import Tensor

from tl_jacobian.core.checks import check_int
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.spectrum import Spectrum
from tl_jacobian.core.storage import Savable
from tl_jacobian.core.subspace import Subspace
from tl_jacobian.host.sites import resid_site
from tl_jacobian.jacobian.request import ADDED_OPTIONS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

END_TO_END = "mean end-to-end derivative"
PRODUCT = "product of mean layer Jacobians"
UNCHAINED_PRODUCT = f"{PRODUCT} (not a derivative: something, such as shared keys, goes around the token's stream)"


@dataclass(frozen=True, eq=False, repr=False)
class CumulativeJacobian(Savable, tag="CumulativeJacobian", added_options=ADDED_OPTIONS):
    """A map from the stream that block `start` reads to the stream that block `stop − 1` writes.

    `kind` says which object it is, because a product of means and a mean of products can differ tenfold
    in rank. `depth` is the model's number of blocks. If only the top singular values were computed,
    `kept` holds their output directions, and `matrix` is the approximation of that rank. A map to the logits has a
    row for each token, and may have a square `compact` matrix with the same singular values and input directions.
    """

    matrix: Inexact[Tensor, "d_out d_in"]
    kind: str
    start: int
    stop: int
    depth: int | None
    provenance: Provenance
    kept: Float[Tensor, "d_out rank"] | None = None
    compact: Float[Tensor, "d_in d_in"] | None = None

    @property
    def n_prompts(self) -> int:
        return self.provenance.n_prompts

    @cached_property
    def spectrum(self) -> Spectrum:
        if self.kept is None:
            return Spectrum(
                torch.linalg.svdvals(self.matrix if self.compact is None else self.compact)[: min(self.matrix.shape)]
            )
        return Spectrum(self._svd[1], truncated=self.kept.shape[1] < min(self.matrix.shape))

    def effective_rank(self) -> float:
        return self.spectrum.effective_rank()

    def input_subspace(self, k: int) -> Subspace:
        """The k directions at the start that survive best, strongest first."""
        return self._subspace(self._svd[2].mH, k, self.start)

    def output_subspace(self, k: int) -> Subspace:
        """The k directions at the end that those become, with matching signs. At the logits they have no site."""
        outputs = self._svd[0]
        if self.provenance.options.get("to") != "logits":
            return self._subspace(outputs, k, self.stop)
        k = check_int("k", k, 1, outputs.shape[1])
        return Subspace(outputs[:, :k] if self.compact is None else self.matrix @ self._svd[2][:k].T)

    def to_frame(self) -> pd.DataFrame:
        return self.spectrum.to_frame()

    def plot(self, ax: Axes | None = None) -> Axes:
        return self.spectrum.plot(ax, label=f"blocks {self.start} to {self.stop - 1}: {self.kind}")

    @cached_property
    def _svd(self) -> tuple[Tensor, Tensor, Tensor]:
        if self.kept is None:
            return tuple(torch.linalg.svd(self.matrix if self.compact is None else self.compact, full_matrices=False))
        mixing, values, inputs = torch.linalg.svd(self.kept.T @ self.matrix, full_matrices=False)
        return self.kept @ mixing, values, inputs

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
        return {name: weighted_mean([(getattr(part, name), part.n_prompts) for part in parts]) for name in names}

    def __repr__(self) -> str:
        context = describe_options(self.provenance)
        truncated = "" if self.kept is None else f", top {self.kept.shape[1]} only"
        return (
            f"CumulativeJacobian({self.provenance.model}, blocks {self.start} to {self.stop - 1}, "
            f"{self.kind}, {self.n_prompts} prompts{context}{truncated})"
        )


def describe_options(provenance: Provenance) -> str:
    """The options that make a Jacobian other than the usual one, each after a comma."""
    options, source = provenance.options, provenance.options.get("source")
    notes = {
        "isolated": options.get("context") == "isolated",
        {"all": "from all tokens", "per prompt": "from chosen tokens"}.get(str(source), f"from token {source}"): source
        is not None,
        "to the logits": options.get("to") == "logits",
        f"frozen {' and '.join(options.get('freeze', ()))}": options.get("freeze"),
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
        mean.add_(tensor, alpha=weight / count)
    return mean


def rescaled(matrix: Tensor) -> Tensor:
    """Divide by the largest entry, in place. Ranks ignore scale, and long products overflow without this."""
    parts = torch.view_as_real(matrix) if matrix.is_complex() else matrix
    low, high = parts.aminmax()
    parts.div_(torch.maximum(-low, high).clamp(min=torch.finfo(parts.dtype).tiny))
    return matrix
