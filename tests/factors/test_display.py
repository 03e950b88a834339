"""What the results say and draw."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import tl_jacobian as tj
from tests.support import models
from tl_jacobian import worlds

pytestmark = pytest.mark.any_host

WORLD = worlds.noisy(worlds.independent([worlds.mess3(), worlds.bloch_walk(), worlds.sns()]), 0.3)
SUBJECT = "toy on 3 factors with channel noise 0.3"


def trained(world):
    toy = tj.toy_transformer(world, n_layers=1, d_model=12, n_ctx=3)
    history = tj.train_on_world(toy, world, steps=2, probe_at=[2])
    return history, tj.probe_factors(toy, world, n=32, frozen=1)


@pytest.fixture(scope="module")
def results():
    return trained(WORLD)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_reprs_give_each_measure_beside_its_control(results):
    history, report = results
    last = history.table.iloc[-1]
    assert f"to {last['kl']:.2g} (factored gap {history.factored_gap:.2g}) in 2 Adam steps" in repr(history)
    assert f"R² {last['r2']:.3f} (token alone {last['token_r2']:.3f})" in repr(history)
    assert f"{report.dims} dimensions at 95% (factored {report.factored.dims()}, joint" in repr(report)
    assert f"overlap {report.mean_overlap:.2g} (chance {report.chance_overlap:.2g}, untrained" in repr(report)
    assert all(SUBJECT in repr(result) for result in (history, report, report.spectrum))


def test_one_factor_has_no_overlap_to_state():
    for result in trained(worlds.mess3()):
        assert "overlap" not in repr(result)
        assert "nan" not in repr(result)
    result.plot_overlap().figure.canvas.draw()


@pytest.mark.parametrize("largest", [0.01, 0.6])
def test_the_diagonal_does_not_set_an_overlap_maps_colours(results, largest):
    matrix = torch.tensor([[1, largest, 0.001], [largest, 1, 0.002], [0.001, 0.002, 1]], dtype=torch.float64)
    report = replace(results[1], overlap=matrix)
    ax = report.plot_overlap()
    assert ax.images[0].get_clim() == (0, max(largest, report.chance_overlap))
    assert np.array_equal(ax.images[0].get_array().mask, np.eye(3))
    assert {"0.0010", "0.0020", f"{largest:.3f}"} < {text.get_text() for text in ax.texts}
    assert report.plot_overlap(vmax=0.9, label="$x$").images[0].get_clim() == (0, 0.9)


def test_two_reports_share_an_axis_and_their_worlds_curves(results):
    report = results[1]
    ax = report.plot(report.plot(label="a"), label="b", c="red")
    assert [entry.split(":")[0] for entry in legend(ax)] == ["a", "factored beliefs", "joint beliefs", "b"]
    assert ax.lines[-1].get_color() == "red"
    assert ax.texts[0].get_text() == f"{SUBJECT}, 32 prompts"
    assert SUBJECT in report.plot_beliefs(color="red", lw=1).get_suptitle()


def test_two_histories_share_their_panels(results):
    history = results[0]
    figure = history.plot_probes(label="a")
    assert history.plot_probes(figure.axes, label="b", lw=3) is figure
    assert legend(figure.axes[2]) == ["a", "a, token alone", "b", "b, token alone"]
    assert figure.axes[0].lines[-1].get_linewidth() == 3
    with pytest.raises(ValueError, match="must hold 4 axes"):
        history.plot_probes(figure.axes[:2])


def test_probes_share_an_axis(model):
    prompts, site = models.prompts(*[3] * 20), "blocks.0.hook_resid_post"
    classes, numbers = (tj.fit_probe(model, prompts, y, at=site) for y in (["a", "b"] * 10, models.vector(20, 2)))
    ax = classes.plot(classes.plot(label="$a"), color="red")
    assert [tick.get_text() for tick in ax.get_xticklabels()] == [r"\$a", site]
    assert ax.containers[1][0].get_xydata().tolist() == [[1, classes.accuracy]]
    assert ax.lines[-1].get_ydata()[0] == classes.control
    ax = numbers.plot(numbers.plot(), label="b")
    assert legend(ax) == [site, "b"]
    assert ax.lines[-1].get_ydata().tolist() == numbers.r2_by_target.tolist()
