"""Finding out, exactly and at any precision, what the user's hooks do to the derivative in one pass."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils._pytree import tree_leaves

from tl_jacobian.core.fallback import check_vectors
from tl_jacobian.core.gradients import ancestors
from tl_jacobian.core.subspace import Subspace
from tl_jacobian.host.hooks import EVERY_MODULE, Hook
from tl_jacobian.host.model import Host
from tl_jacobian.host.taps import Tap, has_backward_hooks, on_call
from tl_jacobian.jacobian.linearise.graph import is_input

# What is added here is only summed or multiplied by a weight, or else meets a norm, whose input is read from the pass.
ADDITIVE_SITES = (
    "hook_resid_pre",
    "hook_resid_mid",
    "hook_resid_post",
    "hook_attn_out",
    "hook_mlp_out",
    "mlp.hook_post",
)


@dataclass
class Effects:
    """What hooks did within one block, and between it and the next.

    Every hook that changed anything is among the `editors`. Some added a constant, which leaves the derivative's
    form alone. Some `removed` subspaces after the block, as they declare. The others are `nonlinear` if their
    derivative was seen to differ from the identity, and `opaque` if it cannot be tested apart from the block.
    """

    editors: list[Hook] = field(default_factory=list)
    removed: list[Subspace] = field(default_factory=list)
    nonlinear: list[Hook] = field(default_factory=list)
    opaque: list[Hook] = field(default_factory=list)
    spans_blocks: bool = False  # A backward hook is on a module that began before this block's input.


class HookAudit:
    """Watches the hooks during one pass. A hook counts for the block in which it runs, whatever its name."""

    def __init__(self, host: Host, stack: ExitStack, between_blocks: Callable[[], bool]) -> None:
        self._host, self._between_blocks = host, between_blocks
        self._everywhere = [hook for hook in host.hooks.all if hook.site == EVERY_MODULE]
        self._effects = Effects()
        self.editors: list[Hook] = list(self._everywhere)
        self.retaining: list[Tensor] = []  # Activations that keep their gradient, which our checks would add to.
        for module, hooks in host.hooks.by_module().items():
            watch = self._watch_point if all(hook.edits_activation_only for hook in hooks) else self._watch_module
            watch(module, hooks, stack)

    def take(self) -> Effects:
        """The effects since the last call."""
        effects, self._effects = self._effects, Effects()
        effects.editors += self._everywhere
        effects.opaque += self._everywhere
        return effects

    def _note(self, hooks: list[Hook], kind: list[Hook] | None = None) -> None:
        self.editors += hooks
        self._effects.editors += hooks
        if kind is not None:
            kind += hooks

    def _watch_module(self, module: nn.Module, hooks: list[Hook], stack: ExitStack) -> None:
        entered: list[Effects] = []

        def note() -> None:
            self._note(hooks, self._effects.nonlinear if any(h.stands_in for h in hooks) else self._effects.opaque)

        def enter(_: Any) -> None:
            note()
            entered[:] = [self._effects]

        def leave(output: Any) -> None:
            note()
            self._notice(output)
            self._effects.spans_blocks |= has_backward_hooks(module) and entered[0] is not self._effects

        stack.enter_context(on_call(module, enter))
        stack.enter_context(Tap(module).attach(leave))

    def _hides_constants(self, point: nn.Module) -> bool:
        """Whether a constant that is added at this point could change the block's formula unseen.

        One at a pattern, a norm's scale or a router's weights does change it, and half precision is too coarse to tell.
        """
        host = self._host
        if not host.is_half or self._between_blocks():
            return False
        sites = (f"blocks.{layer}.{name}" for layer in range(host.n_layers) for name in ADDITIVE_SITES)
        return not any(host.has_point(site) and host.point(site) is point for site in sites)

    def _notice(self, activation: Any) -> None:
        self.retaining += [x for x in tree_leaves(activation) if isinstance(x, Tensor) and x.retains_grad]

    def _watch_point(self, module: nn.Module, hooks: list[Hook], stack: ExitStack) -> None:
        before: list[Any] = []
        readers: set[Hook] = set()

        def call(hook: Hook, function: Callable[..., Any], *args: Any) -> Any:
            version = getattr(args[-1], "_version", None)
            result = function(*args)
            if (result is None or result is args[-1]) and getattr(args[-1], "_version", None) == version:
                readers.add(hook)
            return result

        def remember(x: Any) -> None:
            on_graph = isinstance(x, Tensor) and x.requires_grad
            before[:] = x, getattr(x, "_version", None), get_gradient_edge(x) if on_graph else None

        def compare(y: Any) -> None:
            x, version, edge = before
            writers = [hook for hook in hooks if hook not in readers]
            self._notice([x, y])
            before.clear()
            readers.clear()
            untouched = getattr(y, "_version", None) == version
            if any(
                getattr(tensor, "_backward_hooks", None) for tensor in (x, y)
            ):  # A hook has hooked the tensor's gradient.
                self._note(hooks, self._effects.opaque)
            if untouched and y is x:
                return
            if self._between_blocks() and all(hook.removes is not None for hook in writers):
                self._note(writers)
                self._effects.removed += [subspace for hook in writers for subspace in hook.removes or ()]
            elif not _adds_a_constant(y, edge):
                self._note(writers, self._effects.nonlinear)
            elif not (untouched and isinstance(y, Tensor) and y.is_set_to(x)):  # The bridge returns views.
                self._note(writers, self._effects.opaque if self._hides_constants(module) else None)

        for hook in hooks:
            stack.enter_context(hook.wrapped(partial(call, hook)))
        stack.enter_context(Tap(module).attach(remember, first=True))
        stack.enter_context(Tap(module).attach(compare))


def _adds_a_constant(output: Any, edge: GradientEdge | None) -> bool:
    """Whether the gradient passes to the hook's input unchanged, and goes nowhere else in the stream."""
    if not (isinstance(output, Tensor) and output.requires_grad):
        return edge is None
    own = edge and edge.node
    if any(is_input(node) and node is not own for node in ancestors(output, lambda node: node is own)):
        return False
    if edge is None:
        return True
    cotangent = check_vectors(*output.shape, like=output)
    (gradient,) = torch.autograd.grad(output, [edge], cotangent, retain_graph=True, allow_unused=True)
    return gradient is not None and torch.equal(gradient, cotangent)
