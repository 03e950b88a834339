"""The processes of `torch.distributed` that share one analysis. If one of them fails, they all stop."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

TEAM: ContextVar[Team | None] = ContextVar("team", default=None)

# Shares can be very uneven, and a process that dies is noticed by its closed connection.
_PATIENCE = timedelta(days=7)
_call_numbers = itertools.count()
# One lasts as long as the user's own group. In torch 2.6, destroying it straight after a reduction can deadlock.
_gloo_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class Team:
    """It has a Gloo group of its own. The sums are on the CPU, and on a CUDA machine the user's group has only NCCL.

    A process that fails leaves a note, and goes to the next `meet`. The others go there as soon as they see the note.
    """

    def __init__(self) -> None:
        if not dist.is_initialized():
            raise ValueError("distributed=True needs torch.distributed.init_process_group() to run first.")
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        if dist.group.WORLD not in _gloo_groups:
            _gloo_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self._group = _gloo_groups[dist.group.WORLD]
        self._store = dist.distributed_c10d._get_default_store()
        self._note = f"tl_jacobian/{next(_call_numbers)}/failure"
        self._has_stopped = False

    def gather(self, value: Any) -> list[Any]:
        """Every process's `value`."""
        self.meet()
        values: list[Any] = [None] * self.size
        with torch.device("cpu"):
            dist.all_gather_object(values, value, self._group)
        return values

    def add(self, totals: list[Tensor]) -> None:
        """Replace each tensor by its sum over the processes."""
        self.meet()
        for total in totals:
            dist.all_reduce(total, group=self._group)

    def stop_if_another_failed(self) -> None:
        if self._store.check([self._note]):
            self.meet()

    def meet(self) -> None:
        """Wait for all, and raise if any has failed."""
        # The note is looked for before the meeting, so that all agree on whether it is the last one.
        failures = torch.tensor([int(self._store.check([self._note]))], device="cpu")
        dist.all_reduce(failures, group=self._group)
        if failures:
            self._has_stopped = True
            raise dist.DistError(self._store.get(self._note).decode())

    def fail(self, error: BaseException) -> None:
        if not self._has_stopped:
            with suppress(RuntimeError):  # The meeting always raises. So does a connection to a process that died.
                self._store.set(self._note, f"process {self.rank} failed: {type(error).__name__}: {error}")
                self.meet()


def in_a_team(analysis: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Give an analysis a `TEAM` from its first line to its last, when it is called with `distributed=True`."""

    @functools.wraps(analysis)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        if not kwargs.get("distributed"):
            return analysis(*args, **kwargs)
        token = TEAM.set(team := Team())
        try:
            result = analysis(*args, **kwargs)
            team.meet()
            return result
        except BaseException as error:
            team.fail(error)
            raise
        finally:
            TEAM.reset(token)

    return run
