"""Reducing operators over prompts, in memory that does not grow with them."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Mapping

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.checks import check_fits
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.host.model import Host
from tl_jacobian.jacobian.closed_form.operator import ClosedForm
from tl_jacobian.jacobian.linearise.linearised import Linearised
from tl_jacobian.jacobian.operator import Operator
from tl_jacobian.jacobian.request import Request

# Past this many prompts, the fixed cost of finishing a chunk is already under a tenth of its forward passes.
CHUNK_PROMPTS = 256


class Tally:
    """For each block, how many prompts took autograd, and how many found a path around the stream."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.counts = torch.zeros(len(request.layers), 3, dtype=torch.long, device="cpu")
        self.n_prompts = torch.zeros(1, dtype=torch.long, device="cpu")

    def update(self, batch: Linearised) -> None:
        whole = self._request.end_to_end and not batch.chains
        flags = [
            [whole or not isinstance(batch.blocks[layer], ClosedForm), layer in batch.unchained, layer in batch.carried]
            for layer in self._request.layers
        ]
        self.n_prompts += len(batch.batch.numbers)
        self.counts += len(batch.batch.numbers) * torch.tensor(flags, device="cpu")

    @property
    def chains(self) -> bool:
        return not self.counts[:, 1].any()

    @property
    def carried(self) -> tuple[int, ...]:
        return tuple(layer for layer, count in zip(self._request.layers, self.counts[:, 2]) if count)

    def routed(self, provenance: Provenance, reasons: Mapping[int, str]) -> Provenance:
        """The provenance, with each block's route and the reason for any fallback."""
        by_autograd, n_prompts = self.counts[:, 0], int(self.n_prompts)
        if not n_prompts:  # Nothing has run yet, so the routes are those of the plan.
            by_autograd, n_prompts = (
                torch.tensor([int(layer in reasons) for layer in self._request.layers], device="cpu"),
                1,
            )
        usual = "as in another part of the run" if self.chains and not self.carried else "the blocks do not chain"
        routes = {}
        for layer, count in zip(self._request.layers, by_autograd.tolist()):
            reason = reasons.get(layer, usual if count else None)
            routes[f"blocks.{layer}"] = _route(count, n_prompts) + (f": {reason}" if reason else "")
        route = _route(int(by_autograd.sum()), n_prompts * len(by_autograd))
        return dataclasses.replace(provenance, route=route, routes=routes)


def _route(by_autograd: int, total: int) -> str:
    return "closed_form" if not by_autograd else "autograd" if by_autograd == total else "autograd+closed_form"


class Sums:
    """Each block's derivative, or the end-to-end one, summed over each group of prompts.

    Closed forms wait, to be summed a chunk at a time. `state` is all that checkpoints and other processes see.
    """

    def __init__(
        self,
        host: Host,
        request: Request,
        shape: tuple[int, int],
        memory: float | None,
        n_groups: int = 1,
        *,
        unembed: bool = True,
    ) -> None:
        self._request, self._budget, self._unembed = request, host.budget(memory), unembed
        self._at_once = host.matrices_at_once(memory, shape[0] * shape[1])
        count, dtype = (1, torch.float64) if request.end_to_end else (len(request.layers), host.work_dtype)
        check_fits(
            f"{n_groups * count} Jacobians of {shape[0]:,} x {shape[1]:,}",
            (n_groups + (n_groups > 1)) * count * shape[0] * shape[1] * dtype.itemsize,
            "Pass start= and stop= to take fewer layers, "
            + ("or fewer groups=." if n_groups > 1 else "or use cumulative_jacobian with rank=."),
        )
        self.tally = Tally(request)
        self.state = {
            "sums": torch.zeros(n_groups, count, *shape, dtype=dtype, device="cpu"),
            "tally": self.tally.counts,
            "prompts": self.tally.n_prompts,
        }
        self._waiting: dict[tuple[int, int, Hashable], list[ClosedForm]] = defaultdict(list)
        self._n_waiting = self._bytes_waiting = 0

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def update(self, batch: Linearised, group: int = 0) -> int:
        """Add one batch. Returns how many more prompts `state` now holds in full."""
        self.tally.update(batch)
        operators = [batch.end_to_end(unembed=self._unembed)] if self._request.end_to_end else batch.blocks.values()
        for index, operator in enumerate(operators):
            if isinstance(operator, ClosedForm):
                self._waiting[group, index, operator.structure].append(operator)
                self._bytes_waiting += operator.n_bytes
            else:
                self._add(group, index, operator)
        self._n_waiting += len(batch.batch.numbers)
        full = self._n_waiting >= CHUNK_PROMPTS or self._bytes_waiting > self._budget
        return self.flush() if full or not self._waiting else 0

    def flush(self) -> int:
        for key in list(self._waiting):
            self._add(key[0], key[1], ClosedForm.join(self._waiting.pop(key)))
        count, self._n_waiting, self._bytes_waiting = self._n_waiting, 0, 0
        return count

    def result(self) -> Float[Tensor, "group layer d_out d_in"]:
        sums = self.state["sums"]
        for layer, matrices in zip(self._request.layers, sums.unbind(1)):
            if not matrices.isfinite().all():
                raise ValueError(f"the Jacobian of layer {layer} overflows. Use a wider dtype.")
        return sums

    def _add(self, group: int, index: int, operator: Operator) -> None:
        total = operator.sum() if isinstance(operator, ClosedForm) else operator.sum_in_parts(self._at_once)
        self.state["sums"][group, index] += total.cpu()
