"""Using every core for work that LAPACK does on one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


def side_by_side(function: Callable[[Tensor], Result], matrices: Sequence[Tensor]) -> list[Result]:
    """`function` of each matrix. Eigensolvers barely use a second core, so on a CPU each gets a thread of its own."""
    n_threads = torch.get_num_threads()
    if n_threads == 1 or len(matrices) < 2 or matrices[0].device.type != "cpu":
        return [function(matrix) for matrix in matrices]
    try:
        with ThreadPoolExecutor(n_threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            return list(pool.map(function, matrices))
    finally:
        torch.set_num_threads(n_threads)
