"""How a result shows itself: as a line of text, in a notebook, and in a report."""

from __future__ import annotations

import html
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, ClassVar

import numpy as np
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
        subject = f" ({escaped(self._subject())})" if self._subject() else ""
        parts = [f"<p><b>{type(self).__name__}</b>{subject}<br>{escaped(self._answer())}</p>"]
        if (table := self._preview()) is not None:
            parts.append(table_html(table, PREVIEW_ROWS))
        if provenance := self._provenance():
            parts.append(provenance_html(provenance))
        return f'<div class="{NO_MATHEMATICS}">{"".join(parts)}</div>'


def visible(text: str) -> str:
    """`text`, with Python's escapes for line breaks and other characters that would not show."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def escaped(text: str) -> str:
    """HTML that shows `text` as written."""
    return html.escape(visible(text))


def flat(table: pd.DataFrame) -> pd.DataFrame:
    """The table with its index as columns, unless that only numbers the rows."""
    numbers_rows = not any(table.index.names) and pd.api.types.is_integer_dtype(table.index)
    if numbers_rows:
        return table
    return table.rename_axis([name or "" for name in table.index.names]).reset_index(allow_duplicates=True)


def table_html(table: pd.DataFrame, max_rows: int | None) -> str:
    """A table whose text stays text. Rows beyond `max_rows` are left out of its middle.

    pandas' own `to_html` would strip the spaces that tell " the" from "the".
    """
    table = flat(table)
    sides = ["right" if pd.api.types.is_numeric_dtype(dtype) else "left" for dtype in table.dtypes]

    def row(tag: str, values: Iterable[object]) -> str:
        cells = (
            f'<{tag} style="text-align:{side};white-space:pre-wrap">{escaped(_cell(value))}</{tag}>'
            for side, value in zip(sides, values)
        )
        return f"<tr>{''.join(cells)}</tr>"

    def rows(part: pd.DataFrame) -> str:
        return "".join(row("td", values) for values in part.itertuples(index=False))

    if max_rows is None or len(table) <= max_rows + 1:
        body = rows(table)
    else:
        gap = f'<td colspan="{len(sides)}" style="text-align:center">… {len(table) - max_rows:,} more rows …</td>'
        body = f"{rows(table.head(max_rows - max_rows // 2))}<tr>{gap}</tr>{rows(table.tail(max_rows // 2))}"
    return f"<table><thead>{row('th', table.columns)}</thead><tbody>{body}</tbody></table>"


def _cell(value: object) -> str:
    if value is None or value is pd.NA:
        return ""
    if not isinstance(value, float | np.floating):
        return str(value)
    number = float(value)
    return "" if np.isnan(number) else f"{number:.0f}" if 1e3 <= abs(number) < 1e9 else f"{number:.4g}"


def provenance_html(provenance: Provenance) -> str:
    rows = (
        f'<tr><th style="text-align:left">{escaped(name)}</th><td style="text-align:left">{escaped(fact)}</td></tr>'
        for name, fact in provenance.facts().items()
    )
    return f"<details><summary>Provenance</summary><table>{''.join(rows)}</table></details>"


def count(n: int, one: str, many: str = "") -> str:
    """As in "1 prompt" and "2,048 prompts"."""
    return f"{n:,} {one if n == 1 else many or one + 's'}"
