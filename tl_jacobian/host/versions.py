"""Which TransformerLens is installed, and which of its classes a model has."""

from __future__ import annotations

from functools import cache
from importlib.metadata import version
from typing import Any


@cache
def host_version() -> str:
    return version("transformer-lens")


def has_bridge() -> bool:
    """Whether the installed TransformerLens has a bridge that we support."""
    return int(host_version().split(".")[0]) >= 4


def host_class(value: Any) -> str | None:
    """Which of the two model classes `value` is an instance of. Each host lacks the other's class."""
    names = {cls.__name__ for cls in type(value).__mro__}
    return next(iter(names & {"TransformerBridge", "HookedTransformer"}), None)
