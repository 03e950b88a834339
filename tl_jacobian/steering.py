"""Edits to activations, as plain TransformerLens hook lists that chain with `+`.

`positions` is an index or several, and `None` means all. They count a prompt's real tokens, with or without
padding or a KV cache. Negative ones count back from the end of the prompt, also while generating.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.checks import check_int, real_tensor
from tl_jacobian.core.subspace import Subspace, as_subspace
from tl_jacobian.host.layout import current_layout
from tl_jacobian.host.sites import is_mid_stream

Positions = int | Iterable[int] | None
HookList = list[tuple[str, Callable[..., Tensor]]]


def steer(
    direction: Float[Tensor, " d"] | Subspace,
    *,
    at: str | None = None,
    strength: float = 1.0,
    positions: Positions = None,
) -> HookList:
    """x + strength · direction. The direction is used as given, not normalised."""
    vector, site = read_direction(direction, at)
    with torch.inference_mode(False):
        step = vector * real_tensor("strength", strength).item()
    return [(site, EditHook("steer", site, len(step), lambda x: step.to(x), read_positions(positions), removes=()))]


def ablate(
    subspace: Subspace | Float[Tensor, "*k d"], *, at: str | None = None, positions: Positions = None
) -> HookList:
    """Remove the component of x in the subspace. A tensor stands for the span of its rows."""
    span, site = read_subspace(subspace, at)
    chosen = read_positions(positions)
    removes = None if chosen else (span,)
    return [(site, EditHook("ablate", site, len(span.basis), lambda x: -span.project(x), chosen, removes))]


def clamp(
    subspace: Subspace | Float[Tensor, "*k d"],
    value: Float[Tensor, "*#batch_pos d"],
    *,
    at: str | None = None,
    positions: Positions = None,
) -> HookList:
    """Replace the component of x in the subspace with that of `value`.

    `value` is a vector, or a donor run's activations, `[pos, d]` or `[batch, pos, d]`. A donor's position p
    goes to position p, and tokens past the donor's end, such as generated ones, are left alone.
    """
    span, site = read_subspace(subspace, at)
    with torch.inference_mode(False):
        target = real_tensor("value", value).clone()
    if not 1 <= target.ndim <= 3 or target.shape[-1] != len(span.basis):
        raise ValueError(
            f"value must be [d], [pos, d] or [batch, pos, d] with d = {len(span.basis)}, but has shape "
            f"{tuple(target.shape)}."
        )
    chosen = read_positions(positions)
    is_constant = target.ndim == 1 or target.shape[-2] == 1

    def change(x: Tensor) -> Tensor:
        if is_constant:
            return span.project(_rows(target, x) - x)
        donor = _rows(target, x)
        layout = current_layout(site, *x.shape[:2], from_end=False)
        if donor.shape[1] == x.shape[1] and not layout.past and len(target) > 1 and target.ndim == 3:
            return span.project(donor - x)  # A donor batch of the same shape is padded in the same way.
        index = layout.positions.to(x.device)
        covered = (index >= 0) & (index < donor.shape[1])
        matched = donor.take_along_dim((index * covered)[..., None], 1)
        return span.project(matched - x) * covered[..., None]

    removes = (span,) if is_constant and not chosen else None
    per_row = target.ndim == 3 and len(target) > 1
    return [(site, EditHook("clamp", site, len(span.basis), change, chosen, removes, per_row))]


@dataclass(frozen=True, eq=False, repr=False)
class EditHook:
    """Adds `change(x)` to the activation x at the chosen positions. `host.hooks.ActiveHooks` reads `removes`."""

    verb: str
    site: str
    width: int
    change: Callable[[Tensor], Tensor]
    positions: tuple[int, ...] | None
    removes: tuple[Subspace, ...] | None = None
    per_row: bool = False

    @property
    def portable(self) -> bool:
        """Whether an analysis may pad, batch and cache as it likes. See `host.hooks.ActiveHooks`."""
        return not self.per_row and all(position >= 0 for position in self.positions or ())

    def __call__(self, activation: Float[Tensor, "batch pos *width"], hook: Any = None) -> Tensor:
        if activation.ndim < 3 or activation.shape[-1] != self.width:
            raise ValueError(
                f"{self.verb} was given vectors of width {self.width}, but the activation at {self.site} has "
                f"shape {tuple(activation.shape)}. A tensor of several directions needs one in each row."
            )
        change = self.change(activation)
        if self.positions is not None:
            layout = current_layout(self.site, *activation.shape[:2], from_end=min(self.positions) < 0)
            chosen = torch.stack([layout.select(position) for position in self.positions]).any(0)
            change = change * chosen.to(activation.device).view(*chosen.shape, *[1] * (activation.ndim - 2))
        return activation.add_(change) if is_mid_stream(self.site) else activation + change

    def __repr__(self) -> str:
        return f"tl_jacobian.{self.verb}(at={self.site!r})"


def read_direction(direction: Tensor | Subspace, at: str | None) -> tuple[Float[Tensor, " d"], str]:
    """One vector and its site, from a tensor or a one-dimensional subspace."""
    if isinstance(direction, Subspace):
        span, at = read_subspace(direction, at)
        direction = span.basis.T
    vector = real_tensor("direction", direction)
    if vector.ndim == 0 or vector.numel() != vector.shape[-1]:
        raise ValueError(f"direction must be one vector, but has shape {tuple(vector.shape)}.")
    return vector.flatten(), read_site(at)


def read_subspace(subspace: Subspace | Tensor, at: str | None) -> tuple[Subspace, str]:
    span = as_subspace(subspace)
    if span.of_histories:
        raise ValueError(
            "this is a history subspace, with a coordinate for each history. It is not in the residual stream, "
            "so it cannot be steered with."
        )
    return span, read_site(span.site if at is None else at)


def read_positions(positions: Positions) -> tuple[int, ...] | None:
    if positions is None:
        return None
    listed = positions.tolist() if hasattr(positions, "tolist") else positions
    chosen = tuple(check_int("each position", p) for p in (listed if isinstance(listed, Iterable) else [listed]))
    if not chosen:
        raise ValueError("positions is empty. Pass None for every position.")
    return chosen


def read_site(at: str | None) -> str:
    if not isinstance(at, str):
        raise ValueError(f"at must name a hook point, such as 'blocks.6.hook_resid_pre', but got {at!r}.")
    return at


def _rows(value: Tensor, like: Tensor) -> Tensor:
    """`value` with a row for each row of the activation."""
    if value.ndim == 3 and len(value) not in (1, len(like)):
        raise ValueError(
            f"clamp has a donor batch of {len(value)}, but the pass has a batch of {len(like)}. "
            "Analyses choose their own batches, so give them one donor row or one vector."
        )
    return value.to(like) if value.ndim == 1 else value.to(like).expand(len(like), -1, -1)
