"""Each prompt's own Jacobian, as an operator."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.checks import check_fits, real_tensor
from tl_jacobian.core.devices import converted
from tl_jacobian.core.display import Shown
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.host.fingerprint import WeightWatch
from tl_jacobian.host.identity import describe_hooks
from tl_jacobian.host.model import Host
from tl_jacobian.jacobian.cumulative import CumulativeJacobian, describe_options
from tl_jacobian.jacobian.job import Job
from tl_jacobian.jacobian.linearise.across import Across
from tl_jacobian.jacobian.linearise.linearised import Linearised, join
from tl_jacobian.jacobian.operator import Vectors
from tl_jacobian.jacobian.prompt_ranks import PromptRanks, rank_rows
from tl_jacobian.jacobian.reduce import Tally


class Store:
    """The operators that fit in `room` bytes, and the means to make the others again."""

    def __init__(self, job: Job, room: int, progress: bool) -> None:
        self.job, self.progress, self.tally = job, progress, Tally(job.request)
        self._weights = WeightWatch(job.host)
        self._kept: list[Linearised] = []
        order, supplier = job.longest_first(range(len(job.prompts))), job.supplier
        if isinstance(supplier, Across) and supplier.graph_bytes(order) > room:
            return
        with progress_bar(len(order), "Jacobians", "prompt", progress) as bar:
            for batch in supplier.linearise(order, for_matrices=False):
                self._kept.append(batch)
                self.tally.update(batch)
                bar.update(len(batch.batch.numbers))
                if not isinstance(supplier, Across) and (room := room - batch.n_bytes(job.host.token_bytes)) < 0:
                    break
        self._kept = join(self._kept)

    @contextmanager
    def using(self, rows: Sequence[int]) -> Iterator[tuple[list[Linearised], list[int]]]:
        """Hold the model, and give the kept operators of these prompts, and the other prompts, longest first."""
        wanted = set(rows)
        with self.job.host.measuring():
            if self._weights.changed():
                raise ValueError("the weights have changed since these Jacobians were made. Make them again.")
            kept = [part for batch in self._kept if (part := batch.of_prompts(wanted))]
            others = self.job.longest_first(sorted(wanted.difference(*(part.batch.numbers for part in kept))))
            if others and not self._is_hooked_as_before():
                raise ValueError(
                    "the model or its hooks have changed since these Jacobians were made, and they were not all kept. "
                    "Use them while the same hooks are active, or pass a larger memory= to prompt_jacobians."
                )
            try:
                yield kept, others
            except RuntimeError as error:
                if "modified by an inplace operation" not in str(error):
                    raise
                raise ValueError("a tensor in a hook has changed since these Jacobians were made.") from error

    def for_each(self, rows: Sequence[int], description: str, use: Callable[[Linearised], object]) -> None:
        """Call `use` on these prompts' operators, in parts that are small enough to multiply out."""
        with (
            self.using(rows) as (kept, others),
            progress_bar(len(set(rows)), description, "prompt", self.progress) as bar,
        ):
            for batch in chain(kept, self.job.supplier.linearise(others)):
                for part in batch.split(self.job.matrices_at_once):
                    use(part)
                    bar.update(len(part.batch.numbers))

    def multiply(self, vectors: Mapping[int, Tensor], *, forward: bool) -> dict[int, Tensor]:
        """For each prompt's `[vector, width]`, J @ v if `forward`, and else u @ J."""

        def of(numbers: list[int]) -> Vectors:
            return torch.stack([vectors[number] for number in numbers])

        def product(batch: Linearised) -> tuple[list[int], Vectors]:
            operator, numbers = batch.end_to_end(), batch.batch.numbers
            return numbers, operator.push(of(numbers)) if forward else operator.pull(of(numbers))

        supplier = self.job.supplier
        found: dict[int, Tensor] = {}
        with (
            self.using(list(vectors)) as (kept, others),
            progress_bar(len(vectors), "Products", "prompt", self.progress) as bar,
        ):
            rest: Iterator[tuple[list[int], Vectors]] = map(product, supplier.linearise(others, for_matrices=False))
            if forward and others and isinstance(supplier, Across):
                rest = supplier.push(others, of)
            for numbers, products in chain(map(product, kept), rest):
                found.update(zip(numbers, products.cpu()))
                bar.update(len(numbers))
        return found

    def _is_hooked_as_before(self) -> bool:
        """It must also still respond as it did, since a hook may read a vector that has been changed."""
        job, before = self.job, self.job.provenance
        if describe_hooks(Host(job.host.model).hooks.all) != before.edits:
            return False
        if not any(hook.description is None for hook in job.host.hooks.all):  # Equal ones may have taken their place.
            job.host.refresh()
        return job.host.hooks.are_unchanged() and job.identify().behaviour == before.behaviour


class PromptJacobians(Shown):
    """A Jacobian for each prompt, which acts as a `[prompt, d_out, d_in]` tensor would under `@` and indexing.

    `J @ v` carries a nudge forward, and `u @ J` is the gradient of u · output. Both take vectors or matrices of any
    float dtype and device, and answer on the CPU, in float32 or the model's float64. It answers for the model as it
    was hooked when it was made, and raises if it no longer can. It holds the model, so it cannot be saved.
    """

    __array_ufunc__ = None  # So that `array @ J` comes here.

    def __init__(self, store: Store, rows: Sequence[int], *, has_prompt_axis: bool = True) -> None:
        self._store, self._job, self._rows, self._has_prompt_axis = store, store.job, list(rows), has_prompt_axis

    _reading = "Each prompt has a Jacobian of its own, which is known by its products with vectors."

    @property
    def shape(self) -> torch.Size:
        """`[prompt, d_out, d_in]`, or `[d_out, d_in]` for one prompt that was picked by a number."""
        return torch.Size([*[len(self._rows)] * self._has_prompt_axis, self._job.d_out, self._job.d_in])

    @property
    def provenance(self) -> Provenance:
        """The model, hooks and options behind these Jacobians. Its routes are those of the prompts that are kept."""
        provenance = dataclasses.replace(self._job.provenance, n_prompts=len(self._rows))
        return self._store.tally.routed(provenance, self._job.supplier.reasons)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> PromptJacobians:
        """One prompt's `[d_out, d_in]` Jacobian, or those of several prompts."""
        if not self._has_prompt_axis or isinstance(index, tuple):
            raise TypeError("only the prompt axis can be indexed. Use dense() for entries.")
        rows = torch.tensor(self._rows, device="cpu")[index.cpu() if isinstance(index, Tensor) else index]
        if not rows.numel() or rows.ndim > 1:
            raise ValueError(f"the index must pick one prompt or a list of them, but got {index!r}.")
        return PromptJacobians(self._store, rows.flatten().tolist(), has_prompt_axis=bool(rows.ndim))

    def __matmul__(self, v: Float[Tensor, "*batch d_in #vector"]) -> Float[Tensor, "*batch d_out #vector"]:
        given = real_tensor("the vector", v)
        found = self._product(given[None] if given.ndim < 2 else given.mT, forward=True)
        return found[..., 0, :] if given.ndim < 2 else found.mT

    def __rmatmul__(self, u: Float[Tensor, "*batch #vector d_out"]) -> Float[Tensor, "*batch #vector d_in"]:
        given = real_tensor("the vector", u)
        found = self._product(given[None] if given.ndim < 2 else given, forward=False)
        return found[..., 0, :] if given.ndim < 2 else found

    @torch.inference_mode(False)
    def dense(self) -> Float[Tensor, "*prompt d_out d_in"]:
        """The matrices themselves, on the CPU. It raises before any work if they cannot fit in memory."""
        job, distinct = self._job, _places(self._rows)
        check_fits(
            f"{len(self._rows):,} Jacobians of {job.d_out:,} x {job.d_in:,}",
            (len(self._rows) + 4) * job.d_out * job.d_in * job.host.work_dtype.itemsize,
            "Index fewer prompts, or use @, mean() or ranks().",
        )
        result = torch.empty(len(self._rows), job.d_out, job.d_in, dtype=job.host.work_dtype, device="cpu")

        def keep(batch: Linearised) -> None:
            for number, matrix in zip(batch.batch.numbers, batch.end_to_end().dense()):
                result[distinct[number]] = converted(matrix, "cpu", result.dtype)

        self._store.for_each(self._rows, "Matrices", keep)
        return result.view(self.shape)

    @torch.inference_mode(False)
    def mean(self) -> CumulativeJacobian:
        """The mean over the prompts, as `cumulative_jacobian` gives it."""
        if len(set(self._rows)) < len(self._rows):
            raise ValueError("these Jacobians repeat a prompt. Index each prompt once.")
        sums = self._job.new_sums()
        self._store.for_each(self._rows, "Mean", sums.update)
        with self._job.host.measuring():
            return self._job.mean(sums, sums.tally.routed(self.provenance, self._job.supplier.reasons))

    @torch.inference_mode(False)
    def ranks(self) -> PromptRanks:
        """Each prompt's effective and stable rank, for the map from each block to `stop`, or to the logits."""
        tally, rows = Tally(self._job.request), []

        def measure(batch: Linearised) -> None:
            tally.update(batch)
            rows.extend(rank_rows(batch, self._job.host.work_dtype))

        self._store.for_each(self._rows, "Ranks", measure)
        table = pd.DataFrame(sorted(rows), columns=["prompt", "layer", "effective_rank", "stable_rank"])
        return PromptRanks(table, tally.routed(self.provenance, self._job.supplier.reasons), d_model=self._job.d_in)

    def _product(self, vectors: Float[Tensor, "*batch vector width"], *, forward: bool) -> Tensor:
        """Each vector through each prompt's Jacobian, with `batch` broadcast against the prompts."""
        job, count = self._job, len(self._rows)
        d_given, d_found = (job.d_in, job.d_out) if forward else (job.d_out, job.d_in)
        if not self._has_prompt_axis or vectors.ndim < 3:
            vectors = vectors[..., None, :, :]
        if vectors.shape[-1] != d_given or vectors.shape[-3] not in (1, count):
            wanted = (
                f"[{d_given}], [{d_given}, k] or [{count}, {d_given}, k]"
                if forward
                else f"[{d_given}], [k, {d_given}] or [{count}, k, {d_given}]"
            )
            raise ValueError(f"Jacobians of shape {tuple(self.shape)} take {wanted} on this side.")
        *lead, _, n_vectors, _ = vectors.shape
        flat = vectors.movedim(-3, 0).flatten(1, -2).cpu().to(job.host.work_dtype).expand(count, -1, -1)
        check_fits("the product", 3 * count * flat.shape[1] * d_found * 8, "Pass fewer vectors or prompts.")
        result = torch.empty(count, flat.shape[1], d_found, dtype=job.host.work_dtype, device="cpu")
        places = _places(self._rows)
        while places:  # A prompt that was indexed twice takes two rounds.
            place = {number: rows.pop() for number, rows in places.items()}
            found = self._store.multiply({number: flat[row] for number, row in place.items()}, forward=forward)
            for number, row in place.items():
                result[row] = found[number]
            places = {number: rows for number, rows in places.items() if rows}
        if not result.isfinite().all():
            raise ValueError("the product is not finite (NaN or infinity). Load the model in a wider dtype.")
        result = result.unflatten(1, (*lead, n_vectors)).movedim(0, -3)
        return result if self._has_prompt_axis else result[..., 0, :, :]

    def _answer(self) -> str:
        layers = self._job.request.layers
        return (
            f"{' x '.join(map(str, self.shape))}, blocks {layers[0]} to {layers[-1]}"
            f"{describe_options(self.provenance)}; call ranks() or mean(), or multiply with @"
        )


def _places(rows: Sequence[int]) -> dict[int, list[int]]:
    places: dict[int, list[int]] = {}
    for place, row in enumerate(rows):
        places.setdefault(row, []).append(place)
    return places
