"""Taps on tensors that no hook point shows in every family."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tl_jacobian.host.taps import on_call, replaced

SOFTMAXES = {torch.softmax, Tensor.softmax, nn.functional.softmax}
_PRODUCTS = {torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm, torch.baddbmm, Tensor.baddbmm}

Factors = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Operands(NamedTuple):
    """What attention really multiplies. `scores` go into the softmax, so they are scaled, biased and masked."""

    queries: Float[Tensor, "batch head pos d_head"]
    keys: Float[Tensor, "batch head pos d_head"]
    scores: Float[Tensor, "batch head pos key"] | None
    pattern: Float[Tensor, "batch head pos pos"]
    values: Float[Tensor, "batch head pos d_value"]

    def by_head(self, n_prompts: int) -> Operands:
        """In the shapes above. Some families merge the first two axes, or broadcast one head of keys."""
        shape = n_prompts, self.pattern.shape[:-2].numel() // n_prompts, -1, -1
        return Operands(*(x if x is None else x.reshape(n_prompts, -1, *x.shape[-2:]).expand(shape) for x in self))  # type: ignore[arg-type]

    def detach(self) -> Operands:
        """To be kept, without the graph and without the scores, which only a probe needs."""
        return Operands(self.queries.detach(), self.keys.detach(), None, self.pattern.detach(), self.values.detach())


@dataclass(frozen=True)
class AttentionTap:
    """The `Operands` of an attention module, known as the factors of the products on either side of its softmax."""

    module: nn.Module

    def attach(self, note: Callable[[Any], object], *, swap: Factors | None = None) -> AbstractContextManager[Any]:
        """Show them to `note`. `swap` changes the factors of each batched product before the softmax."""
        call, thread = self.module._call_impl, threading.get_ident()

        def watched(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return call(*args, **kwargs)
            with _Products(note, swap):
                return call(*args, **kwargs)

        return replaced([(self.module, "_call_impl", watched)])


class _Products(TorchFunctionMode):
    def __init__(self, note: Callable[[Operands], object], swap: Factors | None) -> None:
        super().__init__()
        self._note, self._swap = note, swap
        self._factors: tuple[Tensor, Tensor] | None = None
        self._scores: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in SOFTMAXES and self._factors:
            self._scores = args[0]
        elif func in _PRODUCTS:
            named = {name: value for name, value in kwargs.items() if not name.startswith("batch")}
            given = [*args, *(kwargs[name] for name in ("batch1", "batch2") if name in kwargs)]
            if len(given) > 1 and given[-2].ndim == given[-1].ndim > 2:  # Not a product with a weight.
                return func(*given[:-2], *self._see(*given[-2:]), **named)
        return func(*args, **kwargs)

    def _see(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        if self._factors and self._scores is not None:
            self._note(Operands(self._factors[0], self._factors[1].mT, self._scores, left, right))
            self._factors = self._scores = None
            return left, right
        self._factors = left, right
        return self._swap(left, right) if self._swap else self._factors


@dataclass(frozen=True)
class ArgumentTap:
    """The argument at some place in a module's call."""

    module: nn.Module
    place: int

    def attach(self, note: Callable[[Any], object]) -> AbstractContextManager[Any]:
        return on_call(self.module, lambda call: note(call[self.place]) if self.place in call else None)
