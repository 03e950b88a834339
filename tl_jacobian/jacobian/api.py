"""Jacobians of a model on a set of prompts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy
import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.checks import check_int
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.runs import Run
from tl_jacobian.core.storage import PathLike
from tl_jacobian.host.identity import identified
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import Position, Prompts, Tokens, read_prompts, resolve_position
from tl_jacobian.host.taps import Tap
from tl_jacobian.jacobian.cumulative import END_TO_END, CumulativeJacobian
from tl_jacobian.jacobian.groups import Groups, deal
from tl_jacobian.jacobian.linearise.lineariser import Lineariser
from tl_jacobian.jacobian.linearise.sweep import Sweep
from tl_jacobian.jacobian.reduce import MeanProducts, Sums
from tl_jacobian.jacobian.request import Context, Method, Request
from tl_jacobian.jacobian.stack import JacobianStack
from tl_jacobian.jacobian.top_k import top_singular


def layer_jacobians(
    model: Any,
    prompts: Prompts,
    *,
    position: Position = -1,
    context: Context = "full",
    method: Method = "auto",
    start: int = 0,
    stop: int | None = None,
    groups: int | None = None,
    seed: int = 0,
    max_tokens: int | None = None,
    memory: float | None = None,
    checkpoint: PathLike | None = None,
    distributed: bool = False,
    progress: bool = True,
) -> JacobianStack:
    """The mean over prompts of each block's Jacobian at one token: J_ℓ = ∂h_{ℓ+1}[position] / ∂h_ℓ[position].

    Args:
        model: a TransformerBridge or HookedTransformer. It is measured as it is hooked now.
        prompts: texts or token ids.
        position: the token, counted from the end if negative; or one for each prompt.
        context: "full" differentiates the real pass. "isolated" feeds each block the real h_ℓ as a lone token.
        method: "auto" uses the closed form wherever it passes its checks against the live model, and autograd
            elsewhere. "closed_form" raises instead, and "autograd" never uses it.
        start, stop: the blocks, as a range. By default, all.
        groups: deal the prompts into this many groups and keep each one's mean, for `rank_errors` and `stability`.
            Eight is usual.
        seed: for that deal.
        max_tokens: keep only this many tokens of each prompt.
        memory: gigabytes of working memory; by default, a quarter of what is free.
        checkpoint: a file that keeps the run's progress, and from which a rerun resumes.
        distributed: share the prompts among the processes of `torch.distributed`, which all make this call.
        progress: show a progress bar.

    Returns:
        A `JacobianStack`. Its `provenance.routes` says how each block was computed.

    Example:
        >>> stack = tj.layer_jacobians(model, prompts, groups=8)
        >>> ranks, errors = stack.cumulative_ranks(), stack.rank_errors()
    """
    host = Host(model)
    request = Request(host.layer_range(start, stop), context=context, method=method)
    tokens = read_prompts(host, prompts, max_tokens=max_tokens)
    group_of = [0] * len(tokens) if groups is None else deal(tokens, groups, seed)
    with host.measuring():
        job = _Job(host, request, tokens, position, memory)
        sums, provenance = job.add_up(group_of, checkpoint, distributed, progress)
    totals, sizes = sums.result(), torch.tensor(group_of).bincount()
    mean = (totals[0] if groups is None else totals.sum(0)).div_(len(tokens))
    dealt = None if groups is None else Groups(totals.div_(sizes[:, None, None, None]), sizes)
    return JacobianStack(
        mean, provenance, request.layers.start, depth(host), sums.tally.chains, sums.tally.carried, dealt
    )


def cumulative_jacobian(
    model: Any,
    prompts: Prompts,
    *,
    start: int = 0,
    stop: int | None = None,
    position: Position = -1,
    rank: int | None = None,
    seed: int = 0,
    method: Method = "auto",
    max_tokens: int | None = None,
    memory: float | None = None,
    checkpoint: PathLike | None = None,
    distributed: bool = False,
    progress: bool = True,
) -> CumulativeJacobian:
    """The mean over prompts of the end-to-end derivative ∂h_stop[position] / ∂h_start[position].

    This multiplies and then averages, where `JacobianStack.cumulative` averages and then multiplies. It includes
    any path that a hook or the model takes around the stream.

    Args:
        rank: find only this many of the top singular values and directions, from randomised products.
        seed: for those products.
        model, prompts, start, stop, position, method, max_tokens, memory, checkpoint, distributed, progress: as in
            `layer_jacobians`.

    Returns:
        A `CumulativeJacobian`.
    """
    host = Host(model)
    request = Request(host.layer_range(start, stop), end_to_end=True, method=method)
    tokens = read_prompts(host, prompts, max_tokens=max_tokens)
    if rank is not None and (checkpoint is not None or distributed):
        raise ValueError("rank= iterates over all the prompts, so drop checkpoint= and distributed=.")
    with host.measuring():
        rank = None if rank is None else check_int("rank", rank, 1, host.stream_width)
        job = _Job(host, request, tokens, position, memory)
        if rank is None:
            sums, provenance = job.add_up([0] * len(tokens), checkpoint, distributed, progress)
            matrix, kept = sums.result()[0, 0].div_(len(tokens)), None
        else:
            matrix, kept, provenance = job.top_singular(rank, seed, progress)
    layers = request.layers
    return CumulativeJacobian(matrix, END_TO_END, layers.start, layers.stop, depth(host), provenance, kept)


def request_provenance(host: Host, request: Request, n_prompts: int, position: Position) -> Provenance:
    where = "per prompt" if numpy.ndim(position) else check_int("position", position)
    layers = request.layers
    provenance = host.provenance(
        n_prompts, start=layers.start, stop=layers.stop, position=where, context=request.context
    )
    return provenance.with_options(end_to_end=True) if request.end_to_end else provenance


def stream_reader(host: Host, layer: int) -> Callable[[Tensor], Tensor]:
    return lambda tokens: host.read(tokens, {0: Tap(host.stream(layer))})[0]


def depth(host: Host) -> int | None:
    """Without it, a result's subspaces have no site."""
    return host.n_layers if host.has_named_stream else None


class _Job:
    """request → linearise → operators → reducer, over a set of prompts."""

    def __init__(
        self, host: Host, request: Request, prompts: Sequence[Tokens], position: Position, memory: float | None
    ) -> None:
        self.host, self.request, self.prompts, self.position = host, request, prompts, position
        self.positions = resolve_position(prompts, position)
        self.lineariser = Lineariser(host, request, memory)

    def add_up(
        self, group_of: Sequence[int], checkpoint: PathLike | None, distributed: bool, progress: bool
    ) -> tuple[Sums, Provenance]:
        host, lineariser = self.host, self.lineariser
        sums = Sums(self.request, host.stream_width, host.work_dtype, lineariser.budget, max(group_of) + 1)
        provenance, sweep = self._provenance(), Sweep(lineariser, self.prompts, self.positions)

        def work(order: Sequence[int], tick: Callable[[int], Any]) -> Iterator[int]:
            for group, members in groupby(order, group_of.__getitem__):
                for batch in sweep.linearise(list(members)):
                    finished = sums.update(batch, group)
                    tick(len(batch.batch.numbers))
                    if finished:
                        yield finished
                yield sums.flush()

        order = sorted(range(len(self.prompts)), key=lambda row: (group_of[row], -len(sweep.prompts[row])))
        inputs = [self.prompts, self.positions, group_of, order]
        run = Run(provenance, inputs, checkpoint=checkpoint, distributed=distributed, progress=progress)
        run.add_up(order, sums.state, work, "Jacobians", "prompt")
        return sums, sums.tally.routed(provenance, lineariser.plan.reasons)

    def top_singular(
        self, rank: int, seed: int, progress: bool
    ) -> tuple[Float[Tensor, "d_out d_in"], Float[Tensor, "d_out rank"], Provenance]:
        """The approximation of that rank, and its output directions."""
        host, lineariser = self.host, self.lineariser
        provenance = self._provenance().with_options(rank=rank, seed=check_int("seed", seed))
        products = MeanProducts(
            Sweep(lineariser, self.prompts, self.positions), self.request, lineariser.budget, progress
        )
        noise = 8 * torch.finfo(host.dtype if host.is_half else torch.float32).eps
        outputs, values, inputs = top_singular(products.pull, products.push, host.stream_width, rank, seed, noise)
        return (outputs * values) @ inputs, outputs, products.tally.routed(provenance, lineariser.plan.reasons)

    def _provenance(self) -> Provenance:
        host, layers = self.host, self.request.layers
        provenance = request_provenance(host, self.request, len(self.prompts), self.position)
        run, longest = stream_reader(host, layers.stop), max(self.prompts, key=len)
        return identified(host, provenance, run, longest, derivative_by=Tap(host.stream(layers.start)))
