"""Holding a model still while it is measured, and leaving it as it was."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tl_jacobian.host.taps import replaced

_LOCKS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()
_WAITING_METHODS = ("forward", "generate", "run_with_hooks", "run_with_cache", "hooks", "add_hook", "reset_hooks")


def model_lock(model: nn.Module) -> Any:
    return _LOCKS.setdefault(model, threading.RLock())


@contextmanager
def exclusive(model: nn.Module) -> Iterator[None]:
    """Make other threads wait before they analyse the model, run it or hook it."""
    lock = model_lock(model)
    with lock:
        # A `forward` that the user replaced is one of their hooks, and must stay in sight.
        names = [name for name in _WAITING_METHODS if name not in vars(model)]
        with replaced([(model, name, partial(_in_turn, lock, getattr(model, name))) for name in names]):
            yield


def _in_turn(lock: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with lock:
        return method(*args, **kwargs)


def wrapped_forward(wrapper: Callable[..., Any], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`wrapper(forward, ...)`, under a name that is not taken for a hook of the user's."""
    return wrapper(forward, *args, **kwargs)


@contextmanager
def frozen(parameters: Iterable[Tensor]) -> Iterator[None]:
    """For a while, let no gradient reach the weights. Inference tensors take none anyway."""
    trainable = [p for p in parameters if p.requires_grad and not p.is_inference()]
    try:
        for parameter in trainable:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


class OrdinaryTensors(TorchFunctionMode):
    """Lets tensors that were made under `inference_mode` enter a graph. They are aliased, not copied."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError as error:  # Looking through every call's arguments would take longer than most calls.
            if "Inference tensors" not in str(error):
                raise
        args, kwargs = tree_map_only(Tensor, ordinary, (args, kwargs or {}))
        return func(*args, **kwargs)


def ordinary(x: Tensor) -> Tensor:
    """x, or an alias of it that is not an inference tensor."""
    if not x.is_inference():
        return x
    alias = torch.empty(0, dtype=x.dtype, device=x.device)
    return alias.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
