"""The effective ranks of many operated products at once, within a memory budget.

A pass decomposes each layer once, and multiplies it into as many running products as fit. The rest take further passes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Complex, Inexact
from torch import Tensor
from tqdm.auto import tqdm

from tl_jacobian.core.checks import seeded
from tl_jacobian.core.devices import CPU
from tl_jacobian.core.threads import in_rounds, round_size
from tl_jacobian.jacobian import schur, single
from tl_jacobian.jacobian.cumulative import rescaled
from tl_jacobian.jacobian.single import Square

N_PROBES = 4
# Measured working memory, in bytes for each entry of a layer: to decompose one, to hold it with its three forms, and to
# apply one to products of each dtype.
DECOMPOSING, DECOMPOSED = 144, 64
APPLYING = {torch.complex64: 104, torch.complex128: 128}

Probes = Complex[Tensor, "d probe"]


class Key(NamedTuple):
    """Which product. Only the "random" variant has more than one draw."""

    variant: str
    order: str
    dose: float
    draw: int

    @property
    def needs_form(self) -> bool:
        return self.dose != 1 or self.variant == "random"


# A key, its operated layer in the products' dtype, and what the exact layer makes of that key's probes.
Operated = tuple[Key, Square, Probes]


class Plan(NamedTuple):
    """How many layers are decomposed side by side, and how many products a pass carries."""

    n_layers: int
    n_products: int


def needed_bytes(d_model: int, dtype: torch.dtype, plan: Plan) -> int:
    """The peak working memory of a pass whose products have this dtype."""
    applying = plan.n_layers * DECOMPOSED + APPLYING[dtype]
    return max(plan.n_layers * DECOMPOSING, applying) * d_model**2 + plan.n_products * _product_bytes(d_model, dtype)


def _product_bytes(d_model: int, dtype: torch.dtype) -> int:
    return d_model**2 * dtype.itemsize + 4 * d_model * N_PROBES * torch.complex128.itemsize


def plan_passes(d_model: int, dtype: torch.dtype, n_products: int, device: torch.device, budget: int) -> Plan:
    """Layers side by side get what all the products leave of the budget, or a third of it if that is more."""
    each = _product_bytes(d_model, dtype)
    n_layers = round_size(device, DECOMPOSING * d_model**2, max(budget / 3, budget - n_products * each))
    return Plan(n_layers, max(1, (budget - needed_bytes(d_model, dtype, Plan(n_layers, 0))) // each))


class Dosing:
    """One stack's products. `n_draws` random controls are drawn from `seed`, the same in every pass."""

    def __init__(
        self, matrices: Inexact[Tensor, "layer d d"], device: torch.device, n_draws: int, seed: int, bar: tqdm
    ) -> None:
        self.matrices, self.device, self.n_draws, self.seed, self.bar = matrices, device, n_draws, seed, bar
        probes = torch.randn(matrices.shape[1], N_PROBES, generator=seeded(0), dtype=torch.complex128, device=CPU)
        self.probes = probes.to(device)

    def ranks(self, keys: Sequence[Key], budget: int) -> dict[Key, float]:
        """Each product's effective rank. One that fails its check in single precision is made again in double."""
        ranks: dict[Key, float] = {}
        dtypes = [torch.complex64, torch.complex128] if single.is_single(self.matrices) else [torch.complex128]
        with single.unrounded(self.device):
            for dtype in dtypes:
                # Products that share a form and a draw are kept together.
                left = sorted((key for key in keys if key not in ranks), key=lambda key: (key.order, key.draw))
                plan = plan_passes(self.matrices.shape[1], dtype, len(left), self.device, budget)
                for first in range(0, len(left), plan.n_products):
                    ranks |= self._one_pass(left[first : first + plan.n_products], dtype, plan.n_layers)
        return ranks

    def _one_pass(self, keys: Sequence[Key], dtype: torch.dtype, n_layers: int) -> dict[Key, float]:
        """Beside each product, a few vectors go through the same layers in double precision, to check it."""
        orders = list(dict.fromkeys(key.order for key in keys if key.needs_form))
        products: dict[Key, Square] = {}
        images = dict.fromkeys(keys, self.probes)
        generator = seeded(self.seed)

        def apply(matrix: Square, forms: dict[str, schur.SchurForm]) -> None:
            for key, layer, image in self._operated(matrix, forms, images, dtype, generator):
                products[key] = rescaled(single.multiply(layer, products[key]) if key in products else layer)
                images[key] = rescaled(image)
                self.bar.update()

        layers = (matrix.to(self.device) for matrix in self.matrices)
        for decomposed in in_rounds(lambda matrix: (matrix, schur.decompose(matrix, orders)), layers, n_layers):
            apply(*decomposed)
            del decomposed  # Or it would outlast the next decomposition.

        is_single = dtype == torch.complex64
        good = [key for key in keys if not is_single or self._agree(products[key], images[key])]
        self.bar.total = (self.bar.total or 0) + (len(keys) - len(good)) * len(self.matrices)
        rank_of = partial(single.effective_rank, try_single=is_single)
        ranks = {}
        for key, rank in zip(good, in_rounds(rank_of, map(products.pop, good), n_layers)):
            ranks[key] = rank
            self.bar.update()
        return ranks

    def _operated(
        self,
        matrix: Square,
        forms: dict[str, schur.SchurForm],
        images: dict[Key, Probes],
        dtype: torch.dtype,
        generator: torch.Generator,
    ) -> Iterator[Operated]:
        normals = {order: form.normal(dtype) for order, form in forms.items()}
        own = [key for key in images if key.variant != "random"]
        for order in dict.fromkeys(key.order for key in own):
            some = {key: images[key] for key in own if key.order == order}
            yield from _dosed(matrix, forms.get(order), normals.get(order), dtype, some)

        # One set of draws serves every order, so an order's result does not depend on the others.
        for draw in range(self.n_draws if len(own) < len(images) else 0):
            noise = torch.randn(matrix.shape, generator=generator, dtype=torch.complex64, device=CPU).triu_(1)
            noise = noise.div_(noise.norm().clamp(min=1e-30)).to(self.device)
            for order, form in forms.items():
                keys = [key for key in images if (key.variant, key.order, key.draw) == ("random", order, draw)]
                yield from _randomised(form, normals[order], noise, {key: images[key] for key in keys})

    def _agree(self, product: Square, image: Probes) -> bool:
        """Whether the product sends the probes to their exact image, up to scale."""
        found, exact = (x / x.norm().clamp(min=1e-300) for x in (product.to(image.dtype) @ self.probes, image))
        return bool((found - exact).norm() <= single.TOLERANCE)


def _dosed(
    matrix: Square, form: schur.SchurForm | None, normal: Square | None, dtype: torch.dtype, images: dict[Key, Probes]
) -> Iterator[Operated]:
    """J(c) = (1 − c)·QΛQᴴ + c·J, less I for "without_skip". Dose 1 needs no form, and stays real."""
    probes = torch.cat(list(images.values()), 1)
    whole = matrix.to(probes.dtype) @ probes
    kept = whole if form is None else form.basis @ (form.eigenvalues[:, None] * (form.basis.mH @ probes))
    for key, by_normal, by_matrix in zip(images, kept.split(N_PROBES, 1), whole.split(N_PROBES, 1)):
        if normal is None or key.dose == 1:
            layer = matrix.to(dtype if matrix.is_complex() else dtype.to_real(), copy=True)
        else:
            layer = (normal * (1 - key.dose)).add_(matrix, alpha=key.dose)
        image = (1 - key.dose) * by_normal + key.dose * by_matrix
        if key.variant == "without_skip":
            layer.diagonal().sub_(1)
            image -= images[key]
        yield key, layer, image


def _randomised(form: schur.SchurForm, normal: Square, noise: Square, images: dict[Key, Probes]) -> Iterator[Operated]:
    """J(c), with N replaced by `noise` of its norm."""
    if not images:
        return
    basis = form.basis.to(normal.dtype)
    departure = single.multiply(single.multiply(basis, noise.to(normal.dtype)), basis.mH)
    del basis
    inside = form.basis.mH @ torch.cat(list(images.values()), 1)
    kept = (form.basis @ (form.eigenvalues[:, None] * inside)).split(N_PROBES, 1)
    added = (form.basis @ (noise.to(inside.dtype) @ inside)).split(N_PROBES, 1)
    for key, by_normal, by_noise in zip(images, kept, added):
        size = key.dose * form.departure
        yield key, (departure * size).add_(normal), by_normal + size * by_noise
