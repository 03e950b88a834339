"""Where a result came from."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from tl_jacobian.core.storage import Savable


@dataclass(frozen=True)
class Provenance(Savable):
    """The model, its state and the options behind a result.

    `weights` is a checksum of the parameters, `hooks` names the sites that had a hook, and `route` says
    how the result was computed.
    """

    model: str
    host: str = ""
    weights: str = ""
    processing: tuple[str, ...] = ()
    dtype: str = ""
    hooks: tuple[str, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    n_prompts: int = 0
    route: str = ""

    def with_options(self, **options: Any) -> Provenance:
        return dataclasses.replace(self, options={**self.options, **options})

    def difference(self, other: Provenance) -> str | None:
        """In words, the first reason why the two did not measure the same thing."""
        mine, theirs = ({"weights": p.weights, "dtype": p.dtype, "hooks": p.hooks, **p.options} for p in (self, other))
        for name in {**mine, **theirs}:
            if mine.get(name) != theirs.get(name):
                return f"{name}: {mine.get(name)!r} against {theirs.get(name)!r}"
        return None
