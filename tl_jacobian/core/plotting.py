"""The one figure style. matplotlib is imported on first use, and its global settings are left alone."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage
    from numpy.typing import ArrayLike

# The Okabe-Ito palette, which stays distinct under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442")
GREY = "#777777"
SUBJECT = "subject"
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


def axes(ax: Axes | None, x: str, y: str, title: str = "", *, subject: str = "", whole_x: bool = False) -> Axes:
    """Label and style `ax`, or the axes of a new figure.

    `subject` names the model and the sample under the title, beside those of results that are already drawn there.
    `whole_x` keeps the x ticks on integers.
    """
    if ax is None:
        ax = panels(1, 1, (6.8, 4.4))[1][0]
    if not ax.has_data():
        ax.set_prop_cycle(color=COLOURS * 3, linestyle=[s for s in ("-", "--", "-.") for _ in COLOURS])
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_xlabel(literal(x))
    ax.set_ylabel(literal(y))
    ax.set_title(literal(title), fontsize=10, pad=6 + 10 * _name_subject(ax, subject))
    if whole_x and ax.get_xscale() == "linear":
        ax.locator_params(axis="x", integer=True)
    return ax


def _name_subject(ax: Axes, subject: str) -> int:
    """Add a line above the axes, unless it is there. Returns the number of such lines."""
    note = next((text for text in ax.texts if text.get_gid() == SUBJECT), None)
    lines = note.get_text().splitlines() if note else []
    if subject and literal(subject) not in lines:
        lines.append(literal(subject))
        note = note or ax.annotate("", (0.5, 1), (0, 4), "axes fraction", "offset points", gid=SUBJECT)
        note.set(text="\n".join(lines), ha="center", va="bottom", fontsize=8, color=GREY)
    return len(lines)


def log_scale(ax: Axes, which: Literal["x", "y"]) -> None:
    """Put an axis on a log scale whose ticks read 1, 2, 5, 10 and not as powers of ten."""
    from matplotlib import ticker

    (ax.set_xscale if which == "x" else ax.set_yscale)("log")
    axis = ax.xaxis if which == "x" else ax.yaxis

    def minor(value: float, _: int) -> str:
        low, high = sorted(axis.get_view_interval())
        named = high / low < 4 or (high / low < 300 and f"{value:.0e}"[0] in "25")
        return _plain(value) if named else ""

    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: _plain(value)))
    axis.set_minor_formatter(ticker.FuncFormatter(minor))


def _plain(value: float) -> str:
    return f"{value:,.10g}" if 1e-4 <= value <= 1e6 else f"{value:.2g}"


def reference_line(ax: Axes, y: float, name: str) -> None:
    """A dotted level such as d_model or chance, named at its right end. Results that share `ax` draw it once."""
    if not any(line.get_gid() == f"{name} {y}" for line in ax.lines):
        ax.axhline(y, gid=f"{name} {y}", **REFERENCE_LINE)
        note = ax.annotate(literal(name), (1, y), (0, 2), ax.get_yaxis_transform(), "offset points")
        note.set(ha="right", va="bottom", fontsize=8, color=GREY)


def line_style(style: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """The user's matplotlib keywords over our `defaults`, with aliases such as `lw` and `c` resolved."""
    from matplotlib import cbook, lines

    return cbook.normalize_kwargs(defaults, lines.Line2D) | cbook.normalize_kwargs(style, lines.Line2D)


def show_grid(ax: Axes, values: ArrayLike, style: dict[str, Any], **defaults: Any) -> AxesImage:
    """`imshow`, with the user's keywords over our `defaults`. matplotlib refuses limits beside a norm."""
    rivals = ("vmin", "vmax") if "norm" in style else ("norm",) if {"vmin", "vmax"} & style.keys() else ()
    options: dict[str, Any] = {"aspect": "auto", **{k: v for k, v in defaults.items() if k not in rivals}, **style}
    return ax.imshow(values, **options)


def labelled(label: str, text: str) -> str:
    """A title or a legend's entry, after the user's label if there is one."""
    return f"{label}: {text}" if label else text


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
    ax.legend(edgecolor="none", framealpha=0.85, fontsize=8, **options)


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


def curve_from_zero(ax: Axes, x: pd.Series | pd.Index, y: pd.Series, label: str, **style: Any) -> Axes:
    """Add a line, with a legend if it has a label, and keep zero in view."""
    ax.plot(x, y, label=legend_label(label), **line_style(style, marker="o"))
    ax.update_datalim([(min(x), 0)])
    ax.autoscale_view()
    if label:
        legend(ax)
    return ax
