"""Telling one model's weights from another's."""

from __future__ import annotations

import torch
import xxhash
from torch import Tensor

from tl_jacobian.core.fallback import check_vectors
from tl_jacobian.host.facts import ModelFacts


def weights_checksum(facts: ModelFacts) -> str:
    """A hash of every bit of every parameter, in order. It is the same on every device."""
    checksum = xxhash.xxh3_64()
    for parameter in facts.model.parameters():
        checksum.update(parameter.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return checksum.hexdigest()


class WeightWatch:
    """Notices that weights have changed, also through `.data`, without moving them off their device."""

    def __init__(self, facts: ModelFacts) -> None:
        self._facts = facts
        self._vector = check_vectors(
            max(p.shape[-1] for p in facts.model.parameters() if p.ndim), like=torch.empty(0, device="cpu")
        )
        self._first = self._products()

    def changed(self) -> bool:
        now = self._products()
        return len(now) != len(self._first) or not all(map(torch.equal, now, self._first))

    def _products(self) -> list[Tensor]:
        def product(weight: Tensor) -> Tensor:
            if weight.ndim < 2 or not weight.is_floating_point():
                return weight.clone() if weight.ndim < 2 else weight.sum(-1)
            return weight @ self._vector[: weight.shape[-1]].to(weight)

        with torch.no_grad():
            return [product(parameter.detach()).nan_to_num() for parameter in self._facts.model.parameters()]


def weight_processing(facts: ModelFacts) -> tuple[str, ...]:
    """The weight processing in effect. Neither host records it, so it is read off the weights."""
    model = facts.model

    def centred(weight: Tensor) -> bool:
        rows = weight[:8].detach().float()
        return bool(rows.mean(-1).abs().max() < max(1e-6, torch.finfo(facts.dtype).eps / 20) * rows.std())

    processed = facts.is_bridge and model._weights_processed
    gain = getattr(getattr(model, "ln_final", None), "weight", None) if processed else None
    found = {
        "compatibility_mode": getattr(model, "compatibility_mode", False),
        "fold_ln": str(facts.cfg.normalization_type).endswith("Pre")
        or (gain is not None and torch.equal(gain, gain.round())),
        "center_writing_weights": centred(model.W_E),
        "center_unembed": centred(model.unembed.W_U),
    }
    return tuple(name for name, active in found.items() if active)
