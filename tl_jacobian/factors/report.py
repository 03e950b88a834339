"""Probing a model for the factors of the world that it was trained on."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, overload

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.checks import check_fits, check_int
from tl_jacobian.core.devices import CPU, precise_device
from tl_jacobian.core.moments import Moments
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.regression import ridge_fits, squared_errors
from tl_jacobian.core.result import Result
from tl_jacobian.core.spectrum import Spectrum, gram_spectrum
from tl_jacobian.core.subspace import Subspace, overlap_matrix
from tl_jacobian.factors import plots
from tl_jacobian.factors.origin import beside, with_current_world, world_options, world_subject
from tl_jacobian.factors.probe import read_sites
from tl_jacobian.factors.toy import sequence_length
from tl_jacobian.host.activations import read_activations
from tl_jacobian.host.model import Host, Model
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
class FactorReport(Result, tag="FactorReport"):
    """What one site of a model holds about each factor of a world. `probe_factors` makes it.

    Attributes:
        spectrum: that of the centred activations.
        factored, joint: those of the true beliefs, side by side and as one belief over all the states. `joint` is
            None for a very large joint space.
        r2: for each factor, the R² of a linear readout of its belief, on held-out sequences.
        token_r2, untrained_r2: its controls, from the current token alone and from an untrained twin. Only the gain
            over `token_r2` shows that the model tracks the past.
        subspaces: the directions that hold each factor.
        method: where those came from: "vary_one" for independent factors, and otherwise "regression".
        overlap: for each pair of subspaces, the mean squared cosine of their principal angles.
        untrained_overlap: `mean_overlap` in an untrained twin.
        names: each factor's name.
        true, decoded: for each factor, a sample of held-out beliefs, and the readout's estimates of them.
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

    _reading: ClassVar[str] = (
        "A factored model needs about as few dimensions as the factored beliefs, decodes each belief better than the "
        "current token alone does, and keeps the factors' subspaces well under their chance overlap."
    )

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
        """The mean of `overlap` over pairs of different factors. With one factor it is NaN."""
        return off_diagonal_mean(self.overlap)

    @property
    def chance_overlap(self) -> float:
        """What `mean_overlap` would be for random subspaces of the same sizes."""
        return chance_overlap(self.subspaces)

    def to_frame(self) -> pd.DataFrame:
        """A row for each `factor`: `name`, `dims`, `r2` with its controls, and `overlap_with_others`."""
        others = (self.overlap.sum(1) - self.overlap.diagonal()) / (len(self.names) - 1)
        columns = {"r2": self.r2, "token_r2": self.token_r2, "untrained_r2": self.untrained_r2}
        table = {
            "name": self.names,
            "dims": [subspace.dim for subspace in self.subspaces],
            **{name: r2.tolist() for name, r2 in columns.items() if r2 is not None},
            "overlap_with_others": others.tolist(),
        }
        return pd.DataFrame(table).rename_axis("factor").reset_index()

    def plot(self, ax: Axes | None = None, *, label: str = "", **style: Any) -> Axes:
        """Draw the explained variance beside that of the factored and the joint beliefs, and return the axes.

        Args:
            ax: the axes to draw on, which other reports may share. By default, those of a new figure.
            label: the line's name in the legend. By default, the site.
            style: matplotlib's keywords for the line.
        """
        return plots.explained_variance(self, self._subject(), ax, label or self._site, style)

    def plot_overlap(self, ax: Axes | None = None, *, label: str = "", **style: Any) -> Axes:
        """Draw the overlap of each pair of different factors as a map, and return the axes.

        Args:
            ax: the axes to draw on. By default, those of a new figure.
            label: a name for the title. By default, the site.
            style: matplotlib's keywords for `imshow`, such as a `vmax` that two maps share.
        """
        names = [f"{index}: {name.split('(')[0]}" for index, name in enumerate(self.names)]
        controls = {"chance": self.chance_overlap, "untrained": self.untrained_overlap}
        return plots.overlap(self.overlap, "factor", names, controls, self._subject(), ax, label or self._site, style)

    def plot_beliefs(self, *, label: str = "", **style: Any) -> Figure:
        """A new figure with each factor's true beliefs above the decoded ones.

        `label` names it in the title, in place of the site. `style` holds matplotlib's keywords for `scatter`.
        """
        return plots.beliefs(self.to(CPU), f"{label or self._site}: {self._subject()}", style)

    @property
    def _site(self) -> str:
        return str(self.subspaces[0].site)

    def _subject(self) -> str:
        return world_subject(self.provenance)

    def _answer(self) -> str:
        dims = {"factored": self.factored, "joint": self.joint}
        controls = {"token alone": self.token_r2, "untrained": self.untrained_r2}
        parts = [
            f"{self.dims} dimensions at 95%" + beside({k: s.dims() for k, s in dims.items() if s}, "d"),
            f"held-out R² {self.r2.mean():.3f}"
            + beside({k: float(r2.mean()) for k, r2 in controls.items() if r2 is not None}),
        ]
        if len(self.names) > 1:
            overlaps = {"chance": self.chance_overlap, "untrained": self.untrained_overlap}
            parts.append(f"mean overlap {self.mean_overlap:.2g}{beside(overlaps, '.2g')}")
        return f"{self._site} has {', '.join(parts)}"

    def _preview(self) -> pd.DataFrame:
        return self.to_frame()

    def _plots(self) -> Iterator[Axes]:
        yield self.plot_beliefs().axes[0]
        yield self.plot()
        if len(self.names) > 1:
            yield self.plot_overlap()


@overload
def probe_factors(
    model: Model,
    world: World,
    *,
    at: str | None = None,
    n: int = 4096,
    length: int | None = None,
    frozen: int = 10,
    baseline: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> FactorReport: ...


@overload
def probe_factors(
    model: Model,
    world: World,
    *,
    at: list[str] | tuple[str, ...],
    n: int = 4096,
    length: int | None = None,
    frozen: int = 10,
    baseline: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> dict[str, FactorReport]: ...


def probe_factors(
    model: Model,
    world: World,
    *,
    at: str | Sequence[str] | None = None,
    n: int = 4096,
    length: int | None = None,
    frozen: int = 10,
    baseline: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> FactorReport | dict[str, FactorReport]:
    """Ask whether a model keeps the factors of its world apart, on every position but BOS.

    It measures how many dimensions the activations fill, how well each factor's belief can be read from them, and
    how far the factors' subspaces overlap, each beside its controls.

    Args:
        model: usually a `toy_transformer`, after `train_on_world`.
        world: the world that the model was trained on.
        at: a site, or a list of sites, which share their passes. By default, the last `hook_resid_post`.
        n: sequences to draw. The regression is fitted on three quarters of them and scored on the rest.
        length: tokens after BOS; by default, as many as the model reads.
        frozen: how often to freeze the other factors, and draw 200 sequences of one, to find its subspace.
            That is valid only for independent factors. Otherwise the regression's directions are used.
        baseline: also measure the R² and the overlap in an untrained twin.
        seed: fixes the sequences and the twin.
        progress: show a progress bar.

    Returns:
        A `FactorReport`, or for a list of sites a dict with one for each.

    Example:
        >>> world = tj.worlds.independent([tj.worlds.mess3(), tj.worlds.bloch_walk()])
        >>> toy = tj.toy_transformer(world, n_layers=1, d_model=24)
        >>> report = tj.probe_factors(toy, world, n=256, frozen=1)
        >>> gain = report.r2 - report.token_r2
    """
    host = Host(model)
    length = sequence_length(host, world, length)
    at = resid_site(host.n_layers, host.n_layers) if at is None else at
    sites = read_sites(host, at)
    n, frozen, seed = check_int("n", n, 8), check_int("frozen", frozen, 1), check_int("seed", seed)
    reports = factor_reports(host, world, sites, n, length, frozen, seed, twin=baseline, joint=True, progress=progress)
    return reports[at] if isinstance(at, str) else reports


def factor_reports(
    host: Host,
    world: World,
    sites: Sequence[str],
    n: int,
    length: int,
    frozen: int,
    seed: int,
    *,
    twin: bool = False,
    joint: bool = False,
    progress: bool = False,
) -> dict[str, FactorReport]:
    """The untrained `twin` and the `joint` beliefs' spectrum each cost about as much as the rest, or more."""
    n_tokens = max(n, frozen * VARIATIONS) * length
    n_bytes = (24 + 8 * len(sites)) * n_tokens * host.d_model
    check_fits(
        f"the activations of {n_tokens:,} tokens",
        n_bytes,
        "Lower n or frozen, or pass fewer sites.",
        precise_device(host.device),
    )
    if any(factor.n_states < 2 for factor in world.factors):
        raise ValueError("a factor of this world has one state, and so no belief to probe for.")

    sample = world.sample(n, length, seed=seed)
    varied = [_vary_one(world, i, frozen, length, seed + 1) for i in range(len(world.factors)) if world.is_independent]
    found = _measure(host, sites, sample, varied, progress)
    if twin:
        fresh = Host(untrained_twin(host.model, seed=seed))
        for site, untrained in _measure(fresh, sites, sample, varied, progress).items():
            found[site]["untrained_r2"] = untrained["r2"]
            if len(world.factors) > 1:
                found[site]["untrained_overlap"] = off_diagonal_mean(untrained["overlap"])
    small_joint = joint and world.joint_dims <= MAX_JOINT_DIMS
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
        provenance = host.provenance(n, **world_options(world), at=site, length=length, frozen=frozen, seed=seed)
        found[site]["spectrum"] = replace(found[site]["spectrum"], subject=world_subject(provenance))
        reports[site] = FactorReport(**shared | found[site], provenance=provenance)
    return reports


def _measure(
    host: Host, sites: Sequence[str], sample: Sample, varied: Sequence[Sample], progress: bool
) -> dict[str, dict[str, Any]]:
    """For each site, the fields of its report that depend on the model."""
    sizes, beliefs = [factor.n_states for factor in sample.world.factors], torch.cat(sample.beliefs, -1)
    found: dict[str, dict[str, Any]] = {}
    bases: dict[str, list[Tensor]] = {}
    for site, states in _activations(host, sites, sample, progress).items():
        fitted, held_out = _fit_and_score(torch.cat([states.double(), beliefs.to(states.device)], -1))
        width, n_fitted = states.shape[-1], fitted.shape[:2].numel()
        if n_fitted <= width + 1:
            raise ValueError(f"{n_fitted} tokens are too few to fit the {width} dimensions of {site}. Raise n.")
        known, asked = Moments.of(fitted), Moments.of(held_out)
        (fit,) = ridge_fits(known, width, [0.0])
        errors, totals = (torch.stack([part.sum() for part in x.split(sizes)]) for x in squared_errors(asked, fit))
        shown, whole = held_out.flatten(0, 1)[:SHOWN_BELIEFS].cpu(), known + asked
        found[site] = {
            "spectrum": gram_spectrum(whole.scatter[:width, :width] / whole.count),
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
    prompts = list(map(tuple, sample.with_bos().tolist()))
    with host.measuring():
        batches = list(read_activations(host, prompts, sites, progress, precise_device(host.device)))
    order = torch.tensor([row for rows, _, _ in batches for row in rows], device=CPU).argsort()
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
    return torch.tensor(scores, dtype=torch.float64, device=CPU)


def _vary_one(world: World, index: int, frozen: int, length: int, seed: int) -> Sample:
    """Groups of sequences that differ only in one factor's subtokens."""
    drawn = world.split(world.sample(frozen * VARIATIONS, length, seed=seed).tokens.view(frozen, VARIATIONS, length))
    subtokens = [z if factor == index else z[:, :1].expand_as(z) for factor, z in enumerate(drawn)]
    return Sample(world.join(subtokens).flatten(0, 1), world)


def off_diagonal_mean(matrix: Float[Tensor, "n n"]) -> float:
    return float(matrix[~torch.eye(len(matrix), dtype=torch.bool, device=matrix.device)].mean())


def chance_overlap(subspaces: Collection[Subspace]) -> float:
    """The mean overlap between different subspaces of these sizes, were they random."""
    chances = [[a.chance_overlap(b) for b in subspaces] for a in subspaces]
    return off_diagonal_mean(torch.tensor(chances, dtype=torch.float64, device=CPU))
