"""Jacobians from the user's own forward passes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tl_jacobian.core.checks import check_int
from tl_jacobian.core.provenance import UNKNOWN_HOOK
from tl_jacobian.host.fingerprint import WeightWatch
from tl_jacobian.host.identity import describe_hooks, unhooked_behaviour
from tl_jacobian.host.layout import OWN_LAYOUT, current_layout
from tl_jacobian.host.model import Host
from tl_jacobian.host.sites import resid_site
from tl_jacobian.host.state import model_lock, wrapped_forward
from tl_jacobian.host.taps import replaced
from tl_jacobian.jacobian.job import depth, stream_reader
from tl_jacobian.jacobian.linearise.capture import Batch
from tl_jacobian.jacobian.linearise.graph import Stream
from tl_jacobian.jacobian.linearise.lineariser import Lineariser
from tl_jacobian.jacobian.reduce import Sums
from tl_jacobian.jacobian.request import Method, Request
from tl_jacobian.jacobian.stack import JacobianStack


class JacobianRecorder:
    """What `record_jacobians` yields. Every row of every pass counts as one prompt."""

    def __init__(self, host: Host, request: Request, memory: float | None) -> None:
        self._host, self._request, self._position = host, request, check_int("position", request.position)
        self._sites: set[str] = set()
        self._edits: set[tuple[str, ...]] = set()
        self.n_prompts = 0
        with host.measuring():
            self._weights = WeightWatch(host)
            self._lineariser = Lineariser(host, request, memory)
            self._sums = Sums(host, request, (host.stream_width,) * 2, memory)
            self._provenance = dataclasses.replace(
                host.provenance(0, **request.options()),
                behaviour=unhooked_behaviour(host, stream_reader(host, request.layers.stop)),
            )

    def result(self) -> JacobianStack:
        """The mean Jacobians over the passes so far."""
        if not self.n_prompts:
            raise ValueError("nothing was recorded. Run the model inside the `with record_jacobians` block.")
        self._finish()
        tally = self._sums.tally
        edits = next(iter(self._edits)) if len(self._edits) == 1 else (f"from pass to pass: {UNKNOWN_HOOK}",)
        provenance = dataclasses.replace(
            self._provenance, n_prompts=self.n_prompts, hooks=tuple(sorted(self._sites)), edits=edits
        )
        provenance = tally.routed(provenance, self._lineariser.plan.reasons)
        with torch.inference_mode(False):
            matrices = self._sums.result()[0] / self.n_prompts
        start = self._request.layers.start
        return JacobianStack(
            matrices, provenance, start, depth(self._host), tally.chains, tally.carried, device=self._host.device
        )

    def _check_weights(self) -> None:
        """Recorded readings wait to be multiplied by the weights, which must still be the same."""
        if self._weights.changed():
            raise ValueError("the weights changed while recording. Start a new recorder after each update.")

    def _finish(self) -> None:
        with self._host.measuring():
            if self._sums.is_waiting:
                self._check_weights()
                self._sums.flush()

    def _record(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if OWN_LAYOUT.get() is not None:  # A pass of another analysis, or of our own checks.
            return forward(*args, **kwargs)
        host, lineariser = self._host, self._lineariser
        differentiate = torch.is_grad_enabled()
        with model_lock(host.model):
            host.refresh()
            with host.measuring():
                self._check_weights()
                self._check_on_first_row(args[0] if args else kwargs.get("input"))
            with host.measuring(grad=differentiate):
                # Tensors made in inference mode cannot enter a graph.
                args, kwargs = tree_map_only(Tensor, lambda x: x.clone() if x.is_inference() else x, (args, kwargs))
                capture, chooser = lineariser.watch(self._locate, connected=differentiate, stop=False)
                with capture.watching(), host.differentiating():
                    output = forward(*args, **kwargs)
            if capture.batch is not None:
                with host.measuring():
                    self._sums.update(lineariser.finish(chooser, rerun_hooks=False))
                for activation in capture.audit.retaining:
                    activation.grad = None
                self.n_prompts += len(capture.batch.numbers)
                self._sites |= {hook.site for hook in capture.audit.editors}
                self._edits.add(describe_hooks(hook for hook in host.hooks.all if hook in capture.audit.editors))
        return output if differentiate else tree_map_only(Tensor, Tensor.detach, output)

    def _check_on_first_row(self, given: Any) -> None:
        """Make the check against autograd on one row, so that the user's whole batch needs no backward pass."""
        host, lineariser = self._host, self._lineariser
        if not (lineariser.check_is_due and lineariser.plan.described):
            return
        if isinstance(given, list) and len(given) > 1 and isinstance(given[0], str):
            tokens = host.model.to_tokens(given[0])
        elif isinstance(given, Tensor) and not given.is_floating_point() and given.ndim == 2 and len(given) > 1:
            tokens = given[:1].clone()
        else:
            return
        last = torch.tensor([tokens.shape[1] - 1], device="cpu")
        with host.unhooked():
            lineariser.own_pass(
                Batch([self.n_prompts], last, torch.ones(tokens.shape, dtype=torch.bool, device="cpu"), tokens)
            )

    def _locate(self, stream: Stream) -> Batch:
        site = resid_site(self._request.layers.start, self._host.n_layers)
        layout = current_layout(site, *stream.shape[:2], from_end=self._position < 0)
        if layout.past:
            raise ValueError(
                "record_jacobians cannot follow a pass that continues from a KV cache. "
                "To record during generate, pass use_past_kv_cache=False."
            )
        real = layout.positions >= 0
        lengths = real.sum(1)
        chosen = dataclasses.replace(layout, lengths=lengths).select(self._position)
        if not chosen.any(1).all():
            row = int(chosen.any(1).int().argmin())
            raise ValueError(
                f"position {self._position} is outside row {row} of the batch, which has {lengths[row]} tokens."
            )
        numbers = list(range(self.n_prompts, self.n_prompts + len(real)))
        return Batch(numbers, chosen.int().argmax(1), real, layout.tokens)


@contextmanager
def record_jacobians(
    model: Any,
    *,
    position: int = -1,
    method: Method = "auto",
    start: int = 0,
    stop: int | None = None,
    memory: float | None = None,
) -> Iterator[JacobianRecorder]:
    """Record layer Jacobians from every forward pass that `model` makes inside the `with` block.

    The passes return what they would have, with dropout, autocast and TF32 off. Forward hooks run once, as usual, and
    backward hooks also run in the checks. A change to the weights raises.

    Args:
        model: a TransformerBridge or HookedTransformer.
        position: the token of each row, counted from the end if negative. Padding does not count.
        method, start, stop, memory: as in `layer_jacobians`.

    Returns:
        A context manager that yields a `JacobianRecorder`. Its `result()` is the `JacobianStack`.

    Example:
        >>> with tj.record_jacobians(model) as recorder:
        ...     logits, cache = model.run_with_cache(prompts[0])
        >>> stack = recorder.result()
    """
    host = Host(model)
    recorder = JacobianRecorder(host, Request(host.layer_range(start, stop), position=position, method=method), memory)
    with ExitStack() as stack:
        with model_lock(model):
            # A torch hook on the model would not do: `run_with_hooks` calls `forward` directly.
            stack.enter_context(
                replaced([(model, "forward", partial(wrapped_forward, recorder._record, model.forward))])
            )
        try:
            yield recorder
        finally:
            with model_lock(model):
                stack.close()
    recorder._finish()
