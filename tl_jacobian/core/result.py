"""The bases of results: frozen, savable, free of the model, and able to state their answer."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, TypeVar

import pandas as pd
import torch
from torch import Tensor

from tl_jacobian.core.devices import Device, precise_device
from tl_jacobian.core.display import Shown
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.storage import Savable

Same = TypeVar("Same", bound="Result")


class Result(Shown, Savable):
    """What every analysis returns. It prints its answer, and has `save` and `to`."""

    def to(self: Same, device: Device) -> Same:
        """A copy of this result with its tensors on `device`, such as "cuda" or "cpu".

        Tables and spectra stay on the CPU. So do float64 tensors if `device` is MPS, which cannot hold them.
        """
        return _moved(self, torch.device(device))


class Solved(Result, tag="SolvedResult"):
    """A result that rests in one place, usually the CPU, and sends a matrix at a time to `device` to be solved.

    A subclass declares `device` as an InitVar, which `dataclasses.replace` keeps and a file leaves out.
    """

    provenance: Provenance

    def to(self: Same, device: Device) -> Same:
        """A copy with its tensors on `device`, such as "cuda" or "cpu", where its spectra are then computed too.

        MPS has no float64 and no eigensolvers, so for it that work, and any float64 tensor, stays on the CPU.
        """
        return dataclasses.replace(super().to(device), device=device)  # type: ignore[type-var]

    def _solve_on(self, device: Device | None, home: Tensor) -> None:
        vars(self)["device"] = precise_device(home.device if device is None else device)

    @property
    def _device(self) -> torch.device:
        return vars(self)["device"]


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.to(precise_device(device) if value.dtype in (torch.float64, torch.complex128) else device)
    if isinstance(value, Savable) and dataclasses.is_dataclass(value):
        return dataclasses.replace(
            value, **{field.name: _moved(getattr(value, field.name), device) for field in dataclasses.fields(value)}
        )
    if isinstance(value, dict):
        return {key: _moved(item, device) for key, item in value.items()}
    if isinstance(value, tuple) and value and not isinstance(value[0], int):  # Token ids can number millions.
        return tuple(_moved(item, device) for item in value)
    return value


@dataclass(frozen=True, eq=False, repr=False)
class Table(Result, tag="Table"):
    """A result that is a table and a figure."""

    table: pd.DataFrame
    provenance: Provenance

    def to_frame(self) -> pd.DataFrame:
        """A copy of the result's table. The class's own help describes the columns."""
        return self.table.copy()

    def _preview(self) -> pd.DataFrame | None:
        return self.table

    def _answer(self) -> str:
        return f"{len(self.table)} rows"
