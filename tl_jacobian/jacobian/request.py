"""What a Jacobian run is asked for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy

from tl_jacobian.core.checks import check_choice, check_int
from tl_jacobian.host.freezing import Frozen
from tl_jacobian.host.prompts import Position, Tokens, resolve_position

Context = Literal["full", "isolated"]
Method = Literal["auto", "closed_form", "autograd"]
Target = Literal["stream", "logits"]
Freeze = Frozen | Iterable[Frozen]
SourcePosition = Position | Literal["all"] | None

# The value that each option had in runs that were saved before it existed.
ADDED_OPTIONS = {"source": None, "to": "stream", "freeze": ()}


@dataclass(frozen=True)
class Request:
    """The derivative of each of these `layers`, or with `end_to_end` the one derivative across them all.

    It is of the token at `position`, by a nudge at `source`. `freeze` holds the quantities that count as constants.
    """

    layers: range
    end_to_end: bool = False
    position: Position = -1
    source: SourcePosition = None
    to: Target = "stream"
    context: Context = "full"
    freeze: tuple[Frozen, ...] = ()
    method: Method = "auto"

    def __post_init__(self) -> None:
        check_choice("context", self.context, get_args(Context))
        check_choice("method", self.method, get_args(Method))
        check_choice("to", self.to, get_args(Target))
        if isinstance(self.source, str) and self.source != "all":
            raise ValueError(f'source must be a position, one for each prompt, or "all", but got {self.source!r}.')

    def options(self) -> dict[str, Any]:
        """What a provenance records of it."""
        source = self.source if self.source is None or isinstance(self.source, str) else _recorded(self.source)
        options: dict[str, Any] = {
            "start": self.layers.start,
            "stop": self.layers.stop,
            "position": _recorded(self.position),
        }
        options |= {"context": self.context, "source": source, "to": self.to, "freeze": self.freeze}
        return options | {"end_to_end": True} if self.end_to_end else options

    def locate(self, prompts: Sequence[Tokens]) -> tuple[list[int], list[int] | Literal["all"] | None]:
        """In each prompt, the token that is read and the one that is nudged. That is None if they are the same."""
        positions = resolve_position(prompts, self.position)
        if self.source is None or isinstance(self.source, str):
            return positions, self.source and "all"
        try:
            sources = resolve_position(prompts, self.source)
        except ValueError as error:
            raise ValueError(f"source: {error}") from None
        for number, (source, position) in enumerate(zip(sources, positions)):
            if source > position:
                raise ValueError(
                    f"in prompt {number}, source is token {source} and position is token {position}. A token cannot "
                    "affect an earlier one, so pass a source at or before the position."
                )
        return positions, None if sources == positions else sources


def read_freeze(freeze: Freeze) -> tuple[Frozen, ...]:
    kinds = list(freeze) if isinstance(freeze, Iterable) and not isinstance(freeze, str) else [freeze]
    for kind in kinds:
        check_choice("each entry of freeze", kind, get_args(Frozen))
    return tuple(kind for kind in get_args(Frozen) if kind in kinds)


def _recorded(position: Any) -> int | str:
    return "per prompt" if numpy.ndim(position) else check_int("position", position)
