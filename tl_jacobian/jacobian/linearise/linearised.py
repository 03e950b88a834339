"""The operators of one batch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.jacobian.closed_form.operator import ClosedForm
from tl_jacobian.jacobian.head import FinalNorm, Unembedding
from tl_jacobian.jacobian.linearise.capture import Batch
from tl_jacobian.jacobian.linearise.graph import Graph
from tl_jacobian.jacobian.operator import Chain, Matrices, Operator, Rows, Selected


@dataclass
class Linearised:
    """An operator for each block, or one for the `whole` of them, and then those of the `head` if logits are wanted.

    A product of the blocks is the derivative only if nothing goes around the token's stream. Blocks where something
    does are `unchained`, or `carried` if a hook brings it from an earlier block.
    """

    batch: Batch
    blocks: dict[int, Operator] = field(default_factory=dict)
    unchained: set[int] = field(default_factory=set)
    carried: set[int] = field(default_factory=set)
    whole: Graph | None = None
    whole_rows: list[int] | None = None  # If the batch has been cut down, which rows of `whole` it has.
    head: tuple[FinalNorm, Unembedding] | None = None
    final_stream: Float[Tensor, "prompt width"] | None = None

    @property
    def chains(self) -> bool:
        return len(self.blocks) == 1 or (bool(self.blocks) and not (self.unchained or self.carried))

    def end_to_end(self, *, unembed: bool = True) -> Operator:
        stream = list(self.blocks.values()) if self.chains else [self._whole()]
        return Chain([*stream, *(self.head or ())[: 1 + unembed]])

    def from_each_layer(self, u: Matrices | None) -> Iterator[tuple[int, Matrices]]:
        """Through the `whole` graph: u @ J, or without u J itself, for the J from each block's input to the stream."""
        assert self.whole
        selected = self._whole()
        found = self.whole.from_each_layer(None if u is None else selected.spread(u))
        return ((layer, matrices[selected.rows]) for layer, matrices in found)

    def n_bytes(self, token_bytes: int) -> int:
        """What it costs to keep, where a block's graph holds `token_bytes` for each token."""
        graph = self.batch.real.numel() * token_bytes
        return sum(op.n_bytes if self.chains and isinstance(op, ClosedForm) else graph for op in self.blocks.values())

    def of_prompts(self, numbers: Collection[int]) -> Linearised | None:
        rows = [row for row, number in enumerate(self.batch.numbers) if number in numbers]
        return self if len(rows) == len(self.batch.numbers) else self._select(rows) if rows else None

    def split(self, at_once: int) -> Iterator[Linearised]:
        """In parts that are small enough to multiply out."""
        return map(self._select, self.end_to_end(unembed=False).dense_parts(at_once))

    def _select(self, rows: Rows) -> Linearised:
        return replace(
            self,
            batch=self.batch.select(rows),
            blocks={layer: operator.select(rows) for layer, operator in self.blocks.items()},
            whole_rows=torch.tensor(self._whole().rows, device="cpu")[rows].tolist() if self.whole else None,
            head=self.head and (self.head[0].select(rows), self.head[1].select(rows)),
            final_stream=None if self.final_stream is None else self.final_stream[rows],
        )

    def _whole(self) -> Selected:
        assert self.whole
        return Selected(self.whole, self.whole_rows or list(range(len(self.whole))))


def join(batches: Sequence[Linearised]) -> list[Linearised]:
    """Batches of like closed forms as one, so that a product reads each weight once."""
    groups: dict[Hashable, list[Linearised]] = defaultdict(list)
    for number, batch in enumerate(batches):
        forms = [op for op in batch.blocks.values() if isinstance(op, ClosedForm)]
        groups[
            tuple(op.structure for op in forms) if batch.chains and len(forms) == len(batch.blocks) else number
        ].append(batch)
    return [parts[0] if len(parts) == 1 else _joined(parts) for parts in groups.values()]


def _joined(parts: Sequence[Linearised]) -> Linearised:
    numbers = [number for part in parts for number in part.batch.numbers]
    indices = torch.cat([part.batch.indices for part in parts])
    batch = Batch(numbers, indices, torch.ones(len(numbers), 1, dtype=torch.bool, device="cpu"), None)
    blocks: dict[int, Operator] = {}
    for layer in list(parts[0].blocks):
        blocks[layer] = ClosedForm.join([part.blocks.pop(layer) for part in parts])  # type: ignore[misc]
    stream = torch.cat([part.final_stream for part in parts])  # type: ignore[misc]
    return Linearised(
        batch, blocks, head=parts[0].head and parts[0].head[1].head.operators(stream), final_stream=stream
    )
