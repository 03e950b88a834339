"""Holding a derivative to the live model."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from tl_jacobian.core.fallback import check_vectors
from tl_jacobian.jacobian.linearise.capture import BlockPass
from tl_jacobian.jacobian.operator import Operator

# The error allowed, relative to what the block adds to the skip. float64 models are allowed more than their
# rounding, because their norms and softmax often run in float32.
TOLERANCE = {torch.float64: 1e-5, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


class LiveCheck:
    """A random covector for each prompt, and what autograd through the real pass makes of it.

    That is the truth, and slow only for a whole matrix. Making the check raises if the derivative is missing.
    """

    def __init__(self, block: BlockPass) -> None:
        self._live = live = block.graph
        dtype = live.output.dtype
        self._vectors = check_vectors(len(live), 1, live.width, like=live.output).cpu()
        self._expected = live.pull(self._vectors).cpu()
        block.batch.check_finite(self._expected, f"the derivative of layer {block.layer}")
        changes_stream = not torch.equal(block.written.cpu(), block.batch.token(block.stream).cpu())
        if changes_stream and not block.effects.editors and torch.equal(self._expected.to(dtype), self._vectors):
            raise missing_derivative(f"layer {block.layer} changes the stream, but its Jacobian is the identity")
        size = self._expected.norm(dim=-1)
        added = torch.minimum((self._expected - self._vectors).norm(dim=-1), size)
        self._allowed = TOLERANCE[dtype] * added + 2 * torch.finfo(dtype).eps * size

    def accepts(self, operator: Operator) -> bool:
        excess = (operator.pull(self._vectors).cpu() - self._expected).norm(dim=-1) - self._allowed
        return bool((excess <= 0).all() or (excess <= 4 * self._noise).all())

    @cached_property
    def _noise(self) -> Tensor:
        """The live backward pass's own rounding, which huge attention scores magnify. Rescaling reshuffles it.

        It is capped, because a backward hook that is not linear would pass for noise.
        """
        repeats = [self._live.pull(scale * self._vectors).cpu() / scale for scale in (0.7, 1.1, 1.7)]
        noise = (torch.stack(repeats) - self._expected).norm(dim=-1).amax(0)
        return torch.minimum(noise, torch.maximum(self._allowed, 2e-3 * self._expected.norm(dim=-1)))


def missing_derivative(symptom: str) -> ValueError:
    return ValueError(
        f"{symptom}: no gradient passes through. Quantised layers can do that, as can code under no_grad. "
        "Load the model unquantised."
    )


def no_path(blocks: str) -> ValueError:
    return ValueError(
        f"the output of {blocks} has no gradient path to its input, so there is nothing to measure. "
        "Remove the hook that detaches or replaces the residual stream there."
    )
