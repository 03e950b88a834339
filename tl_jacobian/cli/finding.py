"""What a command concludes from its results and their controls."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pandas as pd

from tl_jacobian.core.display import Shown
from tl_jacobian.core.provenance import Provenance

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LINE_WIDTH = 110


@dataclass(eq=False, repr=False)
class Finding(Shown):
    """The same words and table go to the terminal and to the report, which also gets the `figures`."""

    subject: str
    answer: str
    table: pd.DataFrame
    reading: str
    provenance: Provenance
    figures: list[Axes] = field(default_factory=list)

    def text(self, float_format: str) -> str:
        table = self.table.to_string(index=False, float_format=float_format, na_rep="")
        subject, answer, reading = (
            textwrap.fill(words, LINE_WIDTH, break_on_hyphens=False, break_long_words=False)
            for words in (self.subject, self.answer, self.reading)
        )
        return "\n\n".join([subject, answer, table, reading])

    @property
    def _reading(self) -> str:  # type: ignore[override]
        return self.reading

    def _answer(self) -> str:
        return self.answer

    def _subject(self) -> str:
        return self.subject

    def _preview(self) -> pd.DataFrame:
        return self.table

    def _plots(self) -> Iterator[Axes]:
        return iter(self.figures)
