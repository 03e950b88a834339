"""Jacobians from the user's own forward passes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tl_jacobian.core.checks import check_int
from tl_jacobian.host.layout import Layout, current_layout
from tl_jacobian.host.model import Host
from tl_jacobian.host.sites import resid_site
from tl_jacobian.jacobian.compute import jacobian_provenance
from tl_jacobian.jacobian.routes.observer import Stream
from tl_jacobian.jacobian.routes.router import Batch, Router
from tl_jacobian.jacobian.routes.totals import Totals
from tl_jacobian.jacobian.stack import JacobianStack


class JacobianRecorder:
    """What `record_jacobians` yields. Every row of every pass counts as one prompt."""

    def __init__(self, host: Host, layers: range, position: int, method: str, memory: float | None) -> None:
        self._host, self._layers, self._position = host, layers, check_int("position", position)
        spans = [range(layer, layer + 1) for layer in layers]
        self._sites: set[str] = set()
        self._versions = host.weight_versions()
        self.n_prompts = 0
        with host.measuring(), host.hooks.muted():
            host.find_hooks()  # Muted, they project nothing out.
            self._router = Router(host, spans, method)
            self._totals = Totals(host, spans, host.budget(memory))
            self._provenance = jacobian_provenance(host, 0, layers, position, "full")
            self._check_closed_form()

    def result(self) -> JacobianStack:
        """The mean Jacobians over the passes so far."""
        if not self.n_prompts:
            raise ValueError("nothing was recorded. Run the model inside the `with record_jacobians` block.")
        host, totals, count = self._host, self._totals, self.n_prompts
        self._finish()
        with torch.inference_mode(False):
            provenance = dataclasses.replace(
                self._provenance, n_prompts=count, route=totals.route(count), hooks=tuple(sorted(self._sites))
            )
            matrices = totals.mean(count, in_place=False)
        return JacobianStack(matrices, provenance, self._layers.start, host.n_layers, host.chains)

    def _check_weights(self) -> None:
        """Recorded factors wait to be multiplied by the weights, which must still be the same."""
        if self._host.weight_versions() != self._versions:
            raise ValueError("the weights changed while recording. Start a new recorder after each update.")

    def _finish(self) -> None:
        if self._totals.waiting:
            self._check_weights()
            with self._host.measuring():
                self._totals.flush()

    def _check_closed_form(self) -> None:
        """Check it on a short prompt now, so that the user's batches need no graph for that."""
        if self._router.described:
            shape = (1, min(self._host.n_ctx, 12))
            tokens = torch.randint(self._host.d_vocab, shape, generator=torch.Generator().manual_seed(0))
            list(self._router.run(Batch([0], tokens, tokens >= 0), torch.tensor([shape[1] - 1])))

    def _record(self, forward: Any, *args: Any, **kwargs: Any) -> Any:
        host, layouts = self._host, []
        host.find_hooks()
        self._check_weights()
        differentiate = torch.is_grad_enabled()

        def locate(stream: Stream) -> Int[Tensor, " prompt"]:
            site = resid_site(self._layers.start, host.n_layers)
            layouts.append(current_layout(site, *stream.shape[:2], from_end=self._position < 0))
            return self._columns(layouts[0])

        with host.measuring(grad=differentiate):
            # Tensors made in inference mode cannot enter a graph.
            args, kwargs = tree_map_only(Tensor, lambda x: x.clone() if x.is_inference() else x, (args, kwargs))
            observer = self._router.observer(locate, ours=False, differentiate=differentiate)
            with observer.watching(), torch.enable_grad():
                output = forward(*args, **kwargs)
        if not layouts:
            return output
        real = layouts[0].positions >= 0
        batch = Batch(range(self.n_prompts, self.n_prompts + len(real)), layouts[0].tokens, real)
        with host.measuring():
            derivatives = list(self._router.derivatives(observer, batch, rerun_hooks=False))
            self._totals.add(derivatives, len(real))
        self.n_prompts += len(real)
        self._sites |= {site for module, site in host.hooks.modules.items() if module in observer.editors}
        return output if differentiate else tree_map_only(Tensor, Tensor.detach, output)

    def _columns(self, layout: Layout) -> Int[Tensor, " prompt"]:
        if layout.past:
            raise ValueError(
                "record_jacobians cannot follow a pass that continues from a KV cache. "
                "To record during generate, pass use_past_kv_cache=False."
            )
        lengths = (layout.positions >= 0).sum(1)
        chosen = dataclasses.replace(layout, lengths=lengths).select(self._position)
        if not chosen.any(1).all():
            row = int(chosen.any(1).int().argmin())
            raise ValueError(
                f"position {self._position} is outside row {row} of the batch, which has {lengths[row]} tokens."
            )
        return chosen.int().argmax(1)


@contextmanager
def record_jacobians(
    model: Any,
    *,
    position: int = -1,
    method: str = "auto",
    start: int = 0,
    stop: int | None = None,
    memory: float | None = None,
) -> Iterator[JacobianRecorder]:
    """Record layer Jacobians from every forward pass that `model` makes inside the `with` block.

    The passes return what they would have, with dropout off, and the user's hooks run once, as usual.
    The options are those of `layer_jacobians`.
    """
    host = Host(model)
    recorder = JacobianRecorder(host, host.layer_range(start, stop), position, method, memory)
    with host.around_forward(recorder._record):
        yield recorder
    recorder._finish()
