"""Argument checks, so that bad input fails before the work starts."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tl_jacobian.core.limits import free_memory


def check_int(name: str, value: Any, low: int | None = None, high: int | None = None) -> int:
    """Return `value` as an int, provided that it lies between `low` and `high` inclusive."""
    number = _scalar(value)
    if isinstance(number, bool) or not hasattr(number, "__index__"):
        raise TypeError(f"{name} must be an integer, but got {value!r}.")
    number = operator.index(number)
    if (low is not None and number < low) or (high is not None and number > high):
        allowed = f"at least {low:,}" if high is None else f"between {low:,} and {high:,}"
        raise ValueError(f"{name} must be {allowed}, but got {number:,}.")
    return number


def seeded(seed: int, device: torch.device | str = "cpu") -> torch.Generator:
    """A generator that starts from `seed`, which may be a NumPy integer."""
    return torch.Generator(device).manual_seed(check_int("seed", seed, -(2**63), 2**64 - 1))


def check_between(name: str, value: float, low: float, high: float) -> float:
    """Return `value` as a float, provided that it lies between `low` and `high` inclusive."""
    if not isinstance(_scalar(value), numbers.Real):
        raise TypeError(f"{name} must be a number, but got {value!r}.")
    if not low <= value <= high:
        raise ValueError(f"{name} must be between {low:g} and {high:g}, but got {value!r}.")
    return float(_scalar(value))


def _scalar(value: Any) -> Any:
    """The Python number in a NumPy scalar, or in an array or tensor with one entry."""
    if not isinstance(value, np.generic | np.ndarray | Tensor):
        return value
    return value.item() if math.prod(value.shape) == 1 else None


def as_tensor(value: Any, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.as_tensor`, also for the arrays that it refuses: reversed or read-only ones, and pandas objects.

    A tensor stays where it is, and anything else goes to the CPU.
    """
    if hasattr(value, "__array__") and not isinstance(value, Tensor):
        value = np.require(value, requirements=["C", "W"])
    return torch.as_tensor(value, dtype=dtype, device=value.device if isinstance(value, Tensor) else "cpu")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but got {value!r}.")


def real_tensor(name: str, value: Any) -> Tensor:
    """Read a tensor, array or nested list as finite real numbers, in float32 or float64."""
    if isinstance(value, list | tuple) and value and hasattr(value[0], "shape"):
        parts = [as_tensor(part) for part in value]
        if any(part.shape != parts[0].shape for part in parts):
            raise ValueError(f"the entries of {name} must all have one shape, {tuple(parts[0].shape)}.")
        value = torch.stack(parts)
    try:
        tensor = as_tensor(value, None if hasattr(value, "dtype") else torch.float64).detach()
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor of numbers, but got {type(value).__name__}.") from error
    if tensor.is_complex():
        raise TypeError(f"{name} must be real, but got {tensor.dtype}.")
    if not tensor.isfinite().all():
        raise ValueError(f"{name} contains NaN or infinity.")
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def check_fits(what: str, n_bytes: float, remedy: str, device: torch.device | str = "cpu") -> None:
    free = free_memory(device)
    if n_bytes > free:
        raise ValueError(f"{what} needs {n_bytes / 1e9:,.1f} GB of memory, but {free / 1e9:,.1f} GB is free. {remedy}")
