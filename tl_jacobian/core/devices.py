"""Where tensors live. MPS has no float64 and no eigensolvers, so that work moves to the CPU.

Every tensor that the package makes names its device, because the user may have changed torch's default.
"""

from __future__ import annotations

import torch
from torch import Tensor

Device = torch.device | str
CPU = torch.device("cpu")


def precise_device(device: Device) -> torch.device:
    """Where float64 arithmetic and eigensolvers run, for a model or a tensor on `device`."""
    return CPU if torch.device(device).type == "mps" else torch.device(device)


def widened(x: Tensor, device: Device | None = None) -> Tensor:
    """x in float64 or complex128, on `device` or else its own, unless that is MPS."""
    # Two steps, because MPS would cast before it copies.
    moved = x.to(precise_device(x.device if device is None else device))
    return moved.to(torch.promote_types(x.dtype, torch.float64))


def converted(x: Tensor, device: Device, dtype: torch.dtype) -> Tensor:
    """`x.to(device, dtype)`, in an order that never puts float64 on MPS."""
    return x.to(device).to(dtype) if x.is_mps else x.to(dtype).to(device)
