"""Linear readouts of any model's activations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core import plotting
from tl_jacobian.core.checks import check_between, check_fits, real_tensor, seeded
from tl_jacobian.core.moments import Moments
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.regression import ridge_fits, squared_errors
from tl_jacobian.core.storage import Savable
from tl_jacobian.core.subspace import Subspace
from tl_jacobian.host.activations import read_activations
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import Prompts, Tokens, read_prompts, resolve_position

if TYPE_CHECKING:
    from matplotlib.axes import Axes

RIDGES = [10.0**power for power in range(-8, 4)]
FIT, TUNE, SCORE = range(3)


@dataclass(frozen=True, eq=False, repr=False)
class Probe(Savable, tag="Probe"):
    """targets ≈ activation · weight + bias, at `site`. `r2` is over all the targets, on held-out prompts."""

    weight: Float[Tensor, "width target"]
    bias: Float[Tensor, " target"]
    site: str
    r2: float
    r2_by_target: Float[Tensor, " target"]
    provenance: Provenance

    @property
    def subspace(self) -> Subspace:
        """The directions that the probe reads, strongest first."""
        left, values, _ = torch.linalg.svd(self.weight, full_matrices=False)
        return Subspace(left[:, values >= 1e-6 * values[0]], self.site)

    def __call__(self, activation: Float[Tensor, "... width"]) -> Float[Tensor, "... target"]:
        if activation.shape[-1] != len(self.weight):
            raise ValueError(f"the probe reads {len(self.weight)} numbers, but got shape {tuple(activation.shape)}.")
        wide = activation.to(torch.promote_types(activation.dtype, torch.float32))
        return wide @ self.weight.to(wide) + self.bias.to(wide)

    def hooks(self, readings: list[Tensor]) -> list[tuple[str, Callable[..., None]]]:
        """A hook list that appends the probe's `[batch, pos, target]` reading of each pass to `readings`."""
        return [(self.site, lambda activation, hook: readings.append(self(activation.flatten(2)).detach()))]

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame({"target": range(len(self.bias)), "r2": self.r2_by_target.numpy()})

    def plot(self, ax: Axes | None = None) -> Axes:
        ax = plotting.axes(ax, "target", "held-out R²", f"Probe at {self.site}", whole_x=True)
        ax.bar(range(len(self.bias)), self.r2_by_target.numpy())
        return ax

    def __repr__(self) -> str:
        return f"Probe({self.site}, {len(self.bias)} targets, held-out R² {self.r2:.3f})"


def fit_probe(
    model: Any,
    prompts: Prompts,
    targets: Any,
    *,
    at: str | Sequence[str],
    position: int = -1,
    ridge: float | None = None,
    held_out: float = 0.2,
    seed: int = 0,
    progress: bool = True,
) -> Any:
    """Fit a ridge regression from activations to `targets`, keeping only running moments in memory.

    Args:
        targets: `[prompt]` or `[prompt, target]`, to be read at `position`. To read every token, pass
            `[prompt, pos, target]`, or a `[pos, target]` tensor for each prompt.
        at: a site. For a list of sites, the result is a dict with a `Probe` for each, from one pass.
        ridge: the penalty, as a share of the activations' mean variance. By default it is chosen on a quarter
            of the fitting prompts, so the held-out ones take no part in the choice.
        held_out: the share of prompts kept for the score. Copies of a prompt stay on one side.
    """
    host = Host(model)
    sites = [at] if isinstance(at, str) else list(dict.fromkeys(at))
    if not sites:
        raise ValueError("at is empty. Pass at least one site.")
    tokens = read_prompts(host, prompts)
    wanted = _read_targets(targets, tokens)
    columns = resolve_position(tokens, position)
    roles = _split(tokens, check_between("held_out", held_out, 0, 1), seed)
    ridges = RIDGES if ridge is None else [check_between("ridge", ridge, 0, math.inf)]
    per_token, n_targets = wanted[0].ndim == 2, wanted[0].shape[-1]

    moments: dict[str, list[Moments]] = {}
    with host.measuring():
        for rows, real, activations in read_activations(host, tokens, sites, progress):
            read = (
                real if per_token else torch.arange(real.shape[1]) == torch.tensor([columns[r] for r in rows])[:, None]
            )
            values = torch.cat([wanted[row].reshape(-1, n_targets) for row in rows])
            role = roles[rows][:, None].expand_as(read)[read]
            for site, activation in activations.items():
                pairs = torch.cat([activation[read].double(), values], 1)
                if site not in moments:
                    n_bytes = 8 * pairs.shape[1] ** 2 * (3 * len(sites) + 4)
                    check_fits(f"a probe for {n_targets:,} targets", n_bytes, "Pass fewer targets or sites at a time.")
                    moments[site] = [Moments(pairs.shape[1]) for _ in range(3)]
                for number, part in enumerate(moments[site]):
                    part.add(pairs[role == number])

    probes = {}
    for site in sites:
        parts = moments[site]
        width = len(parts[FIT].mean) - n_targets
        trials = [float(squared_errors(parts[TUNE], fit)[0].sum()) for fit in ridge_fits(parts[FIT], width, ridges)]
        best = ridges[trials.index(min(trials))]
        (fit,) = ridge_fits(parts[FIT] + parts[TUNE], width, [best])
        errors, totals = squared_errors(parts[SCORE], fit)
        if not totals.any():
            raise ValueError("the targets do not vary over the held-out prompts, so R² is undefined. Add prompts.")
        options = {
            "position": None if per_token else int(position),
            "ridge": best,
            "held_out": held_out,
            "seed": int(seed),
        }
        r2 = float(1 - errors.sum() / totals.sum())
        by_target = torch.where(totals > 0, 1 - errors / totals, torch.nan)
        probes[site] = Probe(*fit, site, r2, by_target, host.provenance(len(tokens), **options))
    return probes[at] if isinstance(at, str) else probes


def _read_targets(targets: Any, prompts: Sequence[Tokens]) -> list[Tensor]:
    """For each prompt, a `[target]` or `[pos, target]` tensor."""
    if len(targets) != len(prompts):
        raise ValueError(f"there are {len(prompts):,} prompts but {len(targets):,} targets. Pass one for each prompt.")
    items = targets.to_numpy().tolist() if hasattr(targets, "to_numpy") else targets
    wanted = [torch.atleast_1d(real_tensor("targets", target)).cpu().double() for target in items]
    for index, (target, prompt) in enumerate(zip(wanted, prompts)):
        expected = (len(prompt), wanted[0].shape[-1]) if wanted[0].ndim > 1 else wanted[0].shape
        if target.shape != expected:
            raise ValueError(
                f"the targets of prompt {index}, which has {len(prompt)} tokens with any BOS, must have shape "
                f"{tuple(expected)}, but have {tuple(target.shape)}."
            )
    return wanted


def _split(prompts: Sequence[Tokens], held_out: float, seed: int) -> Tensor:
    """Whether each prompt is to FIT, TUNE or SCORE."""
    distinct = {prompt: number for number, prompt in enumerate(dict.fromkeys(prompts))}
    n_scored = max(2, round(held_out * len(distinct)))
    if not held_out or len(distinct) - n_scored < 3:
        raise ValueError(
            f"{len(distinct)} distinct prompts with held_out={held_out:g} leave too few to fit and score on. "
            "Pass at least five, and a held_out between 0 and 1."
        )
    ranks = torch.randperm(len(distinct), generator=seeded(seed))
    n_tuned = max(1, (len(distinct) - n_scored) // 4)
    roles = torch.where(ranks < n_scored, SCORE, torch.where(ranks < n_scored + n_tuned, TUNE, FIT))
    return roles[[distinct[prompt] for prompt in prompts]]
