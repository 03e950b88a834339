"""A command's results folder, in which earlier work is replaced only on request, and only by finished work."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
import typer

from tl_jacobian.cli.options import check_writable
from tl_jacobian.core.display import Shown
from tl_jacobian.core.files import replacing, sole_use
from tl_jacobian.core.storage import Savable
from tl_jacobian.reporting.figures import DPI, unseen_figures
from tl_jacobian.reporting.page import report
from tl_jacobian.reporting.spreadsheet import write_csv

if TYPE_CHECKING:
    from matplotlib.axes import Axes

REPORT = "report.html"


class Folder:
    """Writes a run's files. Under torchrun only the first process `writes`, and the others stop after `save`."""

    def __init__(self, path: Path, earlier: Sequence[Path], writes: bool) -> None:
        self.path, self._earlier, self._writes = path, earlier, writes

    def save(self, name: str, result: Savable) -> None:
        """Once a run's first result is safe, the earlier run's files go: left in place, they would pass for its own."""
        if not self._writes:
            return
        result.save(self.path / name)
        for path in self._earlier:
            if path.name != name:
                path.unlink(missing_ok=True)
        self._earlier = []

    def table(self, name: str, table: pd.DataFrame) -> None:
        write_csv(table, self.path / name)

    def figure(self, name: str, ax: Axes) -> Axes:
        with replacing(self.path / name) as draft:
            ax.figure.figure.savefig(draft, format="png", dpi=DPI)
        return ax

    def finish(self, title: str, sections: Mapping[str, Shown], progress: bool) -> None:
        report(sections, self.path / REPORT, title=title, progress=progress)
        typer.echo(f"\nWrote the results and figures to {self.path}. Open {REPORT} there to see them.")


@contextmanager
def results_folder(path: Path, names: Sequence[str], overwrite: bool, writes: bool = True) -> Iterator[Folder]:
    """Keep other commands out of the folder until this one ends. `names` are all the files that it can write."""
    path = path.expanduser()
    if not writes:
        yield Folder(path, [], writes)
        return
    check_writable(path, "--out")
    with ExitStack() as held:
        try:
            held.enter_context(sole_use(path))
        except TimeoutError as error:
            raise ValueError(f"another command is writing to {path}. Pass another --out.") from error
        earlier = [path / name for name in (*names, REPORT) if (path / name).exists()]
        if earlier and not overwrite:
            raise ValueError(f"{path} already holds results. Pass another --out, or --overwrite to replace them.")
        held.enter_context(unseen_figures())
        yield Folder(path, earlier, writes)
