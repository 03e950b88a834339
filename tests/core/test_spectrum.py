import math

import pytest
import torch

from tests.support import models
from tl_jacobian import Spectrum

pytestmark = pytest.mark.any_host


def test_measures_of_a_worked_example():
    spectrum = Spectrum([1.0, 2.0, 0.0])
    assert spectrum.values.tolist() == [2, 1, 0]
    assert spectrum.effective_rank() == pytest.approx(math.exp(-0.8 * math.log(0.8) - 0.2 * math.log(0.2)))
    assert spectrum.stable_rank() == pytest.approx(1.25)
    assert spectrum.participation_ratio() == pytest.approx(25 / 17)
    assert [spectrum.energy(rank) for rank in range(5)] == pytest.approx([0, 0.8, 1, 1, 1])
    assert [spectrum.dims(fraction) for fraction in (0.5, 0.8, 0.81, 1)] == [1, 1, 2, 2]
    assert spectrum.to_frame()["residual"].tolist() == pytest.approx([0.2**0.5, 0, 0])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_ranks_are_ordered_and_ignore_scale(seed, scale):
    values = models.vector(30, seed=seed).abs()
    spectrum = Spectrum(values * scale)
    assert 1 < spectrum.stable_rank() < spectrum.participation_ratio() < spectrum.effective_rank() < 30
    assert spectrum.effective_rank() == pytest.approx(Spectrum(values).effective_rank())


def test_a_zero_matrix_has_rank_zero():
    spectrum = Spectrum(torch.zeros(3))
    assert spectrum.effective_rank() == spectrum.stable_rank() == spectrum.participation_ratio() == spectrum.dims() == 0


def test_power_law_recovers_a_planted_exponent_over_its_stated_range():
    values = 3 * torch.arange(1, 201).double() ** -0.6
    values[:4] *= 10
    values[50:] /= 10
    law = Spectrum(values).power_law()
    assert (law.exponent, law.scale, law.first, law.last) == pytest.approx((0.6, 3, 5, 50))
    assert "exponent 0.60 and scale 3 over ranks 5 to 50" in repr(law)
    assert Spectrum(values).power_law(1, 200).exponent > 1


@pytest.mark.parametrize("measure", ["effective_rank", "stable_rank", "participation_ratio", "dims"])
def test_a_truncated_spectrum_refuses_measures_of_the_whole(measure):
    with pytest.raises(ValueError, match="truncated"):
        getattr(Spectrum([2.0, 1.0], truncated=True), measure)()


@pytest.mark.parametrize("values", [[], [1.0, -1.0], [float("nan")], [[1.0]]])
def test_bad_values_are_refused(values):
    with pytest.raises(ValueError, match="values"):
        Spectrum(values)
