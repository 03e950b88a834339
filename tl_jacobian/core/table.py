"""The base of results that are a table and a figure."""

from __future__ import annotations

from dataclasses import dataclass

import pandas as pd

from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.storage import Savable


@dataclass(frozen=True, eq=False, repr=False)
class Table(Savable, tag="Table"):
    table: pd.DataFrame
    provenance: Provenance

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.provenance.model}, {len(self.table)} rows)"
