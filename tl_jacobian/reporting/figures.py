"""A result's still and interactive figures, as HTML that needs no other file."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tl_jacobian.core.display import Shown, escaped

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DPI = 150
WIDE_INCHES = 8
# Nothing in the tool bar leads off the page.
PLOTLY_CONFIG = {"displaylogo": False, "showSendToCloud": False}


def pictures(result: Shown) -> list[str]:
    """An image for each of the result's matplotlib figures."""
    with unseen_figures():
        return [_image(ax.figure.figure) for ax in result._plots()]


def explorer(result: Shown) -> str:
    """The result's `explore()` figure, which needs `plotly_script` earlier in the page; or "" if it has none."""
    if not hasattr(result, "explore"):
        return ""
    return result.explore().to_html(full_html=False, include_plotlyjs=False, auto_play=False, config=PLOTLY_CONFIG)


def plotly_script() -> str:
    from plotly.offline import get_plotlyjs

    return f"<script>{get_plotlyjs()}</script>"


@contextmanager
def unseen_figures() -> Iterator[None]:
    """Figures that are made in this block open no window, show in no notebook, and are closed at its end."""
    from matplotlib import pyplot

    # This loads the backend. A notebook's turns interactive mode on as it loads, which leaving `ioff` would undo.
    pyplot.draw_if_interactive()
    earlier = set(pyplot.get_fignums())
    with pyplot.ioff():
        try:
            yield
        finally:
            for number in set(pyplot.get_fignums()) - earlier:
                pyplot.close(number)


def _image(figure: Figure) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=DPI)
    first = figure.axes[0]
    description = first.get_title() or f"{first.get_ylabel()} against {first.get_xlabel()}"
    source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    inches = figure.get_figwidth()
    kind = "wide" if inches > WIDE_INCHES else "ordinary"
    return f'<img alt="{escaped(description)}" class="{kind}" style="--width:{inches:g}in" src="{source}">'
