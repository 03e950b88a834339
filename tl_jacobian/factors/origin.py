"""How a result names its world and its controls."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from tl_jacobian.core.display import count
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.worlds import World
from tl_jacobian.worlds.factor import current_names


def world_options(world: World) -> dict[str, str]:
    """The world for a provenance: in full, and in the few words that fit over a figure."""
    chained = any(factor.control for factor in world.factors)
    noise = f" with {world.noise} noise {world.epsilon:g}" if world.noise else ""
    kind = count(len(world.factors), "chained factor" if chained else "factor") + noise
    return {"world": repr(world), "world_kind": kind}


def world_subject(provenance: Provenance) -> str:
    kind = provenance.options.get("world_kind", "a world")
    return replace(provenance, model=f"{provenance.model} on {kind}").subject()


def beside(controls: Mapping[str, Any], form: str = ".3f") -> str:
    """As in " (chance 0.017, untrained 0.600)". Controls that were not measured are left out."""
    known = [f"{name} {value:{form}}" for name, value in controls.items() if pd.notna(value)]
    return f" ({', '.join(known)})" if known else ""


def with_current_world(fields: dict[str, Any], version: int) -> dict[str, Any]:
    """The fields of a result from an older file, with its world named as it is made today."""
    origin = fields["provenance"]
    return fields | {"provenance": origin.with_options(world=current_names(origin.options["world"], version))}
