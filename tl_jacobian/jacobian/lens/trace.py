"""One pass on one prompt, with its graph: the truth that the closed form is held to, and the slow route."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd.graph import GradientEdge

from tl_jacobian.core.fallback import check_vectors
from tl_jacobian.core.gradients import ancestors, depends_on, pull_back
from tl_jacobian.host.blocks import AnyTap, Block
from tl_jacobian.host.model import Host, StopPass
from tl_jacobian.host.prompts import Tokens
from tl_jacobian.host.taps import BlockCall, Edit, Tap, on_call
from tl_jacobian.jacobian.guards import branch_guards
from tl_jacobian.jacobian.lens.branches import Cotangents, Seen
from tl_jacobian.jacobian.linearise.audit import Effects, HookAudit
from tl_jacobian.jacobian.linearise.graph import is_input, mark_input


@dataclass(frozen=True)
class Step:
    """From one block's output to the next one's, with the hooks between them."""

    input: GradientEdge
    stream: Float[Tensor, "1 pos d_model"]
    output: Float[Tensor, "1 pos d_model"]
    seen: Seen
    effects: Effects

    @property
    def is_closed(self) -> bool:
        """Whether the output depends on earlier blocks through the input, and in no other way."""
        return [node for node in ancestors(self.output, is_input) if is_input(node)] == [self.input.node]


class Trace:
    """The lens of a source is the mean over `tokens` s of the sum over `tokens` t of ∂final[t] / ∂source[s]."""

    def __init__(
        self, host: Host, prompt: Tokens, skip: int, sources: Sequence[int], described: Mapping[int, Block], budget: int
    ) -> None:
        self._host, self._sources, self._length, self._described = host, sources, len(prompt), described
        self.tokens, self.n_tokens = slice(skip, len(prompt) - 1), len(prompt) - 1 - skip
        self.steps: dict[int, Step] = {}
        # Each source is nudged at all of `tokens` alike, so one gradient holds every source's sum over them.
        self._nudges = torch.zeros(len(sources), host.d_model, dtype=host.work_dtype, device="cpu", requires_grad=True)
        self._input: tuple[GradientEdge, Tensor] | None = None
        self._values: dict[AnyTap, Any] = {}
        self._calls: dict[int, BlockCall] = {}
        row_bytes = len(prompt) * (host.token_bytes + 4 * len(prompt) * host.cfg.n_heads * host.work_dtype.itemsize)
        # On a CPU, larger buffers cost more in page faults than batching saves.
        self._rows_at_once = max(1, min(budget, 2**27 if host.device.type == "cpu" else budget) // row_bytes)

        layers = range(sources[0], host.n_layers)
        with ExitStack() as stack, torch.enable_grad():
            self._audit = HookAudit(host, stack, lambda: False)
            edits: list[tuple[Tap, Edit]] = branch_guards(host, layers[1:])
            for layer, block in described.items():
                stack.enter_context(on_call(host.model.blocks[layer], partial(self._calls.__setitem__, layer)))
                for tap in block.taps():
                    stack.enter_context(tap.attach(partial(self._keep, tap)))
            edits += [(Tap(host.block_output(layer)), partial(self._at_output, layer)) for layer in layers]
            host.run(torch.tensor([prompt], device=host.device), edits)
        if list(self.steps) != list(layers[1:]):
            raise ValueError(f"the forward pass of {host.name} does not run each of its blocks once, in order.")
        self._final = self.steps[layers[-1]].output
        if not (self._final.requires_grad and depends_on(self._final, self._nudges)):
            raise no_path(sources[-1])

    def pull_whole(self, u: Float[Tensor, "row d_model"]) -> Float[Tensor, "source row d_model"]:
        """u times each source's lens, by autograd through everything."""
        cotangents = u.expand(self.n_tokens, -1, -1)
        sums = [pull_back(self._final, self._nudges, self._placed(c, self._final)) for c in self._chunks(cotangents)]
        return torch.cat(sums).transpose(0, 1) / self.n_tokens

    def pull_step(self, layer: int, cotangents: Cotangents) -> Cotangents:
        """Carry the cotangents through one block by autograd, in place."""
        step = self.steps[layer]
        for chunk in self._chunks(cotangents):
            pulled = pull_back(step.output, step.input, self._placed(chunk, step.output))
            chunk.copy_(pulled[:, 0, self.tokens].transpose(0, 1))
        return cotangents

    def looks_ahead(self, layer: int) -> bool:
        """Whether a change gets from `tokens` to earlier ones, or from the last token to any other."""
        step, tokens = self.steps[layer], self.tokens
        cotangents = check_vectors(2, *step.output.shape, like=step.output)
        cotangents[0, :, tokens.start :] = 0
        cotangents[1, :, tokens.stop :] = 0
        early, late = pull_back(step.output, step.input, cotangents)[:, 0].float().norm(dim=-1)
        return bool(early[tokens.start :].max() > 1e-6 * early.max() or late[-1] > 1e-6 * late.max())

    def _chunks(self, cotangents: Cotangents) -> Sequence[Cotangents]:
        return cotangents.split(self._rows_at_once, 1)

    def _placed(self, cotangents: Cotangents, like: Tensor) -> Float[Tensor, "row 1 pos d_model"]:
        placed = like.new_zeros(cotangents.shape[1], *like.shape)
        placed[:, 0, self.tokens] = cotangents.transpose(0, 1)
        return placed

    def _keep(self, tap: AnyTap, activation: Any) -> None:
        self._values[tap] = activation.detach()

    def _at_output(self, layer: int, stream: Tensor) -> Tensor:
        host, effects = self._host, self._audit.take()
        if stream.shape != (1, self._length, host.d_model):
            raise ValueError(f"a lens needs one residual stream, but the blocks of {host.name} pass several along.")
        if self._input:
            device = self._described[layer].device if layer in self._described else stream.device
            seen = Seen(self._values, self._calls.pop(layer, {}), self._length, self.tokens, host.dtype, device)
            self.steps[layer], self._values = Step(*self._input, stream, seen, effects), {}
        if layer == host.n_layers - 1:
            raise StopPass
        if layer in self._sources:
            place = self._nudges.new_zeros(self._length, 1)
            place[self.tokens] = 1
            stream = stream + (place * self._nudges[self._sources.index(layer)]).to(stream)
        copy, edge = mark_input(stream, connected=True)
        self._input = edge, stream.detach()
        return copy


def no_path(source: int) -> ValueError:
    return ValueError(
        f"the last block has no gradient path to the output of block {source}, so there is nothing to fit. Remove the "
        "hook that detaches or replaces the residual stream, or pass later source_layers."
    )
