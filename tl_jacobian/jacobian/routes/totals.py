"""Adding up derivatives over prompts, in constant memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor

from tl_jacobian.core.checks import check_fits
from tl_jacobian.host.model import Host
from tl_jacobian.jacobian.routes.closed_form import ClosedForm
from tl_jacobian.jacobian.routes.router import Derivative

# Past this many prompts, the fixed cost of finishing a chunk is already under a tenth of its forward passes.
CHUNK_PROMPTS = 256


def route_name(by_autograd: int, total: int) -> str:
    return "closed_form" if not by_autograd else "autograd" if by_autograd == total else "autograd+closed_form"


class Totals:
    """Each span's derivative, summed over prompts. One-block closed forms wait, to be finished in chunks."""

    def __init__(self, host: Host, spans: Sequence[range], budget: int) -> None:
        dtype = host.work_dtype if len(spans[0]) == 1 else torch.float64
        check_fits(
            f"{len(spans)} Jacobians of {host.d_model:,} x {host.d_model:,}",
            len(spans) * host.d_model**2 * dtype.itemsize,
            "Pass start= and stop= to take fewer layers, or use cumulative_jacobian with rank=.",
        )
        self.spans, self.budget = spans, budget
        self.sums = {
            "matrices": torch.zeros(len(spans), host.d_model, host.d_model, dtype=dtype),
            "by_autograd": torch.zeros(1, dtype=torch.long),
        }
        self.waiting: dict[tuple[range, Hashable], list[ClosedForm]] = defaultdict(list)
        self._n_waiting = self._bytes_waiting = 0

    def add(self, derivatives: Iterable[tuple[range, Derivative]], n_prompts: int) -> int:
        """Add one batch. Returns how many more prompts `sums` now holds in full."""
        for span, derivative in derivatives:
            if isinstance(derivative, ClosedForm) and len(span) == 1:
                self.waiting[span, derivative.layout].append(derivative)
                self._bytes_waiting += derivative.n_bytes
            else:
                self._finish(span, derivative)
        self._n_waiting += n_prompts
        full = self._n_waiting >= CHUNK_PROMPTS or self._bytes_waiting > self.budget
        return self.flush() if full or not self.waiting else 0

    def flush(self) -> int:
        for key in list(self.waiting):
            self._finish(key[0], ClosedForm.join(self.waiting.pop(key)))
        count, self._n_waiting, self._bytes_waiting = self._n_waiting, 0, 0
        return count

    def mean(self, n_prompts: int, *, in_place: bool) -> Tensor:
        matrices = self.sums["matrices"]
        for span, matrix in zip(self.spans, matrices):
            if not matrix.isfinite().all():
                raise ValueError(f"the Jacobian of layer {span.start} overflows. Use a wider dtype.")
        return matrices.div_(n_prompts) if in_place else matrices / n_prompts

    def route(self, n_prompts: int) -> str:
        return route_name(int(self.sums["by_autograd"]), n_prompts * len(self.spans))

    def _finish(self, span: range, derivative: Derivative) -> None:
        self.sums["matrices"][self.spans.index(span)] += derivative.total(self.budget).cpu()
        if not isinstance(derivative, ClosedForm):
            self.sums["by_autograd"] += derivative.n_prompts
