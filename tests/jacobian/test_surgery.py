import math

import numpy as np
import pytest
import scipy.linalg
import torch

import tl_jacobian as tj
from tests.support import reference
from tests.support.models import vector
from tests.support.reference import error

pytestmark = pytest.mark.any_host

ORDERS = ["unsorted", "descending", "ascending"]
ROTATION = torch.linalg.qr(vector(10, 10, seed=99)).Q


def random_stack(seed=0, layers=4):
    return torch.eye(10) + 0.3 * vector(layers, 10, 10, seed=seed)


def textbook(matrices, dose, order, skip=True):
    """Deflate one eigenvector at a time, and rebuild Q T(c) Qᴴ."""
    product = np.eye(matrices.shape[1])
    for matrix in matrices.numpy():
        q = np.eye(len(matrix), dtype=complex)
        for start in range(len(matrix) - 1):
            values, vectors = np.linalg.eig((q.conj().T @ matrix @ q)[start:, start:])
            sign = -1 if order == "descending" else 1
            best = min(range(len(values)), key=lambda i: (sign * round(abs(values[i]), 8), -values[i].imag))
            q[:, start:] = q[:, start:] @ scipy.linalg.qr(vectors[:, [best]])[0]
        t = q.conj().T @ matrix @ q
        layer = q @ (np.diag(np.diag(t)) + dose * np.triu(t, 1)) @ q.conj().T
        product = (layer if skip else layer - np.eye(len(layer))) @ product
    return reference.effective_rank(torch.tensor(product))


def ranks(matrices, **options):
    response = tj.schur_surgery(tj.JacobianStack(matrices), **{"controls": (), **options})
    return response.to_frame().set_index(["variant", "order", "dose"])["effective_rank"]


@pytest.mark.parametrize("seed", range(3))
def test_sorted_orders_match_the_textbook_in_any_basis(seed):
    matrices = random_stack(seed)
    for basis in (torch.eye(10).double(), ROTATION):
        found = ranks(basis @ matrices @ basis.T, doses=[0, 0.5, 1, 2], orders=ORDERS[1:], controls=["without_skip"])
        assert len(found) == 16
        for (variant, order, dose), rank in found.items():
            assert rank == pytest.approx(textbook(matrices, dose, order, variant == "trained"), rel=1e-7)


@pytest.mark.parametrize("order", ORDERS)
def test_doses_keep_the_eigenvalues_and_end_at_a_normal_matrix_and_the_stack(order):
    stack = tj.JacobianStack(random_stack())
    assert error(stack.operated(1, order).matrices, stack.matrices) < 1e-12
    normal = stack.operated(0, order).matrices
    assert error(normal @ normal.mH, normal.mH @ normal) < 1e-12
    assert error(stack.matrices @ stack.matrices.mT, stack.matrices.mT @ stack.matrices) > 0.1
    for dose in (0, 0.5, 3):
        operated = stack.operated(dose, order)
        assert (operated.eigenvalues[:, :, None] - stack.eigenvalues[:, None]).abs().amin(1).max() < 1e-9
        expected = ranks(stack.matrices, doses=[dose], orders=[order]).item()
        assert operated.cumulative().effective_rank() == pytest.approx(expected)


def test_a_normal_stack_has_a_flat_curve_even_with_repeated_eigenvalues():
    scales = torch.tensor([1, 1, 1, 0.5, 0.5, 0, 0, 2, -2, 0.1]).double()
    matrices = torch.stack([ROTATION @ scales.diag() @ ROTATION.T, ROTATION, 0.5 * torch.eye(10).double()])
    response = tj.schur_surgery(tj.JacobianStack(matrices), controls=["random"])
    assert response.to_frame()["effective_rank"].tolist() == pytest.approx([response.rank] * 54, rel=1e-5)
    assert set(response.effects.values()) == {"keeps"}


def test_a_jordan_block_gives_its_known_answer():
    def jordan(dose):
        return 0.9 * torch.eye(6).double() + dose * torch.ones(5).double().diag(1)

    for (_, _, dose), rank in ranks(torch.stack([jordan(1)] * 3), doses=[0, 0.5, 2]).items():
        assert rank == pytest.approx(reference.effective_rank(jordan(dose).matrix_power(3)))


@pytest.mark.parametrize("order", ORDERS[1:])
def test_defective_and_singular_layers_are_sorted_and_keep_their_eigenvalues(order, monkeypatch):
    diagonal = torch.tensor([0.5, 0.5, 0.5, 2, 2, 0, 0, 1, -0.7, 0.1]).double()
    triangle = diagonal.diag() + torch.ones(10, 10).triu(1)
    normals = [
        tj.JacobianStack((b @ triangle @ b.T)[None]).operated(0, order).matrices[0]
        for b in (torch.eye(10).double(), ROTATION)
    ]
    assert error(torch.linalg.svdvals(normals[0]), diagonal.abs().sort(descending=True).values) < 1e-9
    assert error(ROTATION.T.cdouble() @ normals[1] @ ROTATION.cdouble(), normals[0]) < 1e-3
    monkeypatch.setattr("tl_jacobian.jacobian.schur.MAX_RESIDUAL", -1)
    by_swaps = ranks(random_stack(), doses=[0], orders=[order]).item()
    assert by_swaps == pytest.approx(textbook(random_stack(), 0, order), rel=1e-7)


def test_a_hundred_large_layers_at_dose_three_stay_finite_and_right():
    matrices = random_stack(layers=100)
    found = ranks(1e6 * matrices, doses=[0, 3], controls=["random", "without_skip"])
    assert found.between(1, 10).all()
    assert found["trained", "descending", 3] == pytest.approx(textbook(matrices, 3, "descending"), rel=1e-6)
    assert ranks(0 * matrices[:2], controls=["random"]).eq(0).all()


def test_the_random_control_is_seeded_spread_and_of_the_same_size():
    stack = tj.JacobianStack(random_stack())
    first, again, other = (tj.schur_surgery(stack, doses=[0, 1], seed=seed).to_frame() for seed in (0, 0, 1))
    assert first.equals(again)
    assert not first.equals(other)
    assert (first["spread"] > 0).tolist() == ((first["variant"] == "random") & (first["dose"] == 1)).tolist()
    # In two dimensions N has one entry, so the control can change only its phase.
    found = ranks(torch.tensor([[[0.9, 2.0], [0.0, 0.6]]]), controls=["random"])
    assert found["random"].tolist() == pytest.approx(found["trained"].tolist(), rel=1e-5)


def test_the_summary_says_whether_the_orders_agree():
    seen = set()
    for seed in range(30):
        response = tj.schur_surgery(tj.JacobianStack(vector(3, 3, 3, seed=seed)), doses=[2], controls=())
        signs = {round(math.copysign(1, normal - response.rank)) for normal in response.normal_ranks.values()}
        if "keeps" not in response.effects.values():
            texts = [response.summary(), repr(response)]
            if len(signs) not in seen:
                texts.append(response.plot().get_title())
            seen.add(len(signs))
            for text in texts:
                assert ("DISAGREE" in text) == (len(signs) == 2)
    assert seen == {1, 2}


def test_profile_of_worked_examples():
    quarter_turn, shear = torch.tensor([[0.0, -2.0], [2.0, 0.0]]), torch.tensor([[0.0, 3.0], [0.0, 0.0]])
    stretch = torch.tensor([[2.0, 0.0], [0.0, -1.0]])
    table = tj.JacobianStack([shear, quarter_turn, stretch]).profile()
    two_to_one = reference.effective_rank(stretch)
    expected = {
        "effective_rank": [1, 2, two_to_one],
        "cumulative_effective_rank": [1, two_to_one, two_to_one],
        "spectral_radius": [0, 2, 2],
        "spectral_norm": [3, 2, 2],
        "condition_number": [math.inf, 1, 2],
        "henrici": [1, 0, 0],
        "self_alignment": [0, 0, 1],
        "complex_fraction": [0, 1, 0],
    }
    for column, values in expected.items():
        assert table[column].tolist() == pytest.approx(values, abs=1e-6), column


def test_cumulative_multiplies_in_order_and_truncates_on_request():
    a, b, c, d = matrices = random_stack()
    stack = tj.JacobianStack(matrices)
    assert error(stack.cumulative(1, 3).matrix, c @ b) < 1e-14
    assert stack.cumulative_ranks()[0] == pytest.approx(reference.effective_rank(d @ c @ b @ a))
    assert torch.linalg.matrix_rank(stack.cumulative(truncate=3).matrix) == 3


@pytest.mark.parametrize(
    "options", [{"doses": []}, {"doses": [math.nan]}, {"orders": ["up"]}, {"orders": []}, {"controls": ["x"]}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))[:-1]):
        tj.schur_surgery(tj.JacobianStack(random_stack()), **options)
