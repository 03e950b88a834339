"""Joining results from runs on different prompts."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar

Mergeable = TypeVar("Mergeable")


def merge(results: Iterable[Mergeable]) -> Mergeable:
    """One result from runs on different prompts, as if they had been one run.

    Jacobians are averaged, weighted by prompt count, and logit matrices are stacked by rows. Results from
    different weights, hooks or options are refused.

    Args:
        results: all `JacobianStack`, all `CumulativeJacobian` or all `LogitMatrix`.

    Returns:
        A result of the same type.

    Example:
        >>> halves = [tj.layer_jacobians(model, prompts[:16]), tj.layer_jacobians(model, prompts[16:])]
        >>> stack = tj.merge(halves)
    """
    parts: list[Any] = list(results)
    if not parts:
        raise ValueError("results is empty. Pass at least one result.")
    first = parts[0]
    kinds = sorted({type(part).__name__ for part in parts})
    if len(kinds) > 1 or not hasattr(first, "_merge"):
        raise TypeError(
            "results must be all JacobianStack, all CumulativeJacobian or all LogitMatrix, but got "
            f"{' and '.join(kinds)}."
        )
    for index, part in enumerate(parts):
        if not part.provenance.n_prompts:
            raise ValueError(f"result {index} was not measured on prompts, so it has no weight in a merge.")
    # A later merge is held to everything that any part has shown.
    behaviour: dict[str, tuple[float, ...]] = {}
    for index, part in enumerate(parts):
        if index and (
            problem := dataclasses.replace(first.provenance, behaviour=behaviour).difference(part.provenance)
        ):
            raise ValueError(f"result {index} cannot be merged with those before it, because they differ in {problem}.")
        behaviour = {**part.provenance.behaviour, **behaviour}
    names = dict.fromkeys(name for part in parts for name in part.provenance.routes)
    provenance = dataclasses.replace(
        first.provenance,
        n_prompts=sum(part.provenance.n_prompts for part in parts),
        route=_joined(part.provenance.route for part in parts),
        routes={name: _joined(part.provenance.routes.get(name, "") for part in parts) for name in names},
        behaviour=behaviour,
    )
    return dataclasses.replace(first, provenance=provenance, **first._merge(parts))


def _joined(routes: Iterable[str]) -> str:
    """Every route that was taken, and the first reason that was given."""
    pairs = [route.partition(": ") for route in routes if route]
    names = "+".join(sorted({name for taken, _, _ in pairs for name in taken.split("+")}))
    return next((f"{names}: {reason}" for _, _, reason in pairs if reason), names)
