"""A batch's logits under many different edits at one site."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.gradients import depends_on
from tl_jacobian.host.model import Host
from tl_jacobian.host.readout import Readout
from tl_jacobian.host.resume import Resumable
from tl_jacobian.steering import EditHook

Change = Callable[[Tensor], Tensor]  # What to add to an activation.


class EditSite:
    """Where the edits go. With `last_only`, only each prompt's last token is unembedded."""

    def __init__(
        self, host: Host, site: str, width: int, positions: tuple[int, ...] | None, *, last_only: bool
    ) -> None:
        self.host, self.site, self.width, self.positions = host, site, width, positions
        self._tap, self._last_only = host.tap(site), last_only
        self._readout = Readout(host)
        # The logits are by far the widest activation, and too many at once are slow as well as large.
        self.batch_tokens = host.batch_tokens(extra_bytes=0 if last_only else 16 * host.d_vocab_out)
        if not last_only and host.device.type == "cpu":
            self.batch_tokens = min(self.batch_tokens, 2**25 // host.d_vocab_out)

    def prepare(self, tokens: Int[Tensor, "batch pos"]) -> Resumable:
        return Resumable(self.host, tokens, self.site)

    def each(self, batch: Resumable, changes: Sequence[Change]) -> Iterator[Float[Tensor, "batch pos vocab"]]:
        """The logits under each change, with as many changes in a pass as fit, if they may share one."""
        step = max(1, self.batch_tokens // batch.tokens.numel()) if batch.stacks else 1
        for start in range(0, len(changes), step):
            yield from self.logits(batch, changes[start : start + step])

    def logits(self, batch: Resumable, changes: Sequence[Change]) -> Float[Tensor, "change batch pos vocab"]:
        calls = []

        def change(x: Tensor) -> Tensor:
            calls.append(self.site)
            return torch.cat([one(part).expand_as(part) for one, part in zip(changes, x.chunk(len(changes)))])

        hook = EditHook("the edit", self.site, self.width, change, self.positions)
        host, readout = self.host, self._readout
        shortcut = self._last_only and readout.faithful
        with batch.repeated(len(changes)) as tokens, self._tap.attach(hook):
            if shortcut:
                logits = readout.logits(host.read(tokens, {0: readout.tap})[0][:, -1:])
            else:
                logits = host.forward(tokens)[:, -1 if self._last_only else 0 :].to(host.work_dtype)
        if not calls:
            raise ValueError(f"the forward pass of {host.name} never reaches {self.site}. Change at=.")
        if not logits.sum().isfinite():
            raise ValueError(f"the logits are not finite (NaN or infinity) under the edit at {self.site}.")
        return logits.unflatten(0, (len(changes), -1))

    def differentiable(
        self, batch: Resumable, vector: Float[Tensor, " d"], source: Tensor
    ) -> Float[Tensor, "batch vocab"]:
        """The last logits with `vector` added, as a function of the `source` that it was made from."""
        logits = self.logits(batch, [vector.to])[0, :, -1]
        if not depends_on(logits, source):
            raise ValueError(
                f"{self.site} is not on the gradient's path to the logits. Change at=, or remove the hook that cuts it."
            )
        return logits
