"""The fast matrix product against the plain one."""

import itertools

import pytest
import torch

from tests.support import models
from tl_jacobian.core.products import times

pytestmark = pytest.mark.any_host


def layouts(rows, columns, seed):
    def draw(*shape):
        return models.vector(*shape, seed=seed).float()

    yield draw(rows, columns)
    yield draw(columns, rows).T
    yield draw(rows + 1, columns + 2)[1:, 2:]
    yield draw(rows + 1, columns)[1:]
    yield draw(columns, 2 * rows).T[::2]
    yield draw(1, columns).expand(rows, -1)


@pytest.mark.parametrize(("n", "d_in", "d_out"), [*itertools.product([1, 37], repeat=3), (0, 5, 3), (3, 0, 5)])
def test_it_equals_the_plain_product_whatever_the_strides(n, d_in, d_out):
    for x, weight in itertools.product(layouts(n, d_in, 0), layouts(d_out, d_in, 1)):
        for given in (x, x[None], *x[:1]):
            torch.testing.assert_close(
                times(given, weight).double(), given.double() @ weight.double().T, atol=1e-4, rtol=0
            )


def test_it_keeps_a_derivative():
    x, weight = models.vector(3, 4).float().requires_grad_(), models.vector(5, 4, seed=1).float()
    torch.testing.assert_close(torch.autograd.grad(times(x, weight).sum(), x)[0], weight.sum(0).expand(3, -1))
    torch.testing.assert_close(torch.func.jvp(lambda x: times(x, weight), (x.detach(),), (x,))[1], x @ weight.T)
