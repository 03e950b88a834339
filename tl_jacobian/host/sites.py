"""What a hook point's name says about it."""

from __future__ import annotations

import re


def resid_site(layer: int, n_layers: int) -> str:
    """The hook point of the stream that block `layer` reads, or that the last block writes."""
    return f"blocks.{layer}.hook_resid_pre" if layer < n_layers else f"blocks.{layer - 1}.hook_resid_post"


def site_layer(site: str) -> int | None:
    """The block that a hook point or a module is part of."""
    match = re.match(r"blocks\.(\d+)(\.|$)", site)
    return int(match[1]) if match else None


def is_embedding(site: str) -> bool:
    """Whether the site comes before the first block."""
    return site_layer(site) is None and re.search(r"(?<!un)embed|rotary", site) is not None


def precedes_cache_write(site: str) -> bool:
    """Whether a block reaches the site before it writes its own keys and values."""
    inputs = r"hook_(in|resid_pre|attn_in|[qkv]|[qkv]_input)$"
    return re.match(rf"blocks\.\d+\.((attn\.)?{inputs}|ln1\.|attn\.(qkv|[qkv]|[qk]_norm)\.)", site) is not None


def has_heads_first(site: str, ndim: int) -> bool:
    """Whether the activation is `[batch, head, pos, d_head]`, as around the bridge's norms of queries and keys."""
    return ndim == 4 and re.search(r"[qk]_norm", site) is not None


def is_mid_stream(site: str) -> bool:
    """Whether the site is the stream between a block's attention and its MLP. See `host.skip`."""
    return site.endswith(".hook_resid_mid")
