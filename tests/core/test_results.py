"""What every result promises: it saves, reopens, prints briefly and plots."""

import inspect

import pandas as pd
import pytest
from matplotlib import pyplot

import tl_jacobian as tj
from tests.support.results import every_result, same
from tl_jacobian.core import plotting


@pytest.fixture(scope="module")
def results():
    return every_result()


def test_every_result_reopens_unchanged(results, tmp_path):
    for name, result in results.items():
        result.save(tmp_path / name)
        assert same(tj.load(tmp_path / name), result), name
    assert not same(results["stack"], results["operated"])


def test_every_result_prints_briefly_and_plots_with_labelled_axes(results):
    for name, result in results.items():
        assert len(repr(result)) < 250, name  # An answer and its control, in two or three lines.
        if hasattr(result, "to_frame"):
            assert isinstance(result.to_frame(), pd.DataFrame)
        for method in (
            getattr(result, n) for n in dir(result) if n.startswith("plot") and (name, n) != ("all_logits", "plot_kl")
        ):
            figure = (method(0) if "step" in inspect.signature(method).parameters else method()).figure
            figure.canvas.draw()
            assert figure.axes[0].get_xlabel(), name
            assert figure.axes[0].get_ylabel(), name
            pyplot.close(figure)


def test_users_text_stays_text_in_figures(results):
    labels = [text.get_text() for text in results["comparison"].plot().get_legend().get_texts()]
    assert labels == [r" _a \$1", r"b \$2\$"]
    ax = plotting.axes(None, "$\\broken{$", "a\nbé中")
    ax.figure.canvas.draw()
    assert ax.get_ylabel() == r"a\nbé\u4e2d"
