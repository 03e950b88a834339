"""The nulls, errors and baselines of the logit analyses, against simulation."""

import itertools

import numpy as np
import pytest
import torch

import tl_jacobian as tj
from tests.support import models
from tests.support.logits import plain_logits, shared_model
from tests.support.models import vector
from tests.support.reference import error
from tl_jacobian.logits.exponent import Exponent

pytestmark = pytest.mark.any_host


def matrix_of(entries, futures=None):
    n, n_futures, width = entries.shape
    futures = futures or tuple((index,) for index in range(n_futures))
    ids = torch.arange(width).expand(n_futures, -1)
    return tj.LogitMatrix(entries, ids, tuple((i,) for i in range(n)), futures, tj.Provenance("m", n_prompts=n))


def unrelated(seed, n=30):
    """Noise on a large mean row, as on a real model."""
    return matrix_of(vector(n, 4, 5, seed=seed) + 10 * vector(4, 5, seed=999))


def planted(exponent, seed, n=60, n_futures=20, rank=100):
    """Independent histories and futures, with a power law in the population. Futures differ in what they reveal."""
    histories, futures = vector(n, rank, seed=3 * seed), vector(n_futures, rank, 8, seed=3 * seed + 1)
    futures = futures * (0.4 * vector(n_futures, rank, 1, seed=3 * seed + 2)).exp()
    return matrix_of(
        torch.einsum("hr,r,frc->hfc", histories, torch.arange(1.0, rank + 1).double() ** -exponent, futures)
    )


@pytest.mark.parametrize("k", [1, 2, 4])
def test_chance_is_the_mean_overlap_over_every_shuffle(k):
    a, b = (matrix_of(vector(5, 2, 4, seed=seed) + 0.7) for seed in (0, 1))
    mine, theirs = (m.history_subspace(k).basis for m in (a, b))
    overlaps = [(mine.T @ theirs[list(order)]).square().sum() / k for order in itertools.permutations(range(5))]
    found = a.history_angles(b, k).iloc[0]
    assert found["chance"] == pytest.approx(float(np.mean(overlaps)))
    assert found["chance_spread"] == pytest.approx(float(np.std(overlaps)), rel=0.2)


@pytest.mark.parametrize("centre", [False, True])
def test_unrelated_histories_overlap_at_chance_and_shared_ones_beyond_it(centre):
    def angles(a, b):
        return (
            a.centred().history_angles(b.centred(), 3, draws=39) if centre else a.history_angles(b, 3, draws=39)
        ).iloc[0]

    runs = [angles(unrelated(2 * seed), unrelated(2 * seed + 1)) for seed in range(80)]
    overlap, chance, spread, p = (
        np.array([r[c] for r in runs]) for c in ("overlap", "chance", "chance_spread", "p_value")
    )
    assert abs(overlap.mean() - chance.mean()) < 3 * overlap.std() / 80**0.5
    assert spread.mean() == pytest.approx(overlap.std(), rel=0.25)
    assert (p <= 0.1).mean() < 0.2
    assert (chance.mean() > 1 / 3) != centre
    shared = vector(30, 1, 1, seed=500)
    assert (
        angles(*(matrix_of(unrelated(s).entries + shared * vector(4, 5, seed=s)) for s in (1, 2)))["p_value"] == 1 / 40
    )


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_centring_removes_the_mean_row_of_the_whole_vocabulary(name):
    model, histories, futures = shared_model(name), models.prompts(3, 4, 5, 4, 2), [[], [1, 2]]
    rows = plain_logits(model, histories, futures).flatten(1)
    matrix = tj.logit_matrix(model, histories, futures, columns="all")
    assert error(matrix.centred().spectrum.values, torch.linalg.svdvals(rows - rows.mean(0))[:4]) < 1e-5
    assert matrix.spectrum.mean_share == pytest.approx(float(5 * rows.mean(0).square().sum() / rows.square().sum()))
    assert "effective rank" not in repr(matrix.spectrum)
    assert "effective rank" in repr(matrix.centred().spectrum)


def test_a_centred_matrix_centres_its_subsamples_and_refuses_what_needs_the_mean_row(tmp_path):
    matrix = unrelated(0)
    matrix.centred().save(tmp_path / "a")
    centred, shifted = tj.load(tmp_path / "a"), matrix_of(matrix.entries + 5).centred()
    assert "without its mean row" in repr(centred)
    assert centred.persistence([0.2])["value"].tolist() == pytest.approx(shifted.persistence([0.2])["value"].tolist())
    assert len(centred.persistence([0.2])) == 5
    for call in (centred.kl_curve, lambda: tj.merge([centred] * 2), lambda: centred.history_angles(matrix, 1)):
        with pytest.raises(ValueError, match="mean row"):
            call()
    with pytest.raises(ValueError, match="one history"):
        unrelated(0, n=1).centred()


def test_the_exponents_error_covers_its_spread_over_independent_samples():
    runs = [planted(0.6, seed).exponent() for seed in range(60)]
    values = np.array([run.value for run in runs])
    # The jackknife errs on the large side.
    assert 0.9 < np.mean([run.error for run in runs]) / values.std(ddof=1) < 1.7
    assert np.mean([abs(run.value - values.mean()) <= run.margin for run in runs]) >= 0.92
    halves = [planted(0.6, seed, 30, 10).spectrum.power_law().exponent for seed in range(100, 160)]
    assert np.mean([run.half_sample for run in runs]) == pytest.approx(np.mean(halves), abs=0.025)


def test_a_side_is_named_for_a_planted_exponent_and_not_against_the_half_sample():
    steep, shallow = (planted(exponent, 0, 160, 40, 400).exponent() for exponent in (1.0, 0.1))
    assert (steep.side, shallow.side) == ("above", "below")
    assert "above ½" in repr(steep)
    for value, margin, half in ((0.55, 0.06, 0.55), (0.55, 0.01, 0.49), (0.53, 0.01, 0.585)):
        unsettled = Exponent(value, margin / 2, margin, half, 5, 50)
        assert unsettled.side is None
        assert "no side" in repr(unsettled)


def test_copies_of_a_future_and_its_relatives_do_not_shrink_the_error():
    matrix = planted(0.6, 0)
    relatives = tuple((first, second) for second in range(3) for first in range(20))
    repeated = matrix_of(matrix.entries.repeat(1, 3, 1), relatives)
    assert repeated.exponent(seed=np.int64(1)).error == pytest.approx(matrix.exponent(seed=1).error)


def test_an_exponent_that_the_sample_cannot_support_is_refused():
    for matrix in (planted(0.6, 0, n=10), planted(0.6, 0, n_futures=3)):
        with pytest.raises(ValueError, match="Pass more"):
            matrix.exponent()
    with pytest.raises(ValueError, match="rounding"):
        matrix_of(planted(0.6, 0, rank=4).entries.float()).exponent()


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "black box"])
@pytest.mark.parametrize("options", [{}, {"columns": 3}])
def test_the_one_step_baseline_is_least_squares_on_the_whole_vocabulary(name, options):
    model = shared_model("gpt2" if name == "black box" else name)
    *references, target = rows = models.prompts(3, 6, 4, 6, 2, 5, 4)
    subject = (lambda tokens: model(tokens)) if name == "black box" else model
    logits = plain_logits(model, rows, [[], [7], [8], [8, 9]])
    generator = tj.fit_linear_generator(subject, target, references, [[7], [8, 9]], **options)
    assert error(generator.one_step_coefficients, torch.linalg.lstsq(logits[:-1, 0].T, logits[-1, 0]).solution) < 1e-4
    if not options:
        plain = tj.fit_linear_generator(subject, target, references, [[7], [8, 9]], ridge=0)
        whole = logits.flatten(1)
        assert error(plain.coefficients, torch.linalg.lstsq(whole[:-1].T, whole[-1]).solution) < 1e-4


def test_numpy_options_give_the_same_results_and_save(model, tmp_path):
    *references, target = models.prompts(3, 4, 5, 4)
    generator = tj.fit_linear_generator(model, target, references, [[1], [2]], ridge=np.float32(0.5))
    trace = generator.trace(model, np.int64(3), seed=np.int64(2), temperature=np.float32(1))
    assert torch.equal(trace.tokens, generator.generate(model, np.int64(3), seed=2))
    trace.save(tmp_path / "a")
    matrix = unrelated(0)
    assert matrix.kl_curve(np.array([1, 2])).equals(matrix.kl_curve([1, 2]))
    assert matrix.persistence(np.array([0.5, 1]), seed=np.int64(1)).equals(matrix.persistence([0.5, 1], seed=1))
    assert matrix.history_angles(matrix, np.int64(2), seed=np.int64(1))["overlap"][0] == pytest.approx(1)
    assert matrix.plot(labels=np.array(list("abcd"))).get_xticklabels()[1].get_text() == "b"
