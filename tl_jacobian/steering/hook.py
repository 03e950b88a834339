"""The hook behind every edit."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.devices import CPU, widened
from tl_jacobian.core.subspace import Subspace
from tl_jacobian.host.layout import current_layout
from tl_jacobian.host.sites import has_heads_first, is_mid_stream
from tl_jacobian.host.skip import reach_skip
from tl_jacobian.steering.positions import Mask, PerPrompt, Selection, counts_from_end, describe, select

HookList = list[tuple[str, Callable[..., Tensor]]]


@dataclass(frozen=True, eq=False, repr=False)
class EditHook:
    """Adds `change(x)` to the activation x at the chosen positions. `host.hooks.ActiveHooks` reads `removes`.

    `values` are the tensors that define `change`, and `per_row` says that it differs between the rows of a batch.
    """

    verb: str
    site: str
    width: int
    change: Callable[[Tensor], Tensor]
    positions: Selection | None
    removes: tuple[Subspace, ...] | None = None
    per_row: bool = False
    values: tuple[Tensor, ...] | None = None

    @property
    def portable(self) -> bool:
        """Whether an analysis may pad, batch and cache as it likes. See `host.hooks.ActiveHooks`."""
        if self.per_row or isinstance(self.positions, PerPrompt | Mask):
            return False
        return self.positions is None or not counts_from_end(self.positions)

    @property
    def min_length(self) -> int:
        """The shortest prompt that has all of its negative positions."""
        return -min(0, *self.positions) if isinstance(self.positions, tuple) and self.positions else 0

    @cached_property
    def description(self) -> dict[str, Any] | None:
        """JSON values that identify the edit, alike on every machine. It is None if `values` were not given."""
        if self.values is None:
            return None
        checksum = hashlib.sha256()
        for tensor in self.values:
            numbers = (widened(tensor, CPU) + 0.0).numpy().astype("<f8")  # Adding zero turns −0 into 0.
            checksum.update(repr(numbers.shape).encode() + numbers.tobytes())
        positions = describe(self.positions)
        return {"verb": self.verb, "site": self.site, "positions": positions, "values": checksum.hexdigest()[:16]}

    def __call__(self, activation: Float[Tensor, "batch pos *width"], hook: Any = None) -> Tensor:
        if activation.ndim < 3 or activation.shape[-1] != self.width:
            raise ValueError(
                f"{self.verb} was given vectors of width {self.width}, but the activation at {self.site} has "
                f"shape {tuple(activation.shape)}. A tensor of several directions needs one in each row."
            )
        change = self.change(activation)
        if self.positions is not None:
            if has_heads_first(self.site, activation.ndim):
                raise ValueError(f"{self.site} is laid out by head, and takes no positions. Edit at hook_q or hook_k.")
            layout = current_layout(self.site, *activation.shape[:2], from_end=counts_from_end(self.positions))
            chosen = select(self.positions, layout).to(activation.device)
            change = torch.where(chosen.view(*chosen.shape, *[1] * (activation.ndim - 2)), change, 0)
        if is_mid_stream(self.site):
            reach_skip(self.site, change.expand_as(activation))
        return activation + change

    def __repr__(self) -> str:
        return f"tl_jacobian.{self.verb}(at={self.site!r})"
