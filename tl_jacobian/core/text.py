"""Prompts files: UTF-8 text with one prompt a line."""

from __future__ import annotations

import json
import re
import unicodedata
from pathlib import Path

from tl_jacobian.core.storage import PathLike

_FORMAT = "Save it as plain UTF-8 text, with one prompt a line."
_STRUCTURED = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xlsx", ".docx", ".rtf", ".parquet")
_HEADER = re.compile(r'"?\w*"?([,;\t]"?\w+"?)+|"?(prompt|text)s?"?', re.IGNORECASE)


def read_prompts_file(path: PathLike) -> list[str]:
    """The file's lines, without blank ones or surrounding spaces. Other formats are refused by name."""
    source = Path(path).expanduser()
    if source.suffix.lower() in _STRUCTURED:
        raise ValueError(f"{source} is a {source.suffix[1:].upper()} file. {_FORMAT}")
    try:
        text = unicodedata.normalize("NFC", source.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"{source} is not UTF-8; it may be UTF-16 or a Windows code page. {_FORMAT}") from error
    if "\0" in text:
        raise ValueError(f"{source} has NUL bytes, so it is UTF-16 or binary. {_FORMAT}")
    # Joined files have a BOM on inner lines too.
    prompts = [prompt for line in text.split("\n") if (prompt := line.lstrip("\ufeff").strip())]
    if not prompts:
        raise ValueError(f"{source} has no prompts: it is empty, or all its lines are blank.")
    if _is_json(text) or all(map(_is_json, prompts)):
        raise ValueError(f"{source} holds JSON. {_FORMAT}")
    if len(prompts) > 1 and _HEADER.fullmatch(prompts[0]):
        raise ValueError(f"{source} starts with what looks like a CSV header, {prompts[0]!r}. {_FORMAT}")
    return prompts


def sample_passages() -> list[str]:
    """64 short, varied, model-written passages. They suit a first look; use your own text for results."""
    return read_prompts_file(Path(__file__).with_name("passages.txt"))


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), list | dict)
    except json.JSONDecodeError:
        return False
