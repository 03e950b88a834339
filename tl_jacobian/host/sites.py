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


def precedes_cache(site: str) -> bool:
    """Whether a pass reaches the site before it has written anything to its KV cache."""
    pattern = r"(?<!un)embed|^blocks\.0\.(hook_resid_pre|hook_in|ln1\.|attn\.(hook_in|hook_[qkv]$|[qkv]\.))"
    return re.search(pattern, site) is not None


def is_mid_stream(site: str) -> bool:
    """Whether an edit here must be made in place.

    On the bridge, `hook_resid_mid` is the input of the MLP branch, and a replacement would miss the skip.
    It is the very tensor that the skip holds, though, so an edit in place reaches both.
    """
    return site.endswith(".hook_resid_mid")
