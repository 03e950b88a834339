"""The general route: vector-Jacobian products through the real blocks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from tl_jacobian.core.fallback import attempt, check_vectors
from tl_jacobian.core.gradients import ancestors, pull_back, pull_back_each, push_forward
from tl_jacobian.host.model import Host
from tl_jacobian.jacobian.operator import Matrices, Operator, Vectors

Stream = Float[Tensor, "prompt pos *width"]

_MARK = "tl_jacobian.block_input"


def mark_input(stream: Stream, *, connected: bool) -> tuple[Stream, GradientEdge]:
    """A copy of the stream to go on with, and its place in the graph, which later edits in place cannot move.

    It is a node of its own, because the embeddings can also reach a block by other paths.
    """
    copy = (stream if connected and stream.requires_grad else stream.detach().requires_grad_()).clone()
    edge = get_gradient_edge(copy)
    edge.node.metadata[_MARK] = True  # type: ignore[index]
    return copy, edge


class BlockInput:
    """Marks a block's input, on the right side of the user's hooks at that site.

    Hooks that edit the stream belong to the block before. Hooks that only read it belong to this one, which matters if
    they use it later. So attach `before_hooks` first at the site where that may be so, and `after_hooks` last.
    """

    def __init__(self, *, connected: bool) -> None:
        self._connected = connected
        self._early: tuple[Stream, Stream, int, GradientEdge] | None = None

    def before_hooks(self, stream: Stream) -> Stream:
        copy, edge = mark_input(stream, connected=self._connected)
        self._early = stream, copy, copy._version, edge
        return copy

    def settle(self, stream: Stream) -> Stream:
        """The stream after the hooks, as the block before should see it."""
        if self._early:
            original, copy, version, edge = self._early
            if stream is copy and copy._version == version and not copy._backward_hooks:
                return original
            del edge.node.metadata[_MARK]  # type: ignore[attr-defined]
            self._early = None
        return stream

    def after_hooks(self, stream: Stream) -> tuple[Stream, GradientEdge]:
        """As `mark_input`."""
        stream = stream if self._early and stream is self._early[0] else self.settle(stream)
        return (self._early[1], self._early[3]) if self._early else mark_input(stream, connected=self._connected)


def is_input(node: Any) -> bool:
    return _MARK in node.metadata


def vectors_at_once(host: Host, stream: Stream, budget: int, n_keys: int = 0) -> int:
    """How many vectors fit in one backward pass through a block."""
    n_prompts, length = stream.shape[:2]
    attention = 4 * (n_keys or length) * (host.d_model + length * host.cfg.n_heads) * stream.element_size()
    # On a CPU, larger buffers cost more in page faults than batching saves.
    room = min(budget, 2**26) if stream.device.type == "cpu" else budget
    return max(1, room // (n_prompts * (length * host.token_bytes + attention)))


@dataclass(frozen=True)
class Graph(Operator):
    """The derivative of `output` at the token that `indices` gives in each row, by one nudge at its `nudged` tokens.

    Rows do not interact, so one backward pass serves them all. A graph across several blocks has each one's input in
    `layer_inputs`.
    """

    input: GradientEdge
    input_shape: torch.Size
    nudged: Bool[Tensor, "prompt pos"]
    output: Stream
    indices: Int[Tensor, " prompt"]
    vectors_at_once: int
    layer_inputs: Mapping[int, GradientEdge] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.output)

    @property
    def width(self) -> int:
        return self.input_shape[2:].numel()

    @property
    def d_out(self) -> int:
        return self.output.shape[2:].numel()

    def pull(self, u: Vectors) -> Vectors:
        return self._pull(u, [self.input])[0]

    def push(self, v: Vectors) -> Vectors:
        with attempt():  # Not every operation can be differentiated twice.
            return self._push(v)
        return super().push(v)

    def dense(self) -> Matrices:
        return super().dense() if self.d_out <= self.width else self.push(self._identity()).mT

    def from_each_layer(self, u: Vectors | None) -> Iterator[tuple[int, Vectors]]:
        """u @ J, or without u J itself, for the J from each block's input."""
        reached = set(ancestors(self.output))
        for layer in (layer for layer, edge in self.layer_inputs.items() if edge.node not in reached):
            raise ValueError(f"a hook skips layer {layer}, so no map starts at its input. Pass a later start=.")
        if u is None and self.d_out > self.width:
            return ((layer, replace(self, input=edge).dense()) for layer, edge in self.layer_inputs.items())
        return zip(self.layer_inputs, self._pull(self._identity() if u is None else u, [*self.layer_inputs.values()]))

    def inputs_reached(self) -> list[Any]:
        """The nearest block inputs that the output depends on. Any but its own is a path around the stream."""
        return [node for node in ancestors(self.output, is_input) if is_input(node)]

    def looks_ahead(self, real: Bool[Tensor, "prompt pos"]) -> bool:
        """Whether a change can flow to an earlier position, across the token. Then one-token Jacobians do not chain."""
        offsets = torch.arange(real.shape[1], device="cpu") - self.indices[:, None]
        outputs = torch.stack([real & (offsets < 0), offsets == 0]).to(self.output.device)
        later = torch.stack([offsets >= 0, offsets > 0]).to(self.output.device)
        cotangents = check_vectors(*self.output.shape, like=self.output).flatten(2) * outputs[..., None]
        sizes = pull_back(self.output, self.input, cotangents.view(2, *self.output.shape)).flatten(3).norm(dim=-1)
        return bool((sizes * later).max() > 1e-6 * sizes.max())

    def _identity(self) -> Vectors:
        """Of the smaller side."""
        return torch.eye(min(self.width, self.d_out), device=self.output.device).expand(len(self), -1, -1)

    def _pull(self, u: Vectors, inputs: list[GradientEdge]) -> list[Vectors]:
        results, (u, sizes) = [], unit_sized(u)
        for chunk in u.transpose(0, 1).split(self.vectors_at_once):
            cotangents = self.output.new_zeros(len(chunk), *self.output.shape)
            cotangents.flatten(3)[:, torch.arange(len(self), device="cpu"), self.indices] = chunk.to(self.output)
            gradients = (_at_least_float32(x).flatten(3) for x in pull_back_each(self.output, inputs, cotangents))
            results.append([(x * self.nudged.to(x.device)[..., None]).sum(2) for x in gradients])
        return [(x := torch.cat(parts).transpose(0, 1)) * sizes.to(x) for parts in zip(*results)]

    def _push(self, v: Vectors) -> Vectors:
        product, results, (v, sizes) = push_forward(self.output, self.input), [], unit_sized(v)
        for chunk in v.transpose(0, 1).split(self.vectors_at_once):
            tangents = (chunk[:, :, None] * self.nudged.to(chunk.device)[..., None]).reshape(-1, *self.input_shape)
            results.append(product(tangents).flatten(3)[:, torch.arange(len(self), device="cpu"), self.indices])
        return (x := _at_least_float32(torch.cat(results).transpose(0, 1))) * sizes.to(x)


def unit_sized(vectors: Vectors) -> tuple[Vectors, Float[Tensor, "prompt vector 1"]]:
    """The vectors, scaled into the range of half precision, and the scales. Powers of two round nothing."""
    largest = _at_least_float32(vectors).abs().amax(-1, keepdim=True)
    sizes = torch.where(largest > 0, largest, 1).log2().round().exp2()
    return vectors / sizes, sizes


def _at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
