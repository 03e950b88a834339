"""Our own hooks on a model, and what can be known about the user's."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tl_jacobian.core.subspace import Subspace

Edit = Callable[[Tensor], Tensor | None]

_REGISTRIES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_LIBRARIES = ("transformer_lens", "transformers", "accelerate")


@dataclass(frozen=True)
class Tap:
    """A tensor in the forward pass: a module's output, or else its first input."""

    module: nn.Module
    input: bool = False

    def attach(self, edit: Edit, *, first: bool = False) -> RemovableHandle:
        """Call `edit` on the tensor, after the hooks already there unless `first`. It may replace it."""
        if not self.input:
            return self.module.register_forward_hook(lambda _, __, output: edit(output), prepend=first)

        def before(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
            edited = edit(args[0])
            return None if edited is None else (edited, *args[1:])

        return self.module.register_forward_pre_hook(before, prepend=first)


@contextmanager
def attached(edits: Sequence[tuple[Tap, Edit]]) -> Iterator[None]:
    """Attach `edits` for a while, as torch hooks, which the user's `reset_hooks` leaves alone."""
    with ExitStack() as stack:
        for tap, edit in edits:
            stack.enter_context(tap.attach(edit))
        yield


@contextmanager
def replaced(attributes: Sequence[tuple[Any, str, Any]]) -> Iterator[None]:
    """For a while, give each object's attribute of that name another value."""
    with ExitStack() as stack:
        for owner, name, value in attributes:
            own = vars(owner)
            if name in own:
                stack.callback(own.__setitem__, name, own[name])
            else:
                stack.callback(own.pop, name, None)
            own[name] = value
        yield


def switched(modules: Iterable[nn.Module], *, training: bool) -> AbstractContextManager[None]:
    """For a while, put the modules in train or eval mode."""
    return replaced([(module, "training", training) for module in modules if module.training != training])


@dataclass(frozen=True)
class _Hook:
    module: nn.Module
    site: str
    registry: str
    key: int
    portable: bool
    removes: tuple[Subspace, ...] | None


class ActiveHooks:
    """The user's hooks on a model.

    A hook is *portable* if it says so (`portable = True` on the callable, as our steering hooks do): it
    keeps no state, and does the same to a token whatever the batch, padding or cache. Any other hook may
    index positions or count its calls, so it is shown only whole, unpadded prompts, or its effect is checked.

    A hook may also state its derivative: `removes` lists the subspaces that it projects out of every token.
    """

    def __init__(self, modules: Mapping[nn.Module, str]) -> None:
        self._hooks: list[_Hook] = []
        for module, path in modules.items():
            is_point = hasattr(module, "fwd_hooks")
            for registry in _REGISTRIES:
                for key, function in getattr(module, registry).items():
                    # The libraries hook their own modules, but only users hook a hook point.
                    if is_point or not str(getattr(function, "__module__", "")).startswith(_LIBRARIES):
                        site = str(getattr(module, "name", None) or path) if is_point else path
                        own = _users_callable(function)
                        portable = getattr(own, "portable", False) is True
                        removes = getattr(own, "removes", None) if portable else None
                        self._hooks.append(_Hook(module, site, registry, key, portable, removes))

    @property
    def sites(self) -> tuple[str, ...]:
        return tuple(sorted({hook.site for hook in self._hooks}))

    @property
    def portable(self) -> bool:
        return all(hook.portable for hook in self._hooks)

    @property
    def modules(self) -> dict[nn.Module, str]:
        """Each hooked module, with its site."""
        return {hook.module: hook.site for hook in self._hooks}

    def portable_on(self, module: nn.Module) -> bool:
        return all(hook.portable for hook in self._hooks if hook.module is module)

    def removed_at(self, module: nn.Module) -> tuple[Subspace, ...] | None:
        """The subspaces that its hooks project out, in order, or None unless they all state their derivative."""
        stated = [hook.removes for hook in self._hooks if hook.module is module]
        if any(subspaces is None for subspaces in stated):
            return None
        return tuple(subspace for subspaces in stated for subspace in subspaces or ())

    def edits_output_only(self, module: nn.Module) -> bool:
        """Whether all that its hooks can do is to change a hook point's activation."""
        registries = {hook.registry for hook in self._hooks if hook.module is module}
        return hasattr(module, "fwd_hooks") and registries == {"_forward_hooks"}

    @contextmanager
    def muted(self, *, keep_portable: bool = False) -> Iterator[None]:
        """Silence the hooks for a while, keeping their order."""
        silenced = [hook for hook in self._hooks if not (keep_portable and hook.portable)]
        originals = []
        try:
            for hook in silenced:
                registry = getattr(hook.module, hook.registry)
                if hook.key in registry:
                    originals.append((registry, hook.key, registry[hook.key]))
                    registry[hook.key] = lambda *_: None
            yield
        finally:
            for registry, key, function in originals:
                registry[key] = function


def _users_callable(function: Any) -> Any:
    """Look through TransformerLens's wrappers for the user's callable. If in doubt, it is None."""
    while inspect.isfunction(function) and str(function.__module__).startswith("transformer_lens"):
        inside = {**inspect.getclosurevars(function).nonlocals}
        inside.update({name: p.default for name, p in inspect.signature(function).parameters.items()})
        function = inside.get("_fn", inside.get("hook"))
    return function
