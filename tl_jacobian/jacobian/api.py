"""Jacobians of a model on a set of prompts."""

from __future__ import annotations

import torch

from tl_jacobian.core.checks import check_int
from tl_jacobian.core.storage import PathLike
from tl_jacobian.core.team import in_a_team
from tl_jacobian.host.model import Host, Model
from tl_jacobian.host.prompts import Position, Prompts, read_prompts
from tl_jacobian.jacobian.cumulative import CumulativeJacobian
from tl_jacobian.jacobian.groups import Groups, deal
from tl_jacobian.jacobian.job import Job, depth
from tl_jacobian.jacobian.per_prompt import PromptJacobians, Store
from tl_jacobian.jacobian.request import Context, Freeze, Method, Request, SourcePosition, Target, read_freeze
from tl_jacobian.jacobian.stack import JacobianStack
from tl_jacobian.jacobian.top_k import top_singular

# What `prompt_jacobians` keeps by default. Prompts beyond it are run again at each use, so memory does not grow.
KEPT_BYTES = 2**29


@in_a_team
def layer_jacobians(
    model: Model,
    prompts: Prompts,
    *,
    position: Position = -1,
    context: Context = "full",
    freeze: Freeze = (),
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
        freeze: what counts as a constant; see `prompt_jacobians`.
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
    request = Request(
        host.layer_range(start, stop), position=position, context=context, freeze=read_freeze(freeze), method=method
    )
    tokens = read_prompts(host, prompts, max_tokens=max_tokens)
    group_of = [0] * len(tokens) if groups is None else deal(tokens, groups, seed)
    with host.measuring():
        job = Job(host, request, tokens, memory)
        sums, provenance = job.add_up(group_of, checkpoint, distributed, progress)
    totals, sizes = sums.result(), torch.tensor(group_of, device="cpu").bincount()
    mean = (totals[0] if groups is None else totals.sum(0)).div_(len(tokens))
    dealt = None if groups is None else Groups(totals.div_(sizes[:, None, None, None]), sizes)
    return JacobianStack(
        mean,
        provenance,
        request.layers.start,
        depth(host),
        sums.tally.chains,
        sums.tally.carried,
        dealt,
        device=host.device,
    )


@in_a_team
def cumulative_jacobian(
    model: Model,
    prompts: Prompts,
    *,
    start: int = 0,
    stop: int | None = None,
    position: Position = -1,
    source: SourcePosition = None,
    to: Target = "stream",
    freeze: Freeze = (),
    rank: int | None = None,
    seed: int = 0,
    method: Method = "auto",
    max_tokens: int | None = None,
    memory: float | None = None,
    checkpoint: PathLike | None = None,
    distributed: bool = False,
    progress: bool = True,
) -> CumulativeJacobian:
    """The mean over prompts of the end-to-end derivative ∂h_stop[position] / ∂h_start[source].

    This multiplies and then averages, where `JacobianStack.cumulative` averages and then multiplies. It includes
    any path that a hook or the model takes around the stream.

    Args:
        source, to, freeze: as in `prompt_jacobians`.
        rank: find only this many of the top singular values and directions, from randomised products.
        seed: for those products.
        model, prompts, start, stop, position, method, max_tokens, memory, checkpoint, distributed, progress: as in
            `layer_jacobians`.

    Returns:
        A `CumulativeJacobian`.

    Example:
        >>> funnel = tj.cumulative_jacobian(model, prompts, start=2)
        >>> rank, channel = funnel.effective_rank(), funnel.input_subspace(3)
    """
    host = Host(model)
    request = Request(host.layer_range(start, stop), True, position, source, to, "full", read_freeze(freeze), method)
    tokens = read_prompts(host, prompts, max_tokens=max_tokens)
    if rank is not None and (checkpoint is not None or distributed):
        raise ValueError("rank= iterates over all the prompts, so drop checkpoint= and distributed=.")
    with host.measuring():
        rank = None if rank is None else check_int("rank", rank, 1, host.stream_width)
        job = Job(host, request, tokens, memory)
        if rank is None:
            return job.mean(*job.add_up([0] * len(tokens), checkpoint, distributed, progress))
        each = PromptJacobians(Store(job, job.budget, progress), range(len(tokens)))
        noise = 8 * torch.finfo(host.dtype if host.is_half else torch.float32).eps
        outputs, values, inputs = top_singular(
            lambda u: (u @ each).mean(0).double(),
            lambda v: (each @ v.T).mean(0).T.double(),
            job.d_in,
            rank,
            seed,
            noise,
        )
        provenance = each.provenance.with_options(rank=rank, seed=check_int("seed", seed))
    return job.result((outputs * values) @ inputs, provenance, kept=outputs)


def prompt_jacobians(
    model: Model,
    prompts: Prompts,
    *,
    start: int = 0,
    stop: int | None = None,
    position: Position = -1,
    source: SourcePosition = None,
    to: Target = "stream",
    freeze: Freeze = (),
    method: Method = "auto",
    max_tokens: int | None = None,
    memory: float | None = None,
    progress: bool = True,
) -> PromptJacobians:
    """Each prompt's derivative ∂h_stop[position] / ∂h_start[source], without building its matrix.

    Args:
        position: the token whose stream is read: one number, or one for each prompt.
        source: the token that is nudged. By default it is the same one. It may be a number, one for each prompt, or
            "all", for the same nudge at every token, as `steer` makes it.
        to: "logits" goes on through the final norm and unembedding, to the logits less their mean.
        freeze: what counts as a constant: any of "norms" (each 1 / rms), "patterns" (attention patterns, and a
            router's weights) and "gates" (f(x) / x in a plain MLP, and the activated gate in a gated one).
        memory: gigabytes of working memory, which is also how much is kept between uses. By default 0.5 GB is kept.
        model, prompts, start, stop, method, max_tokens, progress: as in `layer_jacobians`.

    Returns:
        A `PromptJacobians`.

    Example:
        >>> J = tj.prompt_jacobians(model, prompts, start=2, source="all", to="logits")
        >>> steering_vector = model.W_E[model.to_single_token(" happy")]
        >>> logit_changes = J @ steering_vector  # [prompt, vocab]
    """
    host = Host(model)
    request = Request(host.layer_range(start, stop), True, position, source, to, "full", read_freeze(freeze), method)
    tokens = read_prompts(host, prompts, max_tokens=max_tokens)
    with host.measuring():
        job = Job(host, request, tokens, memory)
        store = Store(job, min(job.budget, KEPT_BYTES) if memory is None else job.budget, progress)
    return PromptJacobians(store, range(len(tokens)))
