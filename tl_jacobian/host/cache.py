"""Sharing keys and values between passes, on either host."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tl_jacobian.core.devices import CPU
from tl_jacobian.core.fallback import Failed
from tl_jacobian.host.layout import Layout
from tl_jacobian.host.model import Host


@dataclass(frozen=True)
class Past:
    """Each layer's keys and values for earlier tokens. Unlike a host's cache, no pass changes it."""

    layers: list[tuple[Float[Tensor, "batch head pos d_head"], Float[Tensor, "batch head pos d_head"]]]
    real: Bool[Tensor, "batch pos"]

    @property
    def width(self) -> int:
        return self.real.shape[1]

    def crop(self, width: int) -> Past:
        return Past([(k[:, :, :width], v[:, :, :width]) for k, v in self.layers], self.real[:, :width])

    def select(self, rows: slice) -> Past:
        return Past([(k[rows], v[rows]) for k, v in self.layers], self.real[rows])

    def repeat(self, times: int) -> Past:
        """Each row `times` times over. A single row is not copied."""

        def spread(x: Tensor) -> Tensor:
            return x[:, None].expand(-1, times, *x.shape[1:]).flatten(0, 1)

        return Past([(spread(k), spread(v)) for k, v in self.layers], spread(self.real))

    @staticmethod
    def join(parts: list[Past]) -> Past:
        """One batch, padded on the left, which keeps distances right for sliding windows."""
        width = max(part.width for part in parts)

        def stack(tensors: Any) -> Tensor:
            return torch.cat([torch.nn.functional.pad(x, (0, 0, width - x.shape[-2], 0)) for x in tensors])

        layers = [tuple(map(stack, zip(*layer))) for layer in zip(*(part.layers for part in parts))]
        return Past([(k, v) for k, v in layers], stack(part.real[..., None] for part in parts)[..., 0])


class CachedPass:
    """The `options` that make `Host.forward` continue from `past`; afterwards, `extended()` is the new past.

    `visible` packs a tree of continuations into one row: it says which new tokens each new token sees.
    """

    def __init__(
        self,
        host: Host,
        tokens: Int[Tensor, "batch pos"],
        past: Past | None = None,
        visible: Bool[Tensor, "pos pos"] | None = None,
    ) -> None:
        self.host = host
        new = torch.ones(tokens.shape, dtype=torch.bool, device=host.device)
        self.real = new if past is None else torch.cat([past.real, new], 1)
        offset = self.real.sum(1, keepdim=True).cpu() - tokens.shape[1]
        positions = offset + (torch.arange(tokens.shape[1], device=CPU) if visible is None else visible.sum(-1) - 1)
        layout = Layout(positions, positions.amax(1) + 1, 0 if past is None else past.width)
        self.options: dict[str, Any] = {"layout": layout}
        if host.is_bridge:
            self._cache = self.options["past_key_values"] = _bridge_cache(past)
        else:
            self._cache = self.options["past_kv_cache"] = _hooked_cache(host, len(tokens), past)
        if past is not None and visible is not None:
            earlier = past.real[:, None].expand(-1, len(visible), -1)
            seen = torch.cat([earlier, visible.to(host.device).expand(len(tokens), -1, -1)], -1)
            mask = torch.zeros(seen.shape, dtype=host.dtype, device=host.device)
            mask.masked_fill_(~seen, torch.finfo(host.dtype).min)
            self.options["attention_mask"] = mask[:, None]
            self.options["position_ids"] = seen.sum(-1) - 1
        elif host.is_bridge and not self.real.all():
            self.options["attention_mask"] = self.real.long()

    def extended(self) -> Past:
        if self.host.is_bridge:
            layers = [(layer.keys, layer.values) for layer in self._cache.layers]
        else:
            layers = [(e.past_keys.transpose(1, 2), e.past_values.transpose(1, 2)) for e in self._cache.entries]
        past = Past([(k, v) for k, v in layers if k.shape[2]], self.real)
        if not past.layers or any(k.shape[2] != past.width for k, _ in past.layers):  # Hosts ignore unknown arguments.
            raise Failed("the model does not keep keys and values in the cache that it is given")
        return past


def _bridge_cache(past: Past | None) -> Any:
    from transformers import DynamicCache

    cache = DynamicCache()  # With no config it keeps every position, also under a sliding window.
    for index, (keys, values) in enumerate(past.layers if past else []):
        cache.update(keys[:, :, :0], values[:, :, :0], index)
        cache.layers[index].keys, cache.layers[index].values = keys, values  # `update` would copy them.
    return cache


def _hooked_cache(host: Host, batch: int, past: Past | None) -> Any:
    import transformer_lens

    kind = next(cls for name, cls in vars(transformer_lens).items() if name.endswith("KeyValueCache"))
    cfg = copy.copy(host.cfg)
    cfg.dtype = host.dtype
    cache = kind.init_cache(cfg, host.device, batch)
    if past is not None:
        cache.previous_attention_mask = past.real.long()
        for entry, (keys, values) in zip(cache.entries, past.layers):
            entry.past_keys, entry.past_values = keys.transpose(1, 2), values.transpose(1, 2)
    return cache
