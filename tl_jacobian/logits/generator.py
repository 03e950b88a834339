"""Generating a target's continuation from other prompts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.checks import check_int, seeded
from tl_jacobian.core.divergence import kl_divergence
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.result import Table
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.core.storage import Savable
from tl_jacobian.host.prompts import Prompts, Tokens, read_prompt, token_text
from tl_jacobian.logits import plots
from tl_jacobian.logits.columns import centred
from tl_jacobian.logits.continuation import Continuation, draw
from tl_jacobian.logits.predictors import Predictor, open_predictor

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SHORT_CONTEXT = 5
SHOWN_TOKENS = 10


@dataclass(frozen=True, eq=False, repr=False)
class GenerationTrace(Table, tag="GenerationTrace"):
    """Each step of one linear generation, against the truth and both baselines.

    `candidates` has the likeliest tokens of each step, with their probability under the three distributions.
    """

    tokens: Int[Tensor, " step"]
    candidates: pd.DataFrame

    def plot(self, ax: Axes | None = None, *, measure: Literal["tv", "kl"] = "tv") -> Axes:
        """The distance to the truth at each step: "tv" for total variation, or "kl"."""
        return plots.distances(self.table, measure, ax)

    def plot_step(self, step: int, ax: Axes | None = None) -> Axes:
        """The true, extended and one-step distributions of the next token."""
        step = check_int("step", step, 0, len(self.tokens) - 1)
        return plots.distributions(self.candidates[self.candidates["step"] == step], step, ax)

    def __repr__(self) -> str:
        fit, one_step, short = self.table[["kl", "kl_one_step", "kl_short_context"]].sum()
        return (
            f"GenerationTrace({self.provenance.model}, one sample of {len(self.tokens)} tokens, summed KL {fit:.3g}; "
            f"one-step fit {one_step:.3g}, five-token context {short:.3g})"
        )


@dataclass(frozen=True, eq=False, repr=False)
class LinearGenerator(Savable, tag="LinearGenerator"):
    """Next-token logits for the target, as Σ coefficientsᵢ · (the logits after referenceᵢ).

    `one_step_coefficients` are the baseline that is fitted on the whole vocabulary after the empty future.
    """

    coefficients: Float[Tensor, " reference"]
    one_step_coefficients: Float[Tensor, " reference"]
    target: Tokens
    references: tuple[Tokens, ...]
    provenance: Provenance

    def next_logits(self, model: Any, continuation: Prompts = ()) -> Float[Tensor, " vocab"]:
        """The centred logits after the target and `continuation`, without running the target."""
        predictor = open_predictor(model)
        tokens = read_prompt(predictor, continuation, "continuation", continuation=True)
        self._check(predictor, self.references, len(tokens))
        with predictor.measuring():
            run = Continuation(predictor, [reference + tokens for reference in self.references])
            return _combine(predictor, self.coefficients[None], run.states)[0]

    def generate(
        self, model: Any, n_tokens: int, *, temperature: float = 1.0, seed: int = 0, progress: bool = True
    ) -> Int[Tensor, " step"]:
        """Sample a continuation of the target. The model sees the references and never the target."""
        predictor = open_predictor(model)
        n_tokens = check_int("n_tokens", n_tokens, 1)
        self._check(predictor, self.references, n_tokens - 1)
        generator = seeded(seed)
        tokens: list[Tensor] = []
        with predictor.measuring(), progress_bar(n_tokens, "Generating", "token", progress) as bar:
            run = Continuation(predictor, self.references)
            for _ in range(n_tokens):
                if tokens:
                    run.extend(tokens[-1])
                tokens.append(draw(_combine(predictor, self.coefficients[None], run.states), temperature, generator))
                bar.update()
        return torch.cat(tokens)

    def trace(
        self, model: Any, n_tokens: int, *, temperature: float = 1.0, seed: int = 0, progress: bool = True
    ) -> GenerationTrace:
        """Generate as `generate` does, and also run the target, to measure each step. See `compare`."""
        predictor = open_predictor(model)
        prompts = (*self.references, self.target)
        n_tokens = check_int("n_tokens", n_tokens, 1)
        self._check(predictor, prompts, n_tokens - 1)
        generator = seeded(seed)
        both = torch.stack([self.coefficients, self.one_step_coefficients])
        lead = self.target[:1] if self.target[0] == predictor.bos else ()
        tokens: list[Tensor] = []
        rows, candidates = [], []
        with predictor.measuring(), progress_bar(n_tokens, "Comparing", "token", progress) as bar:
            run = Continuation(predictor, prompts)
            for step in range(n_tokens):
                if tokens:
                    run.extend(tokens[-1])
                short = torch.tensor([lead + run.prompts[-1][len(lead) :][-SHORT_CONTEXT:]])
                fits = _combine(predictor, both, run.states[:-1])
                real = predictor.logits(torch.stack([run.states[-1], predictor.states(short)[0, 0, -1]])).cpu()
                truth, short_context, extended, one_step = torch.cat([real, fits]).double().log_softmax(-1)
                tokens.append(draw(fits[:1], temperature, generator))
                row = {"step": step, "token": token_text(predictor, int(tokens[-1]))}
                for suffix, guess in (
                    ("", extended),
                    ("_one_step", one_step),
                    ("_short_context", short_context),
                ):
                    row[f"kl{suffix}"] = max(0.0, float(kl_divergence(truth, guess)))
                    row[f"tv{suffix}"] = float((truth.exp() - guess.exp()).abs().sum() / 2)
                rows.append(row)
                shown = torch.stack([truth, extended, one_step]).exp()
                top = shown.amax(0).topk(min(SHOWN_TOKENS, len(truth))).indices
                for token in top[truth[top].argsort(descending=True)].tolist():
                    candidates.append((step, token_text(predictor, token), *shown[:, token].tolist()))
                bar.update()
        return GenerationTrace(
            pd.DataFrame(rows),
            self.provenance.with_options(temperature=float(temperature), seed=int(seed)),
            torch.cat(tokens),
            pd.DataFrame(candidates, columns=["step", "token", "true", "extended", "one_step"]),
        )

    def compare(self, model: Any, n_tokens: int, **options: Any) -> pd.DataFrame:
        """For each generated `step`, `kl` (from the truth) and `tv` of the next-token distribution.

        The same measures end in `_one_step` for the fit on the empty future alone, and in `_short_context` for
        the true model given only the last five tokens. The options are those of `generate`.
        """
        return self.trace(model, n_tokens, **options).to_frame()

    def to_frame(self) -> pd.DataFrame:
        columns = {"coefficient": self.coefficients, "one_step_coefficient": self.one_step_coefficients}
        return pd.DataFrame({name: x.numpy() for name, x in columns.items()}).rename_axis("reference").reset_index()

    def _check(self, predictor: Predictor, prompts: Sequence[Tokens], n_more: int) -> None:
        if predictor.d_vocab_out != self.provenance.options["vocabulary"]:
            raise ValueError(f"this generator was fitted on {self.provenance.model}, which has another vocabulary.")
        if (length := max(map(len, prompts)) + n_more) > predictor.n_ctx:
            raise ValueError(
                f"the longest prompt would grow to {length:,} tokens, but the context of {predictor.name} holds at "
                f"most {predictor.n_ctx:,}. Ask for fewer tokens."
            )

    def __repr__(self) -> str:
        ridge = self.provenance.options["ridge"]
        return f"LinearGenerator({self.provenance.model}, {len(self.references)} references, ridge {ridge:.2g})"


def _combine(
    predictor: Predictor, coefficients: Float[Tensor, "fit reference"], states: Float[Tensor, "reference width"]
) -> Float[Tensor, "fit vocab"]:
    weights, readout = coefficients.to(states.device), predictor.readout
    if readout is None or readout.softcap:
        return (weights @ centred(predictor.logits(states)).double()).to(states.dtype).cpu()
    # The logits are affine in the state, so the states are combined first. The bias counts Σc times.
    mixed = torch.cat([weights @ states.double(), torch.zeros_like(states[:1])])
    logits = centred(predictor.logits(mixed))
    return (logits[:-1] + (weights.sum(1, keepdim=True).to(logits) - 1) * logits[-1]).cpu()
