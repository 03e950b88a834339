"""A batch's logits under many different edits at one site."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.devices import CPU
from tl_jacobian.host.model import Host
from tl_jacobian.host.readout import Readout
from tl_jacobian.host.resume import Resumable
from tl_jacobian.logits.columns import centred
from tl_jacobian.steering import EditHook, adding

Change = Callable[[Tensor], Tensor]  # What to add to an activation.


class EditSite:
    """Where the edits go. With `last_only`, only each prompt's last token is unembedded."""

    def __init__(
        self, host: Host, site: str, width: int, positions: tuple[int, ...] | None, *, last_only: bool
    ) -> None:
        self.host, self.site, self.width, self.positions = host, site, width, positions
        self._tap, self._last_only = host.tap(site), last_only
        self._readout = Readout(host)
        # The logits are by far the widest activation. On a CPU they are fastest under the 32 MB that malloc reuses.
        self.batch_tokens = host.batch_tokens(extra_bytes=0 if last_only else 16 * host.d_vocab_out)
        if not last_only and host.device.type == "cpu":
            self.batch_tokens = min(self.batch_tokens, 2**23 // host.d_vocab_out)
        self._pass_tokens = host.batch_tokens() if self._readout.faithful else self.batch_tokens

    def prepare(self, tokens: Int[Tensor, "batch pos"]) -> Resumable:
        return Resumable(self.host, tokens, self.site)

    def each(self, batch: Resumable, changes: Sequence[Change]) -> Iterator[Float[Tensor, "batch pos vocab"]]:
        """The logits under each change, with as many changes in a pass as fit, if they may share one."""
        step = max(1, self._pass_tokens // batch.tokens.numel()) if batch.stacks else 1
        for start in range(0, len(changes), step):
            outputs = self._outputs(batch, changes[start : start + step])
            yield from self._logits(outputs) if self._last_only else map(self._logits, outputs)

    def last_logits(self, batch: Resumable, vector: Float[Tensor, " d"]) -> Float[Tensor, "batch vocab"]:
        """With `vector` added. They can be differentiated by it."""
        return self._logits(self._outputs(batch, [adding(vector)])[0, :, -1])

    def centred_logits(self, batch: Resumable, vector: Tensor, ids: list[int]) -> Float[Tensor, "batch token"]:
        """Some of the `last_logits`, less the mean of all. Where the head is affine, the rest are not computed."""
        readout = self._readout
        if not readout.faithful or readout.softcap:
            return centred(self.last_logits(batch, vector))[:, ids]
        rows = readout.centred_rows(torch.tensor(ids, device=CPU))
        states = readout.beside_weights(self._outputs(batch, [adding(vector)])[0, :, -1])
        return self._finite(torch.nn.functional.linear(states, rows[:, :-1], rows[:, -1]))

    def off_path(self) -> ValueError:
        return ValueError(
            f"{self.site} is not on the gradient's path to the logits. Change at=, or remove the hook that cuts it."
        )

    def _outputs(self, batch: Resumable, changes: Sequence[Change]) -> Float[Tensor, "change batch pos width"]:
        """The unembedding's inputs if the readout is faithful, and otherwise the model's own logits."""
        calls = []

        def change(x: Tensor) -> Tensor:
            calls.append(self.site)
            return torch.cat([one(part).expand_as(part) for one, part in zip(changes, x.chunk(len(changes)))])

        hook = EditHook("the edit", self.site, self.width, change, self.positions)
        host, readout = self.host, self._readout
        with batch.repeated(len(changes)) as tokens, self._tap.attach(hook):
            outputs = host.read(tokens, {0: readout.tap})[0] if readout.faithful else host.forward(tokens)
        if not calls:
            raise ValueError(f"the forward pass of {host.name} never reaches {self.site}. Change at=.")
        return outputs[:, -1 if self._last_only else 0 :].unflatten(0, (len(changes), -1))

    def _logits(self, outputs: Float[Tensor, "... width"]) -> Float[Tensor, "... vocab"]:
        readout = self._readout
        return self._finite(readout.logits(outputs) if readout.faithful else outputs.to(self.host.work_dtype))

    def _finite(self, logits: Tensor) -> Tensor:
        if not logits.sum().isfinite():
            raise ValueError(f"the logits are not finite (NaN or infinity) under the edit at {self.site}.")
        return logits
