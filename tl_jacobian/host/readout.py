"""From the residual stream to logits."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.host.hooks import Tap
from tl_jacobian.host.model import Host


class Readout:
    """The final norm, and logits = transform(state · W + b), where a *state* is the norm's output."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self._unembed = host.model.unembed
        self.tap = Tap(self._unembed, input=True)
        self.softcap = max(0.0, host.cfg.output_logits_soft_cap or 0.0)
        self._scale = host.model.adapter.output_logits_scale() if host.is_bridge else 1.0

    @cached_property
    def weight(self) -> Float[Tensor, "vocab d_model"]:
        return self._unembed.W_U.detach().T

    @cached_property
    def bias(self) -> Float[Tensor, " vocab"]:
        return self._unembed.b_U.detach().to(self.host.work_dtype)

    @cached_property
    def faithful(self) -> bool:
        """Whether the formula gives the model's own logits. It does not under a hook on the unembedding."""
        host = self.host
        if not host.hooks.modules.keys().isdisjoint(self._unembed.modules()):
            return False
        states: list[Tensor] = []
        with host.hooks.muted(), self.tap.attach(states.append):
            expected = host.forward(torch.tensor([[host.bos or 0]])).to(host.work_dtype)
        if not states or states[0].shape[-1] != self.weight.shape[1]:
            return False
        tolerance = 0.02 if host.is_half else 1e-4
        return bool((self.logits(states[0]) - expected).norm() <= tolerance * expected.norm())

    def normalise(self, stream: Float[Tensor, "batch pos d_model"]) -> Float[Tensor, "batch pos d_model"]:
        norm = getattr(self.host.model, "ln_final", None)
        return stream if norm is None else norm(stream.to(self.weight.device))

    def logits(self, states: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocab"]:
        logits = torch.nn.functional.linear(states.to(self.bias), self._wide_weight, self.bias)
        if self._scale != 1:
            logits *= self._scale
        return self.softcap * logits.div_(self.softcap).tanh_() if self.softcap else logits

    def centred_rows(self, tokens: Int[Tensor, "..."] | slice) -> Float[Tensor, "... d_model+1"]:
        """For each token, the weights and then the bias of its logit less the mean logit, with no softcap."""
        rows = torch.cat([self.weight[tokens].to(self.bias), self.bias[tokens][..., None]], -1)
        return rows.sub_(self._mean_row).mul_(self._scale)

    def centred_blocks(self) -> Iterator[Float[Tensor, "token d_model+1"]]:
        """`centred_rows` for the whole vocabulary, a little at a time."""
        return (self.centred_rows(slice(start, start + 2048)) for start in range(0, len(self.weight), 2048))

    def centred_gram(self) -> Float[Tensor, "d_model+1 d_model+1"]:
        """Σ rowᵀ·row over the whole vocabulary, in float64."""
        gram = self.bias.new_zeros(2 * [self.weight.shape[1] + 1], dtype=torch.float64)
        for block in map(Tensor.double, self.centred_blocks()):
            gram.addmm_(block.T, block)
        return gram

    @cached_property
    def _wide_weight(self) -> Float[Tensor, "vocab d_model"]:
        return self.weight.to(self.bias)

    @cached_property
    def _mean_row(self) -> Float[Tensor, " d_model+1"]:
        return torch.cat([self.weight.mean(0, dtype=self.bias.dtype), self.bias.mean()[None]])
