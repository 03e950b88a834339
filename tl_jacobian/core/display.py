"""How a result shows itself: as a line of text, in a notebook, and in a report."""

from __future__ import annotations

import html
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

import pandas as pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from tl_jacobian.core.provenance import Provenance

# A repr may spend this many floating-point operations: about one spectrum at d_model = 1,024.
QUICK_FLOPS = 5e9
PREVIEW_ROWS = 12
# Notebooks would typeset a prompt such as "$x$" as mathematics.
NO_MATHEMATICS = "tex2jax_ignore mathjax_ignore"


class Shown:
    """A result that states its answer. A subclass gives `_answer` and `_reading`, and overrides what else it has."""

    _reading: ClassVar[str] = ""
    """A sentence on how to read the result, for reports."""

    def _answer(self) -> str:
        """The finding, beside its control. It spends at most QUICK_FLOPS, or else names the call that would give it."""
        raise NotImplementedError

    def _subject(self) -> str:
        """The model and the sample, for the repr and for figures."""
        provenance = self._provenance()
        return provenance.subject() if provenance else ""

    def _preview(self) -> pd.DataFrame | None:
        """The table that a notebook shows. Like `_answer`, it starts no long computation."""
        return None

    def _prepare(self) -> None:
        """Do and keep any long computation that `_answer` and `_preview` leave out. A report calls this first."""

    def _plots(self) -> Iterator[Axes]:
        """Draw the figures that a report shows, and yield one axes of each. It omits what `explore` would repeat."""
        if plot := getattr(self, "plot", None):
            yield plot()

    def _provenance(self) -> Provenance | None:
        return getattr(self, "provenance", None)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({': '.join(filter(None, [self._subject(), self._answer()]))})"

    def _repr_html_(self) -> str:
        subject = f" ({html.escape(self._subject())})" if self._subject() else ""
        parts = [f"<p><b>{type(self).__name__}</b>{subject}<br>{html.escape(self._answer())}</p>"]
        if (table := self._preview()) is not None:
            parts.append(table_html(table, PREVIEW_ROWS))
        if provenance := self._provenance():
            parts.append(provenance_html(provenance))
        return f'<div class="{NO_MATHEMATICS}">{"".join(parts)}</div>'


def table_html(table: pd.DataFrame, max_rows: int | None) -> str:
    """A table whose text stays text. Rows beyond `max_rows` are left out of its middle."""
    return table.to_html(
        index=any(table.index.names), max_rows=max_rows, float_format="{:.4g}".format, border=0, escape=True
    )


def provenance_html(provenance: Provenance) -> str:
    rows = (f"<tr><th>{html.escape(k)}</th><td>{html.escape(v)}</td></tr>" for k, v in provenance.facts().items())
    return f"<details><summary>Provenance</summary><table>{''.join(rows)}</table></details>"


def count(n: int, one: str, many: str = "") -> str:
    """As in "1 prompt" and "2,048 prompts"."""
    return f"{n:,} {one if n == 1 else many or one + 's'}"
