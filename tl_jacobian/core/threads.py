"""Using every core for work that LAPACK does on one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


def side_by_side(function: Callable[[Tensor], Result], matrices: Sequence[Tensor]) -> list[Result]:
    """`function` of each matrix. Eigensolvers barely use a second core, so on a CPU the matrices share the threads."""
    n_threads = torch.get_num_threads()
    n_workers = min(n_threads, len(matrices))
    if n_workers < 2 or matrices[0].device.type != "cpu":
        return [function(matrix) for matrix in matrices]
    try:
        with ThreadPoolExecutor(
            n_workers, initializer=torch.set_num_threads, initargs=(n_threads // n_workers,)
        ) as pool:
            return list(pool.map(function, matrices))
    finally:
        torch.set_num_threads(n_threads)


def round_size(device: torch.device, bytes_each: int, budget: float) -> int:
    """How many matrices to solve at once: one on an accelerator, and on a CPU one for each thread, within `budget`."""
    return max(1, min(torch.get_num_threads(), int(budget // bytes_each))) if device.type == "cpu" else 1


def in_rounds(function: Callable[[Tensor], Result], matrices: Iterable[Tensor], size: int) -> Iterator[Result]:
    """`side_by_side`, on `size` matrices at a time, so that no more than those are made or held."""
    waiting = iter(matrices)
    while found := side_by_side(function, list(islice(waiting, size))):
        while found:
            yield found.pop(0)
