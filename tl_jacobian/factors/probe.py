"""Linear readouts of any model's activations."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, overload

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.checks import as_tensor, check_between, check_fits, check_int, seeded
from tl_jacobian.core.devices import CPU, converted
from tl_jacobian.core.display import count
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.regression import Fit
from tl_jacobian.core.result import Result
from tl_jacobian.core.subspace import Subspace
from tl_jacobian.factors import plots
from tl_jacobian.factors.fitting import RidgeSearch
from tl_jacobian.factors.splitting import FIT, SCORE, TUNE, Split, split_examples
from tl_jacobian.factors.targets import Targets, read_targets
from tl_jacobian.host.activations import read_activations
from tl_jacobian.host.model import Host, Model
from tl_jacobian.host.prompts import Prompts, Tokens, read_prompts, resolve_position

if TYPE_CHECKING:
    from matplotlib.axes import Axes

RIDGES = [10.0**power for power in range(-8, 4)]
SHUFFLES = 8


@dataclass(frozen=True, eq=False, repr=False)
class Probe(Result, tag="Probe", added_options={"grouped": False}):
    """A linear readout: targets ≈ activation · `weight` + `bias`, at `site`. Call it on an activation to read that.

    `r2` is over all the targets and `r2_by_target` is for each, both on held-out prompts.

    A probe for `classes` gives a score for each, and the highest is its guess. It has a held-out `accuracy`, and a
    `control`: the mean accuracy of the same procedure on shuffled labels. Otherwise those three are None.
    `error` is the standard error of the accuracy, or else of `r2`, over samples of held-out prompts.
    """

    weight: Float[Tensor, "width target"]
    bias: Float[Tensor, " target"]
    site: str
    r2: float
    r2_by_target: Float[Tensor, " target"]
    provenance: Provenance
    classes: tuple[Any, ...] | None = None
    accuracy: float | None = None
    control: float | None = None
    error: float | None = None

    _reading: ClassVar[str] = (
        "The score is on prompts that the probe was not fitted on. An R² of 0 is no better than the mean, and an "
        "accuracy counts only as far as it exceeds that on shuffled labels."
    )

    @property
    def subspace(self) -> Subspace:
        """The directions that the probe reads, strongest first."""
        left, values, _ = torch.linalg.svd(self.weight, full_matrices=False)
        return Subspace(left[:, values >= 1e-6 * values[0]], self.site)

    def __call__(self, activation: Float[Tensor, "... width"]) -> Float[Tensor, "... target"]:
        """The probe's estimate of the targets, or its score for each class, on the device of `activation`."""
        activation = as_tensor(activation)
        if activation.shape[-1] != len(self.weight):
            raise ValueError(f"the probe reads {len(self.weight)} numbers, but got shape {tuple(activation.shape)}.")
        wide = activation.to(torch.promote_types(activation.dtype, torch.float32))
        weight, bias = (converted(x, wide.device, wide.dtype) for x in (self.weight, self.bias))
        return wide @ weight + bias

    def hooks(self, readings: list[Tensor]) -> list[tuple[str, Callable[..., None]]]:
        """A hook list that appends the probe's `[batch, pos, target]` reading of each pass to `readings`."""
        return [(self.site, lambda activation, hook: readings.append(self(activation.flatten(2)).detach()))]

    def to_frame(self) -> pd.DataFrame:
        """A row for each `target`, or for each class's indicator, with its held-out `r2`."""
        return pd.DataFrame({"target": self.classes or range(len(self.bias)), "r2": self.r2_by_target.tolist()})

    def plot(self, ax: Axes | None = None, *, label: str = "", **style: Any) -> Axes:
        """Draw the held-out R² of each target, or for classes the accuracy beside its control, and return the axes.

        Args:
            ax: the axes to draw on, which other probes may share. By default, those of a new figure.
            label: this probe's name in the figure. By default, its site.
            style: matplotlib's keywords for the markers.
        """
        label = label or self.site
        if self.accuracy is None or self.control is None:
            return plots.probe_r2(self.r2_by_target.tolist(), self._subject(), ax, label, style)
        return plots.probe_accuracy(self.accuracy, self.error, self.control, self._subject(), ax, label, style)

    def _answer(self) -> str:
        size, error = len(self.bias), "" if self.error is None else f" ± {self.error:.3f}"
        if self.classes:
            score = f"held-out accuracy {self.accuracy:.3f}{error}, shuffled labels {self.control:.3f}"
            return f"{size:,} classes at {self.site}, {score}"
        return f"regression on {count(size, 'target')} at {self.site}, held-out R² {self.r2:.3f}{error}"

    def _preview(self) -> pd.DataFrame:
        return self.to_frame()


@overload
def fit_probe(
    model: Model,
    prompts: Prompts,
    targets: Any,
    *,
    at: str,
    position: int = -1,
    groups: Any = None,
    ridge: float | None = None,
    held_out: float = 0.2,
    seed: int = 0,
    progress: bool = True,
) -> Probe: ...


@overload
def fit_probe(
    model: Model,
    prompts: Prompts,
    targets: Any,
    *,
    at: list[str] | tuple[str, ...],
    position: int = -1,
    groups: Any = None,
    ridge: float | None = None,
    held_out: float = 0.2,
    seed: int = 0,
    progress: bool = True,
) -> dict[str, Probe]: ...


def fit_probe(
    model: Model,
    prompts: Prompts,
    targets: Any,
    *,
    at: str | Sequence[str],
    position: int = -1,
    groups: Any = None,
    ridge: float | None = None,
    held_out: float = 0.2,
    seed: int = 0,
    progress: bool = True,
) -> Probe | dict[str, Probe]:
    """Fit a linear readout of `targets` from activations, by ridge regression, and score it on held-out prompts.

    Prompts that agree up to `position` have the same activation there, so they stay on one side of the split.
    When every token is read, a token is scored only if no fitting prompt is the same up to it.

    Args:
        model: a TransformerBridge or HookedTransformer.
        prompts: texts, token ids or chat messages.
        targets: one for each prompt, to be read at `position`. Strings, booleans and pandas categoricals are
            classes. Numbers, integers too, are a regression, and may be `[prompt, target]`. To read every token,
            pass for each prompt a `[pos, target]` tensor, or a list with a string for each token.
        at: a site, or a list of sites, which are all read in one pass.
        position: the token to read; -1 is each prompt's last.
        groups: a label for each prompt, such as its template or subject. A group stays on one side of the split.
        ridge: the penalty, as a share of the activations' mean variance. By default it is chosen on a quarter
            of the fitting prompts, so the held-out ones take no part in the choice.
        held_out: the share of the prompts, or of the groups, that is kept for the score.
        seed: fixes the split and the shuffled labels.
        progress: show a progress bar.

    Returns:
        A `Probe`, or for a list of sites a dict with one for each.

    Example:
        >>> texts = [f"The number is {n}" for n in range(40)]
        >>> labels = ["odd" if n % 2 else "even" for n in range(40)]
        >>> probe = tj.fit_probe(model, texts, labels, at="blocks.2.hook_resid_post")
        >>> probe.accuracy, probe.control
    """
    host = Host(model)
    sites = read_sites(host, at)
    tokens = read_prompts(host, prompts)
    wanted = read_targets(targets, tokens)
    held_out, generator = check_between("held_out", held_out, 0, 1), seeded(seed)
    ridges = RIDGES if ridge is None else [check_between("ridge", ridge, 0, math.inf)]
    columns = resolve_position(tokens, -1 if wanted.per_token else position)
    spans = [range(0 if wanted.per_token else column, column + 1) for column in columns]
    split = split_examples([t[: span.stop] for t, span in zip(tokens, spans)], wanted, groups, held_out, generator)
    n_shuffles = min(SHUFFLES, max(1, 256 // wanted.width)) if wanted.classes else 0
    # Which example's target each example is given: its own, and then another's for each shuffle.
    orders = torch.stack(
        [torch.arange(len(split.roles), device=CPU), *(split.shuffle(generator) for _ in range(n_shuffles))], 1
    )
    with host.measuring():
        readings = _read(host, tokens, spans, sites, wanted, split, orders, progress)

    options = {
        "position": None if wanted.per_token else check_int("position", position),
        "held_out": held_out,
        "grouped": groups is not None,
        "seed": int(seed),
    }
    probes = {}
    for site, reading in readings.items():
        fits, chosen = reading.search.solve(wanted.width, ridges)
        scored = torch.cat(reading.examples)
        scores = _score(fits, torch.cat(reading.held_out).double(), wanted, orders[scored], split.units[scored])
        provenance = host.provenance(len(tokens), ridge=chosen, **options)
        probes[site] = Probe(*fits[0], site=site, provenance=provenance, classes=wanted.classes, **scores)
    return probes[at] if isinstance(at, str) else probes


def read_sites(host: Host, at: str | Sequence[str]) -> list[str]:
    """One site or several, as a checked list."""
    sites: list[Any] = list(dict.fromkeys(at)) if pd.api.types.is_list_like(at) else [at]
    if not sites:
        raise ValueError("at is empty. Pass at least one site.")
    for site in sites:
        host.point(site)
    return list(map(str, sites))


@dataclass(frozen=True)
class _Reading:
    """One site's regression, and the activations of the examples to score."""

    search: RidgeSearch
    held_out: list[Tensor]
    examples: list[Tensor]


def _read(
    host: Host,
    tokens: Sequence[Tokens],
    spans: Sequence[range],
    sites: Sequence[str],
    wanted: Targets,
    split: Split,
    orders: Int[Tensor, "example labelling"],
    progress: bool,
) -> dict[str, _Reading]:
    offsets = [0, *itertools.accumulate(map(len, spans))]
    readings: dict[str, _Reading] = {}
    for rows, _, activations in read_activations(host, tokens, sites, progress, host.device):
        places = torch.tensor([(index, column) for index, row in enumerate(rows) for column in spans[row]], device=CPU)
        examples = torch.cat([torch.arange(offsets[row], offsets[row + 1], device=CPU) for row in rows])
        roles = split.roles[examples]
        fitted, scored = (roles == FIT) | (roles == TUNE), roles == SCORE
        for site, activation in activations.items():
            if site not in readings:
                size = activation.shape[-1] + orders.shape[1] * wanted.width
                kept = int((split.roles == SCORE).sum()) * size * (len(sites) + 2)
                n_bytes = 8 * (size**2 * (2 * len(sites) + 4) + kept)
                check_fits(f"a probe for {wanted.width:,} targets", n_bytes, "Pass fewer targets or sites at a time.")
                readings[site] = _Reading(RidgeSearch(activation.shape[-1], host.device), [], [])
            reading, read = readings[site], activation[places[:, 0], places[:, 1]].cpu()
            pairs = torch.cat([read[fitted].double(), wanted.rows(orders[examples[fitted]]).flatten(1)], 1)
            reading.search.add(pairs, roles[fitted] == TUNE)
            reading.held_out.append(read[scored])
            reading.examples.append(examples[scored])
    return readings


def _score(
    fits: Sequence[Fit],
    activations: Float[Tensor, "example width"],
    wanted: Targets,
    orders: Int[Tensor, "example labelling"],
    units: Int[Tensor, " example"],
) -> dict[str, Any]:
    """The fields of a `Probe` that say how well it does."""
    true = wanted.rows(orders[:, 0])
    if (true == true[0]).all():
        raise ValueError("the targets do not vary over the held-out prompts, so R² is undefined. Add prompts.")
    errors, centred = (activations @ fits[0][0] + fits[0][1] - true).square(), true - true.mean(0)
    totals = centred.square().sum(0)
    scores: dict[str, Any] = {
        "r2": float(1 - errors.sum() / totals.sum()),
        "r2_by_target": torch.where((true != true[0]).any(0), 1 - errors.sum(0) / totals, torch.nan),
    }
    units = units.unique(return_inverse=True)[1]
    n_units = int(units.max()) + 1

    def without_each_unit(values: Tensor) -> Tensor:
        return values.sum(0) - values.new_zeros(n_units, *values.shape[1:]).index_add_(0, units, values)

    counts = without_each_unit(torch.ones_like(true[:, 0]))
    if wanted.classes:
        guesses = torch.stack([(activations @ weight + bias).argmax(1) for weight, bias in fits], 1)
        right = (guesses == wanted.values[orders]).double()
        scores |= {"accuracy": float(right[:, 0].mean()), "control": float(right[:, 1:].mean())}
        partial = without_each_unit(right[:, 0]) / counts
    else:
        spread = without_each_unit(centred.square().sum(1)) - without_each_unit(centred).square().sum(1) / counts
        # If one unit holds all the variation, R² has no error to report.
        partial = torch.where(spread > 1e-12 * totals.sum(), without_each_unit(errors.sum(1)) / spread, torch.nan)
    error = float(((n_units - 1) * partial.var(correction=0)).sqrt())
    return scores | {"error": error if math.isfinite(error) else None}
