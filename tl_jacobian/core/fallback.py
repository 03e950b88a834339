"""Trying a fast path: one that raises has failed its check."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tl_jacobian.core.devices import converted

# Checks draw from a seed that no user would choose, so that their own random directions cannot hide a fault.
_CHECK_SEED = 0x5D1C_93A7_E4B2_068F


class SlowRouteWarning(UserWarning):
    """A fast path did not hold for this model or these hooks. The result is right, but took longer."""


class Failed(Exception):
    """A fast path does not apply, or disagrees with the live model. The message says why."""


@contextmanager
def attempt(on_failure: Callable[[str], object] = lambda reason: None) -> Iterator[None]:
    """End the block at an error, and give its reason to `on_failure`. Lack of memory and interrupts pass through."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise
        on_failure(str(error) if isinstance(error, Failed) else f"it raised {error!r:.120}")


def check_vectors(*shape: int, like: Tensor) -> Tensor:
    """Gaussian numbers for a check, with the dtype and device of `like`. They are the same on every call."""
    generator = torch.Generator().manual_seed(_CHECK_SEED)
    return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32).to(like)


def rounding(dtype: torch.dtype) -> float:
    """The relative rounding of a model of this dtype. float64 models often run their norms in float32."""
    return max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)


def agree(found: Tensor, expected: Tensor, tolerance: float, slack: Tensor | float = 0.0) -> bool:
    """Whether each vector along the last axis is within `tolerance` of its size, plus `slack`. NaN never agrees."""
    if found.shape != expected.shape:
        return False
    wide = torch.promote_types(expected.dtype, torch.float32)
    error = (converted(found, expected.device, wide) - expected.to(wide)).norm(dim=-1)
    slack = slack.to(error.device) if isinstance(slack, Tensor) else slack
    return bool((error <= tolerance * expected.to(wide).norm(dim=-1) + slack).all())
