"""Extending a set of prompts one token at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.checks import check_between
from tl_jacobian.core.devices import CPU, widened
from tl_jacobian.core.fallback import Failed, agree, attempt
from tl_jacobian.host.batching import batches
from tl_jacobian.host.cache import CachedPass, Past
from tl_jacobian.host.independence import SHORT_PREFIX, Independence, pass_tolerance
from tl_jacobian.host.prompts import Tokens
from tl_jacobian.logits.predictors import Predictor, all_states

FIRST_HORIZON = 16


class Continuation:
    """`states` holds each prompt's state at its last token. With a cache, a step runs one token a prompt.

    Tokens that have been drawn cannot be taken back, so the cache is checked ahead of them, out to a horizon that
    doubles. If it fails, every later step runs whole prompts.
    """

    states: Float[Tensor, "prompt width"]

    def __init__(self, predictor: Predictor, prompts: Sequence[Tokens]) -> None:
        self.predictor, self.prompts = predictor, list(prompts)
        self._stacks, self._stacks_checked = predictor.may_share, False
        self._steps = self._horizon = 0
        self._past: Past | None = None
        if predictor.host and predictor.may_share:
            with attempt():
                self._run_whole_prompts(cached=True)
        if self._past is None:
            self._run_whole_prompts(cached=False)

    def extend(self, tokens: Int[Tensor, " #prompt"]) -> None:
        """Append a token to each prompt, or the same one to all."""
        predictor, new = self.predictor, tokens.cpu().expand(len(self.prompts))
        if int(new.max()) >= predictor.d_vocab:
            raise ValueError(f"{predictor.name} wrote token {int(new.max())}, which it cannot read.")
        earlier, past, self._past = self.prompts, self._past, None
        self.prompts = [(*prompt, token) for prompt, token in zip(earlier, new.tolist())]
        if past is not None and predictor.host:
            with attempt():
                if self._steps == self._horizon:
                    self._check_ahead(earlier, past)
                column = new[self._order, None]
                step = CachedPass(predictor.host, column, past)
                del past  # So that each layer's old keys and values are freed as its new ones are made.
                self.states = predictor.states(column, **step.options)[0, self._order.argsort(), -1]
                self._past = step.extended()
        if self._past is None:
            self._run_whole_prompts(cached=False)
        self._steps += 1

    def _check_ahead(self, prompts: Sequence[Tokens], past: Past) -> None:
        """Continue the longest prompt and the most padded one from the real cache, and compare with plain passes."""
        predictor, longest = self.predictor, prompts[int(self._order[0])]
        assert predictor.host
        ahead = min(max(FIRST_HORIZON, self._steps), predictor.n_ctx - len(longest))
        filler = tuple(token for prompt in self.prompts for token in prompt[::-1])
        filler = (filler * ahead)[:ahead]
        for row in {0, len(prompts) - 1} if not past.real.all() else {0}:
            prompt, tokens = prompts[int(self._order[row])], torch.tensor([filler], device=CPU)
            plain = Independence(partial(all_states, predictor), prompt + filler, predictor.model_dtype, predictor.host)
            found = predictor.states(
                tokens, **CachedPass(predictor.host, tokens, past.select(slice(row, row + 1))).options
            )
            if not agree(found[0], plain.plain[:, len(prompt) :], plain.tolerance):
                raise Failed("the cache does not reproduce a plain pass")
            # The cache of a long enough prompt has just shown this, since it was made in a shorter pass.
            is_shown = len(prompt) >= SHORT_PREFIX and not predictor.host.is_half
            if not (is_shown or plain.of_later_tokens(len(prompt))):
                raise Failed("a token's state depends on the length of the pass")
        self._horizon += ahead

    def _run_whole_prompts(self, *, cached: bool) -> None:
        predictor, order, states, pasts = self.predictor, [], [], []
        for rows, tokens in batches(self.prompts, predictor.batch_tokens if self._stacks else 1, pad=False):
            this = CachedPass(predictor.host, tokens) if cached and predictor.host else None
            found = predictor.states(tokens, **(this.options if this else {}))[0, :, -1].clone()
            pasts += [this.extended()] if this else []
            if len(rows) > 1 and not self._stacks_checked:
                self._stacks_checked = True
                if not agree(found[-1], predictor.states(tokens[-1:])[0, 0, -1], pass_tolerance(predictor.model_dtype)):
                    self._stacks = False
                    return self._run_whole_prompts(cached=False)
            states.append(found)
            order += rows
        self._order = torch.tensor(order, device=CPU)
        self.states = torch.cat(states)[self._order.argsort()]
        self._past = Past.join(pasts) if pasts else None


def check_temperature(temperature: float) -> float:
    return check_between("temperature", temperature, 0, math.inf)


def draw(logits: Float[Tensor, "row vocab"], temperature: float, generator: torch.Generator) -> Int[Tensor, " row"]:
    """A token from each softmax, on the CPU. A temperature of 0 is greedy.

    It picks a block of about √vocab tokens and then a token in it, so that little leaves the model's device, and a
    seed gives the same tokens on any device.
    """
    peaks, likeliest = logits.max(-1, keepdim=True)
    if not peaks.isfinite().all():
        raise ValueError("the logits are not finite. Check the weights and the active hooks.")
    if temperature < torch.finfo(logits.dtype).tiny:
        return likeliest[:, 0].cpu()
    size = math.isqrt(logits.shape[1])
    weights = (logits - peaks).div_(temperature).exp_()
    blocks = torch.nn.functional.pad(weights, (0, -logits.shape[1] % size)).unflatten(1, (-1, size))
    uniform = torch.rand(len(logits), 1, generator=generator, dtype=torch.float64, device=CPU)
    block, uniform = _locate(blocks.sum(-1), uniform)
    token, _ = _locate(blocks[torch.arange(len(logits), device=CPU), block], uniform)
    return block * size + token


def _locate(
    weights: Float[Tensor, "row part"], shares: Float[Tensor, "row 1"]
) -> tuple[Int[Tensor, " row"], Float[Tensor, "row 1"]]:
    """Which part lies at this share of each row's total weight, and at what share of its own weight."""
    weights = widened(weights, CPU)
    ends = weights.cumsum(1)
    places = shares * ends[:, -1:]
    part = torch.searchsorted(ends, places, right=True)
    within = 1 - (ends.gather(1, part) - places) / weights.gather(1, part)
    return part[:, 0], within.clamp(0, 1 - 1e-15)
