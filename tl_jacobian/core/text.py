"""Prompts files: plain text, JSON, JSON Lines, CSV and TSV, in UTF-8. See docs/file-format.md."""

from __future__ import annotations

import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tl_jacobian.core.storage import PathLike

Fields = dict[str, list[Any]]  # Each field's value in every record. A bare list is the field "".

_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".docx", ".rtf", ".pdf", ".parquet", ".arrow", ".pkl", ".gz", ".zip")
_ABSENT = object()


def read_prompts_file(path: PathLike, field: str | None = None) -> list[str]:
    """Read the prompts in a UTF-8 file. Its suffix gives the format.

    Args:
        path: a `.json` file holds a list of strings or of records, or an object with such a list in it. A `.jsonl`
            file has a string or a record on each line. A `.csv` or `.tsv` file starts with a header. In these, text
            stays exactly as written. Any other file has one prompt a line, without the spaces around it.
        field: the key or column that holds the prompts, where several hold text. Dots reach into nested records,
            as in "rewrite.prompt".

    Returns:
        The prompts in the file's order, without blank ones.

    Example:
        >>> import pandas as pd
        >>> pd.DataFrame({"Question": ["Why?", "How?"], "Answer": ["No", "So"]}).to_csv("questions.csv")
        >>> prompts = tj.read_prompts_file("questions.csv", field="Question")
    """
    location = Path(path).expanduser()
    try:
        prompts = [prompt for prompt in _read(location, field) if prompt.strip()]
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{location} is not UTF-8; it may be UTF-16 or a Windows code page. Save it as UTF-8."
        ) from error
    except ValueError as error:
        raise ValueError(f"{location}: {error}") from error
    if not prompts:
        raise ValueError(f"{location} has no prompts: it is empty, or all its entries are blank.")
    return prompts


def sample_passages() -> list[str]:
    """64 short, varied, model-written passages. They suit a first look; use your own text for results."""
    return read_prompts_file(Path(__file__).with_name("passages.txt"))


def _read(location: Path, field: str | None) -> list[str]:
    suffix = location.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise ValueError(f"{suffix[1:].upper()} files are not read. Save it as text, CSV, TSV, JSON or JSON Lines.")
    text = location.read_bytes().decode("utf-8-sig")
    if "\0" in text:
        raise ValueError("it has NUL bytes, so it is UTF-16 or binary. Save it as UTF-8.")
    if suffix in _READERS:
        return _choose(_READERS[suffix](text, field), field) if text.strip() else []
    if field is not None:
        raise ValueError(f"plain text has no fields. Leave out the field, or use a suffix from {', '.join(_READERS)}.")
    return [line.strip() for line in _lines(unicodedata.normalize("NFC", text))]


def _lines(text: str) -> list[str]:
    # Joined files have a BOM on inner lines too.
    return [line.lstrip("\ufeff") for line in io.StringIO(text, newline=None)]


def _json(text: str, field: str | None) -> Fields:
    try:
        return _lists_in(json.loads(text), "")
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error}). If it has a record on each line, name it .jsonl.") from error


def _json_lines(text: str, field: str | None) -> Fields:
    records = []
    for number, line in enumerate(_lines(text), 1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not valid JSON ({error.msg}). Put one record on each line.") from error
    return _lists_in(records, "")


def _lists_in(value: Any, name: str) -> Fields:
    """The fields of every list in a JSON value, by their dotted paths."""
    if isinstance(value, dict):
        return {k: v for key, item in value.items() for k, v in _lists_in(item, _dotted(name, key)).items()}
    if not isinstance(value, list):
        return {}
    records = [_flatten(item, name) for item in value if item is not None and item != ""]
    names = dict.fromkeys(key for record in records for key in record)
    return {key: [record.get(key, _ABSENT) for record in records] for key in names}


def _flatten(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {name: value}
    return {k: v for key, item in value.items() for k, v in _flatten(item, _dotted(name, key)).items()}


def _dotted(name: str, key: str) -> str:
    return f"{name}.{key}" if name else key


def _table(text: str, field: str | None, delimiter: str) -> Fields:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    advice = f"Start with a header, separate cells with {delimiter!r}, and quote those that hold it or a quote mark."
    limit = csv.field_size_limit(len(text))
    try:
        rows = [(reader.line_num, row) for row in reader if any(map(str.strip, row))]
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} cannot be read ({error}). {advice}") from error
    finally:
        csv.field_size_limit(limit)
    header = [name.strip() for name in rows[0][1]] if rows else []
    for number, row in rows:
        if any(row[len(header) :]):
            raise ValueError(f"line {number} has {len(row)} cells, but the header has {len(header)}. {advice}")
    names = [name for name in header if name]
    if repeated := [name for name in names if names.count(name) > 1 and field in (None, name)]:
        raise ValueError(f"several columns are called {repeated[0]!r}. Rename them.")
    # With one column nothing else would show that the header is missing, or the delimiter wrong.
    if field is None and len(names) == 1 and not re.fullmatch(r"[\w.-]+", names[0]):
        raise ValueError(f"its first row is {names[0]!r:.60}. If that is a column's name, pass it as field=. {advice}")
    return {name: [row[i] if i < len(row) else "" for _, row in rows[1:]] for i, name in enumerate(header) if name}


_READERS: dict[str, Callable[[str, str | None], Fields]] = {
    ".json": _json,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".csv": partial(_table, delimiter=","),
    ".tsv": partial(_table, delimiter="\t"),
}


def _choose(fields: Fields, field: str | None) -> list[str]:
    """The values of `field`, or of the only field that holds text."""
    texts = [name for name, values in fields.items() if any(isinstance(value, str) for value in values)]
    if not texts:
        raise ValueError("it has no prompts. They must be a list of strings, or of records that have a text field.")
    matches = texts
    if field is not None:
        matches = [field] if field in fields else [name for name in texts if name.endswith(f".{field}")]
    if len(matches) > 1:
        raise ValueError(f"several fields hold text: {', '.join(map(repr, matches))}. Choose one with field=.")
    if not matches:
        listed = "It is a list of strings, and needs none" if texts == [""] else f"Choose from {repr(texts)[1:-1]}"
        raise ValueError(f"it has no text field {field!r}. {listed}.")
    (name,) = matches
    for number, value in enumerate(fields[name], 1):
        if value is _ABSENT:
            raise ValueError(f"entry {number} has no {repr(name) if name else 'text'}. Add it, or remove the entry.")
        if value is not None and not isinstance(value, str):
            raise ValueError(f"entry {number} has {value!r:.60} where text should be. Put a string there.")
    return [value for value in fields[name] if value]
