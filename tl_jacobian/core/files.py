"""Writing files safely beside other processes. The locks end with their process, however it ends."""

from __future__ import annotations

import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

FOLDER_LOCK = ".tl-jacobian.lock"


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A draft to write, which takes the place of `target` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_drafts(target)
    # A folder, because safetensors writes a temporary file of its own beside the one that it is given.
    folder = target.with_name(f".{target.name}.{uuid.uuid4().hex[:12]}.draft")
    try:
        folder.mkdir()
        with FileLock(folder / "lock"):
            draft = folder / "file"
            draft.touch()
            usual_mode = draft.stat().st_mode  # safetensors would make the file unreadable to colleagues.
            yield draft
            draft.chmod(usual_mode)
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            draft.replace(target)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned_drafts(target: Path) -> None:
    # The file appears only once its writer holds the lock, so a free lock beside it means that the writer is gone.
    for draft in target.parent.glob(f".{glob.escape(target.name)}.*.draft/file"):
        with suppress(OSError):  # The lock is held, or the draft is another user's.
            with FileLock(draft.with_name("lock"), timeout=0):
                pass
            shutil.rmtree(draft.parent)


@contextmanager
def sole_use(folder: Path) -> Iterator[None]:
    """Make `folder` and keep other callers out: they get a TimeoutError. A new folder that stays empty is removed."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / FOLDER_LOCK, timeout=0):
        try:
            yield
        finally:
            with suppress(OSError):
                (folder / FOLDER_LOCK).unlink()
                for path in made:
                    path.rmdir()
