"""Means and covariances of a stream of vectors."""

from __future__ import annotations

import copy
from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.devices import CPU, Device, widened
from tl_jacobian.core.spectrum import Spectrum, gram_spectrum


class Moments:
    """The count, mean and centred scatter matrix Σ(x − mean)(x − mean)ᵀ, in float64.

    The products are taken where the vectors are. The sums stay on the CPU, since those of every layer would crowd a
    model out of its accelerator.
    """

    def __init__(self, width: int) -> None:
        self.count = 0
        self.mean = torch.zeros(width, dtype=torch.float64, device=CPU)
        self.scatter = torch.zeros(width, width, dtype=torch.float64, device=CPU)

    @classmethod
    def of(cls, vectors: Float[Tensor, "... width"]) -> Moments:
        return cls(vectors.shape[-1]).add(vectors)

    def add(self, vectors: Float[Tensor, "... width"]) -> Moments:
        rows = widened(vectors.reshape(-1, len(self.mean)))
        if len(rows):
            centred = rows - rows.mean(0)
            self._absorb(len(rows), rows.mean(0), centred.T @ centred)
        return self

    def __add__(self, other: Moments) -> Moments:
        total = Moments(len(self.mean))
        for part in (self, other):
            if part.count:
                total._absorb(part.count, part.mean, part.scatter)
        return total

    def to(self, device: Device) -> Moments:
        """These moments where `device` solves in float64, to be read and not added to."""
        moved = copy.copy(self)
        moved.mean, moved.scatter = widened(self.mean, device), widened(self.scatter, device)
        return moved

    def spectrum(self) -> Spectrum:
        """The standard deviations along the principal components."""
        return gram_spectrum(self.scatter / self.count)

    def principal_directions(self, k: int) -> Float[Tensor, "width k"]:
        return torch.linalg.eigh(self.scatter).eigenvectors.flip(1)[:, :k]

    def _absorb(self, count: int, mean: Tensor, scatter: Tensor) -> None:
        # Chan's update: raw second moments would cancel badly beside a large mean.
        shift = mean.cpu() - self.mean
        total = self.count + count
        self.scatter.add_(scatter.cpu()).addr_(shift, shift, alpha=self.count * count / total)
        self.mean += shift * (count / total)
        self.count = total


class PairedMoments:
    """The moments of [input, target] for several inputs that share one target, whose own are kept only once."""

    def __init__(self, n_inputs: int, width: int) -> None:
        self._target = Moments(width)
        self._inputs = [Moments(width) for _ in range(n_inputs)]
        self._cross = torch.zeros(n_inputs, width, width, dtype=torch.float64, device=CPU)

    def add(self, inputs: Iterable[Float[Tensor, "row width"]], target: Float[Tensor, "row width"]) -> None:
        if not len(target):
            return
        target = widened(target)
        centred, shift = target - target.mean(0), target.mean(0).cpu() - self._target.mean
        weight = self._target.count * len(target) / (self._target.count + len(target))
        for moments, cross, rows in zip(self._inputs, self._cross, inputs):
            rows = widened(rows, target.device)
            mean = rows.mean(0)
            cross.add_(((rows - mean).T @ centred).cpu()).addr_(mean.cpu() - moments.mean, shift, alpha=weight)
            moments.add(rows)
        self._target.add(target)

    def joint(self, index: int) -> Moments:
        """The moments of this input and the target, side by side."""
        own, cross, target = self._inputs[index], self._cross[index], self._target
        joint = Moments(2 * len(cross))
        joint.count, joint.mean = target.count, torch.cat([own.mean, target.mean])
        joint.scatter = torch.cat([torch.cat([own.scatter, cross], 1), torch.cat([cross.T, target.scatter], 1)])
        return joint
