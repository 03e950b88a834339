"""Long runs over prompts: progress, checkpoints, and sharding over torch.distributed."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.storage import PathLike, Savable, load
from tl_jacobian.core.team import TEAM

# A checkpoint is written once the work since the last one has taken this many times as long as a save.
WORK_PER_SAVE = 20


def progress_bar(total: int, description: str, unit: str, show: bool) -> tqdm:
    """A bar that stays hidden for work that is over within a second."""
    return tqdm(total=total, desc=description, unit=unit, disable=not show, delay=1, leave=False)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint(Savable, tag="Checkpoint"):
    """The sums over a run's first `done` prompts.

    `inputs` is a digest of the prompts. Only format 1 has a `response`, the model's output on one of them.
    """

    sums: dict[str, Tensor]
    done: int
    inputs: str
    provenance: Provenance
    response: Tensor | None = None

    def __repr__(self) -> str:
        return f"Checkpoint({self.provenance.model}, {self.done:,} prompts done)"


class Run:
    """Adds up work over items, so that it can stop and resume, and be shared among processes."""

    def __init__(
        self,
        provenance: Provenance,
        inputs: Any,
        *,
        checkpoint: PathLike | None,
        distributed: bool,
        progress: bool,
    ) -> None:
        self.team = TEAM.get() if distributed else None
        assert self.team or not distributed, "an analysis that takes distributed= must be marked @in_a_team"
        self.rank, self.size = (self.team.rank, self.team.size) if self.team else (0, 1)
        self.provenance = provenance.with_options(processes=self.size)
        self.progress = progress and self.rank == 0
        self.path = None if checkpoint is None else Path(checkpoint).expanduser()
        if self.path and self.size > 1:
            self.path = self.path.with_name(f"{self.path.name}.{self.rank}-of-{self.size}")
        if self.path or self.team:
            self.inputs = digest(inputs)
        if self.team:
            for other in self.team.gather(self._snapshot({}, 0)):
                if problem := self._mismatch(other):
                    raise ValueError(f"the processes were given different work ({problem}).")

    def add_up(
        self,
        items: Sequence[int],
        sums: dict[str, Tensor],
        work: Callable[[Sequence[int], Callable[[int], Any]], Iterator[int]],
        description: str,
        unit: str,
    ) -> None:
        """Fill `sums`, which start at zero, with the total over `items` and over all processes.

        `work(items, tick)` adds the items to `sums` in order, and calls `tick(n)` to move the bar. Whenever
        the sums are whole, it yields how many more items they hold.
        """
        mine = items[self.rank :: self.size]
        done = self._resume(sums)
        next_save = 0.0
        with progress_bar(len(mine), description, unit, self.progress) as bar:

            def tick(count: int) -> None:
                bar.update(count)
                if self.team:
                    self.team.stop_if_another_failed()

            bar.update(done)
            for count in work(mine[done:], tick):
                done += count
                if self.path and (time.monotonic() >= next_save or done == len(mine)):
                    began = time.monotonic()
                    self._snapshot(sums, done).save(self.path)
                    next_save = time.monotonic() + WORK_PER_SAVE * (time.monotonic() - began)
        if self.team:
            self.team.add(list(sums.values()))

    def _resume(self, sums: dict[str, Tensor]) -> int:
        if self.path is None:
            return 0
        if not self.path.exists():
            self._snapshot({}, 0).save(self.path)  # Find out now if the path cannot be written.
            return 0
        saved = load(self.path)
        if not isinstance(saved, Checkpoint):
            raise ValueError(f"{self.path} holds a {type(saved).__name__}. Give the checkpoint another path.")
        if problem := self._mismatch(saved):
            raise ValueError(
                f"the checkpoint {self.path} belongs to another run ({problem}). "
                "Delete it, or give this run another checkpoint."
            )
        for name, total in saved.sums.items():
            sums[name].copy_(total)
        return saved.done

    def _snapshot(self, sums: dict[str, Tensor], done: int) -> Checkpoint:
        return Checkpoint(sums, done, self.inputs, self.provenance)

    def _mismatch(self, other: Checkpoint) -> str | None:
        if problem := other.provenance.difference(self.provenance):
            return f"they differ in {problem}"
        return None if other.inputs == self.inputs else "the prompts differ"
