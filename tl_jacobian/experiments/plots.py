"""What the experiments' figures share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tl_jacobian.core import plotting

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from numpy.typing import ArrayLike

_DASHES = (("-", "o"), ("--", "s"), (":", "^"))


class Series:
    """One result's lines: a measure, and then its controls. They share a colour, so that results can share an axis."""

    def __init__(self, ax: Axes, label: str, style: dict[str, Any]) -> None:
        self._ax, self._label, self._style = ax, label, plotting.line_style(style)

    def add(self, kind: int, name: str, x: ArrayLike, y: ArrayLike, error: ArrayLike | None = None, **own: Any) -> None:
        """`kind` chooses the dashes and the marker: 0 for the measure, 1 or 2 for a control. `name` may be empty."""
        dashes, marker = _DASHES[kind]
        look: dict[str, Any] = {"linestyle": dashes, "marker": marker, "markersize": 4.5} | own | self._style
        (line,) = self._ax.plot(x, y, label=self.entry(name), **look)
        self.colour = self._style["color"] = line.get_color()
        if error is not None:
            self._ax.errorbar(x, y, error, fmt="none", linestyle="", color=self.colour, elinewidth=1, capsize=2)

    def entry(self, name: str) -> str:
        return name and plotting.legend_label(plotting.labelled(self._label, name))

    def finish(self) -> Axes:
        """Add the legend, below the axes if it would cover the lines."""
        is_long = len(self._ax.get_legend_handles_labels()[0]) > 5
        below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.16), "ncols": 2}
        plotting.legend(self._ax, **(below if is_long else {}))
        return self._ax
