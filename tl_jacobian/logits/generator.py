"""Generating a target's continuation from other prompts."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, ClassVar

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.checks import check_int, seeded
from tl_jacobian.core.devices import CPU, converted
from tl_jacobian.core.display import count
from tl_jacobian.core.divergence import kl_divergence
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.result import Result
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.host.prompts import Prompts, Tokens, read_prompt, token_text
from tl_jacobian.logits.columns import centred, widest
from tl_jacobian.logits.continuation import Continuation, check_temperature, draw
from tl_jacobian.logits.plots import DISTRIBUTIONS, METHODS
from tl_jacobian.logits.predictors import Predictor, open_predictor, rows_at_once
from tl_jacobian.logits.texts import decoded
from tl_jacobian.logits.trace import GenerationTrace

SHORT_CONTEXT = 5
SHOWN_TOKENS = 10


@dataclass(frozen=True, eq=False, repr=False)
class LinearGenerator(Result, tag="LinearGenerator"):
    """Next-token logits for a target prompt, as Σ coefficientsᵢ · (the logits after referenceᵢ).

    Attributes:
        coefficients: the fit on every future.
        one_step_coefficients: the baseline, which is fitted on the whole vocabulary after the empty future alone.
        target, references: the token ids of each.
        held_out_error: the fit's squared error on futures that it was not fitted on, as a share of the error of the
            references' mean. It is None if no futures were held out, as when `ridge` is given.
    """

    coefficients: Float[Tensor, " reference"]
    one_step_coefficients: Float[Tensor, " reference"]
    target: Tokens
    references: tuple[Tokens, ...]
    provenance: Provenance
    held_out_error: float | None = None

    _reading: ClassVar[str] = (
        "The references' logits, weighted by these coefficients, stand in for the target's. An error well below that "
        "of the references' plain mean shows that the weights carry something of the target."
    )

    def next_logits(self, model: Any, continuation: Prompts = ()) -> Float[Tensor, " vocab"]:
        """The centred logits after the target and `continuation`, on the CPU. `model` runs only the references."""
        predictor = open_predictor(model)
        tokens = read_prompt(predictor, continuation, "continuation", continuation=True)
        self._check(predictor, self.references, len(tokens))
        with predictor.measuring():
            run = Continuation(predictor, [reference + tokens for reference in self.references])
            return _combine(predictor, self.coefficients[None], run.states)[0].cpu()

    def generate(
        self, model: Any, n_tokens: int, *, temperature: float = 1.0, seed: int = 0, progress: bool = True
    ) -> Int[Tensor, " step"]:
        """Sample a continuation of the target, as token ids. The model sees the references and never the target.

        Args:
            model: the model that the generator was fitted on.
            n_tokens: how many tokens to generate.
            temperature: divides the logits. At 0 the likeliest token is taken.
            seed: fixes the sample.
            progress: show a bar if it takes over a second.

        Example:
            >>> generator = tj.fit_linear_generator(model, prompts[0], prompts[1:9], [" and", " but then"])
            >>> text = model.tokenizer.decode(generator.generate(model, 4))
        """
        steps = self._steps(open_predictor(model), self.references, n_tokens, temperature, seed, progress)
        return torch.cat([token for token, _, _ in steps])

    def trace(
        self, model: Any, n_tokens: int, *, temperature: float = 1.0, seed: int = 0, progress: bool = True
    ) -> GenerationTrace:
        """Generate as `generate` does, and also run the target, to measure each step against the truth.

        Args:
            model, n_tokens, temperature, seed, progress: as in `generate`, which gives the same tokens.
        """
        predictor = open_predictor(model)
        steps = self._steps(predictor, (*self.references, self.target), n_tokens, temperature, seed, progress)
        lead = self.target[:1] if self.target[0] == predictor.bos else ()
        tokens, rows, candidates = [], [], []
        with closing(steps):
            for step, (token, fits, run) in enumerate(steps):
                short = torch.tensor([lead + run.prompts[-1][len(lead) :][-SHORT_CONTEXT:]], device=CPU)
                real = predictor.logits(torch.stack([run.states[-1], predictor.states(short)[0, 0, -1]]))
                # The truth, and then each of METHODS.
                log_probs = widest(torch.cat([real[:1], fits, real[1:]])).log_softmax(-1)
                tokens.append(token)
                rows.append({"step": step, "token": token_text(predictor, int(token)), **_distances(log_probs)})
                candidates += [(step, token_text(predictor, i), *probs) for i, probs in _likeliest(log_probs[:3].exp())]
        return GenerationTrace(
            pd.DataFrame(rows),
            self.provenance.with_options(temperature=float(temperature), seed=int(seed)),
            torch.cat(tokens),
            pd.DataFrame(candidates, columns=["step", "token", *DISTRIBUTIONS]),
            "".join(decoded(predictor, [self.target])),
        )

    def compare(
        self, model: Any, n_tokens: int, *, temperature: float = 1.0, seed: int = 0, progress: bool = True
    ) -> pd.DataFrame:
        """The table of `trace`: each `step`, its `token`, and the `kl` (from the truth) and `tv` of its distribution.

        The same measures end in `_one_step` for the fit on the empty future alone, and in `_short_context` for
        the true model given only the last five tokens.

        Args:
            model, n_tokens, temperature, seed, progress: as in `generate`.
        """
        return self.trace(model, n_tokens, temperature=temperature, seed=seed, progress=progress).to_frame()

    def to_frame(self) -> pd.DataFrame:
        """A row for each `reference`, with its `coefficient` and its `one_step_coefficient`."""
        columns = {
            "coefficient": self.coefficients.tolist(),
            "one_step_coefficient": self.one_step_coefficients.tolist(),
        }
        return pd.DataFrame(columns).rename_axis("reference").reset_index()

    def _steps(
        self,
        predictor: Predictor,
        prompts: Sequence[Tokens],
        n_tokens: int,
        temperature: float,
        seed: int,
        progress: bool,
    ) -> Generator[tuple[Int[Tensor, " 1"], Float[Tensor, "2 vocab"], Continuation], None, None]:
        """Each drawn token, the logits of both fits, and the run of `prompts`, which start with the references."""
        n_tokens, temperature = check_int("n_tokens", n_tokens, 1), check_temperature(temperature)
        self._check(predictor, prompts, n_tokens - 1)
        generator, both = seeded(seed), torch.stack([self.coefficients, self.one_step_coefficients])
        with predictor.measuring(), progress_bar(n_tokens, "Generating", "token", progress) as bar:
            run = Continuation(predictor, prompts)
            for step in range(n_tokens):
                fits = _combine(predictor, both, run.states[: len(self.references)])
                token = draw(fits[:1], temperature, generator)
                yield token, fits, run
                if step + 1 < n_tokens:
                    run.extend(token)
                bar.update()

    def _check(self, predictor: Predictor, prompts: Sequence[Tokens], n_more: int) -> None:
        if predictor.d_vocab_out != self.provenance.options["vocabulary"]:
            raise ValueError(f"this generator was fitted on {self.provenance.model}, which has another vocabulary.")
        if (length := max(map(len, prompts)) + n_more) > predictor.n_ctx:
            raise ValueError(
                f"the longest prompt would grow to {length:,} tokens, but the context of {predictor.name} holds at "
                f"most {predictor.n_ctx:,}. Ask for fewer tokens."
            )

    def _subject(self) -> str:
        return f"{replace(self.provenance, n_prompts=0).subject()}, {count(len(self.references), 'reference')}"

    def _answer(self) -> str:
        ridge = f"ridge {self.provenance.options['ridge']:.2g}"
        if self.held_out_error is None:
            return f"{ridge}; it has no held-out error, so measure it with `trace`"
        return f"on held-out futures, {self.held_out_error:.2g} times the squared error of their mean; {ridge}"

    def _preview(self) -> pd.DataFrame:
        return self.to_frame()


def _combine(
    predictor: Predictor, coefficients: Float[Tensor, "fit reference"], states: Float[Tensor, "reference width"]
) -> Float[Tensor, "fit vocab"]:
    """The centred logits of each fit, on the model's device."""
    weights = converted(coefficients, states.device, widest(states[:0]).dtype)
    if predictor.readout is None or predictor.readout.softcap:
        step = rows_at_once(predictor, predictor.d_vocab_out)
        parts = (w @ widest(centred(predictor.logits(x))) for w, x in zip(weights.split(step, 1), states.split(step)))
        return reduce(torch.add, parts).to(states.dtype)
    # The logits are affine in the state, so the states are combined first. The bias counts Σc times.
    logits = centred(predictor.logits(torch.cat([weights @ widest(states), torch.zeros_like(states[:1])])))
    return logits[:-1] + (weights.sum(1, keepdim=True).to(logits.dtype) - 1) * logits[-1]


def _distances(log_probs: Float[Tensor, "1+method vocab"]) -> dict[str, float]:
    truth, guesses = log_probs[0], log_probs[1:]
    found = torch.stack(
        [kl_divergence(truth, guesses).clamp(min=0), (truth.exp() - guesses.exp()).abs().sum(-1) / 2], 1
    )
    return {name + suffix: x for suffix, pair in zip(METHODS, found.tolist()) for name, x in zip(("kl", "tv"), pair)}


def _likeliest(probs: Float[Tensor, "distribution vocab"]) -> Iterator[tuple[int, list[float]]]:
    """The tokens that any distribution rates highest, in the first one's order, with their probabilities."""
    top = probs.amax(0).topk(min(SHOWN_TOKENS, probs.shape[1])).indices
    top = top[probs[0, top].argsort(descending=True)]
    return zip(top.tolist(), probs[:, top].T.tolist())
