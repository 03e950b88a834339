"""What a Jacobian run is asked for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from tl_jacobian.core.checks import check_choice

Context = Literal["full", "isolated"]
Method = Literal["auto", "closed_form", "autograd"]


@dataclass(frozen=True)
class Request:
    """The derivative of each of these `layers`, or with `end_to_end` the one derivative across them all.

    The token that it is taken at belongs to each prompt, and travels with it.
    """

    layers: range
    end_to_end: bool = False
    context: Context = "full"
    method: Method = "auto"

    def __post_init__(self) -> None:
        check_choice("context", self.context, get_args(Context))
        check_choice("method", self.method, get_args(Method))
