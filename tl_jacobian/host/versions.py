"""Which TransformerLens is installed, and which of its classes a model has."""

from __future__ import annotations

import re
from functools import cache
from importlib.metadata import version
from typing import Any


@cache
def host_version() -> str:
    return version("transformer-lens")


def host_is_at_least(*release: int) -> bool:
    return tuple(map(int, re.findall(r"\d+", host_version()))) >= release


def has_bridge() -> bool:
    """Whether the installed TransformerLens loads models as bridges."""
    return host_is_at_least(4)


def host_class(value: Any) -> str | None:
    """Which of the two model classes `value` is an instance of. Each host lacks the other's class."""
    names = {cls.__name__ for cls in type(value).__mro__}
    return next(iter(names & {"TransformerBridge", "HookedTransformer"}), None)
