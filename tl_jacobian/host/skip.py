"""Making an edit in the middle of a block reach the skip connection."""

from __future__ import annotations

import weakref
from contextlib import ExitStack
from typing import Any

from jaxtyping import Float
from torch import Tensor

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
    if _CARRIED not in block:
        # Kept in the block's frame, so that the change and its hooks end with the call, even one that is cut short.
        block[_CARRIED] = _Carried(site, block["self"])
    block[_CARRIED].change += change


class _Carried:
    """A change on its way to the skip. Its hooks stay on the block for as long as it lives."""

    def __init__(self, site: str, block: Any) -> None:
        self.site = site
        self.change: Any = 0
        hooks = ExitStack()
        self.detach = weakref.finalize(self, hooks.close)
        hooks.enter_context(block.hook_out.register_forward_pre_hook(_refuse_undelivered))
        if (output := getattr(block, "hook_mlp_out", None)) is not None:
            output.add_hook(_deliver)  # Not a torch hook: some families run a point only if the host knows its hooks.
            hooks.callback(_remove, output, output.fwd_hooks[-1])


def _take() -> _Carried | None:
    carried = (_running_block() or {}).pop(_CARRIED, None)
    if carried is not None:
        carried.detach()
    return carried


def _deliver(output: Tensor, hook: Any) -> Tensor | None:
    carried = _take()
    return None if carried is None else output + carried.change.to(output).reshape(output.shape)


def _refuse_undelivered(*_: Any) -> None:
    if (carried := _take()) is not None:
        raise ValueError(f"on this model an edit at {carried.site} would miss the stream. Edit at hook_resid_post.")


def _remove(point: Any, handle: Any) -> None:
    handle.hook.remove()
    point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]


def _running_block() -> dict[str, Any] | None:
    """The variables of the bridge's innermost block."""
    for frame in stack():
        if frame.f_code.co_name == "forward" and frame.f_globals.get("__name__", "").startswith("transformer_lens"):
            variables = frame.f_locals
            if "hook_resid_mid" in getattr(variables.get("self"), "hook_aliases", ()):
                return variables
    return None
