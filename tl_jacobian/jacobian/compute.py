"""Jacobians of a model on a set of prompts."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.checks import check_int
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.runs import Run, progress_bar
from tl_jacobian.core.storage import PathLike
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import Prompts, read_prompts
from tl_jacobian.jacobian.cumulative import END_TO_END, CumulativeJacobian
from tl_jacobian.jacobian.routes.closed_form import ClosedForm
from tl_jacobian.jacobian.routes.sweep import Sweep
from tl_jacobian.jacobian.routes.top_k import top_singular
from tl_jacobian.jacobian.routes.totals import Totals, route_name
from tl_jacobian.jacobian.stack import JacobianStack


def layer_jacobians(
    model: Any,
    prompts: Prompts,
    *,
    position: int = -1,
    context: str = "full",
    method: str = "auto",
    start: int = 0,
    stop: int | None = None,
    max_tokens: int | None = None,
    memory: float | None = None,
    checkpoint: PathLike | None = None,
    distributed: bool = False,
    progress: bool = True,
) -> JacobianStack:
    """The mean over prompts of J_ℓ = ∂h_{ℓ+1}[position] / ∂h_ℓ[position], for blocks `start` to `stop − 1`.

    Args:
        context: "full" differentiates the real pass. "isolated" feeds each block the real h_ℓ as a lone token.
        method: "auto" uses the closed form wherever it passes a check against the live model, and autograd
            elsewhere. "closed_form" raises instead, and "autograd" never uses it.
        max_tokens: keep only this many tokens of each prompt.
        memory: gigabytes of working memory; by default, a quarter of what is free.
        checkpoint: a file that keeps the run's progress, and from which a rerun resumes.
        distributed: share the prompts among the processes of `torch.distributed`, which all make this call.
    """
    host = Host(model)
    layers = host.layer_range(start, stop)
    tokens = read_prompts(host, prompts, max_tokens=max_tokens)
    spans = [range(layer, layer + 1) for layer in layers]
    with host.measuring():
        sweep = Sweep(host, tokens, spans, position=position, context=context, method=method, memory=memory)
        provenance = jacobian_provenance(host, len(tokens), layers, position, context)
        matrices, provenance = _mean(sweep, provenance, checkpoint, distributed, progress)
    return JacobianStack(matrices, provenance, layers.start, host.n_layers, host.chains)


def cumulative_jacobian(
    model: Any,
    prompts: Prompts,
    *,
    start: int = 0,
    stop: int | None = None,
    position: int = -1,
    rank: int | None = None,
    seed: int = 0,
    method: str = "auto",
    max_tokens: int | None = None,
    memory: float | None = None,
    checkpoint: PathLike | None = None,
    distributed: bool = False,
    progress: bool = True,
) -> CumulativeJacobian:
    """The mean over prompts of the end-to-end derivative ∂h_stop[position] / ∂h_start[position].

    This multiplies and then averages, where `JacobianStack.cumulative` averages and then multiplies.
    `rank` finds only the top singular values and directions, from randomised products with `seed`.
    The other options are those of `layer_jacobians`.
    """
    host = Host(model)
    layers = host.layer_range(start, stop)
    tokens = read_prompts(host, prompts, max_tokens=max_tokens)
    if rank is not None:
        rank = check_int("rank", rank, 1, host.d_model)
        if checkpoint is not None or distributed:
            raise ValueError("rank= iterates over all the prompts, so drop checkpoint= and distributed=.")
    with host.measuring():
        sweep = Sweep(host, tokens, [layers], position=position, context="full", method=method, memory=memory)
        provenance = jacobian_provenance(host, len(tokens), layers, position, "full").with_options(end_to_end=True)
        if rank is None:
            matrices, provenance = _mean(sweep, provenance, checkpoint, distributed, progress)
            return CumulativeJacobian(
                matrices[0].double(), END_TO_END, layers.start, layers.stop, host.n_layers, provenance
            )
        products = _MeanProducts(sweep, progress)
        noise = 8 * torch.finfo(host.dtype if host.is_half else torch.float32).eps
        outputs, values, inputs = top_singular(
            partial(products.apply, "left"), partial(products.apply, "right"), host.d_model, rank, seed, noise
        )
        provenance = dataclasses.replace(provenance.with_options(rank=rank, seed=seed), route=products.route)
        return CumulativeJacobian(
            (outputs * values) @ inputs,
            END_TO_END,
            layers.start,
            layers.stop,
            host.n_layers,
            provenance,
            outputs,
        )


def jacobian_provenance(host: Host, n_prompts: int, layers: range, position: int, context: str) -> Provenance:
    return host.provenance(n_prompts, start=layers.start, stop=layers.stop, position=int(position), context=context)


def _mean(
    sweep: Sweep, provenance: Provenance, checkpoint: PathLike | None, distributed: bool, progress: bool
) -> tuple[Float[Tensor, "span d_model d_model"], Provenance]:
    totals = Totals(sweep.host, sweep.router.spans, sweep.budget)

    def work(order: Sequence[int], tick: Callable[[int], Any]) -> Iterator[int]:
        for derivatives, size in sweep.derivatives(order):
            finished = totals.add(derivatives, size)
            tick(size)
            if finished:
                yield finished
        yield totals.flush()

    respond = partial(sweep.host.response, sweep.prompts[sweep.order[0]])
    run = Run(provenance, sweep.prompts, respond, checkpoint=checkpoint, distributed=distributed, progress=progress)
    run.add_up(sweep.order, totals.sums, work, "Jacobians", "prompt")
    count = provenance.n_prompts
    return totals.mean(count, in_place=True), dataclasses.replace(provenance, route=totals.route(count))


class _MeanProducts:
    """Products of vectors with the mean derivative. Closed forms are kept between calls while they fit."""

    def __init__(self, sweep: Sweep, progress: bool) -> None:
        self.sweep, self.progress = sweep, progress
        self.kept: list[ClosedForm] = []
        self.route = ""

    def apply(self, side: str, vectors: Float[Tensor, "vector d_model"]) -> Float[Tensor, "vector d_model"]:
        count = len(self.sweep.order)
        total = torch.zeros_like(vectors)
        keep: list[ClosedForm] = []
        by_autograd = room = 0
        with progress_bar(count, "Products", "prompt", self.progress) as bar:
            for derivative in self._derivatives():
                total += getattr(derivative, side)(vectors.expand(derivative.n_prompts, -1, -1)).sum(0).cpu()
                bar.update(derivative.n_prompts)
                if not isinstance(derivative, ClosedForm):
                    by_autograd += derivative.n_prompts
                elif (room := room + derivative.n_bytes) <= self.sweep.budget:
                    keep.append(derivative)
        if sum(part.n_prompts for part in keep) == count:
            self.kept = keep
        self.route = route_name(by_autograd, count)
        return total / count

    def _derivatives(self) -> Iterator[Any]:
        if self.kept:
            return iter(self.kept)
        return (derivative for batch, _ in self.sweep.derivatives(self.sweep.order) for _, derivative in batch)
