"""What logit results say and draw, with no model at hand."""

import dataclasses
import html
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import tl_jacobian as tj
from tests.support import models
from tests.support.logits import plain_logits, shared_model
from tests.support.models import vector
from tests.support.reference import error

pytestmark = pytest.mark.any_host

AWKWARD = "</script><b>$x$ %{z}"
FORMAT_1 = Path(__file__).parents[1] / "core" / "format_1"


def matrix_of(entries):
    n, n_futures, width = entries.shape
    ids = torch.arange(n_futures * width).view(n_futures, width)
    histories, futures = (tuple((index,) for index in range(size)) for size in (n, n_futures))
    return tj.LogitMatrix(entries, ids, histories, futures, tj.Provenance("m", n_prompts=n))


def slider(figure):
    return {int(step.label): step.args for step in figure.layout.sliders[0].steps}


def truncated(rows, rank):
    left, values, right = torch.linalg.svd(rows.flatten(1), full_matrices=False)
    return ((left[:, :rank] * values[:rank]) @ right[:rank]).view_as(rows)


def test_the_slider_shows_the_whole_matrixs_residual_and_energy_in_the_chosen_window():
    entries = vector(9, 4, 5) + 3 * vector(4, 5, seed=1)
    figure = matrix_of(entries).explore(histories=[7, -8], futures=[3, 0], columns=2)

    def window(x):
        return x[[7, 1]][:, [3, 0], :2].flatten(1).numpy()

    assert np.array(figure.data[0].customdata) == pytest.approx(window(entries), abs=0.01)
    assert np.array(figure.data[0].z) == pytest.approx(window(entries - entries.mean(0)), abs=0.01)
    assert figure.data[0].y == ("history 7: [7]", "history 1: [1]")
    assert figure.data[0].x[1] == "future 3: [3]<br>column 1, token 16"
    assert "2 of 9 histories and 2 of 4 futures, with 2 of 5 tokens" in figure.layout.annotations[4].text
    assert {1, 2, 3, 9} <= slider(figure).keys()
    for rank, (data, layout, traces) in slider(figure).items():
        residual = entries - truncated(entries, rank)
        kept = [1 - float(residual.square().sum() / x.square().sum()) for x in (entries, entries - entries.mean(0))]
        assert np.array(data["z"][0]) == pytest.approx(window(residual), abs=0.01)
        assert re.findall(r"[\d.]+%", layout["annotations[3].text"]) == [f"{kept[0]:.2%}", f"{kept[1]:.1%}"]
        assert "residual" in figure.data[traces[0]].hovertemplate
    assert figure.layout.annotations[3].text == slider(figure)[1][1]["annotations[3].text"]


@pytest.mark.parametrize(("name", "axes"), [("gpt2", (2,)), ("gemma2", (1, 2))])
def test_without_single_logits_a_cell_is_their_root_mean_square(name, axes):
    model, histories, futures = shared_model(name), models.prompts(3, 3, 3), [[], [1]]
    whole = plain_logits(model, histories, futures)
    figure = tj.logit_matrix(model, histories, futures, columns="all").explore()
    expected = (whole - truncated(whole, 1)).square().mean(axes).sqrt().view(3, -1)
    assert np.array(figure.data[1].z) == pytest.approx(expected.numpy(), abs=0.005)
    assert "a cell covers them all" in figure.layout.annotations[4].text


def test_a_large_matrix_makes_a_small_page_and_prints_without_solving(monkeypatch):
    matrix = matrix_of(vector(120, 100, 30).float())
    monkeypatch.setattr("tl_jacobian.logits.matrix.QUICK_FLOPS", 1e6)
    assert "centred().spectrum" in repr(matrix)
    assert "rank</th>" not in matrix._repr_html_()
    assert "_svd" not in vars(matrix)
    assert len(matrix.explore().to_json()) < 1_000_000
    with pytest.raises(ValueError, match="too many for a page"):
        matrix.explore(histories=120, futures=100, columns=30)
    matrix._prepare()
    assert f"effective rank {matrix.centred().spectrum.effective_rank():.1f} of a possible 119" in repr(matrix)


@pytest.mark.parametrize(
    "options", [{"histories": 0}, {"futures": [2]}, {"columns": []}, {"ranks": [4]}, {"ranks": []}]
)
def test_a_bad_window_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))[:4]):
        matrix_of(vector(3, 2, 2)).explore(**options)


@pytest.mark.parametrize(
    ("entries", "answer"),
    [
        (vector(1, 2, 3), "one history"),
        (torch.zeros(3, 1, 1), "same row"),
        (vector(1, 2, 3).expand(4, 2, 3), "same row"),
    ],
)
def test_a_matrix_with_nothing_to_rank_says_so_and_still_draws(entries, answer):
    matrix = matrix_of(entries)
    assert answer in repr(matrix)
    assert np.isfinite(matrix.explore().data[1].z).all()
    assert np.isfinite(matrix.plot().images[0].get_clim()).all()


def test_the_map_shows_what_varies_with_the_history():
    varying = vector(6, 2, 3) - vector(6, 2, 3).mean(0)
    matrix = matrix_of(varying + 100 * vector(2, 3, seed=1))
    assert error(matrix.plot().images[0].get_array().data, varying.flatten(1)) < 1e-9
    assert error(matrix.plot(mean_row=True).images[0].get_array().data, matrix.values.flatten(1)) == 0


@pytest.mark.pretrained
def test_texts_survive_saving_and_merging_and_stay_text(tmp_path):
    model, futures = models.narrow_gpt2(), [AWKWARD, " and"]
    parts = [tj.logit_matrix(model, [text], futures, columns=2) for text in (AWKWARD, "é\n中")]
    tj.merge(parts).save(tmp_path / "a")
    matrix = tj.load(tmp_path / "a")
    assert (matrix.history_texts, matrix.future_texts) == ((AWKWARD, "é\n中"), tuple(futures))
    assert matrix.token_texts == {token: model.tokenizer.decode(token) for token in matrix.token_ids.flatten().tolist()}
    assert tj.merge([parts[0], dataclasses.replace(parts[1], history_texts=())]).history_texts == ()
    trace = tj.fit_linear_generator(model, AWKWARD, ["a", "b"], [" and"]).trace(model, 1)
    cells, caption = matrix.explore().data[0], trace.explore().layout.annotations[0].text
    for text in (cells.y[0], cells.x[0].split("<br>")[0], caption.split("<b>")[0]):
        assert AWKWARD in html.unescape(text)
        assert not re.search(r"[<$]|%{", text)


@pytest.fixture(scope="module")
def trace():
    toy = tj.LowRankToy(epsilon=0.5)
    return tj.fit_linear_generator(toy, [1, 2], [[3], [4, 5], [6]], [[7], [8]]).trace(toy, 3)


def test_each_step_of_a_trace_shows_its_own_distributions(trace):
    figure = trace.explore()
    assert [bars.name for bars in figure.data] == ["truth", "extended fit", "one-step fit"]
    assert list(slider(figure)) == [0, 1, 2]
    for step, (data, layout) in slider(figure).items():
        tokens = [int(name.strip("“”")) for name in layout["xaxis.ticktext"]]
        truth = tj.LowRankToy(epsilon=0.5)(torch.tensor([[1, 2, *trace.tokens[:step]]]))[0, -1].softmax(-1)
        assert data["y"][0] == pytest.approx(truth[tokens].tolist())
        assert data["y"][2] == trace.candidates.query(f"step == {step}")["one_step"].tolist()
        assert f"drew <b>“{trace.tokens[step]}”</b>" in layout["annotations[0].text"]


def test_two_results_share_an_axis_under_their_own_labels_and_styles(trace):
    first, second = matrix_of(vector(4, 2, 3)), matrix_of(vector(5, 2, 3))
    for mine, theirs in [(first.plot_kl, second.plot_kl), (first.plot_persistence, second.plot_persistence)]:
        ax = theirs(mine(label="a"), label="b", lw=4)
        assert {line.get_label()[:2] for line in ax.lines if line.get_linewidth() == 4} == {"b:"}
        assert [line.split(" x ")[0] for line in ax.texts[0].get_text().splitlines()] == [
            "m, 4 histories",
            "m, 5 histories",
        ]
    assert {line.get_color() for line in trace.plot(c="red").lines} == {"red"}
    assert trace.plot_step(1, alpha=0.5).patches[0].get_alpha() == 0.5


@pytest.mark.parametrize("name", ["logits", "all_logits", "trace"])
def test_files_from_the_first_release_can_be_explored_and_a_report_draws_nothing_twice(name):
    result = tj.load(FORMAT_1 / f"{name}.safetensors")
    first, second, *_ = slider(result.explore()).values()
    assert first[0] != second[0]
    stills = list(result._plots())
    assert stills
    assert not any(ax.images or ax.patches for ax in stills)
