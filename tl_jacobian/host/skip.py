"""Making an edit in the middle of a block reach the skip connection."""

from __future__ import annotations

import weakref
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from tl_jacobian.host.frames import stack

_CARRIED = "tl_jacobian_carried"


def reach_skip(site: str, change: Float[Tensor, "batch pos d_model"]) -> None:
    """Add to the skip connection of the running block a change that was made at its `hook_resid_mid`.

    On the bridge that hook point is only the input of the MLP branch. The skip holds the tensor from before the
    hooks, which a user's hook may hold too, so it must not be edited in place. The change is instead added to the
    MLP's output, after every hook there has run. HookedTransformer needs none of this.
    """
    block = _running_block()
    if block is None:
        return
    output = getattr(block["self"], "hook_mlp_out", None)
    if not isinstance(output, nn.Module):
        raise ValueError(f"on this model an edit at {site} would miss the residual stream. Edit at hook_resid_post.")
    if _CARRIED not in block:
        # Kept in the block's frame, so that the change and its hook end with the call, even one that is cut short.
        block[_CARRIED] = carried = _Carried()
        carried.detach = weakref.finalize(carried, output.register_forward_hook(_deliver).remove)
    block[_CARRIED].change += change


class _Carried:
    change: Any = 0
    detach: Any


def _deliver(_: nn.Module, __: Any, output: Tensor) -> Tensor | None:
    carried = (_running_block() or {}).pop(_CARRIED, None)
    if carried is None:
        return None
    carried.detach()
    return output + carried.change.to(output).reshape(output.shape)


def _running_block() -> dict[str, Any] | None:
    """The variables of the bridge's innermost block."""
    for frame in stack():
        if frame.f_code.co_name == "forward" and frame.f_globals.get("__name__", "").startswith("transformer_lens"):
            variables = frame.f_locals
            if "hook_resid_mid" in getattr(variables.get("self"), "hook_aliases", ()):
                return variables
    return None
