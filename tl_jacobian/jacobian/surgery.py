"""Schur surgery: scale each layer's non-normal part, keep its eigenvalues, and see what the rank does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import pandas as pd
import torch

from tl_jacobian.core.checks import check_between, check_choice, check_fits, check_int
from tl_jacobian.core.limits import free_memory
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.jacobian import schur
from tl_jacobian.jacobian.dose_response import DoseResponse
from tl_jacobian.jacobian.dosing import Dosing, Key, Plan, needed_bytes
from tl_jacobian.jacobian.stack import JacobianStack

Control = Literal["random", "without_skip"]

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
    is measured at each dose c. The work runs on `stack.device`, a layer at a time. A float32 stack's products are made
    in single precision, each is checked, and any that fails is made again in double.

    Args:
        stack: the layer Jacobians, from `layer_jacobians` or `JacobianStack(matrices)`.
        untrained: the same measurement on `untrained_twin(model)`. Without it, the third leg is "not run".
        doses: the values of c in the table. The verdict always uses 0 and 1, whether or not they are listed.
        orders: the orders of the eigenvalues. The Schur form depends on them, and so can the sign of the effect.
            "descending" and "ascending" sort by modulus and do not depend on the basis. "unsorted" is the
            eigensolver's own order, which does.
        controls: "random" replaces N by Gaussian strictly upper-triangular matrices of its norm, and is the second
            leg. "without_skip" multiplies J(c) − I instead.
        draws, seed: how many random controls to draw, and their seed. One draw has no spread, so gives no verdict.
        memory: gigabytes of working memory on that device; by default, half of what is free. With less, the layers are
            decomposed more than once, which takes longer and gives the same ranks.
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
    check_fits(f"surgery with {n_products:,} products", 1000 * n_products, "Pass fewer doses= or draws=.")
    budget = surgery_budget(stack.matrices.shape[1], stack._device, memory)
    if untrained is not None:
        copies["untrained"] = 1

    def keys_at(some_doses: Sequence[float]) -> list[Key]:
        return [
            Key(variant, order, dose, draw)
            for variant, count in copies.items()
            for order in orders
            for dose in some_doses
            for draw in range(count)
        ]

    wanted, anchors = keys_at(doses), [key for key in keys_at(ANCHOR_DOSES) if key.variant != "without_skip"]
    keys = list(dict.fromkeys(_canonical(key, orders) for key in wanted + anchors))
    with progress_bar((len(stack.matrices) + 1) * len(keys), "Surgery", "product", progress) as bar:
        ranks: dict[Key, float] = {}
        for subject, is_twin in ((stack, False), (untrained, True)):
            if subject is not None:
                own = [key for key in keys if (key.variant == "untrained") == is_twin]
                ranks |= Dosing(subject.matrices, stack._device, draws, seed, bar).ranks(own, budget)

    def tabulate(some: Sequence[Key]) -> pd.DataFrame:
        rows = [(*key[:3], ranks[_canonical(key, orders)]) for key in some]
        by_draw = pd.DataFrame(rows, columns=["variant", "order", "dose", "rank"])
        grouped = by_draw.groupby(["variant", "order", "dose"], sort=False)["rank"]
        return grouped.agg(effective_rank="mean", spread="std").fillna(0.0).reset_index()

    return DoseResponse(
        tabulate(wanted),
        stack.provenance.with_options(draws=draws, seed=seed),
        rank=ranks[Key("trained", orders[0], 1.0, 0)],
        normal_ranks={order: ranks[Key("trained", order, 0.0, 0)] for order in orders},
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
    measured = {name: stack.provenance.options.get(name) for name in ("context", "position", "freeze")}
    return {"first block": stack.start, "number of prompts": stack.n_prompts, **measured}


def surgery_budget(d_model: int, device: torch.device, memory: float | None) -> int:
    """Bytes. There must be room for one product in double precision, in case single precision fails its check."""
    least = needed_bytes(d_model, torch.complex128, Plan(n_layers=1, n_products=1))
    check_fits(f"surgery at d_model = {d_model:,}", least, 'Free some, or use stack.to("cpu").', device)
    free = free_memory(device)
    if memory is None:
        return max(least, free // 2)
    budget = 1e9 * check_between("memory", memory, 0, math.inf)
    if budget < least:
        raise ValueError(
            f"memory={memory:g} is too little for surgery at d_model = {d_model:,}. "
            f"Pass memory={1.05 * least / 1e9:.2g} or more."
        )
    return int(min(budget, free))


def _canonical(key: Key, orders: Sequence[str]) -> Key:
    """Products that are equal by construction share one key: dose 1 has no order, and dose 0 no noise."""
    if key.variant == "random":
        return key if key.dose else Key("trained", key.order, 0.0, 0)
    return key._replace(order=orders[0]) if key.dose == 1 else key
