"""What can be known about the user's hooks."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from tl_jacobian.core.subspace import Subspace
from tl_jacobian.host.taps import OwnHook, replaced

_REGISTRIES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_LIBRARIES = ("transformer_lens", "transformers", "accelerate", "tl_jacobian.host")
EVERY_MODULE = "every module"


def portable(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Promise that a hook keeps no state, and does the same to a token whatever the batch, padding or cache.

    Analyses show any other hook one whole prompt at a time, which is always right but slower. Returns a marked copy
    of `hook`, so it also works as a decorator.

    Example:
        >>> halve = tj.portable(lambda activation, hook: activation / 2)
        >>> with model.hooks(fwd_hooks=[("blocks.1.hook_mlp_out", halve)]):
        ...     matrix = tj.logit_matrix(model, prompts[:4], ["", " and"])
    """
    if not callable(hook):
        raise TypeError(f"hook must be a function, but got {type(hook).__name__}. Mark each hook, not the list.")
    marked: Any = partial(hook)
    marked.portable = True
    return marked


@dataclass(frozen=True, eq=False)
class Hook:
    """One of the user's changes to the pass.

    It is an entry in a torch `registry`, or without one a module that `stands_in` for a hook point, or a replaced
    `forward` method. The last four fields are what the callable says about itself:

    - `portable`: see that function.
    - `removes`: its derivative, as the subspaces that it projects out of every token.
    - `description`: a value that identifies exactly what it does.
    - `min_length`: the shortest prompt that has all of its positions.
    """

    module: nn.Module
    site: str
    registry: dict[int, Any] | None = None
    key: int = 0
    stands_in: bool = False
    portable: bool = False
    removes: tuple[Subspace, ...] | None = None
    description: Any = None
    min_length: int = 0

    @property
    def edits_activation_only(self) -> bool:
        """Whether all that it can do is to change a hook point's activation."""
        return is_hook_point(self.module) and self.registry is self.module._forward_hooks

    @contextmanager
    def wrapped(self, wrapper: Callable[..., Any]) -> Iterator[None]:
        """For a while, call `wrapper(function, *args)` in place of this registry entry, keeping its turn."""
        if self.registry is None or self.key not in self.registry:
            yield
            return
        function = self.registry[self.key]
        try:
            self.registry[self.key] = partial(wrapper, function)
            yield
        finally:
            if self.key in self.registry:
                self.registry[self.key] = function


def is_hook_point(module: nn.Module) -> bool:
    return "fwd_hooks" in vars(module)


def stands_in(module: nn.Module, path: str) -> bool:
    """Whether the module has taken a hook point's place, as an attached autoencoder does."""
    return path.rpartition(".")[2].startswith("hook_") and not is_hook_point(module) and not _from_library(module)


class ActiveHooks:
    """The user's hooks on a model, as they were when this was made."""

    def __init__(self, modules: Mapping[nn.Module, str]) -> None:
        root = next(iter(modules))
        places = [(module, path, getattr(module, name)) for module, path in modules.items() for name in _REGISTRIES]
        places += [(root, EVERY_MODULE, getattr(nn.modules.module, f"_global{name}")) for name in _REGISTRIES]
        self._places = places
        self.all = [hook for place in places if place[2] for hook in _registered(*place)]
        self._keys = {hook.key for hook in self.all}
        for module, path in modules.items():
            if stands_in(module, path):
                self.all.append(Hook(module, path, stands_in=True, portable=vars(module).get("portable") is True))
            elif "forward" in vars(module) and not _from_library(vars(module)["forward"]):
                self.all.append(Hook(module, path or "the model"))

    @property
    def sites(self) -> tuple[str, ...]:
        return tuple(sorted({hook.site for hook in self.all}))

    @property
    def portable(self) -> bool:
        """Whether an analysis may batch, pad, crop and cache. If not, the hooks see one whole prompt at a time."""
        return all(hook.portable for hook in self.all)

    def by_module(self) -> dict[nn.Module, list[Hook]]:
        found: dict[nn.Module, list[Hook]] = {}
        for hook in self.all:
            found.setdefault(hook.module, []).append(hook)
        return found

    def check_reach(self, shortest: int) -> None:
        """Raise, as the user's own pass would, if a hook counts back past the start of a prompt this short."""
        for hook in self.all:
            if hook.min_length > shortest:
                raise ValueError(
                    f"position {-hook.min_length} of the hook at {hook.site} is outside the shortest prompt, which "
                    f"has {shortest:,} tokens. Change positions=, or drop the prompt."
                )

    def none(self) -> ActiveHooks:
        """What is active while these are muted."""
        silent = copy.copy(self)
        silent.all = []
        return silent

    def are_unchanged(self) -> bool:
        """Whether no hook has come or gone since they were found."""
        keys = set()
        for module, _, registry in self._places:
            for key, function in tuple(registry.items()) if registry else ():
                if key in self._keys or _is_users(module, key, function):
                    keys.add(key)
        return keys == self._keys

    def check_unchanged(self) -> None:
        if not self.are_unchanged():
            raise ValueError(
                "the model's hooks changed in the middle of an analysis. If another thread uses this model, let it "
                "wait, or give it a copy."
            )

    @contextmanager
    def muted(self, which: Callable[[Hook], bool] = lambda hook: True) -> Iterator[None]:
        """Silence the hooks, or some of them, for a while, keeping their order."""
        with ExitStack() as stack:
            for hook in filter(which, self.all):
                if hook.registry is None:
                    plain = (lambda x: x) if hook.stands_in else partial(type(hook.module).forward, hook.module)
                    stack.enter_context(replaced([(hook.module, "forward", plain)]))
                else:
                    stack.enter_context(hook.wrapped(lambda *_: None))
            yield


def _registered(module: nn.Module, path: str, registry: dict[int, Any]) -> Iterator[Hook]:
    site = str(getattr(module, "name", None) or path) if is_hook_point(module) else path or "the model"
    for key, function in registry.items():
        if _is_users(module, key, function):
            own = _users_callable(function)
            is_portable = getattr(own, "portable", False) is True
            removes = getattr(own, "removes", None) if is_portable else None
            ours = _module_name(own).startswith("tl_jacobian")
            description = getattr(own, "description", None) if ours else None
            min_length = getattr(own, "min_length", 0) if ours else 0
            yield Hook(module, site, registry, key, False, is_portable, removes, description, min_length)


def _is_users(module: nn.Module, key: int, function: Any) -> bool:
    """The libraries hook their own modules. On a hook point, only their permanent hooks are their own."""
    if isinstance(function, OwnHook) or _module_name(_users_callable(function)) == "tl_jacobian.host.skip":
        return False
    if not is_hook_point(module):
        return not _from_library(function)
    permanent = any(handle.is_permanent and handle.hook.id == key for handle in vars(module)["fwd_hooks"])
    return not (permanent and _module_name(_users_callable(function)).startswith("transformer_lens.model_bridge"))


def _module_name(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__module__", ""))


def _from_library(function: Any) -> bool:
    return _module_name(function).startswith(_LIBRARIES)


def _users_callable(function: Any) -> Any:
    """Look through TransformerLens's wrappers, as far as they go."""
    while inspect.isfunction(function) and _module_name(function).startswith("transformer_lens"):
        inside = {**inspect.getclosurevars(function).nonlocals}
        parameters = inspect.signature(function).parameters.values()
        inside.update({p.name: p.default for p in parameters if p.default is not p.empty})
        if not callable(inner := inside.get("_fn", inside.get("hook"))):
            break
        function = inner
    return function
