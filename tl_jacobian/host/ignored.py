"""Hook points that accept a hook, where an edit would then do nothing."""

from __future__ import annotations

import re

from tl_jacobian.host.frames import enclosing_calls
from tl_jacobian.host.sites import site_layer
from tl_jacobian.host.versions import has_bridge

# HookedTransformer runs each of these only if its option is on. The bridge itself refuses a hook on one that is off.
_OPTIONS = {
    "hook_result": "use_attn_result",
    "hook_attn_in": "use_attn_in",
    "hook_mlp_in": "use_hook_mlp_in",
    **dict.fromkeys(["hook_q_input", "hook_k_input", "hook_v_input"], "use_split_qkv_input"),
}


def check_editable(site: str) -> None:
    """Refuse the sites that hold no vector for each token. Several families only show a copy of them to hooks."""
    if re.search(r"(hook_pattern|hook_attn_scores|rotary_emb\.hook_in)$", site):
        raise ValueError(f"{site} does not hold a vector for each token that the model goes on to use. Change at=.")


def witness_of(site: str) -> str | None:
    """If the host may skip `site` in silence, a site next to it that always runs, from which to `check_reached`."""
    if has_bridge() or not (site == "hook_embed" or site.rpartition(".")[2] in _OPTIONS):
        return None
    return f"blocks.{site_layer(site) or 0}.hook_resid_pre"


def check_reached(site: str) -> None:
    """Raise if the running pass skips `site`."""
    call, generation = enclosing_calls()
    if call is None:
        return
    if site == "hook_embed":
        if generation and call.tokens is None:
            raise ValueError(
                "HookedTransformer.generate never runs hook_embed, so it would ignore this edit. "
                "Edit at blocks.0.hook_resid_pre."
            )
    elif not getattr(call.model.cfg, option := _OPTIONS[site.rpartition(".")[2]]):
        raise ValueError(f"the model would ignore an edit at {site}, which is off. Call model.set_{option}(True).")
