"""Which attention layers, MLPs and heads make the bottleneck?"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import islice
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core import plotting
from tl_jacobian.core.checks import check_fits
from tl_jacobian.core.devices import precise_device, widened
from tl_jacobian.core.fallback import check_vectors
from tl_jacobian.core.result import Table
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.core.spectrum import gram_spectrum
from tl_jacobian.core.threads import side_by_side
from tl_jacobian.host.hooks import portable
from tl_jacobian.host.identity import short_prompt
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import Position, Prompts, read_prompts
from tl_jacobian.jacobian.closed_form.operator import ClosedForm
from tl_jacobian.jacobian.cumulative import check_not_carried, rescaled
from tl_jacobian.jacobian.job import Job, stream_reader
from tl_jacobian.jacobian.operator import Operator
from tl_jacobian.jacobian.reduce import Sums
from tl_jacobian.jacobian.request import Method, Request

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Matrix = Float[Tensor, "d_out d_in"]

PARTS_AT_ONCE = 8


@dataclass(frozen=True, eq=False, repr=False)
class RankAttribution(Table, tag="RankAttribution"):
    """For each `layer` and `part`, the `effective_rank` of the product of means when its output counts as a constant.

    `change` is that less the model's own `rank`. A part with a positive change narrows the channel. The changes do
    not add up, because the rank is not linear in the parts.
    """

    rank: float

    _reading = (
        "Each cell is the change in effective rank when that part is held constant. Red parts narrow the channel, and "
        "blue ones widen it. The changes do not add up."
    )

    def plot(self, ax: Axes | None = None, *, label: str = "", **style: Any) -> Axes:
        """A map of `change`, by layer and by head, with the whole attention and the MLP on the right.

        It draws on `ax` or a new figure, and returns the axes. `label` starts the title, and `style` goes to `imshow`.
        """
        from matplotlib.colors import SymLogNorm

        table = self.table.assign(column=self.table["part"].str.replace(r"^L\d+H", "", regex=True))
        names = sorted(table["column"].unique(), key=lambda name: name.zfill(4) if name.isdigit() else name)
        grid = table.pivot(index="layer", columns="column", values="change")[names]
        title = f"{label or 'What each part does to the rank'} (effective rank {self.rank:.1f})"
        x = "head, or whole part" if names[0].isdigit() else "part"
        ax = plotting.axes(ax, x, "layer", title, subject=self._subject())
        # Whole parts dwarf single heads, so beyond the typical change the colours are logarithmic.
        sizes = table["change"].abs()
        scale = SymLogNorm(max(sizes.median(), 1e-3), vmin=-max(sizes.max(), 1e-3), vmax=max(sizes.max(), 1e-3))
        image = plotting.show_grid(ax, grid, style, cmap=plotting.DIVERGING, norm=scale)
        ax.set_xticks(range(len(names)), [name.replace("attention", "attn") for name in names], fontsize=8)
        ax.set_yticks(range(len(grid)), grid.index, fontsize=8)
        if names[0].isdigit():
            ax.axvline(sum(name.isdigit() for name in names) - 0.5, color="black", linewidth=1)
        bar = ax.figure.colorbar(image, ax=ax, label="change in rank when held constant", format="%g")
        bar.minorticks_off()
        return ax

    def _preview(self) -> pd.DataFrame:
        return self.table.sort_values("change", ascending=False)

    def _answer(self) -> str:
        top = self.table.iloc[int(self.table["change"].abs().to_numpy().argmax())]
        return (
            f"effective rank {self.rank:.1f}; the largest change is "
            f"{top['change']:+.1f}, with {top['part']} of block {top['layer']} held constant"
        )


def attribute_rank(
    model: Any,
    prompts: Prompts,
    *,
    heads: bool = False,
    start: int = 0,
    stop: int | None = None,
    position: Position = -1,
    method: Method = "auto",
    max_tokens: int | None = None,
    memory: float | None = None,
    progress: bool = True,
) -> RankAttribution:
    """The rank of the whole product of mean Jacobians, with each block's attention or MLP held constant in turn.

    The forward pass is unchanged: it is as if a hook detached that part's output.

    Args:
        heads: also hold each head constant, alone.
        model, prompts, start, stop, position, method, max_tokens, memory, progress: as in `layer_jacobians`.

    Returns:
        A `RankAttribution`, with a row for each part.

    Example:
        >>> parts = tj.attribute_rank(model, prompts, heads=True)
        >>> narrowest = parts.to_frame().nlargest(5, "change")
    """
    host = Host(model)
    request = Request(host.layer_range(start, stop), position=position, method=method)
    tokens = read_prompts(host, prompts, max_tokens=max_tokens)
    with host.measuring():
        job = Job(host, request, tokens, memory)
        sums, closed = _measure(job, progress)
        check_not_carried(sums.tally.carried, request.layers)
        means, device = sums.result()[0].double() / len(tokens), precise_device(host.device)
        earlier, rows = torch.eye(job.d_in, dtype=torch.float64, device=device), []
        later = [earlier.cpu()]  # For each block, the product of those after it.
        for matrix in means.flip(0)[:-1]:
            later.insert(0, rescaled(later[0].to(device) @ matrix.to(device)).cpu())
        with progress_bar(len(means), "Parts", "layer", progress) as bar:
            for layer, mean, after in zip(request.layers, means, (product.to(device) for product in later)):
                forms = closed.pop(layer, None)
                parts = _by_closed_form(forms, layer, mean, heads) if forms else _by_hooks(job, layer, heads, memory)
                while some := list(islice(parts, PARTS_AT_ONCE)):
                    ranks = _ranks([after @ widened(matrix, device) @ earlier for _, matrix in some])
                    rows += [(layer, name, rank) for (name, _), rank in zip(some, ranks)]
                earlier = rescaled(mean.to(device) @ earlier)
                bar.update()
    if not any(name.startswith("L") or not heads for _, name, _ in rows):
        missing = "attention heads at hook_z" if heads else "hook_attn_out or hook_mlp_out"
        raise ValueError(f"these blocks of {host.name} have no {missing} to hold constant.")
    (rank,) = _ranks([earlier])
    table = pd.DataFrame(rows, columns=["layer", "part", "effective_rank"])
    table["change"] = table["effective_rank"] - rank
    return RankAttribution(table, sums.tally.routed(job.provenance, job.supplier.reasons), rank)


def _measure(job: Job, progress: bool) -> tuple[Sums, dict[int, list[ClosedForm]]]:
    """The sums, and the closed forms of the blocks that had one for every prompt."""
    sums, count = job.new_sums(), len(job.prompts)
    found: dict[int, dict[Hashable, list[ClosedForm]]] = {layer: defaultdict(list) for layer in job.request.layers}
    with progress_bar(count, "Jacobians", "prompt", progress) as bar:
        for number, batch in enumerate(job.supplier.linearise(job.longest_first(range(count)))):
            sums.update(batch)
            for layer, operator in batch.blocks.items():
                if not isinstance(operator, ClosedForm):
                    found.pop(layer, None)
                elif layer in found:
                    found[layer][operator.structure].append(operator)
            if not number:
                each = sum(form.n_bytes / len(form) for kinds in found.values() for (form,) in kinds.values())
                check_fits(f"attributing the rank on {count:,} prompts", 2 * each * count, "Pass fewer prompts.")
            bar.update(len(batch.batch.numbers))
    sums.flush()
    return sums, {layer: [*map(ClosedForm.join, found.pop(layer).values())] for layer in list(found)}


def _by_closed_form(forms: Sequence[ClosedForm], layer: int, mean: Matrix, heads: bool) -> Iterator[tuple[str, Matrix]]:
    def mean_of(change: Callable[[ClosedForm], Operator]) -> Matrix:
        return reduce(torch.add, (change(form).sum().cpu().double() for form in forms)) / sum(map(len, forms))

    without_attention = mean_of(lambda form: form.without(0))
    yield "attention", without_attention
    if len(forms[0].block.branches) > 1:
        yield "mlp", mean_of(lambda form: form.without(1))
    # The block is linear in its attention, so what one head adds alone is what the rest lack without it.
    remainder = mean - without_attention
    for head in range(forms[0].n_heads if heads else 0):
        added = mean_of(partial(replace, only_head=head)) - without_attention
        remainder -= added
        yield f"L{layer}H{head}", mean - added
    if heads and not remainder.norm() <= 1e-4 * mean.norm():
        raise ValueError(f'the heads of layer {layer} do not add up to its attention. Pass method="autograd".')


def _by_hooks(job: Job, layer: int, heads: bool, memory: float | None) -> Iterator[tuple[str, Matrix]]:
    """The slow route: autograd through the one block, under a hook that detaches the part."""
    host, request = job.host, replace(job.request, layers=range(layer, layer + 1), method="autograd")

    def mean_under(site: str, detach: Callable[[Tensor], Tensor]) -> Matrix:
        with host.model.hooks(fwd_hooks=[(site, portable(lambda x, hook: detach(x)))]):
            sums, _ = Job(Host(host.model), request, job.prompts, memory).add_up(
                [0] * len(job.prompts), None, False, False
            )
        return sums.result()[0, 0] / len(job.prompts)

    for name, site in (("attention", f"blocks.{layer}.hook_attn_out"), ("mlp", f"blocks.{layer}.hook_mlp_out")):
        if _shape_if_editable(host, site, layer):
            yield name, mean_under(site, Tensor.detach)
    shape = _shape_if_editable(host, site := f"blocks.{layer}.attn.hook_z", layer) if heads else ()
    n_heads = _count_heads(host, layer, shape) if len(shape) == 4 else 0
    for head in range(n_heads):
        yield f"L{layer}H{head}", mean_under(site, partial(_detach_head, head, n_heads))


def _count_heads(host: Host, layer: int, z_shape: tuple[int, ...]) -> int:
    """From the pattern. The bridge cuts hook_z by the width of a query, and a value can be wider or narrower."""
    shapes: list[torch.Size] = []
    if host.has_point(site := f"blocks.{layer}.attn.hook_pattern"):
        with host.unhooked(), host.tap(site).attach(lambda pattern: shapes.append(pattern.shape)):
            stream_reader(host, layer + 1)(short_prompt(host))
    if shapes and len(shapes[0]) == 4 and z_shape[2] * z_shape[3] % shapes[0][1] == 0:
        return shapes[0][1]
    if not shapes and z_shape[2] == host.cfg.n_heads:
        return z_shape[2]
    raise ValueError(f"the heads of layer {layer} of {host.name} cannot be told apart at hook_z. Drop heads=True.")


def _detach_head(head: int, n_heads: int, z: Float[Tensor, "batch pos part width"]) -> Tensor:
    by_head = z.reshape(*z.shape[:2], n_heads, -1)
    chosen = (torch.arange(n_heads, device=z.device) == head)[:, None]
    return torch.where(chosen, by_head.detach(), by_head).view(z.shape)


def _shape_if_editable(host: Host, site: str, layer: int) -> tuple[int, ...]:
    """The shape of the activation, or nothing if the block has no such part."""
    shapes: list[tuple[int, ...]] = []

    def shift(x: Tensor, hook: Any) -> Tensor:
        shapes.append(x.shape)
        return x + check_vectors(*x.shape, like=x)

    if not host.has_point(site):
        return ()
    with host.unhooked():
        plain = stream_reader(host, layer + 1)(short_prompt(host))
        with host.model.hooks(fwd_hooks=[(site, shift)]):
            shifted = stream_reader(Host(host.model), layer + 1)(short_prompt(host))
    if shapes and torch.equal(plain, shifted):
        raise ValueError(f"{host.name} ignores an edit at {site}, so that part cannot be held constant.")
    return shapes[0] if shapes else ()


def _ranks(products: Sequence[Matrix]) -> list[float]:
    grams = [(scaled := rescaled(product)).T @ scaled for product in products]
    return [spectrum.effective_rank() for spectrum in side_by_side(gram_spectrum, grams)]
