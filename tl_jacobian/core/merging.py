"""Joining results from runs on different prompts."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any


def merge(results: Iterable[Any]) -> Any:
    """One result from runs on different prompts, as if they had been one run.

    Jacobians are averaged, weighted by prompt count, and logit matrices are stacked by rows. Results from
    different weights, hooks or options are refused.
    """
    parts = list(results)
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
        if problem := first.provenance.difference(part.provenance):
            raise ValueError(f"results 0 and {index} cannot be merged, because they differ in {problem}.")
        if not part.provenance.n_prompts:
            raise ValueError(f"result {index} was not measured on prompts, so it has no weight in a merge.")
    routes = {route for part in parts for route in part.provenance.route.split("+")}
    provenance = dataclasses.replace(
        first.provenance,
        n_prompts=sum(part.provenance.n_prompts for part in parts),
        route="+".join(sorted(routes)),
    )
    return dataclasses.replace(first, provenance=provenance, **first._merge(parts))
