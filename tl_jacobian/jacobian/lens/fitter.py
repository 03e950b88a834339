"""One prompt's lens, by the fastest route that agrees with the live model."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.fallback import Failed, SlowRouteWarning, agree, attempt, check_vectors
from tl_jacobian.host.blocks import Block
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import Tokens
from tl_jacobian.jacobian.closed_form.activations import Activations
from tl_jacobian.jacobian.closed_form.kernels import tiles
from tl_jacobian.jacobian.closed_form.probe import describe_blocks
from tl_jacobian.jacobian.closed_form.reading import read_block
from tl_jacobian.jacobian.lens.branches import Cotangents, pull_block
from tl_jacobian.jacobian.lens.trace import Step, Trace, no_path
from tl_jacobian.jacobian.linearise.verify import TOLERANCE

Lenses = Float[Tensor, "source d_model d_model"]


class Fitter:
    """Lasts for one run. On every prompt, each block's closed form faces autograd, and so do the finished matrices.

    `reasons` says why a block has taken autograd.
    """

    def __init__(self, host: Host, sources: Sequence[int], skip: int, memory: float | None) -> None:
        self._host, self._sources, self._skip, self._budget = host, sources, skip, host.budget(memory)
        self.layers = range(sources[0] + 1, host.n_layers)
        self.reasons: dict[int, str] = {}
        for layer in self.layers:
            host.block_output(layer)  # Raises if the model has no such stream.
        self._described = describe_blocks(host, self.layers, lambda layer, reason: self._reject([layer], reason))

    def fit(self, prompt: Tokens, number: int) -> tuple[Lenses, list[int]]:
        """The matrices, and the blocks that took the closed form."""
        host = self._host
        trace = Trace(host, prompt, self._skip, self._sources, self._described, self._budget)
        u = check_vectors(1, host.d_model, like=torch.empty(0, dtype=host.dtype, device="cpu")).to(host.work_dtype)
        expected = trace.pull_whole(u)
        if not expected.isfinite().all():
            raise ValueError(
                f"the derivative is not finite (NaN or infinity) for prompt {number}. Check the weights and the active "
                "hooks, or load the model in a wider dtype."
            )
        if cut_off := [source for source, row in zip(self._sources, expected) if not row.any()]:
            raise no_path(cut_off[-1])
        with attempt(partial(self._reject, self.layers)):
            if closed := self._closed_forms(trace):
                lenses = self._by_blocks(trace, closed)
                if not self._holds(
                    u @ lenses, expected, u, lambda scale: trace.pull_whole(scale * u), len(self.layers)
                ):
                    self._described.clear()  # Finding out has cost a whole fit.
                    raise Failed("the finished matrices fail their check against autograd")
                return lenses, list(closed)
        return trace.pull_whole(torch.eye(host.d_model, device="cpu")), []

    def _closed_forms(self, trace: Trace) -> dict[int, Block]:
        """The blocks whose closed form holds on this prompt. Raises `Failed` if blocks cannot be taken one by one."""
        host, closed = self._host, {}
        if not all(step.is_closed for step in trace.steps.values()):
            raise Failed("the model or a hook takes a path around the residual stream")
        if host.is_half and any(step.effects.opaque for step in trace.steps.values()):
            raise Failed("in half precision its check is too coarse to vouch for a hook")
        for layer, block in self._described.items():
            with attempt(partial(self._reject, [layer])):
                self._check_block(trace, layer, block)
                closed[layer] = block
        if closed and any(trace.looks_ahead(layer) for layer in self.layers if layer not in closed):
            raise Failed("the model or a hook lets a token change earlier ones")
        return closed

    def _check_block(self, trace: Trace, layer: int, block: Block) -> None:
        step = trace.steps[layer]
        if step.effects.nonlinear:
            raise Failed(_BY_HOOK)
        if self._host.is_half:
            self._check_values(step, block)
        u = check_vectors(trace.n_tokens, 1, self._host.d_model, like=step.output)
        u = u.to(block.device, self._host.work_dtype)
        found = pull_block(block, step.seen, u.clone())

        def live(scale: float) -> Tensor:
            return trace.pull_step(layer, scale * u).flatten()

        if not self._holds(found.flatten(), live(1), block.scale * u.flatten(), live, 1):
            raise Failed(_BY_HOOK if step.effects.editors else "it fails its check against autograd")

    def _check_values(self, step: Step, block: Block) -> None:
        """In half precision a wrong description can hide in the derivative's rounding, but not in each step's."""
        seen = step.seen
        last = torch.tensor([seen.tokens.stop - 1], device="cpu")
        activations = Activations(seen.values, seen.call, last, self._host.dtype, block.device)
        read_block(block, activations, activations.token(step.stream), activations.token(step.output.detach()), ())
        if activations.mismatches and not step.effects.editors:  # A hook's constant excuses a mismatch.
            raise Failed(f"it does not reproduce {activations.mismatches[0]}")

    def _holds(
        self, found: Tensor, expected: Tensor, skip: Tensor, live: Callable[[float], Tensor], depth: int
    ) -> bool:
        """The error is held against what the blocks add to the `skip`, or else against autograd's own rounding.

        Huge attention scores magnify that, and rescaling the cotangents reshuffles it.
        """
        dtype, size = self._host.dtype, expected.norm(dim=-1)
        added = torch.minimum((expected - skip).norm(dim=-1), size)
        allowed = TOLERANCE[dtype] * added + 2 * depth**0.5 * torch.finfo(dtype).eps * size
        if agree(found, expected, 0, allowed):
            return True
        noise = torch.stack([(live(scale) / scale - expected).norm(dim=-1) for scale in (0.7, 1.1, 1.7)]).amax(0)
        return agree(found, expected, 0, allowed + 4 * torch.minimum(noise, 2e-3 * size))

    def _by_blocks(self, trace: Trace, closed: Mapping[int, Block]) -> Lenses:
        """Rows of the lens do not interact, so as many go back through the blocks together as fit."""
        width, dtype = self._host.d_model, self._host.work_dtype
        identity = torch.eye(width, dtype=dtype, device="cpu")
        lenses = identity.new_empty(len(self._sources), width, width)
        for rows in tiles(width, self._budget // (2 * trace.n_tokens * width * dtype.itemsize)):
            cotangents: Cotangents = identity[rows].to(trace.steps[self.layers[-1]].output.device)
            cotangents = cotangents.repeat(trace.n_tokens, 1, 1)
            for layer in reversed(self.layers):
                step = trace.steps[layer]
                cotangents = cotangents.to(step.seen.device)
                if layer in closed:
                    untouched = layer == self.layers[-1] and rows == slice(0, width)
                    pull_block(closed[layer], step.seen, cotangents, identity=untouched)
                else:
                    trace.pull_step(layer, cotangents)
                if layer - 1 in self._sources:
                    lenses[self._sources.index(layer - 1), rows] = cotangents.mean(0)
        return lenses

    def _reject(self, layers: Sequence[int], reason: str) -> None:
        if not self.reasons:
            where = f"layer {layers[0]} of " if len(layers) == 1 else ""
            warnings.warn(
                f"the lens's closed form does not hold for {where}{self._host.name}: {reason}. Autograd is used there "
                'instead, which is about as slow as the host\'s own fit; see metadata["routes"].',
                SlowRouteWarning,
                stacklevel=2,
            )
        for layer in layers:
            self.reasons.setdefault(layer, reason)


_BY_HOOK = "an active hook changes its derivative"
