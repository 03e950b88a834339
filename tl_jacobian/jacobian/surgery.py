"""Schur surgery: scale each layer's non-normal part, keep its eigenvalues, and see what the rank does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd
import torch
from torch import Tensor

from tl_jacobian.core.checks import check_choice, check_fits, check_int
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.core.spectrum import gram_spectrum
from tl_jacobian.core.table import Table
from tl_jacobian.jacobian import plots, schur
from tl_jacobian.jacobian.cumulative import rescaled, widened
from tl_jacobian.jacobian.stack import JacobianStack

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DOSES = (0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 1.75, 2.0)
CONTROLS = ("random", "without_skip")
NO_EFFECT = 1e-3  # A relative change in rank below this has no sign.

Key = tuple[str, str, float, int]  # Variant, order, dose and draw.


@dataclass(frozen=True, eq=False, repr=False)
class DoseResponse(Table):
    """Effective rank by `variant`, `order` and `dose`.

    For the random control it is the mean over draws, and `spread` is their standard deviation.
    `normal_ranks` gives the rank at dose 0 for each order, and `rank` is the stack's own.
    """

    rank: float
    normal_ranks: dict[str, float]

    @property
    def effects(self) -> dict[str, str]:
        """For each order, whether the non-normal part "lowers", "raises" or "keeps" the rank."""
        return {
            order: "keeps"
            if abs(normal - self.rank) <= NO_EFFECT * self.rank
            else ("lowers" if self.rank < normal else "raises")
            for order, normal in self.normal_ranks.items()
        }

    @property
    def orders_agree(self) -> bool:
        return len(set(self.effects.values())) == 1

    def verdict(self) -> str:
        if not self.orders_agree:
            return "The eigenvalue orders DISAGREE on the sign of the effect"
        effect = f"the non-normal part {next(iter(self.effects.values()))} the rank"
        if len(self.effects) == 1:
            return f"In the one order tried, {effect}; other orders may disagree"
        return f"The eigenvalue orders agree: {effect}"

    def summary(self) -> str:
        """The verdict, and the numbers behind it."""
        lines = [
            f"  {order}: the non-normal part {effect} the effective rank, "
            f"{self.normal_ranks[order]:.1f} without it and {self.rank:.1f} with it"
            for order, effect in self.effects.items()
        ]
        return "\n".join([f"{self.verdict()}.", *lines])

    def plot(self, ax: Axes | None = None) -> Axes:
        return plots.dose_response(self.table, self.verdict(), ax)

    def __repr__(self) -> str:
        return f"DoseResponse({self.provenance.model}. {self.verdict()}.)"


def schur_surgery(
    stack: JacobianStack,
    *,
    doses: Sequence[float] = DOSES,
    orders: Sequence[str] = schur.ORDERS,
    controls: Sequence[str] = CONTROLS,
    draws: int = 3,
    seed: int = 0,
    progress: bool = True,
) -> DoseResponse:
    """The effective rank of the product of the layers J(c) = Q(Λ + cN)Qᴴ, at each dose c.

    The Schur form depends on the order of the eigenvalues, and so can the sign of the effect. "descending"
    and "ascending" sort by modulus and do not depend on the basis; "unsorted" is LAPACK's order, which does.

    The "random" control replaces N by `draws` Gaussian strictly upper-triangular matrices of its norm.
    "without_skip" multiplies J(c) − I instead. The work runs on the device of `stack.matrices`.
    """
    if not isinstance(stack, JacobianStack):
        raise TypeError(f"stack must be a JacobianStack, but got {type(stack).__name__}. Use JacobianStack(matrices).")
    doses, orders = schur.check_doses(doses), schur.check_orders(orders)
    controls = [controls] if isinstance(controls, str) else list(dict.fromkeys(controls))
    for control in controls:
        check_choice("each control", control, CONTROLS)
    draws, seed = check_int("draws", draws, 1), check_int("seed", seed)
    variants = ["trained", *controls]
    wanted = [
        (variant, order, dose, draw)
        for variant in variants
        for order in orders
        for dose in doses
        for draw in range(draws if variant == "random" else 1)
    ]
    ends = [("trained", order, dose, 0) for order in orders for dose in (0.0, 1.0)]
    keys = list(dict.fromkeys(_canonical(key, orders) for key in wanted + ends))
    check_fits(
        f"surgery with {len(keys)} running products",
        (len(keys) + 10) * 16 * stack.matrices[0].numel(),
        "Pass fewer doses=, orders= or controls=.",
        stack.matrices.device,
    )

    products: dict[Key, Tensor] = {}
    ranks: dict[Key, float] = {}
    with progress_bar((len(stack.matrices) + 1) * len(keys), "Surgery", "product", progress) as bar:
        generator = torch.Generator().manual_seed(seed)
        for matrix in stack.matrices:
            # One set of draws serves every order, so an order's result does not depend on the others.
            noises = [_noise(matrix, generator) for _ in range(draws if "random" in controls else 0)]
            for order, form in zip(orders, schur.decompose(matrix, orders)):
                for key, layer in _operate(matrix, form, noises, [key for key in keys if key[1] == order]):
                    products[key] = rescaled(layer @ products[key] if key in products else layer.clone())
                    bar.update()
        for key in keys:
            product = widened(products.pop(key))
            ranks[key] = gram_spectrum(product.mH @ product).effective_rank()
            bar.update()

    rows = [(*key[:3], ranks[_canonical(key, orders)]) for key in wanted]
    by_draw = pd.DataFrame(rows, columns=["variant", "order", "dose", "rank"])
    grouped = by_draw.groupby(["variant", "order", "dose"], sort=False)["rank"]
    return DoseResponse(
        grouped.agg(effective_rank="mean", spread="std").fillna(0.0).reset_index(),
        stack.provenance.with_options(draws=draws, seed=seed),
        rank=ranks["trained", orders[0], 1.0, 0],
        normal_ranks={order: ranks["trained", order, 0.0, 0] for order in orders},
    )


def _canonical(key: Key, orders: Sequence[str]) -> Key:
    """Products that are equal by construction share one key: dose 1 has no order, and dose 0 no noise."""
    variant, order, dose, _ = key
    if variant == "random":
        return key if dose else ("trained", order, 0.0, 0)
    return (variant, orders[0], dose, 0) if dose == 1 else key


def _noise(matrix: Tensor, generator: torch.Generator) -> Tensor:
    noise = torch.randn(matrix.shape, generator=generator, dtype=torch.complex64).triu_(1)
    return (noise / noise.norm().clamp(min=1e-30)).to(matrix.device)


def _operate(
    matrix: Tensor, form: schur.SchurForm, noises: Sequence[Tensor], keys: Sequence[Key]
) -> Iterator[tuple[Key, Tensor]]:
    if noises:
        # Draws differ by far more than single precision rounds, and it is twice as fast.
        scale = torch.maximum(form.normal.norm(), form.departure.norm()).clamp(min=1e-300)
        basis, normal = form.basis.to(torch.complex64), (form.normal / scale).to(torch.complex64)
        size = float(form.departure.norm() / scale)
        departures = [basis @ noise @ basis.mH for noise in noises]
    for key in keys:
        variant, _, dose, draw = key
        if variant == "random":
            yield key, torch.add(normal, departures[draw], alpha=dose * size)
            continue
        layer = widened(matrix).clone() if dose == 1 else form.at(dose)
        if variant == "without_skip":
            layer.diagonal().sub_(1)
        yield key, layer
