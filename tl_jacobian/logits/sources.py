"""What the logit analyses run: a TransformerLens model, or any function from tokens to logits.

Both give a *state* for each position, which is the logits themselves for a black box, and the input of the
unembedding for a transformer, so that only the wanted columns are ever unembedded.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.checks import free_memory
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.runs import digest
from tl_jacobian.host.cache import CacheSupport
from tl_jacobian.host.hooks import switched
from tl_jacobian.host.model import Host
from tl_jacobian.host.readout import Readout
from tl_jacobian.host.sites import precedes_cache
from tl_jacobian.host.versions import host_class

States = Float[Tensor, "site batch pos width"]


class LogitModel(Protocol):
    """A black box: any causal function from tokens to next-token logits. It may have a `bos` and an `n_ctx`."""

    def __call__(self, tokens: Int[Tensor, "batch pos"], /) -> Float[Tensor, "batch pos vocab"]: ...


class BlackBox:
    tokenizer = None
    readout = None
    cache = None
    is_transparent = True  # Whether a longer pass also serves its prefixes, and padding is harmless.

    def __init__(self, model: LogitModel) -> None:
        self.model: Any = model
        self.name = str(getattr(model, "__name__", type(model).__name__))
        self.n_ctx = int(getattr(model, "n_ctx", 2**31))
        self.bos: int | None = getattr(model, "bos", None)
        self.sites: list[str | None] = [None]
        with self.measuring():
            self._sample = self.states(torch.zeros(1, 2, dtype=torch.long))[0, 0]
        self.d_vocab = self.width = self._sample.shape[-1]
        self.dtype = self._sample.dtype

    @contextmanager
    def measuring(self) -> Iterator[None]:
        modules = self.model.modules() if isinstance(self.model, torch.nn.Module) else ()
        with switched(modules, training=False), torch.no_grad():
            yield

    def states(self, tokens: Int[Tensor, "batch pos"], **_: Any) -> States:
        logits = self.model(tokens)
        if not isinstance(logits, Tensor) or logits.ndim != 3 or logits.shape[:2] != tokens.shape:
            found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise TypeError(
                f"a black-box model must map [batch, pos] tokens to [batch, pos, vocab] logits, but gave {found}."
            )
        return logits.to(torch.promote_types(logits.dtype, torch.float32))[None]

    def logits(self, states: Float[Tensor, "... width"]) -> Float[Tensor, "... vocab"]:
        return states

    def batch_tokens(self, memory: float | None) -> int:
        budget = min(2**28, free_memory() // 4 if memory is None else int(memory * 1e9))
        return max(1, min(16_384, budget // (16 * self.d_vocab)))

    def provenance(self, n_prompts: int, **options: Any) -> Provenance:
        signature = digest([f"{value:.5g}" for value in self._sample.flatten()[:256].tolist()])
        dtype = str(self.dtype).removeprefix("torch.")
        return Provenance(self.name, "black box", signature, dtype=dtype, options=options, n_prompts=n_prompts)


class Transformer:
    """`sites` are read through the final norm, and `None` among them stands for the model's own output."""

    def __init__(self, model: Any, sites: Sequence[str | None]) -> None:
        self.host = host = Host(model)
        self.model, self.tokenizer, self.name, self.bos = model, host.tokenizer, host.name, host.bos
        self.n_ctx, self.d_vocab, self.dtype = host.n_ctx, host.d_vocab, host.work_dtype
        self.measuring, self.provenance = host.measuring, host.provenance
        self.sites = list(sites)
        readout = Readout(host)
        self._taps = {site: readout.tap if site is None else host.tap(site) for site in sites}
        with host.measuring():
            self.readout = readout if readout.faithful else None
        if not self.readout and any(sites):
            raise ValueError("at= needs a plain unembedding, but this model's is hooked or unusual.")
        self.width = self.readout.weight.shape[1] if self.readout else self.d_vocab
        self.is_transparent = host.hooks.portable
        fills_cache = not all(site and precedes_cache(site) for site in sites)  # A pass ends at its last site.
        self.cache = CacheSupport(host) if self.is_transparent and fills_cache else None

    def states(self, tokens: Int[Tensor, "batch pos"], **options: Any) -> States:
        if not self.readout:
            return self.host.forward(tokens, **options).to(self.dtype)[None]
        found = self.host.read(tokens, self._taps, **options)
        for site, activation in found.items():
            if activation.shape[2:] != (self.width,):
                raise ValueError(f"at must be a residual site, but {site} has shape {tuple(activation.shape)}.")
        states = [found[site] if site is None else self.readout.normalise(found[site]) for site in self.sites]
        return torch.stack(states).to(self.dtype)

    def logits(self, states: Float[Tensor, "... width"]) -> Float[Tensor, "... vocab"]:
        return self.readout.logits(states) if self.readout else states

    def batch_tokens(self, memory: float | None) -> int:
        cache_bytes = 4 * self.host.n_layers * self.host.d_model * self.host.dtype.itemsize
        return self.host.batch_tokens(memory, cache_bytes + 16 * self.width)


Source = BlackBox | Transformer


def open_source(model: Any, sites: Sequence[str | None] = (None,)) -> Source:
    if host_class(model) or not callable(model) or hasattr(model, "hook_dict"):
        return Transformer(model, sites)
    if any(sites):
        raise ValueError("a black-box model has no sites to read. Drop at=.")
    return BlackBox(model)
