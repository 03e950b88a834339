"""Edits to activations, as plain TransformerLens hook lists that chain with `+`."""

from tl_jacobian.steering.hook import EditHook, HookList
from tl_jacobian.steering.positions import Positions, read_positions
from tl_jacobian.steering.verbs import ablate, adding, clamp, read_direction, read_site, read_subspace, steer

__all__ = [
    "EditHook",
    "HookList",
    "Positions",
    "ablate",
    "adding",
    "clamp",
    "read_direction",
    "read_positions",
    "read_site",
    "read_subspace",
    "steer",
]
