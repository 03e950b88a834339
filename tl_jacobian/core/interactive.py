"""The one style of interactive figures. plotly is imported on first use."""

from __future__ import annotations

import html
from typing import TYPE_CHECKING

from tl_jacobian.core.display import visible

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


def literal(text: str) -> str:
    """Text that plotly will show as written. It reads tags, `$x$` and `%{x}`, and would hide line breaks."""
    return html.escape(visible(text), quote=False).replace("$", "&#36;").replace("%{", "&#37;{")


def styled(figure: Figure, title: str, subject: str) -> Figure:
    """Give a figure the common look, and a title that names the model and the sample."""
    heading = f"{literal(title)}<br><sup>{literal(subject)}</sup>"
    return figure.update_layout(template="simple_white", title={"text": heading, "x": 0.5}, font={"size": 12})
