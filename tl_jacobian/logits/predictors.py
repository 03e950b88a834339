"""What the logit analyses run: a TransformerLens model, or any function from tokens to logits.

Both give a *state* for each position, which is the logits themselves for a black box, and the input of the
unembedding for a transformer, so that only the wanted columns are ever unembedded.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.devices import CPU
from tl_jacobian.core.limits import free_memory
from tl_jacobian.core.precision import full_precision
from tl_jacobian.core.provenance import UNHOOKED, Provenance
from tl_jacobian.core.runs import digest
from tl_jacobian.host.identity import fixed_prompt, identified, sketch
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import Tokens
from tl_jacobian.host.readout import Readout, gram_root
from tl_jacobian.host.taps import Tap, attached, switched
from tl_jacobian.host.versions import host_class

States = Float[Tensor, "site batch pos width"]


class LogitModel(Protocol):
    """A black box: any causal function from tokens to next-token logits.

    It may have a `bos`, an `n_ctx`, and a `d_vocab` if it reads more or fewer tokens than it predicts. Its tokens are
    put on its `device` if it has one, or else with its weights if it is a module, or else on torch's default device.
    """

    def __call__(self, tokens: Int[Tensor, "batch pos"], /) -> Float[Tensor, "batch pos vocab"]: ...


class BlackBox:
    tokenizer = None
    readout = None
    host = None
    may_share = True  # Whether prompts may share a pass, where a check shows that to be harmless.

    def __init__(self, model: LogitModel, memory: float | None, share: float) -> None:
        self.model: Any = model
        weights = itertools.chain(model.parameters(), model.buffers()) if isinstance(model, torch.nn.Module) else ()
        homes = (getattr(holder, "device", None) for holder in itertools.chain([model], weights))
        self._input_device = next(filter(None, homes), torch.get_default_device())
        self.name = str(getattr(model, "__name__", type(model).__name__))
        self.n_ctx = int(getattr(model, "n_ctx", 2**31))
        self.bos: int | None = getattr(model, "bos", None)
        self.sites: list[str | None] = [None]
        with self.measuring():
            sample = self._logits(torch.zeros(1, 2, dtype=torch.long, device=CPU))
        self.d_vocab_out = self.width = sample.shape[-1]
        self.d_vocab = int(getattr(model, "d_vocab", self.d_vocab_out))
        self.model_dtype, self.dtype = sample.dtype, torch.promote_types(sample.dtype, torch.float32)
        self.device = sample.device
        self.budget = int(share * (free_memory(self.device) // 4 if memory is None else memory * 1e9))
        self.batch_tokens = max(1, min(16_384, min(2**28, self.budget) // (16 * self.width)))

    @contextmanager
    def measuring(self) -> Iterator[None]:
        modules = self.model.modules() if isinstance(self.model, torch.nn.Module) else ()
        with switched(modules, training=False), torch.no_grad(), full_precision():
            yield

    def states(self, tokens: Int[Tensor, "batch pos"], **_: Any) -> States:
        return self._logits(tokens).to(self.dtype)[None]

    def _logits(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
        logits = self.model(tokens.to(self._input_device))
        if not isinstance(logits, Tensor) or logits.ndim != 3 or logits.shape[:2] != tokens.shape:
            found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise TypeError(
                f"a black-box model must map [batch, pos] tokens to [batch, pos, vocab] logits, but gave {found}."
            )
        return logits

    def logits(self, states: Float[Tensor, "... width"]) -> Float[Tensor, "... vocab"]:
        return states

    def provenance(self, n_prompts: int, prompts: Sequence[Tokens], **options: Any) -> Provenance:
        """Nothing is known of its weights, so it is known by its logits on a fixed prompt and on the longest."""
        longest = max(prompts, key=len)
        witnesses = {
            UNHOOKED: fixed_prompt(min(self.d_vocab, self.width), min(8, self.n_ctx)),
            digest(longest): [longest],
        }
        return Provenance(
            self.name,
            "black box",
            dtype=str(self.model_dtype).removeprefix("torch."),
            options=options,
            n_prompts=n_prompts,
            behaviour={name: sketch(self.states(torch.as_tensor(x, device=CPU))[0]) for name, x in witnesses.items()},
        )


class Transformer:
    """`sites` are read through the model's own head, and `None` among them stands for its output.

    Where the head is not the usual formula, or is hooked, there is no `readout`, and the states are the logits.
    """

    def __init__(self, model: Any, sites: Sequence[str | None], memory: float | None, share: float) -> None:
        self.host = host = Host(model)
        self.model, self.tokenizer, self.name, self.bos = model, host.tokenizer, host.name, host.bos
        self.n_ctx, self.d_vocab = host.n_ctx, host.d_vocab
        self.model_dtype, self.dtype = host.dtype, host.work_dtype
        self.measuring, self.may_share = host.measuring, host.hooks.portable
        self.sites = list(sites)
        readout = Readout(host)
        self._taps = {site: readout.tap if site is None else host.tap(site) for site in sites}
        with host.measuring():
            self._trial = readout.trial
            self.readout = readout if (readout.reads_streams if any(sites) else readout.faithful) else None
        self.d_vocab_out = self._trial.logits.shape[-1]
        self.width = self.readout.weight.shape[1] if self.readout else self.d_vocab_out
        self.device = self.readout.bias.device if self.readout else self._trial.logits.device
        self.budget = max(1, int(share * host.budget(memory)))
        cache_bytes = 4 * host.n_layers * host.d_model * host.dtype.itemsize
        self.batch_tokens = host.batch_tokens(self.budget / 1e9, cache_bytes + 16 * self.width)

    def states(self, tokens: Int[Tensor, "batch pos"], **options: Any) -> States:
        if not self.readout:
            return torch.stack([self._own_logits(tokens, site, options) for site in self.sites]).to(self.dtype)
        found = self.host.read(tokens, self._taps, **options)
        states = [x if site is None else self.readout.normalise(self._stream(site, x)) for site, x in found.items()]
        by_site = dict(zip(found, states))
        return torch.stack([self.readout.beside_weights(by_site[site]) for site in self.sites])

    def _own_logits(self, tokens: Int[Tensor, "batch pos"], site: str | None, options: dict[str, Any]) -> Tensor:
        """The model's logits, with the activation at `site` put in place of the final stream."""
        held: list[Tensor] = []

        def put(stream: Tensor) -> Tensor:
            if not held:
                raise ValueError(
                    f"the forward pass of {self.name} does not reach {site} within its blocks. Change at=."
                )
            return held[0].to(stream.device)

        edits: list[Any] = []
        if site is not None:
            keep = (self._taps[site], lambda x: held.append(self._stream(site, x).clone()))
            edits = [keep, (Tap(self.host.stream(self.host.n_layers)), put)]
        with attached(edits):
            return self.host.forward(tokens, **options)

    def _stream(self, site: str, activation: Tensor) -> Tensor:
        if activation.shape[2:] != (self.host.d_model,) or not self.host.has_named_stream:
            raise ValueError(f"at must be a residual site, but {site} has shape {tuple(activation.shape)}.")
        return activation

    def provenance(self, n_prompts: int, prompts: Sequence[Tokens], **options: Any) -> Provenance:
        unhooked = self._trial.logits if self._trial.states is None else self._trial.states
        provenance = self.host.provenance(n_prompts, **options)
        provenance = dataclasses.replace(provenance, behaviour={UNHOOKED: sketch(unhooked)})
        return identified(self.host, provenance, partial(all_states, self), prompts)

    def logits(self, states: Float[Tensor, "... width"]) -> Float[Tensor, "... vocab"]:
        return self.readout.logits(states) if self.readout else states

    @cached_property
    def root(self) -> Float[Tensor, "d_model+1 d_model+1"]:
        """R with RRᵀ = WWᵀ, for the centred unembedding W with its bias as one more row."""
        assert self.readout
        return gram_root(self.readout.centred_gram())


Predictor = BlackBox | Transformer


def all_states(predictor: Predictor, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos site*width"]:
    return sites_joined(predictor.states(tokens))


def rows_at_once(predictor: Predictor, width: int) -> int:
    """How many rows of this width to work on together. The work holds a few copies of them, some in float64."""
    fastest = 2**23 if predictor.device.type == "cpu" else 2**26  # On a CPU, more only costs page faults.
    return max(1, min(fastest, predictor.budget // 32) // width)


def sites_joined(states: Float[Tensor, "site ... width"]) -> Float[Tensor, "... site*width"]:
    return states.movedim(0, -2).flatten(-2)


def open_predictor(
    model: Any, sites: Sequence[str | None] = (None,), memory: float | None = None, share: float = 1.0
) -> Predictor:
    """This `share` of `memory` sets its `budget` in bytes and its `batch_tokens`. Its states are on its `device`."""
    if memory is not None and not memory > 0:
        raise ValueError(f"memory must be a positive number of gigabytes, but got {memory!r}.")
    if host_class(model) or not callable(model) or hasattr(model, "hook_dict"):
        return Transformer(model, sites, memory, share)
    if any(sites):
        raise ValueError("a black-box model has no sites to read. Drop at=.")
    return BlackBox(model, memory, share)
