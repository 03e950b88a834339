"""Surgery and the profile, against the textbook loops in SciPy."""

from functools import partial

import numpy as np
from scipy import linalg

import tl_jacobian as tj
from benchmarks.harness import QUIET, compare, seconds

DOSES = np.linspace(0, 2, 9).tolist()


def run(bench, orders=("unsorted", "descending")):
    stack = _stack(bench)
    matrices = stack.matrices.double().numpy()
    for order in orders:
        compare(
            f"schur_surgery, nine doses, {order}",
            "complex Schur, rebuilt at each dose",
            partial(tj.schur_surgery, stack, doses=DOSES, orders=[order], controls=(), **QUIET),
            partial(textbook_surgery, matrices, order != "unsorted"),
        )
    compare(
        "profile",
        "eigvals and svd in SciPy",
        lambda: tj.JacobianStack(stack.matrices).profile(**QUIET),  # A fresh stack, with nothing cached.
        lambda: textbook_profile(matrices),
        budget=12,
    )


def default_surgery(bench):
    stack = _stack(bench)
    print(f"schur_surgery, three orders and both controls: {seconds(lambda: tj.schur_surgery(stack, **QUIET)):.0f} s")


def _stack(bench):
    return tj.layer_jacobians(bench.model, bench.tokens(16, 32), stop=3 if bench.small else None, **QUIET)


def textbook_surgery(matrices, sort):
    products = [np.eye(matrices.shape[1])] * len(DOSES)
    for matrix in matrices:
        t, q = linalg.schur(matrix, output="complex")
        for place in range(len(t) if sort else 0):
            largest = place + np.abs(t.diagonal()[place:]).argmax()
            t, q, _ = linalg.lapack.ztrexc(t, q, largest + 1, place + 1, overwrite_a=True, overwrite_q=True)
        diagonal, upper = np.diag(t.diagonal()), np.triu(t, 1)
        products = [q @ (diagonal + dose * upper) @ q.conj().T @ product for dose, product in zip(DOSES, products)]
    return [linalg.svdvals(product) for product in products]


def textbook_profile(matrices):
    product = np.eye(matrices.shape[1])
    for matrix in matrices[::-1]:
        product = product @ matrix
        linalg.eigvals(matrix), linalg.svd(matrix), linalg.svdvals(product)
