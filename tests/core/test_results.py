"""What every result promises: it saves, reopens, prints briefly and plots."""

import inspect
import json
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch
import torch
from matplotlib import pyplot

import tl_jacobian as tj
from tests.support.results import every_result, same
from tl_jacobian.core import plotting, storage

VERSION_1 = Path(__file__).with_name("format_1")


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
        assert len(repr(result)) < 160, name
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


def test_files_of_format_1_still_open():
    kinds = set()
    for path in VERSION_1.iterdir():
        result = tj.load(path)
        kinds.add(type(result).__name__)
        assert repr(result)
        if hasattr(result, "to_frame"):
            assert len(result.to_frame())
    parts = {"Factor", "Provenance", "Table"}
    assert kinds == set(storage.Savable.types) - parts
    assert tj.load_toy(VERSION_1 / "toy.safetensors")(torch.tensor([[0, 1]])).isfinite().all()


def test_users_text_stays_text_in_figures(results):
    labels = [text.get_text() for text in results["comparison"].plot().get_legend().get_texts()]
    assert labels == [r" _a \$1", r"b \$2\$"]
    ax = plotting.axes(None, "$\\broken{$", "a\nbé中")
    ax.figure.canvas.draw()
    assert ax.get_ylabel() == r"a\nbé\u4e2d"


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_a_failed_save_leaves_the_earlier_file_whole(tmp_path, monkeypatch, failure):
    def half_written(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise failure

    tj.Spectrum([1.0]).save(tmp_path / "a")
    monkeypatch.setattr(storage, "save_file", half_written)
    with pytest.raises(failure):
        tj.Spectrum([2.0]).save(tmp_path / "a")
    assert tj.load(tmp_path / "a").values.tolist() == [1.0]
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_saved_file_has_the_permissions_of_any_other(tmp_path):
    tj.Spectrum([1.0]).save(tmp_path / "a")
    (tmp_path / "b").touch()
    assert (tmp_path / "a").stat().st_mode == (tmp_path / "b").stat().st_mode


def test_truncated_foreign_and_newer_files_are_refused(tmp_path):
    path = tmp_path / "a"
    tj.Spectrum(torch.ones(100)).save(path)
    for content in (path.read_bytes()[:-8], b"", b"just text"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated, damaged or not"):
            tj.load(path)
    safetensors.torch.save_file({"x": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="did not write it"):
        tj.load(path)
    safetensors.torch.save_file({"x": torch.ones(1)}, path, {"tl_jacobian": json.dumps({"version": 2})})
    with pytest.raises(ValueError, match="Upgrade"):
        tj.load(path)
