"""Noticing a branch that has lost its derivative, which autograd would count as a constant."""

from __future__ import annotations

from functools import partial

from torch import Tensor

from tl_jacobian.core.forward_mode import has_slope
from tl_jacobian.host.model import Host
from tl_jacobian.host.taps import Edit, Tap
from tl_jacobian.jacobian.linearise.verify import missing_derivative


def branch_guards(host: Host, layers: range) -> list[tuple[Tap, Edit]]:
    """Edits that raise where a block's input is on the derivative's path and a branch's output is not."""
    if host.hooks.all:  # A hook may detach a branch on purpose.
        return []
    on_path: dict[int, bool] = {}

    def note(layer: int, stream: Tensor) -> None:
        on_path[layer] = has_slope(stream)

    def guard(layer: int, site: str, x: Tensor) -> None:
        if on_path.get(layer) and isinstance(x, Tensor) and not has_slope(x) and x.any():
            raise missing_derivative(f"{site} is not on the gradient's path")

    edits: list[tuple[Tap, Edit]] = []
    for layer in layers:
        if sites := list(filter(host.has_point, [f"blocks.{layer}.hook_attn_out", f"blocks.{layer}.hook_mlp_out"])):
            edits.append((Tap(host.stream(layer)), partial(note, layer)))
            edits += [(host.tap(site), partial(guard, layer, site)) for site in sites]
    return edits
