"""One HTML page of results."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, ValuesView
from pathlib import Path
from typing import Any

from tl_jacobian.core.display import NO_MATHEMATICS, Shown, escaped, provenance_html, table_html
from tl_jacobian.core.files import replacing
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.core.storage import PathLike, Savable
from tl_jacobian.reporting import figures

TABLE_ROWS = 500
NO_FINDING = "It is kept for later work, and holds no finding of its own."


def report(
    results: Shown | Iterable[Shown] | Mapping[Any, Shown],
    path: PathLike,
    *,
    title: str = "tl-jacobian report",
    progress: bool = True,
) -> None:
    """Write results as one HTML page, which opens in a browser with no network and no other file.

    Each result gets a section with its answer, a sentence on how to read it, its figures, its table and its
    provenance. Spectra that a result has not yet computed are computed now.

    Args:
        results: one result, a list of them, or a mapping from each section's heading to its result.
        path: the .html file to write. An earlier one is replaced only once the new page is whole.
        title: the page's heading.
        progress: show a progress bar.

    Example:
        >>> stack = tj.layer_jacobians(model, prompts)
        >>> tj.report({"The whole product": stack.cumulative()}, "report.html")
    """
    sections, target = _sections(results), Path(path).expanduser()
    # So a slip cannot put a page in the place of a saved result.
    if target.suffix.lower() not in (".html", ".htm") or target.is_dir():
        raise ValueError(f"path must be an .html file, such as report.html, but got {str(path)!r}.")
    with replacing(target) as draft, progress_bar(len(sections), "Report", "result", progress) as bar:
        bodies = []
        for number, (heading, result) in enumerate(sections, 1):
            bodies.append(_section(number, heading, result))
            bar.update()
        interactive = any(hasattr(result, "explore") for _, result in sections)
        page = _page(str(title), [heading for heading, _ in sections], bodies, interactive)
        draft.write_text(page, encoding="utf-8")


class _Stored(Shown):
    """What `load` can return that is not a measurement, such as a checkpoint."""

    def __init__(self, stored: Savable) -> None:
        self.stored = stored

    def _answer(self) -> str:
        return repr(self.stored)

    def _provenance(self) -> Provenance | None:
        return getattr(self.stored, "provenance", None)


def _sections(results: Any) -> list[tuple[str, Shown]]:
    """Each section's heading and result."""
    if isinstance(results, Mapping):
        named = [(str(heading), result) for heading, result in results.items()]
    else:
        several = isinstance(results, Sequence | Iterator | ValuesView)
        named = [(type(result).__name__, result) for result in (results if several else [results])]
    if not named:
        raise ValueError("results is empty. Pass at least one.")
    for _, result in named:
        if not isinstance(result, Shown | Savable):
            raise TypeError(
                f"a report is made of results, such as a JacobianStack, but got {type(result).__name__}. "
                "Pass what an analysis or load() returned."
            )
    return [(heading, result if isinstance(result, Shown) else _Stored(result)) for heading, result in named]


def _section(number: int, heading: str, result: Shown) -> str:
    result._prepare()
    answer = result._answer()
    parts = [f"<h2>{escaped(heading)}</h2>"]
    if subject := result._subject():
        parts.append(f'<p class="subject">{escaped(subject)}</p>')
    parts.append(f'<p class="answer">{escaped(answer)}</p>')
    parts.append(f'<p class="reading"><strong>How to read it.</strong> {escaped(result._reading or NO_FINDING)}</p>')
    if explorer := figures.explorer(result):
        parts.append(f'<div class="explorer">{explorer}</div>')
    if pictures := figures.pictures(result):
        parts.append(f'<div class="pictures">{"".join(pictures)}</div>')
    table = result._preview()
    if table is None and hasattr(result, "to_frame"):
        table = result.to_frame()
    if table is not None:
        parts.append(f'<div class="table" tabindex="0">{table_html(table, TABLE_ROWS)}</div>')
    if provenance := result._provenance():
        parts.append(provenance_html(provenance))
    return f'<section id="result-{number}">{"".join(parts)}</section>'


def _page(title: str, headings: list[str], sections: list[str], interactive: bool) -> str:
    links = "".join(f'<a href="#result-{n}">{escaped(heading)}</a>' for n, heading in enumerate(headings, 1))
    lines = [
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<link rel="icon" href="data:,">',  # Or a browser would ask the server for one.
        f"<title>{escaped(title)}</title>",
        f"<style>{Path(__file__).with_name('page.css').read_text('utf-8')}</style>",
        figures.plotly_script() if interactive else "",
        f'</head><body class="{NO_MATHEMATICS}">',
        f"<header><h1>{escaped(title)}</h1>{f'<nav>{links}</nav>' if len(headings) > 1 else ''}</header>",
        "<main>",
        *sections,
        "</main></body></html>\n",
    ]
    return "\n".join(lines)
