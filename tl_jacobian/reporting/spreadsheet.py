"""Tables as CSV files that are safe to open in a spreadsheet."""

from __future__ import annotations

import csv
import re
from pathlib import Path

import pandas as pd

from tl_jacobian.core.display import Shown, flat
from tl_jacobian.core.files import replacing
from tl_jacobian.core.storage import PathLike

# Some spreadsheets trim spaces first. Apostrophes are passed over so that taking one off always restores the text.
FORMULA = re.compile(r"'*\s*[=+\-@]")


def write_csv(table: Shown | pd.DataFrame | pd.Series, path: PathLike) -> None:
    """Write a table as a CSV file in which a spreadsheet reads no token as a formula.

    Text is quoted, and gets an apostrophe in front if it starts with =, +, - or @. Numbers, negative ones too, are
    written in full and unquoted. The index is written unless it only numbers the rows.

    Args:
        table: a result that has `to_frame()`, or any DataFrame or Series.
        path: the file to write. An earlier one is replaced only once the new one is whole.

    Example:
        >>> channel = tj.layer_jacobians(model, prompts).cumulative(2).input_subspace(3)
        >>> tj.write_csv(tj.decode_channel(model, channel), "tokens.csv")
    """
    frame = table.to_frame() if hasattr(table, "to_frame") and not isinstance(table, pd.DataFrame) else table
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"table must be a DataFrame, or a result with to_frame(), but got {type(table).__name__}.")
    frame = flat(frame)
    rows = [tuple(frame.columns), *frame.itertuples(index=False)]
    target = Path(path).expanduser()
    # Without a byte order mark Excel misreads all but ASCII, and with one Python's csv module misnames a column.
    encoding = "utf-8" if all(str(value).isascii() for row in rows for value in row) else "utf-8-sig"
    with replacing(target) as draft, draft.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, row) for row in rows)


def _cell(value: object) -> object:
    if isinstance(value, str):
        return f"'{value}" if FORMULA.match(value) else value
    return "" if pd.isna(value) is True else value
