"""The one figure style. matplotlib is imported on first use, and its global settings are left alone."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The Okabe-Ito palette, which stays distinct under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442")
GREY = "#777777"
SEQUENTIAL = "viridis"
DIVERGING = "RdBu_r"
REFERENCE_LINE: dict[str, Any] = {"color": GREY, "linestyle": ":", "linewidth": 1.2}


def panels(rows: int, columns: int, size: tuple[float, float] = (3.6, 2.9)) -> tuple[Figure, list[Axes]]:
    """A new figure with a grid of axes, each of about `size` inches."""
    from matplotlib import pyplot

    figure, grid = pyplot.subplots(
        rows, columns, figsize=(size[0] * columns, size[1] * rows), layout="constrained", squeeze=False
    )
    return figure, list(grid.flat)


def axes(ax: Axes | None, x: str, y: str, title: str = "", *, whole_x: bool = False) -> Axes:
    """Label and style `ax`, or the axes of a new figure. `whole_x` keeps the x ticks on integers."""
    if ax is None:
        ax = panels(1, 1, (6.8, 4.4))[1][0]
    if not ax.has_data():
        ax.set_prop_cycle(color=COLOURS * 3, linestyle=[s for s in ("-", "--", "-.") for _ in COLOURS])
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_xlabel(literal(x))
    ax.set_ylabel(literal(y))
    ax.set_title(literal(title), fontsize=10)
    if whole_x and ax.get_xscale() == "linear":
        ax.locator_params(axis="x", integer=True)
    return ax


def literal(text: str) -> str:
    """Text that matplotlib will draw as written: no mathematics, and escapes for what its fonts cannot show."""
    from matplotlib import font_manager, rcParams

    families = (font_manager.FontProperties(family=[family]) for family in rcParams["font.family"])
    fonts = [font_manager.get_font(font_manager.findfont(family)) for family in families]
    visible = "".join(
        c if c.isprintable() and any(font.get_char_index(ord(c)) for font in fonts) else ascii(c)[1:-1] for c in text
    )
    return visible.replace("$", r"\$")


def legend_label(text: str) -> str:
    """`literal`, for a legend: matplotlib hides entries that start with an underscore."""
    return (" " if text.startswith("_") else "") + literal(text)


def legend(ax: Axes, **options: Any) -> None:
    ax.legend(frameon=False, fontsize=8, **options)


def colour_bar(ax: Axes, image: Any, label: str) -> None:
    ax.figure.colorbar(image, ax=ax, label=label)


def colour_wheel() -> Any:
    """A colour map for angles."""
    from matplotlib import colors

    return colors.LinearSegmentedColormap.from_list("wheel", [COLOURS[index] for index in (0, 4, 3, 0)])


def depth_colours(ax: Axes, layers: range, label: str) -> list[Any]:
    """A colour for each layer, explained by a bar beside `ax`."""
    from matplotlib import cm, colors, ticker

    scale = cm.ScalarMappable(colors.Normalize(layers[0] - 0.5, layers[-1] + 0.5), SEQUENTIAL)
    ax.figure.colorbar(scale, ax=ax, label=label, ticks=ticker.MaxNLocator(integer=True))
    return [scale.cmap((layer - layers[0] + 0.5) / len(layers)) for layer in layers]


def curve_from_zero(ax: Axes, x: pd.Series | pd.Index, y: pd.Series, label: str) -> Axes:
    """Add a line, with a legend if it has a label, and keep zero in view."""
    ax.plot(x, y, marker="o", label=legend_label(label))
    ax.update_datalim([(min(x), 0)])
    ax.autoscale_view()
    if label:
        legend(ax)
    return ax
