"""Probing a model for the factors of the world that it was trained on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.checks import check_fits, check_int
from tl_jacobian.core.moments import Moments
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.regression import ridge_fits, squared_errors
from tl_jacobian.core.spectrum import Spectrum
from tl_jacobian.core.storage import Savable
from tl_jacobian.core.subspace import Subspace, overlap_matrix
from tl_jacobian.factors import plots
from tl_jacobian.factors.toy import sequence_length
from tl_jacobian.host.activations import read_all
from tl_jacobian.host.model import Host
from tl_jacobian.host.sites import resid_site
from tl_jacobian.host.twin import untrained_twin
from tl_jacobian.worlds import Sample, World
from tl_jacobian.worlds.factor import current_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

VARIATIONS = 200
SHOWN_BELIEFS = 8000
MAX_JOINT_DIMS = 2500


@dataclass(frozen=True, eq=False, repr=False)
class FactorReport(Savable, tag="FactorReport"):
    """What one site of a model holds about each factor.

    `spectrum` is that of the centred activations, to set beside the true `factored` and `joint` beliefs'; the
    last is None for a very large joint space. `r2` is scored on held-out sequences, of which `true` and
    `decoded` keep a sample. `method` says where `subspaces` came from: "vary_one" or "regression".
    """

    spectrum: Spectrum
    factored: Spectrum
    joint: Spectrum | None
    r2: Float[Tensor, " factor"]
    subspaces: tuple[Subspace, ...]
    overlap: Float[Tensor, "factor factor"]
    untrained_overlap: float | None
    method: str
    names: tuple[str, ...]
    true: tuple[Float[Tensor, "point d"], ...]
    decoded: tuple[Float[Tensor, "point d"], ...]
    provenance: Provenance

    @classmethod
    def _migrate(cls, fields: dict[str, Any], version: int) -> dict[str, Any]:
        names = tuple(current_names(name, version) for name in fields["names"])
        return with_current_world(fields, version) | {"names": names}

    @property
    def dims(self) -> int:
        """The principal components that hold 95% of the variance. It can be low before the model is factored."""
        return self.spectrum.dims()

    @property
    def mean_overlap(self) -> float:
        """Over pairs of different factors."""
        return off_diagonal_mean(self.overlap)

    @property
    def chance_overlap(self) -> float:
        return chance_overlap(self.subspaces)

    def to_frame(self) -> pd.DataFrame:
        others = (self.overlap.sum(1) - self.overlap.diagonal()) / (len(self.names) - 1)
        dims = [subspace.dim for subspace in self.subspaces]
        table = {
            "name": self.names,
            "dims": dims,
            "r2": self.r2.numpy(),
            "overlap_with_others": others.numpy(),
        }
        return pd.DataFrame(table).rename_axis("factor").reset_index()

    def plot(self, ax: Axes | None = None) -> Axes:
        """The explained variance, against the factored and joint predictions."""
        spectra = {
            "activations": self.spectrum,
            "factored beliefs": self.factored,
            "joint beliefs": self.joint,
        }
        return plots.explained_variance({name: s for name, s in spectra.items() if s}, ax)

    def plot_overlap(self, ax: Axes | None = None) -> Axes:
        labels = [f"{index}: {name.split('(')[0]}" for index, name in enumerate(self.names)]
        return plots.overlap(self.overlap, labels, self.chance_overlap, self.untrained_overlap, ax)

    def plot_beliefs(self) -> Figure:
        """True beside decoded beliefs, for each factor."""
        return plots.beliefs(self.names, self.true, self.decoded, self.r2)

    def __repr__(self) -> str:
        return (
            f"FactorReport({self.dims} dimensions at 95%, held-out R² {self.r2.mean():.3f}, "
            f"mean overlap {self.mean_overlap:.4f}, chance {self.chance_overlap:.4f})"
        )


def probe_factors(
    model: Any,
    world: World,
    *,
    at: str | None = None,
    n: int = 4096,
    length: int | None = None,
    frozen: int = 10,
    baseline: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> FactorReport:
    """Measure dimension, belief regression and subspace overlap at one site, on every position but BOS.

    Args:
        at: the site; by default the last `hook_resid_post`.
        n: sequences to draw. The regression is fitted on three quarters of them and scored on the rest.
        length: tokens after BOS; by default, as many as the model reads.
        frozen: how often to freeze the other factors, and draw 200 sequences of one, to find its subspace.
            That is valid only for independent factors. Otherwise the regression's directions are used.
        baseline: also measure the overlap in an untrained twin.
    """
    host = Host(model)
    length = sequence_length(host, world, length)
    site = resid_site(host.n_layers, host.n_layers) if at is None else at
    host.point(site)
    n, frozen, seed = check_int("n", n, 8), check_int("frozen", frozen, 1), check_int("seed", seed)
    n_tokens = max(n, frozen * VARIATIONS) * length
    check_fits(f"the activations of {n_tokens:,} tokens", 32 * n_tokens * host.d_model, "Lower n or frozen.")
    if any(factor.n_states < 2 for factor in world.factors):
        raise ValueError("a factor of this world has one state, and so no belief to probe for.")

    def activations(tokens: Int[Tensor, "n length"]) -> Float[Tensor, "n length width"]:
        prompts = list(map(tuple, Sample(tokens, world).with_bos().tolist()))
        with host.measuring():
            return read_all(host, prompts, site, slice(1, None), progress)

    sample = world.sample(n, length, seed=seed)
    states, beliefs = activations(sample.tokens), torch.cat(sample.beliefs, -1)
    width, sizes = states.shape[-1], [factor.n_states for factor in world.factors]
    fitted, held_out = torch.cat([states.double(), beliefs], -1).tensor_split([3 * n // 4])
    (fit,) = ridge_fits(Moments.of(fitted), width, [0.0])
    errors, totals = (
        torch.stack([part.sum() for part in x.split(sizes)]) for x in squared_errors(Moments.of(held_out), fit)
    )
    shown = held_out.flatten(0, 1)[:SHOWN_BELIEFS]

    subspaces = []
    for index, (size, weight) in enumerate(zip(sizes, fit[0].split(sizes, 1))):
        if world.is_independent:
            varied = activations(_vary_one(world, index, frozen, length, seed + 1)).unflatten(0, (frozen, -1))
            basis = Moments.of(varied - varied.mean(1, keepdim=True)).principal_directions(size - 1)
        else:
            basis = torch.linalg.svd(weight, full_matrices=False).U[:, : size - 1]
        subspaces.append(Subspace(basis, site))

    untrained = None
    if baseline and len(sizes) > 1:
        options: dict[str, Any] = {
            "at": site,
            "n": n,
            "length": length,
            "frozen": frozen,
            "progress": progress,
        }
        untrained = probe_factors(untrained_twin(model, seed=seed), world, baseline=False, seed=seed, **options)
    small_joint = world.joint_dims <= MAX_JOINT_DIMS
    return FactorReport(
        spectrum=Moments.of(states).spectrum(),
        factored=Moments.of(beliefs).spectrum(),
        joint=Moments.of(world.joint_beliefs(sample.tokens)).spectrum() if small_joint else None,
        r2=1 - errors / totals,
        subspaces=tuple(subspaces),
        overlap=overlap_matrix(subspaces),
        untrained_overlap=untrained.mean_overlap if untrained else None,
        method="vary_one" if world.is_independent else "regression",
        names=tuple(factor.name for factor in world.factors),
        true=shown[:, width:].clone().split(sizes, 1),
        decoded=(shown[:, :width] @ fit[0] + fit[1]).split(sizes, 1),
        provenance=host.provenance(n, world=repr(world), at=site, length=length, frozen=frozen, seed=seed),
    )


def with_current_world(fields: dict[str, Any], version: int) -> dict[str, Any]:
    """The fields of a result from an older file, with its world named as it is made today."""
    source = fields["provenance"]
    return fields | {"provenance": source.with_options(world=current_names(source.options["world"], version))}


def off_diagonal_mean(matrix: Float[Tensor, "n n"]) -> float:
    return float(matrix[~torch.eye(len(matrix), dtype=torch.bool)].mean())


def chance_overlap(subspaces: Any) -> float:
    """The mean overlap between different subspaces of these sizes, were they random."""
    return off_diagonal_mean(torch.tensor([[a.chance_overlap(b) for b in subspaces] for a in subspaces]))


def _vary_one(world: World, index: int, frozen: int, length: int, seed: int) -> Int[Tensor, "frozen*variation length"]:
    """Groups of sequences that differ only in one factor's subtokens."""
    drawn = world.split(world.sample(frozen * VARIATIONS, length, seed=seed).tokens.view(frozen, VARIATIONS, length))
    subtokens = [z if factor == index else z[:, :1].expand_as(z) for factor, z in enumerate(drawn)]
    return world.join(subtokens).flatten(0, 1)
