"""A mixture of experts' derivative at the token.

Each expert adds w(x) · y(x), so its derivative is an MLP's, times w, and the rank-one term y · ∇wᵀ of the router.
The choice of experts is read from the pass, and is constant under a small change.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.host.blocks import Mixture, Router
from tl_jacobian.host.freezing import Frozen
from tl_jacobian.jacobian.closed_form.activations import Activations
from tl_jacobian.jacobian.closed_form.mlp import MlpReading, read_mlp, value_and_slopes

Chosen = Int[Tensor, "prompt slot"]


@dataclass(frozen=True)
class ExpertsReading:
    """For each of a prompt's experts: its slopes, its output, and the slope of its weight by the logits.

    The last two are absent if the weight is constant.
    """

    slopes: MlpReading
    outputs: Float[Tensor, "prompt slot d_model"] | None
    by_logits: Float[Tensor, "prompt slot logit"] | None


@dataclass(frozen=True)
class MixtureReading:
    routed: ExpertsReading
    chosen: Chosen
    shared: ExpertsReading | None


def read_mixture(
    mixture: Mixture, activations: Activations, scale: Float[Tensor, "prompt 1"], freeze: Collection[Frozen]
) -> tuple[MixtureReading, Float[Tensor, "prompt d_model"]]:
    """The slopes, times `scale`, and the output."""
    router, live = mixture.router, "patterns" not in freeze
    chosen = activations.at(router.chosen).long()
    weights, by_logits = routing_weights(router, activations.output_of(router.logits), chosen)
    outputs, (by_gate, by_linear) = run_experts(mixture, activations.at(mixture.input), chosen)
    factor, output = (scale * weights)[..., None], (weights[:, None] @ outputs)[:, 0]
    slopes = MlpReading(None if "gates" in freeze else factor * by_gate, factor * by_linear)
    routed = ExpertsReading(slopes, *((outputs, scale[..., None] * by_logits) if live else (None, None)))
    if not mixture.shared:
        return MixtureReading(routed, chosen, None), output
    shared, added = read_shared(mixture, activations, scale, freeze)
    return MixtureReading(routed, chosen, shared), output + added


def read_shared(
    mixture: Mixture, activations: Activations, scale: Float[Tensor, "prompt 1"], freeze: Collection[Frozen]
) -> tuple[ExpertsReading, Float[Tensor, "prompt d_model"]]:
    """The expert that every prompt has, and what it adds."""
    assert mixture.shared
    weight = activations.output_of(mixture.shared_gate).sigmoid() if mixture.shared_gate else torch.ones_like(scale)
    slopes, neurons = read_mlp(mixture.shared, activations, scale * weight, freeze)
    output = mixture.shared.out(neurons)
    if not mixture.shared_gate or "patterns" in freeze:
        return ExpertsReading(slopes, None, None), weight * output
    return ExpertsReading(slopes, output[:, None], (scale * weight * (1 - weight))[:, None]), weight * output


def routing_weights(
    router: Router, logits: Float[Tensor, "prompt expert"], chosen: Chosen
) -> tuple[Float[Tensor, "prompt slot"], Float[Tensor, "prompt slot expert"]]:
    """The chosen experts' weights, and their slopes by the logits.

    A weight is exp(s_e), perhaps as a share of a sum of those, where s is the logit or the log of its sigmoid.
    """
    picks = (chosen[..., None] == torch.arange(logits.shape[1], device=logits.device)).to(logits.dtype)
    uses_sigmoid = router.form in ("sigmoid", "share of sigmoids")
    scores = torch.nn.functional.logsigmoid(logits) if uses_sigmoid else logits
    if router.form == "sigmoid":
        shares, by_scores = scores.exp(), picks
    else:
        shares = (scores if router.form == "softmax" else scores.masked_fill(picks.sum(1) == 0, -torch.inf)).softmax(1)
        by_scores = picks - shares[:, None]
    weights = router.scale * shares.gather(1, chosen)
    by_scores = weights[..., None] * by_scores
    return weights, by_scores * (-logits).sigmoid()[:, None] if uses_sigmoid else by_scores


def run_experts(
    mixture: Mixture, x: Float[Tensor, "prompt d_model"], chosen: Chosen
) -> tuple[Float[Tensor, "prompt slot d_model"], tuple[Float[Tensor, "prompt slot neuron"], ...]]:
    """Each chosen expert's output, and its neurons' slopes by their two inputs. No hook point shows those."""
    uses = [(mixture.experts[index], where) for index, where in expert_uses(chosen)]
    gate, linear = x.new_empty(2, *chosen.shape, len(mixture.experts[0].gate.bias))
    for expert, where in uses:
        gate[where], linear[where] = expert.gate(x[where[0]]), expert.linear(x[where[0]])
    neurons, slopes = value_and_slopes(mixture.neurons, gate, linear)
    outputs = x.new_empty(*chosen.shape, x.shape[1])
    for expert, where in uses:
        outputs[where] = expert.out(neurons[where])
    return outputs, slopes


def expert_uses(chosen: Chosen) -> Iterator[tuple[int, tuple[Int[Tensor, " use"], ...]]]:
    """Each expert that is used, with the prompts and the slots where."""
    for index in chosen.unique().tolist():
        yield index, torch.where(chosen == index)
