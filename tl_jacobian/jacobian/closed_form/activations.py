"""What a pass showed of one block, and the guard that holds the block's description to it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.fallback import agree
from tl_jacobian.host.blocks import AnyTap, Linear
from tl_jacobian.host.parts import value_tolerance
from tl_jacobian.host.taps import BlockCall


@dataclass(frozen=True)
class Activations:
    """`seen` has what the taps saw, and `indices` the token of interest in each row. Tokens are read onto `device`.

    `mismatches` names each step where the description did not reproduce the live value, for some prompt.
    """

    seen: Mapping[AnyTap, Any]
    call: BlockCall
    indices: Int[Tensor, " prompt"]
    model_dtype: torch.dtype
    device: torch.device
    mismatches: list[str] = field(default_factory=list)

    @classmethod
    def of_every_token(
        cls, seen: Mapping[AnyTap, Any], n_tokens: int, model_dtype: torch.dtype, device: torch.device
    ) -> Activations:
        """Each of a pass's tokens as a prompt of its own, for the parts that take one token at a time."""
        flat = {tap: x.reshape(n_tokens, 1, -1) for tap, x in seen.items() if isinstance(x, Tensor)}
        return cls(flat, {}, torch.zeros(n_tokens, dtype=torch.long, device="cpu"), model_dtype, device)

    @property
    def dtype(self) -> torch.dtype:
        return torch.promote_types(self.model_dtype, torch.float32)

    def at(self, tap: AnyTap) -> Float[Tensor, "prompt width"]:
        x = self.seen[tap]
        x = x.unflatten(0, (len(self.indices), -1)) if x.ndim == 2 else x  # Some MLPs flatten their tokens.
        return self.token(x).flatten(1)

    def token(self, x: Float[Tensor, "prompt pos ..."]) -> Float[Tensor, "prompt ..."]:
        """The token's own entry. A tensor with one position has been cut down to it already."""
        if x.shape[1] == 1:
            return x[:, 0].to(self.device, self.dtype, copy=True)
        return x[torch.arange(len(x), device=x.device), self.indices.to(x.device)].to(self.device, self.dtype)

    def output_of(self, linear: Linear) -> Float[Tensor, "prompt out"]:
        output = self.at(linear.output)
        return output if linear.rows is None else output[:, linear.rows]

    def expect(self, step: str, described: Tensor, live: Tensor, slack: Tensor | float = 0.0) -> None:
        if not agree(described, live, value_tolerance(self.model_dtype), slack):
            self.mismatches.append(step)

    def expect_output(self, linear: Linear, x: Float[Tensor, "prompt d_model"]) -> None:
        """The weights should give the live output from the branch's input `x`."""
        if latent := linear.latent:
            self.expect_output(latent.down, x)
            x = latent.norm.output(latent.norm.linearise(self.output_of(latent.down))[1])
        live, slack = self.output_of(linear), torch.zeros_like(x[:, 0])
        # A gate or a router has so few outputs that all can be near zero by chance, so their usual size counts too.
        if (output := self.seen[linear.output]).ndim < 4 and output.shape[-1] <= 8:
            usual = linear.map.weight().to(self.dtype).norm() * x.square().mean(1).sqrt()
            slack = value_tolerance(self.model_dtype) * usual
        self.expect("a linear map", linear.map(x), live, slack)
