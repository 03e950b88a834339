"""A probe's ridge regression, and the choice of its ridge."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tl_jacobian.core.devices import precise_device
from tl_jacobian.core.moments import Moments
from tl_jacobian.core.regression import Fit, ridge_fits, squared_errors


class RidgeSearch:
    """Takes rows of [activation, targets] a batch at a time. It keeps them on the CPU, and computes on `device`."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.width, self.device = width, precise_device(device)
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._moments: tuple[Moments, Moments] | None = None

    def add(self, rows: Float[Tensor, "example width+target"], tunes: Bool[Tensor, " example"]) -> None:
        """Rows that `tunes` marks choose the ridge, and are fitted on only after that."""
        self._waiting.append((rows, tunes))
        if sum(len(rows) for rows, _ in self._waiting) > self.width:
            self._absorb(*self._take())

    def solve(self, n_targets: int, ridges: Sequence[float]) -> tuple[list[Fit], float]:
        """A fit on the CPU for each run of `n_targets` targets, with its own best ridge; and the first run's ridge."""
        if self._moments is not None:
            if self._waiting:
                self._absorb(*self._take())
            return self._search(n_targets, ridges, self.width)
        # With fewer examples than dimensions, the weights lie in the examples' span, which is far cheaper to solve in.
        rows, tunes = self._take()
        origin = rows[0, : self.width]
        basis, coordinates = torch.linalg.qr((rows[:, : self.width] - origin).T)
        self._absorb(torch.cat([coordinates.T, rows[:, self.width :]], 1), tunes)
        fits, ridge = self._search(n_targets, ridges, len(rows))
        basis, origin = basis.cpu(), origin.cpu()
        return [(basis @ weight, bias - origin @ basis @ weight) for weight, bias in fits], ridge

    def _take(self) -> tuple[Tensor, Tensor]:
        rows, tunes = (torch.cat(parts).to(self.device) for parts in zip(*self._waiting))
        self._waiting = []
        return rows, tunes

    def _absorb(self, rows: Tensor, tunes: Tensor) -> None:
        self._moments = self._moments or (Moments(rows.shape[1]), Moments(rows.shape[1]))
        self._moments[0].add(rows[~tunes])
        self._moments[1].add(rows[tunes])

    def _search(self, n_targets: int, ridges: Sequence[float], size: int) -> tuple[list[Fit], float]:
        assert self._moments is not None
        first, tuning = self._moments
        first, tuning, both = (moments.to(self.device) for moments in (first, tuning, first + tuning))
        shares = [ridge * size / self.width for ridge in ridges]  # A ridge is a share of the mean over all dimensions.
        trials = torch.stack([squared_errors(tuning, fit)[0] for fit in ridge_fits(first, size, shares)])
        best = trials.unflatten(1, (-1, n_targets)).sum(2).argmin(0).tolist()
        fits = [
            (weight.split(n_targets, 1)[run].cpu().clone(), bias.split(n_targets)[run].cpu().clone())
            for run, (weight, bias) in enumerate(ridge_fits(both, size, [shares[index] for index in best]))
        ]
        return fits, ridges[best[0]]
