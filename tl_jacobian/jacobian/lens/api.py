"""`fit_jacobian_lens`."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

from tl_jacobian.core.checks import check_fits, check_int
from tl_jacobian.core.runs import Run
from tl_jacobian.core.storage import PathLike
from tl_jacobian.core.team import in_a_team
from tl_jacobian.host.identity import identified
from tl_jacobian.host.lens import jacobian_lens_class, lens_metadata
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import Prompts, Tokens, read_prompts
from tl_jacobian.host.taps import Tap
from tl_jacobian.jacobian.job import stream_reader
from tl_jacobian.jacobian.lens.fitter import Fitter

JacobianLens: TypeAlias = Any  # The class of TransformerLens, which only some of its versions have.


@in_a_team
def fit_jacobian_lens(
    model: Any,
    prompts: Prompts,
    source_layers: int | Iterable[int] | None = None,
    skip_first_positions: int = 16,
    max_tokens: int | None = 128,
    *,
    memory: float | None = None,
    checkpoint: PathLike | None = None,
    distributed: bool = False,
    progress: bool = True,
) -> JacobianLens:
    """Fit TransformerLens's `JacobianLens`, with the matrices that `JacobianLens.fit` gives, but faster.

    Layer ℓ's matrix is ∂(the last block's output at t) / ∂(block ℓ's output at s), summed over tokens t, and averaged
    over tokens s and then over prompts. Both s and t leave out a prompt's first positions and its last one.

    Args:
        model: a TransformerBridge or HookedTransformer with raw weights, on TransformerLens 3.9 or later. It is
            measured as it is hooked now.
        prompts: texts or token ids. Those that are too short to leave a token are skipped, with a warning.
        source_layers: the blocks whose outputs the lens reads, counted from the end if negative. By default, all but
            the last.
        skip_first_positions: how many of each prompt's first tokens to leave out.
        max_tokens: keep only this many tokens of each prompt, or all if None.
        memory, checkpoint, distributed, progress: as in `layer_jacobians`.

    Returns:
        The host's `JacobianLens`. Its `metadata["routes"]` says how each block was computed.

    Example:
        >>> lens = tj.fit_jacobian_lens(model, prompts, source_layers=[1, 2], skip_first_positions=2)
        >>> readout = lens.readout(model, "The Eiffel Tower is in")
    """
    lens_class, host = jacobian_lens_class(), Host(model)
    sources = _read_sources(source_layers, host.n_layers)
    skip = check_int("skip_first_positions", skip_first_positions, 0)
    max_tokens = None if max_tokens is None else check_int("max_tokens", max_tokens, 1)
    tokens = read_prompts(host, prompts, max_tokens=max_tokens)
    usable = _long_enough(tokens, skip)
    shape = len(sources), host.d_model, host.d_model
    check_fits(f"a lens of {len(sources)} layers", 16 * torch.Size(shape).numel(), "Pass fewer source_layers.")
    with host.measuring():
        provenance = host.provenance(
            len(usable), lens_layers=tuple(sources), skip_first_positions=skip, max_tokens=max_tokens
        )
        if "center_writing_weights" in provenance.processing:
            raise ValueError(
                f"a lens needs raw weights, but those of {host.name} are centred. Load it without compatibility mode, "
                "or with from_pretrained_no_processing."
            )
        first = Tap(host.block_output(sources[0]))
        provenance = identified(host, provenance, stream_reader(host, host.n_layers), tokens, derivative_by=first)
        fitter = Fitter(host, sources, skip, memory)
        total, closed = (
            torch.zeros(shape, dtype=torch.float64, device="cpu"),
            torch.zeros(host.n_layers, dtype=torch.long, device="cpu"),
        )

        def work(numbers: Sequence[int], tick: Callable[[int], Any]) -> Iterator[int]:
            for number in numbers:
                lenses, layers = fitter.fit(tokens[number], number)
                for own, lens in zip(total, lenses):
                    own += lens.cpu()
                closed[layers] += 1
                tick(1)
                yield 1

        run = Run(provenance, tokens, checkpoint=checkpoint, distributed=distributed, progress=progress)
        run.add_up(usable, {"lenses": total, "closed_form": closed}, work, "Jacobian lens", "prompt")
    routes = {
        f"blocks.{layer}": "closed_form"
        if closed[layer] == len(usable)
        else f"autograd: {fitter.reasons.get(layer, 'in another process, or before the run was resumed')}"
        for layer in fitter.layers
    }
    metadata = lens_metadata(host, dataclasses.replace(provenance, routes=routes))
    matrices = dict(zip(sources, total.div_(len(usable))))
    return lens_class(matrices, n_prompts=len(usable), d_model=host.d_model, metadata=metadata)


def _read_sources(source_layers: Any, n_layers: int) -> list[int]:
    if n_layers < 2:
        raise ValueError("a lens maps one block's output to a later one's, so it needs at least two blocks.")
    given = source_layers.tolist() if hasattr(source_layers, "tolist") else source_layers
    given = range(n_layers - 1) if given is None else given if isinstance(given, Iterable) else [given]
    sources = sorted({check_int("each source layer", layer, -n_layers, n_layers - 1) % n_layers for layer in given})
    if not sources or sources[-1] == n_layers - 1:
        raise ValueError(
            f"source_layers must name blocks before the last, from 0 to {n_layers - 2}, but got {sources}."
        )
    return sources


def _long_enough(prompts: Sequence[Tokens], skip: int) -> list[int]:
    usable = [number for number, prompt in enumerate(prompts) if len(prompt) > skip + 1]
    rule = f"With skip_first_positions={skip}, a prompt needs at least {skip + 2} tokens"
    if not usable:
        raise ValueError(
            f"no prompt is long enough. {rule}, and the longest has {max(map(len, prompts))}. Pass longer prompts, a "
            "larger max_tokens or a smaller skip_first_positions."
        )
    if len(usable) < len(prompts):
        warnings.warn(f"skipping {len(prompts) - len(usable):,} of {len(prompts):,} prompts. {rule}.", stacklevel=4)
    return usable
