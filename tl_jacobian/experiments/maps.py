"""Does a map fitted to the activations, with no derivative, show the bottleneck too?"""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd
import torch

from tl_jacobian.core import plotting
from tl_jacobian.core.checks import check_between, check_choice, check_fits, seeded
from tl_jacobian.core.devices import CPU
from tl_jacobian.core.moments import Moments, PairedMoments
from tl_jacobian.core.regression import ridge_fits, squared_errors
from tl_jacobian.core.result import Table
from tl_jacobian.core.spectrum import gram_spectrum
from tl_jacobian.host.activations import read_activations
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import Prompts, Tokens, read_prompts
from tl_jacobian.host.sites import resid_site

if TYPE_CHECKING:
    from matplotlib.axes import Axes

HELD_OUT = 0.25


@dataclass(frozen=True, eq=False, repr=False)
class LayerMaps(Table, tag="LayerMaps"):
    """For each `layer`, the `effective_rank` of the fitted map to the final stream, and its held-out `r2`.

    A map with a low `r2` is a poor account of the later blocks, whatever its rank. No rank can exceed `d_model`.
    """

    d_model: int | None = None

    _reading = (
        "A bottleneck shows as a rank that falls as the map starts earlier. A map with a low R² says little about the "
        "blocks that it spans. The control is the same call on an untrained twin."
    )

    def plot(
        self,
        ax: Axes | None = None,
        *,
        measure: Literal["effective_rank", "r2"] = "effective_rank",
        label: str = "",
        **style: Any,
    ) -> Axes:
        """Draw one measure against depth, and return the axes.

        Args:
            ax: where to draw. By default, a new figure.
            measure: the column to draw.
            label: a name for this result in the legend.
            style: keywords for matplotlib's `plot`.
        """
        names = {"effective_rank": "effective rank of the fitted map", "r2": "held-out R²"}
        check_choice("measure", measure, names)
        title = "Ridge regression from a block's input to the final stream"
        ax = plotting.axes(ax, "block", names[measure], title, subject=self._subject(), whole_x=True)
        plotting.curve_from_zero(ax, self.table["layer"], self.table[measure], label, **style)
        if measure == "effective_rank" and self.d_model:
            plotting.reference_line(ax, self.d_model, "d_model")
        return ax

    def _answer(self) -> str:
        ends = self.table.iloc[sorted({0, len(self.table) - 1})].to_records()
        return "; ".join(f"from block {r.layer}, rank {r.effective_rank:.0f} at R² {r.r2:.2f}" for r in ends)

    def _plots(self) -> Iterator[Axes]:
        yield self.plot()
        yield self.plot(measure="r2")


def layer_maps(
    model: Any,
    prompts: Prompts,
    *,
    start: int = 0,
    stop: int | None = None,
    ridge: float = 1e-3,
    max_tokens: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> LayerMaps:
    """Fit the final stream from each block's input by ridge regression, and measure the rank of each map.

    It is a check on the Jacobians' bottleneck that takes no derivative. Every token but each prompt's first is used,
    and only running moments are kept. The maps are fitted on three quarters of the prompts. They are scored on the
    others' tokens, less any whose whole context was also fitted on. Noise in the fit adds rank, so compare maps
    only at one sample size and ridge.

    Args:
        model: a TransformerBridge or HookedTransformer. It is measured as it is hooked now.
        prompts: the text. Its fitted part must have more tokens than the stream has dimensions, and ten times as
            many is better.
        start, stop: the blocks whose inputs to fit from. By default, all. The target is always the final stream.
        ridge: the penalty, as a share of the input's mean variance.
        max_tokens: keep only this many tokens of each prompt.
        seed: fixes which prompts are held out.
        progress: show a progress bar.

    Returns:
        A `LayerMaps`, with the columns `layer`, `effective_rank` and `r2`.

    Example:
        >>> ax = tj.layer_maps(model, prompts).plot(label="trained")
        >>> tj.layer_maps(tj.untrained_twin(model), prompts).plot(ax, label="untrained")
    """
    host = Host(model)
    layers, width = host.layer_range(start, stop), host.d_model
    ridge = check_between("ridge", ridge, 0, math.inf)
    tokens = read_prompts(host, prompts, max_tokens=max_tokens)
    is_fitted, first_used = _split(tokens, width, seeded(seed))
    check_fits(
        f"fitting {len(layers)} maps in {width:,} dimensions",
        8 * (4 * len(layers) + 24) * width**2,
        "Fit fewer blocks at a time, with start= and stop=.",
    )

    sites = [resid_site(layer, host.n_layers) for layer in (*layers, host.n_layers)]
    fitted, held_out = PairedMoments(len(layers), width), PairedMoments(len(layers), width)
    with host.measuring():
        for rows, real, activations in read_activations(host, tokens, sites, progress):
            used = real & (torch.arange(real.shape[1], device=CPU) >= first_used[rows, None])
            for moments, wanted in ((fitted, used & is_fitted[rows, None]), (held_out, used & ~is_fitted[rows, None])):
                target = activations[sites[-1]][wanted].to(host.device)
                moments.add((activations[site][wanted] for site in sites[:-1]), target)

    found = [
        (layer, *_measure(fitted.joint(i).to(host.device), held_out.joint(i).to(host.device), ridge))
        for i, layer in enumerate(layers)
    ]
    table = pd.DataFrame(found, columns=["layer", "effective_rank", "r2"])
    return LayerMaps(table, host.provenance(len(tokens), ridge=ridge, seed=int(seed)), width)


def _measure(fitted: Moments, held_out: Moments, ridge: float) -> tuple[float, float]:
    ((weight, bias),) = ridge_fits(fitted, len(fitted.mean) // 2, [ridge])
    errors, variation = squared_errors(held_out, (weight, bias))
    if not variation.any():
        raise ValueError("the final stream is the same at every held-out token, so R² is undefined. Check the hooks.")
    return gram_spectrum(weight.T @ weight).effective_rank(), float(1 - errors.sum() / variation.sum())


def _split(prompts: Sequence[Tokens], width: int, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """For each prompt, whether it is fitted on, and the first of its positions to use. Copies stay together."""
    distinct = sorted(set(prompts))
    order = torch.randperm(len(distinct), generator=generator, device=CPU).tolist()
    held_out = {distinct[index] for index in order[: math.ceil(HELD_OUT * len(distinct))]}
    fitted = [prompt for prompt in distinct if prompt not in held_out]
    # A token's activations depend only on its context, so a shared opening would be scored on what was fitted.
    firsts = {}
    for prompt in held_out:
        place = bisect.bisect(fitted, prompt)
        firsts[prompt] = max([1, *(_shared(prompt, other) for other in fitted[max(0, place - 1) : place + 1])])
    n_fitted = sum(len(prompt) - max(1, _shared(prompt, before)) for before, prompt in zip([(), *fitted], fitted))
    n_scored = sum(len(prompt) - first for prompt, first in firsts.items())
    if n_fitted <= width or n_scored < 2:
        raise ValueError(
            f"a map in {width:,} dimensions needs more than {width:,} tokens to fit on and two to score, each in its "
            f"own context, but these prompts give {n_fitted:,} and {n_scored:,}. Pass more or longer prompts."
        )
    is_fitted = torch.tensor([p not in held_out for p in prompts], device=CPU)
    return is_fitted, torch.tensor([firsts.get(p, 1) for p in prompts], device=CPU)


def _shared(a: Tokens, b: Tokens) -> int:
    """How many tokens two prompts have in common at the start."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b)))
