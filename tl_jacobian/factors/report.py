"""Probing a model for the factors of the world that it was trained on."""

from __future__ import annotations

from collections.abc import Sequence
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
from tl_jacobian.factors.probe import read_sites
from tl_jacobian.factors.toy import sequence_length
from tl_jacobian.host.activations import read_activations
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

    Read `r2` against its controls: `token_r2`, from the current token alone, and `untrained_r2`, from an untrained
    twin. Only the gain over `token_r2` shows that the model tracks the past.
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
    token_r2: Float[Tensor, " factor"] | None = None
    untrained_r2: Float[Tensor, " factor"] | None = None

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
        controls = {"token_r2": self.token_r2, "untrained_r2": self.untrained_r2}
        table = {
            "name": self.names,
            "dims": dims,
            "r2": self.r2.numpy(),
            **{name: r2.numpy() for name, r2 in controls.items() if r2 is not None},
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
        return plots.beliefs(self.names, self.true, self.decoded, self.r2, self.token_r2)

    def __repr__(self) -> str:
        parts = [f"{self.dims} dimensions at 95%, held-out R² {self.r2.mean():.3f}"]
        if self.token_r2 is not None:
            untrained = "" if self.untrained_r2 is None else f", untrained {self.untrained_r2.mean():.3f}"
            parts.append(f" (token alone {self.token_r2.mean():.3f}{untrained})")
        if len(self.names) > 1:
            untrained = "" if self.untrained_overlap is None else f", untrained {self.untrained_overlap:.4f}"
            parts.append(f", mean overlap {self.mean_overlap:.4f} (chance {self.chance_overlap:.4f}{untrained})")
        return f"FactorReport({''.join(parts)})"


def probe_factors(
    model: Any,
    world: World,
    *,
    at: str | Sequence[str] | None = None,
    n: int = 4096,
    length: int | None = None,
    frozen: int = 10,
    baseline: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> Any:
    """Measure a model's dimension, belief regression and subspace overlap, on every position but BOS.

    Args:
        world: the world that the model was trained on.
        at: a site, or a list of sites, which share their passes. By default, the last `hook_resid_post`.
        n: sequences to draw. The regression is fitted on three quarters of them and scored on the rest.
        length: tokens after BOS; by default, as many as the model reads.
        frozen: how often to freeze the other factors, and draw 200 sequences of one, to find its subspace.
            That is valid only for independent factors. Otherwise the regression's directions are used.
        baseline: also measure the R² and the overlap in an untrained twin.

    Returns:
        A `FactorReport`, or for a list of sites a dict with one for each.

    Example:
        >>> report = tj.probe_factors(toy, world)
        >>> gain = report.r2 - report.token_r2
    """
    host = Host(model)
    length = sequence_length(host, world, length)
    at = resid_site(host.n_layers, host.n_layers) if at is None else at
    sites = read_sites(host, at)
    n, frozen, seed = check_int("n", n, 8), check_int("frozen", frozen, 1), check_int("seed", seed)
    n_tokens = max(n, frozen * VARIATIONS) * length
    n_bytes = (24 + 8 * len(sites)) * n_tokens * host.d_model
    check_fits(f"the activations of {n_tokens:,} tokens", n_bytes, "Lower n or frozen, or pass fewer sites.")
    if any(factor.n_states < 2 for factor in world.factors):
        raise ValueError("a factor of this world has one state, and so no belief to probe for.")

    sample = world.sample(n, length, seed=seed)
    varied = [_vary_one(world, i, frozen, length, seed + 1) for i in range(len(world.factors)) if world.is_independent]
    found = _measure(host, sites, sample, varied, progress)
    if baseline:
        twin = Host(untrained_twin(model, seed=seed))
        for site, untrained in _measure(twin, sites, sample, varied, progress).items():
            found[site]["untrained_r2"] = untrained["r2"]
            if len(world.factors) > 1:
                found[site]["untrained_overlap"] = off_diagonal_mean(untrained["overlap"])
    small_joint = world.joint_dims <= MAX_JOINT_DIMS
    shared: dict[str, Any] = {
        "factored": Moments.of(torch.cat(sample.beliefs, -1)).spectrum(),
        "joint": Moments.of(world.joint_beliefs(sample.tokens)).spectrum() if small_joint else None,
        "token_r2": _token_r2(sample),
        "untrained_overlap": None,
        "method": "vary_one" if varied else "regression",
        "names": tuple(factor.name for factor in world.factors),
    }
    reports = {}
    for site in sites:
        provenance = host.provenance(n, world=repr(world), at=site, length=length, frozen=frozen, seed=seed)
        reports[site] = FactorReport(**shared | found[site], provenance=provenance)
    return reports[at] if isinstance(at, str) else reports


def _measure(
    host: Host, sites: Sequence[str], sample: Sample, varied: Sequence[Sample], progress: bool
) -> dict[str, dict[str, Any]]:
    """For each site, the fields of its report that depend on the model."""
    sizes, beliefs = [factor.n_states for factor in sample.world.factors], torch.cat(sample.beliefs, -1)
    found: dict[str, dict[str, Any]] = {}
    bases: dict[str, list[Tensor]] = {}
    for site, states in _activations(host, sites, sample, progress).items():
        fitted, held_out = _fit_and_score(torch.cat([states.double(), beliefs], -1))
        width, n_fitted = states.shape[-1], fitted.shape[:2].numel()
        if n_fitted <= width + 1:
            raise ValueError(f"{n_fitted} tokens are too few to fit the {width} dimensions of {site}. Raise n.")
        (fit,) = ridge_fits(Moments.of(fitted), width, [0.0])
        errors, totals = (
            torch.stack([part.sum() for part in x.split(sizes)]) for x in squared_errors(Moments.of(held_out), fit)
        )
        shown = held_out.flatten(0, 1)[:SHOWN_BELIEFS]
        found[site] = {
            "spectrum": Moments.of(states).spectrum(),
            "r2": 1 - errors / totals,
            "true": shown[:, width:].clone().split(sizes, 1),
            "decoded": (shown[:, :width] @ fit[0] + fit[1]).split(sizes, 1),
        }
        bases[site] = [torch.linalg.svd(w, full_matrices=False).U[:, : w.shape[1] - 1] for w in fit[0].split(sizes, 1)]
    for index, sequences in enumerate(varied):
        for site, states in _activations(host, sites, sequences, progress).items():
            groups = states.unflatten(0, (-1, VARIATIONS))
            moments = Moments.of(groups - groups.mean(1, keepdim=True))
            bases[site][index] = moments.principal_directions(sizes[index] - 1)
    for site in sites:
        subspaces = tuple(Subspace(basis, site) for basis in bases[site])
        found[site] |= {"subspaces": subspaces, "overlap": overlap_matrix(subspaces)}
    return found


def _activations(
    host: Host, sites: Sequence[str], sample: Sample, progress: bool
) -> dict[str, Float[Tensor, "n length width"]]:
    with host.measuring():
        batches = list(read_activations(host, list(map(tuple, sample.with_bos().tolist())), sites, progress))
    order = torch.tensor([row for rows, _, _ in batches for row in rows]).argsort()
    return {site: torch.cat([found[site][:, 1:] for _, _, found in batches])[order] for site in sites}


def _fit_and_score(sequences: Tensor) -> Sequence[Tensor]:
    return sequences.tensor_split([3 * len(sequences) // 4])


def _token_r2(sample: Sample) -> Float[Tensor, " factor"]:
    """The held-out R² of a table that gives each belief's mean after each token.

    A table over the whole vocabulary can be too sparse, so one over the factor's own subtoken is tried too.
    """

    def score(keys: Int[Tensor, "n length"], beliefs: Float[Tensor, "n length d"]) -> float:
        distinct, keys = keys.unique(return_inverse=True)
        (known, asked), (fitted, true) = ([part.flatten(0, 1) for part in _fit_and_score(x)] for x in (keys, beliefs))
        sums = fitted.new_zeros(len(distinct), fitted.shape[1]).index_add_(0, known, fitted - fitted.mean(0))
        table = fitted.mean(0) + sums / known.bincount(minlength=len(distinct)).clamp(min=1)[:, None]
        return float(1 - (table[asked] - true).square().sum() / (true - true.mean(0)).square().sum())

    pairs = zip(sample.world.split(sample.tokens), sample.beliefs)
    scores = [max(score(own, beliefs), score(sample.tokens, beliefs)) for own, beliefs in pairs]
    return torch.tensor(scores, dtype=torch.float64)


def with_current_world(fields: dict[str, Any], version: int) -> dict[str, Any]:
    """The fields of a result from an older file, with its world named as it is made today."""
    origin = fields["provenance"]
    return fields | {"provenance": origin.with_options(world=current_names(origin.options["world"], version))}


def off_diagonal_mean(matrix: Float[Tensor, "n n"]) -> float:
    return float(matrix[~torch.eye(len(matrix), dtype=torch.bool)].mean())


def chance_overlap(subspaces: Any) -> float:
    """The mean overlap between different subspaces of these sizes, were they random."""
    return off_diagonal_mean(torch.tensor([[a.chance_overlap(b) for b in subspaces] for a in subspaces]))


def _vary_one(world: World, index: int, frozen: int, length: int, seed: int) -> Sample:
    """Groups of sequences that differ only in one factor's subtokens."""
    drawn = world.split(world.sample(frozen * VARIATIONS, length, seed=seed).tokens.view(frozen, VARIATIONS, length))
    subtokens = [z if factor == index else z[:, :1].expand_as(z) for factor, z in enumerate(drawn)]
    return Sample(world.join(subtokens).flatten(0, 1), world)
