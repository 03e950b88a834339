"""From the residual stream to logits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.devices import converted, widened
from tl_jacobian.core.fallback import Failed, agree, attempt
from tl_jacobian.core.products import times
from tl_jacobian.host.identity import short_prompt
from tl_jacobian.host.model import Host
from tl_jacobian.host.parts import Norm, measure_affine, measure_norm, value_tolerance
from tl_jacobian.host.state import ordinary
from tl_jacobian.host.taps import Edit, Tap, attached


@dataclass(frozen=True)
class Trial:
    """One unhooked pass on a fixed prompt. `events` has the order in which its taps and the hooked modules ran."""

    events: list[str]
    stream: Tensor | None
    states: Tensor | None
    stretched: Tensor | None
    logits: Float[Tensor, "1 pos vocab"]

    def is_hooked_after(self, event: str) -> bool:
        return "hook" in self.events[self.events.index(event) :]


class Readout:
    """The final norm, and logits = transform(state · W + b), where a *state* is the unembedding's input.

    The formula is a proposal. Use it only if it is `faithful`, and the norm only if it `reads_streams`.
    """

    def __init__(self, host: Host) -> None:
        self.host = host
        self._unembed = host.model.unembed
        self.tap = host.unembed_input
        self.softcap = max(0.0, host.cfg.output_logits_soft_cap or 0.0)
        self.scale = host.model.adapter.output_logits_scale() if host.is_bridge else 1.0

    @cached_property
    def weight(self) -> Float[Tensor, "vocab d_model"]:
        return ordinary(self._unembed.W_U.detach()).T

    @cached_property
    def bias(self) -> Float[Tensor, " vocab"]:
        return ordinary(self._unembed.b_U.detach()).to(self.host.work_dtype)

    @cached_property
    def trial(self) -> Trial:
        host, events = self.host, []
        seen: dict[str, Tensor] = {}

        def note(event: str, x: Tensor) -> Tensor | None:
            events.append(event)
            if event == "hook":
                return None
            seen[event] = x.clone()
            if event == "states":  # Large states show a cap or a clip that ordinary ones would not reach.
                seen["stretched"] = x * torch.linspace(1, 8, x.shape[-2], device="cpu").to(x)[:, None]
            return seen.get("stretched")

        edits: list[tuple[Tap, Edit]] = [(Tap(module), partial(note, "hook")) for module in host.hooks.by_module()]
        if host.has_named_stream:
            edits.append((Tap(host.stream(host.n_layers)), partial(note, "stream")))
        with host.hooks.muted(), torch.no_grad(), attached([*edits, (self.tap, partial(note, "states"))]):
            logits = host.forward(short_prompt(host)).to(host.work_dtype)
        return Trial(events, seen.get("stream"), seen.get("states"), seen.get("stretched"), logits)

    @cached_property
    def faithful(self) -> bool:
        """Whether the formula gives the model's own logits, with no hook that could change them."""
        return self.matches_unhooked_model and not self.trial.is_hooked_after("states")

    @cached_property
    def matches_unhooked_model(self) -> bool:
        host, trial = self.host, self.trial
        with attempt():
            assert trial.stretched is not None
            if host.is_half and host.is_bridge:
                with host.hooks.muted():
                    measure_affine(self._unembed.original_component)
            return agree(self.logits(trial.stretched), trial.logits, value_tolerance(host.dtype))
        return False

    @cached_property
    def reads_streams(self) -> bool:
        """Whether `normalise` and the formula take the final stream to the model's own logits."""
        with attempt():
            self.norm  # noqa: B018
            return self.faithful and not self.trial.is_hooked_after("stream")
        return False

    @cached_property
    def norm(self) -> Norm | None:
        """What lies between the last block and the unembedding. Raises `Failed` unless it is a norm or nothing."""
        host, trial = self.host, self.trial
        if trial.stream is None or trial.states is None or trial.stream.shape != trial.states.shape:
            raise Failed("the unembedding does not read the residual stream")
        if torch.equal(trial.stream, trial.states):
            return None

        def call(streams: Tensor) -> Tensor:
            put = (Tap(host.stream(host.n_layers)), lambda _: streams.transpose(0, 1).clone())
            tokens = torch.zeros(streams.shape[1], 1, dtype=torch.long, device="cpu")
            return host.read(tokens, {0: self.tap}, [put])[0].transpose(0, 1)

        with host.hooks.muted(), attempt():
            norm = measure_norm(call, host.d_model, trial.stream)
            described = norm.output(norm.linearise(trial.stream.to(norm.gain))[1])
            if agree(described, trial.states, value_tolerance(host.dtype)):
                return norm
        raise Failed("it has more than a norm between its last block and its unembedding")

    def normalise(self, stream: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        norm = self.norm
        return stream if norm is None else norm.output(norm.linearise(stream.to(norm.gain))[1])

    def beside_weights(self, x: Tensor) -> Tensor:
        """x on the unembedding's device, in the dtype that it is worked in."""
        return converted(x, self.bias.device, self.bias.dtype)

    def logits(self, states: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocab"]:
        logits = times(self.beside_weights(states), self.wide_weight).add_(self.bias)
        if self.scale != 1:
            logits *= self.scale
        return self.softcap * logits.div_(self.softcap).tanh_() if self.softcap else logits

    def centred_rows(self, tokens: Int[Tensor, "..."] | slice) -> Float[Tensor, "... d_model+1"]:
        """For each token, the weights and then the bias of its logit less the mean logit, with no softcap."""
        rows = torch.cat([self.weight[tokens].to(self.bias), self.bias[tokens][..., None]], -1)
        return rows.sub_(self._mean_row).mul_(self.scale)

    def centred_blocks(self) -> Iterator[Float[Tensor, "token d_model+1"]]:
        """`centred_rows` for the whole vocabulary, a little at a time."""
        return (self.centred_rows(slice(start, start + 2048)) for start in range(0, len(self.weight), 2048))

    def centred_gram(self) -> Float[Tensor, "d_model+1 d_model+1"]:
        """Σ rowᵀ·row over the whole vocabulary, in float64."""
        gram = widened(self.bias.new_zeros(2 * [self.weight.shape[1] + 1]))
        for block in map(widened, self.centred_blocks()):
            gram.addmm_(block.T, block)
        return gram

    @cached_property
    def wide_weight(self) -> Float[Tensor, "vocab d_model"]:
        return self.weight.to(self.bias)

    @cached_property
    def _mean_row(self) -> Float[Tensor, " d_model+1"]:
        return torch.cat([self.weight.mean(0, dtype=self.bias.dtype), self.bias.mean()[None]])


def gram_root(gram: Float[Tensor, "... d d"]) -> Float[Tensor, "... d d"]:
    """The symmetric root, which is unique, so that separate runs can be merged."""
    values, vectors = torch.linalg.eigh(gram)
    return (vectors * values.clamp(min=0).sqrt()[..., None, :]) @ vectors.mT
