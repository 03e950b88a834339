"""Extending a set of prompts one token at a time."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.host.batching import batches
from tl_jacobian.host.cache import CachedPass, Past
from tl_jacobian.host.prompts import Tokens
from tl_jacobian.logits.sources import Source, Transformer


class Continuation:
    """`states` holds each prompt's state at its last token. With a cache, a step runs one token a prompt."""

    states: Float[Tensor, "prompt width"]
    _past: Past

    def __init__(self, source: Source, prompts: Sequence[Tokens]) -> None:
        self.source, self.prompts = source, list(prompts)
        self._host = source.host if isinstance(source, Transformer) and source.cache and source.cache.rows else None
        self._run_whole_prompts()

    def extend(self, tokens: Int[Tensor, " #prompt"]) -> None:
        """Append a token to each prompt, or the same one to all."""
        new = tokens.cpu().expand(len(self.prompts))
        self.prompts = [(*prompt, token) for prompt, token in zip(self.prompts, new.tolist())]
        if self._host is None:
            self._run_whole_prompts()
            return
        column = new[self._order, None]
        step = CachedPass(self._host, column, self._past)
        del self._past  # So that each layer's old keys and values are freed as its new ones are made.
        self.states = self.source.states(column, **step.options)[0, self._order.argsort(), -1]
        self._past = step.extended()

    def _run_whole_prompts(self) -> None:
        order, states, pasts = [], [], []
        for rows, tokens in batches(self.prompts, self.source.batch_tokens(None), pad=False):
            cached = CachedPass(self._host, tokens) if self._host else None
            states.append(self.source.states(tokens, **(cached.options if cached else {}))[0, :, -1].clone())
            pasts += [cached.extended()] if cached else []
            order += rows
        self._order = torch.tensor(order)
        self.states = torch.cat(states)[self._order.argsort()]
        if pasts:
            self._past = Past.join(pasts)


def draw(logits: Float[Tensor, "... vocab"], temperature: float, generator: torch.Generator) -> Int[Tensor, "..."]:
    """A token from each softmax. A temperature of 0 is greedy."""
    if not temperature >= 0:
        raise ValueError(f"temperature must be at least 0, but got {temperature!r}.")
    if logits.isnan().any():
        raise ValueError("the logits are not finite. Check the weights and the active hooks.")
    if not temperature:
        return logits.argmax(-1).cpu()
    cumulative = (logits / temperature).softmax(-1).cpu().cumsum(-1, dtype=torch.float64)
    uniform = torch.rand(*logits.shape[:-1], 1, generator=generator, dtype=torch.float64)
    return torch.searchsorted(cumulative, uniform * cumulative[..., -1:], right=True)[..., 0]
