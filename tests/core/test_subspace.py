import numpy as np
import pytest
import scipy.linalg
import torch

from tests.support.models import vector
from tests.support.reference import error
from tl_jacobian import Subspace
from tl_jacobian.core.checks import seeded
from tl_jacobian.core.moments import Moments
from tl_jacobian.core.subspace import as_subspace

pytestmark = pytest.mark.any_host


@pytest.mark.parametrize("seed", range(5))
def test_angles_overlap_and_projection_match_the_textbook(seed):
    a, b, x = vector(12, 3, seed=seed), vector(12, 5, seed=seed + 10), vector(4, 12, seed=seed + 20)
    expected = torch.tensor(scipy.linalg.subspace_angles(a, b)).flip(0)
    assert error(Subspace(a).principal_angles(Subspace(b)), expected) < 1e-10
    assert Subspace(b).overlap(Subspace(a)) == pytest.approx(float(expected.cos().square().mean()))
    assert error(Subspace(a).project(x), x @ a @ torch.linalg.pinv(a)) < 1e-12


def test_leading_columns_keep_their_span_and_sign():
    columns = vector(8, 3)
    assert error(Subspace(columns).leading(1).basis[:, 0], columns[:, 0] / columns[:, 0].norm()) < 1e-12


def test_dependent_columns_count_once_and_short_ones_still_count():
    a, b = vector(2, 8)
    assert Subspace(torch.stack([a, 2 * a, 0 * a, b, a + b], 1).float()).dim == 2
    assert Subspace(torch.stack([a, 1e-12 * b], 1)).dim == 2


def test_a_tiny_angle_keeps_its_digits():
    assert Subspace([1.0, 0.0]).principal_angles(Subspace([1.0, 1e-10])).item() == pytest.approx(1e-10, rel=1e-4, abs=0)


def test_chance_overlap_is_the_mean_over_random_subspaces():
    a, b, generator = Subspace(vector(20, 2)), Subspace(vector(20, 5)), torch.Generator().manual_seed(0)
    mean = sum(a.random_like(generator).overlap(b) for _ in range(500)) / 500
    assert mean == pytest.approx(a.chance_overlap(b), abs=0.02)


def test_nothing_and_different_spaces_are_refused():
    with pytest.raises(ValueError, match="spans nothing"):
        Subspace(torch.zeros(4, 2))
    with pytest.raises(ValueError, match="different spaces"):
        Subspace(vector(4)).overlap(Subspace(vector(4), of_histories=True))


def test_directions_the_wrong_way_round_are_refused():
    with pytest.raises(ValueError, match=r"pass basis\.T"):
        Subspace(vector(3, 16))
    with pytest.raises(ValueError, match="direction in each row"):
        as_subspace(vector(16, 3))
    assert as_subspace(vector(40, 2) @ vector(2, 16)).dim == 2


def test_numpy_arrays_and_scalars_are_taken_as_they_come():
    columns = np.linalg.eigh(vector(6, 6).numpy())[1][:, ::-1]
    span = Subspace(columns).leading(np.int64(2))
    assert error(span.project(columns.T), torch.tensor(columns.T * [[1], [1], [0], [0], [0], [0]])) < 1e-12
    assert torch.equal(span.random_like(seeded(np.int32(4))).basis, span.random_like(seeded(4)).basis)
    for bad in (np.True_, np.float64(2), np.array([1, 2])):
        with pytest.raises(TypeError, match="k must be an integer"):
            span.leading(bad)


def test_streamed_moments_match_the_covariance_beside_a_large_mean():
    rows = vector(100, 5) + 1e7
    moments = Moments(5).add(rows[:1]).add(rows[1:40]) + Moments.of(rows[40:])
    assert error(moments.scatter / 99, rows.T.cov()) < 1e-8
