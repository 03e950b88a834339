"""What a pass showed of one block, and the guard that holds the block's description to it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.fallback import agree
from tl_jacobian.host.blocks import Linear
from tl_jacobian.host.parts import value_tolerance
from tl_jacobian.host.taps import BlockCall, Tap


@dataclass(frozen=True)
class Activations:
    """`seen` has what the taps saw, and `indices` the token of interest in each row.

    `mismatches` names each step where the description did not reproduce the live value, for some prompt.
    """

    seen: Mapping[Tap, Tensor]
    call: BlockCall
    indices: Int[Tensor, " prompt"]
    model_dtype: torch.dtype
    mismatches: list[str] = field(default_factory=list)

    @property
    def dtype(self) -> torch.dtype:
        return torch.promote_types(self.model_dtype, torch.float32)

    def at(self, tap: Tap) -> Float[Tensor, "prompt pos ..."]:
        x = self.seen[tap]
        return x.unflatten(0, (len(self.indices), -1)) if x.ndim == 2 else x  # Some MLPs flatten their tokens.

    def token(self, x: Float[Tensor, "prompt pos ..."]) -> Float[Tensor, "prompt ..."]:
        """The token's own entry. A tensor with one position has been cut down to it already."""
        if x.shape[1] == 1:
            return x[:, 0].to(self.dtype, copy=True)
        return x[torch.arange(len(x), device=x.device), self.indices.to(x.device)].to(self.dtype)

    def expect(self, step: str, described: Tensor, live: Tensor, slack: Tensor | float = 0.0) -> None:
        if not agree(described, live, value_tolerance(self.model_dtype), slack):
            self.mismatches.append(step)

    def output_of(self, linear: Linear, x: Float[Tensor, "prompt d_model"]) -> Float[Tensor, "prompt out"]:
        """The live output at the token, which the weights should give from `x`."""
        live = self.token(self.at(linear.output)).flatten(1)
        self.expect("a linear map", linear.map(x), live)
        return live
