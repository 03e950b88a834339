"""Schur surgery: scale each layer's non-normal part, keep its eigenvalues, and see what the rank does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import pandas as pd
import torch
from torch import Tensor

from tl_jacobian.core.checks import check_choice, check_fits, check_int, seeded
from tl_jacobian.core.devices import widened
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.core.spectrum import gram_spectrum
from tl_jacobian.jacobian import schur
from tl_jacobian.jacobian.cumulative import rescaled
from tl_jacobian.jacobian.dose_response import DoseResponse
from tl_jacobian.jacobian.stack import JacobianStack

Control = Literal["random", "without_skip"]
Key = tuple[str, str, float, int]  # Variant, order, dose and draw.

DOSES = (0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 1.75, 2.0)
ANCHOR_DOSES = (0.0, 1.0)
CONTROLS: tuple[Control, ...] = ("random", "without_skip")


def schur_surgery(
    stack: JacobianStack,
    *,
    untrained: JacobianStack | None = None,
    doses: Sequence[float] = DOSES,
    orders: Sequence[schur.Order] = schur.ORDERS,
    controls: Sequence[Control] = CONTROLS,
    draws: int = 3,
    seed: int = 0,
    memory: float | None = None,
    progress: bool = True,
) -> DoseResponse:
    """Test whether the layers' non-normal part N is what narrows the channel.

    Each layer becomes J(c) = Q(Λ + cN)Qᴴ, which has the same eigenvalues, and the effective rank of the product
    is measured at each dose c. The work runs on the device of `stack.matrices`.

    Args:
        stack: the layer Jacobians, from `layer_jacobians` or `JacobianStack(matrices)`.
        untrained: the same measurement on `untrained_twin(model)`. Without it, the third leg is "not run".
        doses: the values of c in the table. The verdict always uses 0 and 1, whether or not they are listed.
        orders: the orders of the eigenvalues. The Schur form depends on them, and so can the sign of the effect.
            "descending" and "ascending" sort by modulus and do not depend on the basis. "unsorted" is LAPACK's
            order, which does.
        controls: "random" replaces N by Gaussian strictly upper-triangular matrices of its norm, and is the second
            leg. "without_skip" multiplies J(c) − I instead.
        draws, seed: how many random controls to draw, and their seed. One draw has no spread, so gives no verdict.
        memory: gigabytes of working memory.
        progress: show a progress bar.

    Returns:
        A `DoseResponse`, whose `summary()` gives a verdict on each of the three legs of the paper's claim.

    Example:
        >>> stack, twin = (tj.layer_jacobians(m, prompts) for m in (model, tj.untrained_twin(model)))
        >>> print(tj.schur_surgery(stack, untrained=twin, doses=[0, 1, 2]).summary())
    """
    _check_stacks(stack, untrained)
    doses, orders = schur.check_doses(doses), schur.check_orders(orders)
    names = [controls] if isinstance(controls, str) else list(dict.fromkeys(controls))
    for control in names:
        check_choice("each control", control, CONTROLS)
    draws, seed = check_int("draws", draws, 1), check_int("seed", seed)
    copies = {"trained": 1, **{str(control): draws if control == "random" else 1 for control in names}}
    n_products = sum(copies.values()) * len(orders) * len({*doses, *ANCHOR_DOSES})
    check_fits(
        f"surgery with {n_products:,} running products",
        (n_products + 10) * (16 * stack.matrices[0].numel() + 1000),
        "Pass fewer doses=, orders=, controls= or draws=.",
        stack.matrices.device,
    )
    if untrained is not None:
        copies["untrained"] = 1

    def keys_at(some_doses: Sequence[float]) -> list[Key]:
        return [
            (variant, order, dose, draw)
            for variant, count in copies.items()
            for order in orders
            for dose in some_doses
            for draw in range(count)
        ]

    wanted, anchors = keys_at(doses), [key for key in keys_at(ANCHOR_DOSES) if key[0] != "without_skip"]
    keys = list(dict.fromkeys(_canonical(key, orders) for key in wanted + anchors))
    with progress_bar((len(stack.matrices) + 1) * len(keys), "Surgery", "product", progress) as bar:
        ranks = _ranks(stack, [key for key in keys if key[0] != "untrained"], seed, bar.update)
        if untrained is not None:
            ranks |= _ranks(untrained, [key for key in keys if key[0] == "untrained"], seed, bar.update)

    def tabulate(some: Sequence[Key]) -> pd.DataFrame:
        rows = [(*key[:3], ranks[_canonical(key, orders)]) for key in some]
        by_draw = pd.DataFrame(rows, columns=["variant", "order", "dose", "rank"])
        grouped = by_draw.groupby(["variant", "order", "dose"], sort=False)["rank"]
        return grouped.agg(effective_rank="mean", spread="std").fillna(0.0).reset_index()

    return DoseResponse(
        tabulate(wanted),
        stack.provenance.with_options(draws=draws, seed=seed),
        rank=ranks["trained", orders[0], 1.0, 0],
        normal_ranks={order: ranks["trained", order, 0.0, 0] for order in orders},
        anchors=tabulate(anchors),
    )


def _check_stacks(stack: JacobianStack, untrained: JacobianStack | None) -> None:
    if not isinstance(stack, JacobianStack):
        raise TypeError(f"stack must be a JacobianStack, but got {type(stack).__name__}. Use JacobianStack(matrices).")
    if untrained is None:
        return
    remedy = "Pass layer_jacobians(untrained_twin(model), prompts), with the same options as the stack."
    if not isinstance(untrained, JacobianStack):
        raise TypeError(f"untrained must be a JacobianStack, but got {type(untrained).__name__}. {remedy}")
    mine, theirs = ({"shape": tuple(s.matrices.shape)} | _settings(s) for s in (stack, untrained))
    for name in mine:
        if mine[name] != theirs.get(name, mine[name]):
            raise ValueError(f"stack and untrained differ in {name}: {mine[name]} against {theirs[name]}. {remedy}")


def _settings(stack: JacobianStack) -> dict[str, Any]:
    """What the rank depends on besides the weights. A stack of the user's own matrices does not say."""
    if not stack.n_prompts:
        return {}
    measured = {name: stack.provenance.options.get(name) for name in ("context", "position")}
    return {"first block": stack.start, "number of prompts": stack.n_prompts, **measured}


def _ranks(stack: JacobianStack, keys: Sequence[Key], seed: int, tick: Callable[[], Any]) -> dict[Key, float]:
    """The effective rank of each key's product, from one decomposition of each layer in each order."""
    orders = list(dict.fromkeys(order for _, order, _, _ in keys))
    draws = len({draw for variant, _, _, draw in keys if variant == "random"})
    generator = seeded(seed)
    products: dict[Key, Tensor] = {}
    for matrix in stack.matrices:
        # One set of draws serves every order, so an order's result does not depend on the others.
        noises = [_noise(matrix, generator) for _ in range(draws)]
        for order, form in zip(orders, schur.decompose(matrix, orders)):
            for key, layer in _operate(matrix, form, noises, [key for key in keys if key[1] == order]):
                products[key] = rescaled(layer @ products[key] if key in products else layer.clone())
                tick()
    ranks = {}
    for key in keys:
        product = widened(products.pop(key))
        ranks[key] = gram_spectrum(product.mH @ product).effective_rank()
        tick()
    return ranks


def _canonical(key: Key, orders: Sequence[str]) -> Key:
    """Products that are equal by construction share one key: dose 1 has no order, and dose 0 no noise."""
    variant, order, dose, _ = key
    if variant == "random":
        return key if dose else ("trained", order, 0.0, 0)
    return (variant, orders[0], dose, 0) if dose == 1 else key


def _noise(matrix: Tensor, generator: torch.Generator) -> Tensor:
    noise = torch.randn(matrix.shape, generator=generator, dtype=torch.complex64, device="cpu").triu_(1)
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
