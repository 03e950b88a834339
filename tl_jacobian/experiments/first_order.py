"""What an edit does to first order, by the fastest route that agrees with plain autograd."""

from __future__ import annotations

import dataclasses
import warnings
from contextlib import nullcontext

import torch
from torch import Tensor

from tl_jacobian.core.fallback import SlowRouteWarning, attempt
from tl_jacobian.core.forward_mode import Expansion, Function, Outputs, by_backward_mode, by_forward_mode, with_graph
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.host.model import Host
from tl_jacobian.host.sites import site_layer
from tl_jacobian.host.taps import attached
from tl_jacobian.jacobian.guards import branch_guards
from tl_jacobian.jacobian.linearise.lineariser import CHECK_EVERY
from tl_jacobian.jacobian.linearise.verify import TOLERANCE


class FirstOrder:
    """Differentiates passes by the strength of an edit at `site`. It lasts for one analysis.

    Forward mode ignores `no_grad` and backward hooks, so under a hook that is not ours every pass faces a backward
    pass. Otherwise one does in every `CHECK_EVERY` prompts. `reason` says why forward mode was given up, if it was.
    """

    def __init__(self, host: Host, site: str) -> None:
        self._host, self._site = host, site
        self._unknown_hooks = any(hook.description is None for hook in host.hooks.all)
        self._unchecked = CHECK_EVERY
        self.reason: str | None = None
        if self._unknown_hooks and host.is_half:
            self._give_up("in half precision its check is too coarse to vouch for a hook")

    @property
    def check_is_due(self) -> bool:
        return self._unchecked >= CHECK_EVERY

    def expand(self, function: Function, n_prompts: int) -> Expansion:
        """`function` runs the model on that many prompts with the edit at a given strength, and returns tensors."""
        host, checks = self._host, self.check_is_due or self._unknown_hooks
        self._unchecked = (0 if self.check_is_due else self._unchecked) + n_prompts
        like = torch.empty(0, dtype=host.work_dtype, device=host.device)
        tolerance = 4 * TOLERANCE[host.dtype]  # The check compares one random number, and not a norm.
        failures: list[str] = []

        def run(strength: Tensor) -> Outputs:
            with host.differentiating() if torch.is_grad_enabled() else nullcontext():
                return function(strength)

        with attached(branch_guards(host, range(site_layer(self._site) or 0, host.n_layers))):
            if self.reason is None:
                with attempt(failures.append):
                    return by_forward_mode(run, like, tolerance if checks else None)
            # Outside `attempt`, so that a fault in the pass itself, such as a wrong site, is raised as it is.
            zero, values = with_graph(run, like)
        with attempt(self._refuse):
            # This route is autograd's own. Its check looks only for a backward pass that is not linear.
            expansion = by_backward_mode(zero, values, max(tolerance, 1e-2))
        if failures:
            self._give_up(failures[0])
        return expansion

    def routed(self, provenance: Provenance) -> Provenance:
        if self.reason is None:
            return dataclasses.replace(provenance, route="forward_mode")
        return dataclasses.replace(provenance, route="autograd", routes={"forward_mode": self.reason})

    def _give_up(self, reason: str) -> None:
        self.reason = reason
        warnings.warn(
            f"forward mode does not hold for {self._host.name} as it is hooked: {reason}. Two backward passes are "
            "used instead, which is slower.",
            SlowRouteWarning,
            stacklevel=4,
        )

    def _refuse(self, reason: str) -> None:
        raise ValueError(
            f"an edit at {self._site} cannot be carried forward through {self._host.name}: {reason}. A backward hook "
            "must be linear and differentiable, and each operation needs a forward derivative or a second backward "
            "one. Remove the hook or the layer that lacks them."
        )
