"""Our own temporary changes to a model: hooks, and replaced attributes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

Edit = Callable[[Tensor], Tensor | None]
BlockCall = dict[str | int, Any]  # The arguments that a module was called with, by name or by place.


class OwnHook:
    """A torch hook of ours. It leaves alone any pass that another thread had already begun."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._thread = function, threading.get_ident()

    def __call__(self, *args: Any) -> Any:
        return self._function(*args) if threading.get_ident() == self._thread else None


@dataclass(frozen=True)
class Tap:
    """A tensor in the forward pass: a module's output, or else its first input."""

    module: nn.Module
    input: bool = False

    def attach(self, edit: Edit, *, first: bool = False) -> AbstractContextManager[Any]:
        """Call `edit` on the tensor, after the hooks already there unless `first`. It may replace it."""
        if not (self.input or first) and has_backward_hooks(self.module):
            # Torch joins a backward hook to the graph after the forward hooks, so only outside the call is after it.
            call, own = self.module._call_impl, OwnHook(edit)

            def outside(*args: Any, **kwargs: Any) -> Any:
                output = call(*args, **kwargs)
                return output if (edited := own(output)) is None else edited

            return replaced([(self.module, "_call_impl", outside)])
        if not self.input:
            return self.module.register_forward_hook(OwnHook(lambda _, __, output: edit(output)), prepend=first)

        def before(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
            edited = edit(args[0])
            return None if edited is None else (edited, *args[1:])

        return self.module.register_forward_pre_hook(OwnHook(before), prepend=first)


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def on_call(module: nn.Module, note: Callable[[BlockCall], object]) -> RemovableHandle:
    """Show `note` the arguments of each call of the module."""

    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        note(dict([*enumerate(args), *kwargs.items()]))

    return module.register_forward_pre_hook(OwnHook(before), with_kwargs=True)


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
