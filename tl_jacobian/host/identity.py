"""What tells one hooked model from another, for merging and resuming."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from itertools import islice

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.fallback import attempt, check_vectors
from tl_jacobian.core.provenance import DERIVATIVE, UNHOOKED, UNKNOWN_HOOK, Provenance
from tl_jacobian.core.runs import digest
from tl_jacobian.host.hooks import Hook
from tl_jacobian.host.independence import RunTokens
from tl_jacobian.host.model import Host
from tl_jacobian.host.taps import Tap

SKETCH_SIZE = 8


def describe_hooks(hooks: Iterable[Hook]) -> tuple[str, ...]:
    """By site, and at each site in the order in which they run."""
    ordered = sorted(hooks, key=lambda hook: hook.site)
    return tuple(f"{h.site}: {UNKNOWN_HOOK if h.description is None else digest(h.description)}" for h in ordered)


def identified(
    host: Host,
    provenance: Provenance,
    run: RunTokens,
    prompts: Sequence[Sequence[int]],
    *,
    derivative_by: Tap | None = None,
) -> Provenance:
    """The provenance with its `edits` and `behaviour`.

    Our hooks describe themselves. Any others are run on the longest of the `prompts`, and on fixed prompts up to its
    length, which other runs will share. `run` gives what the analysis reads, and `derivative_by` adds its gradient.
    """
    behaviour = dict(provenance.behaviour) or unhooked_behaviour(host, run)
    if any(hook.description is None for hook in host.hooks.all):
        longest, lengths = max(prompts, key=len), [min(16, host.n_ctx)]
        while lengths[-1] < len(longest):
            lengths.append(min(4 * lengths[-1], host.n_ctx))
        fixed = [fixed_prompt(host.d_vocab, length) for length in sorted({*lengths, len(longest)})]
        with host.hooks.muted(lambda hook: hook.description is not None):
            witnesses = [*fixed, torch.tensor([longest], device="cpu")]
            if not any(_is_edited(host, run, prompt) for prompt in fixed):
                # Hooks that wait for certain tokens show nothing on fixed prompts. Only one that they edit tells.
                real = (torch.tensor([prompt], device="cpu") for prompt in prompts)
                witnesses = list(islice((prompt for prompt in real if _is_edited(host, run, prompt)), 1)) or witnesses
            for prompt in witnesses:
                with attempt():  # A hook may be made for prompts of one length.
                    behaviour |= _respond(run, prompt, derivative_by)
    return dataclasses.replace(provenance, edits=describe_hooks(host.hooks.all), behaviour=behaviour)


def _is_edited(host: Host, run: RunTokens, prompt: Tensor) -> bool:
    with attempt(), torch.no_grad():
        hooked = run(prompt)
        with host.hooks.muted():
            return not torch.equal(hooked, run(prompt))
    return False


def unhooked_behaviour(host: Host, run: RunTokens) -> dict[str, tuple[float, ...]]:
    """It sees what a checksum of the weights cannot, such as a rotary base or an adapter that is switched off."""
    with host.hooks.muted():
        return {UNHOOKED: sketch(run(short_prompt(host)))}


def short_prompt(host: Host) -> Tensor:
    return fixed_prompt(host.d_vocab, min(8, host.n_ctx))


def fixed_prompt(d_vocab: int, length: int) -> Tensor:
    return (torch.arange(1, length + 1, device="cpu").square() * 7919 % 104_729 % d_vocab)[None]


def sketch(x: Float[Tensor, "1 pos *width"]) -> tuple[float, ...]:
    """A few numbers of about unit size, to which every token contributes alike, whatever its norm."""
    rows = x.detach().cpu().double()[0].flatten(1).nan_to_num()
    sizes = rows.norm(dim=1, keepdim=True).clamp(min=1e-30)
    weights = check_vectors(SKETCH_SIZE, sum(rows.shape), like=rows)
    by_token, by_coordinate = weights.split(list(rows.shape), 1)
    projections = ((by_token @ (rows / sizes)) * by_coordinate).sum(1) / len(rows) ** 0.5
    return *projections.tolist(), float(sizes.log().mean())


def _respond(run: RunTokens, prompt: Tensor, derivative_by: Tap | None) -> dict[str, tuple[float, ...]]:
    name = digest(prompt.tolist())
    if derivative_by is None:
        return {name: sketch(run(prompt))}
    inputs: list[Tensor] = []

    def open_graph(x: Tensor) -> Tensor:
        inputs.append(x.detach().requires_grad_())
        return inputs[0].clone()

    with derivative_by.attach(open_graph), torch.enable_grad():
        output = run(prompt)
    (gradient,) = torch.autograd.grad(output, inputs, check_vectors(*output.shape, like=output))
    return {name: sketch(output), name + DERIVATIVE: sketch(gradient)}
