"""Reading activations over a set of prompts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tl_jacobian.core.devices import CPU
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.host.batching import Batcher, real_tokens
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import Tokens
from tl_jacobian.host.sites import site_layer


def read_activations(
    host: Host, prompts: Sequence[Tokens], sites: Sequence[str], progress: bool, device: torch.device = CPU
) -> Iterator[tuple[list[int], Bool[Tensor, "batch pos"], dict[str, Float[Tensor, "batch pos width"]]]]:
    """For each batch: its prompts' indices, which tokens are real, and the activations, with heads side by side.

    The mask is on the CPU, and the activations are on `device`.
    """
    taps = {site: host.tap(site) for site in sites}
    size = host.batch_tokens(extra_bytes=len(sites) * host.token_bytes // 4)
    layers = [layer for site in sites if (layer := site_layer(site)) is not None]
    stop = max(layers) + 1 if len(layers) == len(sites) else None
    with progress_bar(len(prompts), "Activations", "prompt", progress) as bar:
        for rows, tokens in Batcher(host, prompts, stop=stop).batches(size):
            real = real_tokens(prompts, rows)
            found = {}
            for site, activation in host.read(tokens, taps).items():
                if activation.shape[:2] != tokens.shape or site.endswith(("pattern", "scores")):
                    raise ValueError(f"{site} does not hold a vector for each token. Change at=.")
                found[site] = activation.flatten(2).to(device, host.work_dtype)
                broken = (real & ~found[site].isfinite().all(-1).cpu()).any(1)
                if broken.any():
                    row = rows[int(broken.int().argmax())]
                    raise ValueError(f"the activation at {site} is not finite (NaN or infinity) for prompt {row}.")
            yield rows, real, found
            bar.update(len(rows))


def read_all(host: Host, prompts: Sequence[Tokens], site: str, where: int | slice, progress: bool) -> Tensor:
    """Each prompt's activations at one position or a slice of them, stacked in the prompts' order on the CPU."""
    found: dict[int, Tensor] = {}
    for rows, _, activations in read_activations(host, prompts, [site], progress, host.device):
        picked = torch.stack(
            [activation[: len(prompts[row])][where] for row, activation in zip(rows, activations[site])]
        )
        found.update(zip(rows, picked.cpu()))
    return torch.stack([found[row] for row in range(len(prompts))])
