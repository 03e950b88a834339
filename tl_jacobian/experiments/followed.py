"""The result of `follow`, and its layer x token map."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from tl_jacobian.core import interactive, plotting
from tl_jacobian.core.checks import check_choice, check_int
from tl_jacobian.core.result import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from plotly.graph_objects import Figure

MEAN = -1  # In place of a prompt's number.
_NAMES = {"gain": "gain", "cosine": "cosine with the direction"}
_UNREACHED = "#cccccc"  # White is a cosine of zero.


@dataclass(frozen=True, eq=False, repr=False)
class FollowedDirection(Table, tag="FollowedDirection"):
    """A row for each `prompt`, `layer` and `position`, about the change in that block's output at that `token`.

    `gain` is the change's norm over the direction's. `cosine` is with the direction, and is NaN where nothing changes
    or the direction does not have the stream's width. `top_tokens()` reads `logit_changes`.
    """

    logit_changes: pd.DataFrame

    _reading = (
        "Each cell is the first-order change in one block's output at one token, over the size of the edit. The "
        "stream itself grows with depth, so a gain above 1 need not be a larger share of it. Grey cells do not change."
    )

    def final_gains(self) -> pd.Series:
        """For each prompt, the gain at its last token after the last block."""
        return self.table.groupby("prompt")["gain"].last()

    def top_tokens(self, prompt: int | None = None) -> pd.DataFrame:
        """The tokens whose centred logits, at the last position, rise and fall most for each unit of strength.

        It is for one `prompt`, or by default for the mean change over all. Each `place` has the token that the edit
        `promotes` and its `promotion`, and the one that it `suppresses` and its `suppression`. The table is empty if
        those logits do not move.
        """
        number = MEAN if prompt is None else self._number(prompt)
        rows = self.logit_changes[self.logit_changes["prompt"] == number]
        return rows.drop(columns="prompt").reset_index(drop=True)

    def plot(
        self,
        ax: Axes | None = None,
        *,
        prompt: int = 0,
        value: Literal["gain", "cosine"] = "gain",
        label: str = "",
        **style: Any,
    ) -> Axes:
        """Draw a layer x token map, and return its axes. Tokens that the edit does not reach are grey.

        Args:
            ax: where to draw. By default, a new figure.
            prompt: which prompt, by its number.
            value: the column that gives the colour.
            label: a name for this result, which goes before the title.
            style: keywords for `imshow`. Give two maps the same `vmin` and `vmax` to compare them.
        """
        check_choice("value", value, _NAMES)
        grid = self._map(prompt)
        n_tokens, layers = len(grid.tokens), grid.layers
        if ax is None:
            ax = plotting.panels(1, 1, (min(16, max(6, 2.5 + 0.25 * n_tokens)), 4.6))[1][0]
        plotting.axes(ax, "token", "after block", plotting.labelled(label, grid.title), subject=self._subject())
        colours: dict[str, Any] = {"cmap": plotting.DIVERGING, "vmin": -1, "vmax": 1}
        if value == "gain":
            colours = {"cmap": plotting.SEQUENTIAL} | ({"norm": "log"} if grid.is_wide else {"vmin": 0})
        extent = (-0.5, n_tokens - 0.5, layers[0] - 0.5, layers[-1] + 0.5)
        ax.set_facecolor(_UNREACHED)
        image = plotting.show_grid(ax, getattr(grid, value), style, origin="lower", extent=extent, **colours)
        ax.set_xticks(grid.ticks, [plotting.literal(grid.tokens[tick]) for tick in grid.ticks], rotation=90, fontsize=8)
        ax.set_yticks(layers[:: 1 + len(layers) // 20])
        plotting.colour_bar(ax, image, _NAMES[value])
        if image.colorbar and (bar := image.colorbar.ax).get_yscale() == "log":
            plotting.log_scale(bar, "y")
        return ax

    def explore(self, prompt: int = 0) -> Figure:
        """The layer x token map of one `prompt`, as a plotly figure.

        Hover over a cell for its token, gain and cosine. Two buttons choose which of those gives the colour.
        `write_html(path)` saves a page that needs no network.
        """
        from plotly import graph_objects

        grid = self._map(prompt)
        tokens = [interactive.literal(token) for token in grid.tokens]
        cells = {"y": grid.layers, "text": grid.descriptions(), "hoverinfo": "text"}
        gain: dict[str, Any] = {"z": grid.gain, "zmin": 0, "zmax": np.nanmax(grid.gain, initial=0)}
        if grid.is_wide:  # plotly has no logarithmic colour scale.
            z = np.log10(grid.gain)
            powers = range(math.floor(np.nanmin(z)), math.ceil(np.nanmax(z)) + 1)
            levels = [digit * 10.0**power for power in powers for digit in ((1, 3) if len(powers) < 7 else (1,))]
            gain = {"z": z, "colorbar": {"tickvals": np.log10(levels), "ticktext": [f"{x:g}" for x in levels]}}
        cosine = {"z": grid.cosine, "zmin": -1, "zmax": 1, "visible": False}
        figure = graph_objects.Figure()
        for name, scale, colours in (("gain", plotting.SEQUENTIAL, gain), ("cosine", plotting.DIVERGING, cosine)):
            figure.add_heatmap(name=name, colorscale=scale, colorbar_title_text=name, **cells, **colours)
        buttons = [{"label": name, "args": [{"visible": [name == other for other in _NAMES]}]} for name in _NAMES]
        menu = {"type": "buttons", "direction": "right", "x": 0, "xanchor": "left", "y": 1.02, "yanchor": "bottom"}
        # The axis counts positions, since plotly would merge the columns of a repeated token.
        figure.update_xaxes(title="token", tickvals=grid.ticks, ticktext=[tokens[i] for i in grid.ticks], tickangle=-90)
        figure.update_yaxes(title="after block", tickvals=grid.layers[:: 1 + len(grid.layers) // 20])
        figure.update_layout(updatemenus=[menu | {"buttons": buttons}], plot_bgcolor=_UNREACHED, margin_t=120)
        return interactive.styled(figure, grid.title, self._subject())

    def _map(self, prompt: int) -> _Map:
        number = self._number(prompt)
        rows = self.table[self.table["prompt"] == number]
        gain, cosine = (rows.pivot(index="layer", columns="position", values=name) for name in _NAMES)
        return _Map(
            f"Steering at {self.provenance.options['at']}, to first order: prompt {number}",
            rows.groupby("position")["token"].first().tolist(),
            gain.index.tolist(),
            gain.where(gain > 0).to_numpy(),
            cosine.to_numpy(),
        )

    def _number(self, prompt: int) -> int:
        count = self.provenance.n_prompts
        return check_int("prompt", prompt, -count, count - 1) % count

    def _answer(self) -> str:
        gains, top = self.final_gains(), self.top_tokens()
        spread = f" (median; {gains.min():.3g} to {gains.max():.3g})" * (len(gains) > 1)
        logits = "does not move the last logits"
        if len(top):
            logits = f"most promotes {top['promotes'][0]!r} and suppresses {top['suppresses'][0]!r}"
        return (
            f"from {self.provenance.options['at']}, gain {gains.median():.3g}{spread} at the last token after block "
            f"{self.table['layer'].max()}; {logits}"
        )

    def _preview(self) -> pd.DataFrame | None:
        return top if len(top := self.top_tokens()) else None

    def _plots(self) -> Iterator[Axes]:
        return iter(())  # `explore` shows both maps.


@dataclass(frozen=True)
class _Map:
    """One prompt's `gain` and `cosine`, each `[layer, position]`, with NaN where the edit does not reach."""

    title: str
    tokens: list[str]
    layers: list[int]
    gain: np.ndarray
    cosine: np.ndarray

    @property
    def is_wide(self) -> bool:
        """Whether the gains span so much that a linear scale would show only the edited token."""
        return bool(np.nanmax(self.gain, initial=0) > 30 * np.nanmin(self.gain, initial=np.inf))

    @property
    def ticks(self) -> list[int]:
        """As many positions as there is room to name. The last is always among them."""
        return list(range(len(self.tokens) - 1, -1, -(1 + len(self.tokens) // 80)))[::-1]

    def descriptions(self) -> list[list[str]]:
        """What hovering shows for each cell."""
        names = [f"“{interactive.literal(token)}”, position {place}" for place, token in enumerate(self.tokens)]

        def numbers(gain: float, cosine: float) -> str:
            if np.isnan(gain):
                return "no change"
            return f"gain {gain:.3g}" + ("" if np.isnan(cosine) else f", cosine {cosine:.2f}")

        return [
            [f"{name}<br>after block {layer}<br>{numbers(*cell)}" for name, *cell in zip(names, gains, cosines)]
            for layer, gains, cosines in zip(self.layers, self.gain, self.cosine)
        ]
