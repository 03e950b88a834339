"""Reports, notebook views and CSV files. A real browser with no network reads the pages."""

import csv
import dataclasses
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure
from playwright.sync_api import expect

import tl_jacobian as tj
from tests.support import models, words
from tl_jacobian.core.display import Shown, escaped, table_html
from tl_jacobian.reporting.page import NO_FINDING

pytestmark = pytest.mark.any_host

SITE = "blocks.1.hook_resid_post"
AWKWARD = " ".join(words.AWKWARD)
PROMPTS = words.texts(24, 3)


@pytest.fixture(scope="module")
def wordy():
    return words.build()


@pytest.fixture(scope="module")
def shown(wordy):
    """By heading, the results that hold a user's text."""
    stack, futures = tj.layer_jacobians(wordy, PROMPTS), words.WORDS[:4]
    tokens = tj.decode_channel(wordy, stack.cumulative(2).input_subspace(1))
    return {
        "matrix": tj.logit_matrix(wordy, PROMPTS, futures, columns=4),
        "trace": tj.fit_linear_generator(wordy, PROMPTS[0], PROMPTS[1:], futures).trace(wordy, 3),
        "followed": tj.follow(wordy, " ".join(words.WORDS[:8]), models.vector(), at=SITE),
        AWKWARD: dataclasses.replace(tokens, provenance=dataclasses.replace(tokens.provenance, model=AWKWARD)),
    }


@pytest.fixture
def spectrum():
    return tj.Spectrum(torch.tensor([3.0, 2.0, 1.0]))


@pytest.fixture(scope="module")
def browser():
    """The system's Chromium, or else playwright's own."""
    try:
        from playwright.sync_api import sync_playwright

        with sync_playwright() as playwright:
            program = shutil.which("chromium") or shutil.which("google-chrome") or playwright.chromium.executable_path
            if Path(program).exists():
                yield playwright.chromium.launch(executable_path=program)
                return
    except ImportError:
        pass
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("there is no Chromium, or no playwright")


def visit(browser, path):
    """The page, and a list that gathers its errors, dialogs and requests."""
    page, trouble = browser.new_page(offline=True, viewport={"width": 1200, "height": 1000}), []
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(str(error)))
    page.on("request", lambda request: request.url != path.as_uri() and trouble.append(request.url))
    page.goto(path.as_uri())
    return page, trouble


@pytest.fixture(scope="module")
def opened(browser, shown, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    tj.report(shown, path, title=AWKWARD)
    return visit(browser, path)


@pytest.fixture
def page(opened):
    """Whatever a test does to the report, it must cause no error and no request."""
    page, trouble = opened
    yield page
    assert trouble == []


def section(page, heading):
    return page.locator("section").filter(has=page.get_by_role("heading", name=heading, exact=True))


def hover(page, target, across, down):
    """The text that appears with the mouse at these shares of the target's width and height."""
    target.scroll_into_view_if_needed()
    box, label = target.bounding_box(), page.locator(".hovertext")
    page.mouse.move(0, 0)
    label.wait_for(state="detached")
    page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"])
    return label.text_content()


def slide_to_the_end(figure):
    rail, value = figure.locator(".slider-rail-touch-rect"), figure.locator(".slider-group > .slider-label")
    before = value.text_content()
    rail.click(position={"x": rail.bounding_box()["width"] - 2, "y": 5})
    value.filter(has_not_text=re.compile(f"^{before}$")).wait_for()


def test_the_browser_check_notices_errors_and_requests(browser, tmp_path):
    (tmp_path / "bad.html").write_text('<img src="absent.png"><script>undefinedName</script>')
    trouble = " ".join(visit(browser, tmp_path / "bad.html")[1])
    assert "absent.png" in trouble
    assert "undefinedName" in trouble


def test_each_section_has_its_answer_reading_figures_table_and_provenance(page, shown):
    assert page.locator("h2").all_text_contents() == page.locator("nav a").all_text_contents() == list(shown)
    for heading, result in shown.items():
        part = section(page, heading)
        assert part.locator(".answer").text_content() == result._answer()
        assert result._reading in part.locator(".reading").text_content()
        assert part.locator(".js-plotly-plot").count() == hasattr(result, "explore")
        assert part.locator("img").count() == len(list(result._plots()))
        assert part.locator(".table tbody tr").count()
        assert result.provenance.weights in part.locator("details").text_content()
    assert min(page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")) > 500
    assert page.locator("script").evaluate_all("all => all.filter(script => script.text.length > 1e6).length") == 1


def test_users_text_stays_text_in_the_page(page, shown):
    part = section(page, AWKWARD)
    assert page.title() == page.locator("h1").text_content() == AWKWARD
    assert AWKWARD in part.locator(".subject").text_content()
    assert AWKWARD in part.locator("details td").all_text_contents()
    assert shown[AWKWARD].to_frame()["promotes"][0] in part.locator(".table").text_content()
    assert page.locator("b, img:not([src^='data:image/png'])").count() == 0


def test_users_text_stays_text_in_a_notebook(browser, shown, tmp_path):
    table = table_html(pd.DataFrame({AWKWARD: [" the", "the", "\n", AWKWARD]}), None)
    views = "".join(result._repr_html_() for result in shown.values())
    (tmp_path / "cell.html").write_text(f"<meta charset=utf-8><main>{views}</main><aside>{table}</aside>", "utf-8")
    page, trouble = visit(browser, tmp_path / "cell.html")
    assert page.locator("b").all_text_contents() == [type(result).__name__ for result in shown.values()]
    assert page.locator("script, img").count() == 0
    assert page.locator("main > div.mathjax_ignore.tex2jax_ignore").count() == len(shown)
    assert AWKWARD in page.locator("main > div").last.locator("p").text_content()
    assert page.locator("aside :is(th, td)").all_inner_texts() == [AWKWARD, " the", "the", r"\n", AWKWARD]
    assert trouble == []


def test_hovering_over_a_followed_vector_names_each_token(page):
    cells = section(page, "followed").locator(".nsewdrag")
    for position, word in enumerate(words.WORDS[:8], 1):
        assert f"“{word}”, position {position}" in hover(page, cells, (position + 0.5) / 9, 0.1)


def test_a_logit_matrix_names_its_cells_and_its_slider_changes_the_residual(page, shown):
    figure, matrix = section(page, "matrix"), shown["matrix"]
    for future, word in enumerate(words.WORDS[:4]):
        text = hover(page, figure.locator(".nsewdrag[data-subplot=xy]"), (4 * future + 0.5) / 16, 0.5 / len(PROMPTS))
        token = words.WORDS[matrix.token_ids[future, 0] - len(words.SPECIAL)]
        assert re.search(".*".join(map(re.escape, [PROMPTS[0], word, token])), text)

    def residual():
        text = hover(page, figure.locator(".nsewdrag[data-subplot=x3y3]"), 0.5 / 16, 0.5 / len(PROMPTS))
        return float(text.split("residual ")[1].replace("−", "-"))

    left, values, right = torch.linalg.svd(matrix.values.flatten(1))
    assert residual() == pytest.approx(float(matrix.values[0, 0, 0] - left[0, 0] * values[0] * right[0, 0]), rel=0.05)
    assert figure.locator(".annotation-text", has_text="Rank 1 captures").count() == 1
    slide_to_the_end(figure)
    figure.locator(".annotation-text", has_text="captures 100.00%").wait_for()
    assert residual() == 0


def test_a_traces_slider_steps_through_the_distributions(page, shown):
    figure, steps = section(page, "trace"), shown["trace"].candidates.groupby("step")

    def check(step):
        rows = steps.get_group(step)
        # The slider's label changes before the bars are redrawn.
        expect(figure.locator("g.xtick")).to_contain_text([token.strip() for token in rows["token"]], timeout=30_000)
        ticks = figure.locator("g.xtick").all_text_contents()
        assert [tick.strip("“” ") for tick in ticks] == [token.strip() for token in rows["token"]]
        text = hover(page, figure.locator(".barlayer .point").first, 0.5, 0.5)
        assert rows["token"].iloc[0].strip() in text
        assert float(text.rsplit(": ", 1)[1]) == pytest.approx(rows["true"].iloc[0], rel=0.01)

    check(0)
    slide_to_the_end(figure)
    check(2)


def subclasses(kind):
    return [found for child in kind.__subclasses__() for found in [child, *subclasses(child)]]


def test_every_kind_of_result_reports(wordy, shown, tmp_path, monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)  # tests/core/test_results.py renders each figure.
    stack = tj.layer_jacobians(wordy, PROMPTS)
    results = [
        *map(tj.load, sorted(Path(__file__).with_name("core").glob("format_1/*"))),
        shown["followed"],
        shown["matrix"].exponent(2, 6),
        shown["matrix"].spectrum.power_law(),
        each := tj.prompt_jacobians(wordy, PROMPTS[:4]),
        each.ranks(),
        tj.worlds.mess3().sample(2, 3),
        tj.attribute_rank(wordy, PROMPTS[:4]),
        tj.layer_maps(wordy, words.texts(24, 12)),
        tj.residual_communities(wordy, words.texts(24, 12), stack),
    ]
    tj.report(results, tmp_path / "all.html")
    parts = (tmp_path / "all.html").read_text("utf-8").split("<section")[1:]
    for result, part in zip(results, parts, strict=True):
        assert f"<h2>{type(result).__name__}</h2>" in part
        assert escaped(result._answer() if isinstance(result, Shown) else repr(result)) in part
        assert (NO_FINDING in part) == (type(result).__name__ in ("Checkpoint", "SavedToy", "Sample")), type(result)
        assert not hasattr(result, "plot") or "<img" in part or "Plotly.newPlot" in part, type(result)
    exported = {kind for kind in subclasses(Shown) if kind.__name__ in tj.__all__} - {tj.Result}
    assert exported - set(map(type, results)) == set()


def test_a_page_with_nothing_to_explore_has_no_script_and_leaves_pyplot_as_it_was(spectrum, tmp_path):
    mine = [pyplot.figure(), pyplot.figure()]
    pyplot.figure(mine[0])
    with pyplot.ion():
        tj.report(spectrum, tmp_path / "new/page.html")
        assert pyplot.isinteractive()
    assert (pyplot.get_fignums(), pyplot.gcf()) == ([figure.number for figure in mine], mine[0])
    text = (tmp_path / "new/page.html").read_text("utf-8")
    assert (text.count("<img"), text.count("<script")) == (1, 0)


def test_a_failure_keeps_the_earlier_page_and_leaves_no_figure(spectrum, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    (tmp_path / "page.html").write_text("earlier")
    monkeypatch.setattr(Figure, "savefig", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tj.report([spectrum], tmp_path / "page.html")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
    assert not pyplot.get_fignums()


def test_bad_input_is_refused_and_writes_nothing(spectrum, tmp_path):
    for results, name in (([spectrum, 3], "int"), (spectrum.to_frame(), "DataFrame"), ({"a": [spectrum]}, "list")):
        with pytest.raises(TypeError, match=f"got {name}"):
            tj.report(results, tmp_path / "page.html")
    with pytest.raises(ValueError, match="empty"):
        tj.report({}, tmp_path / "page.html")
    with pytest.raises(ValueError, match=r"must be an \.html file"):
        tj.report(spectrum, tmp_path / "stack.safetensors")
    with pytest.raises(TypeError, match="got Subspace"):
        tj.write_csv(tj.Subspace(torch.eye(2)), tmp_path / "table.csv")
    assert not list(tmp_path.iterdir())


def test_a_long_table_keeps_its_ends_and_says_what_it_leaves_out():
    table = pd.DataFrame({"x": [12345.6, np.nan, *[0.0] * 96, 1e-7, 1 / 3]}).rename_axis("layer")
    cells = re.findall(r">([^<]*)</t[hd]>", table_html(table, 4))
    assert cells == ["layer", "x", "0", "12346", "1", "", "… 96 more rows …", "98", "1e-07", "99", "0.3333"]


def read_back(path):
    """Python's reader makes a number of each cell that has no quotes."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, quoting=csv.QUOTE_NONNUMERIC))


def test_in_a_csv_text_stays_text_and_numbers_stay_numbers(tmp_path):
    risky, safe = ["=1+1", "+", "-1", "@a", " =A1", "\t=A1", "\r-", "'="], ["'s", "a=b", 'a,"b"\n', "a;=b", "12", "é中"]
    table = pd.DataFrame({"=token": risky + safe, "kind": pd.Categorical(["-a"] * 14), "x": -1 / 3, "n": -2})
    table["x32"], table["mixed"] = np.float32(-0.5), [-1, "-1", None, np.nan, *[0] * 10]
    tj.write_csv(table, tmp_path / "table.csv")
    header, *rows = read_back(tmp_path / "table.csv")
    assert header == ["'=token", "kind", "x", "n", "x32", "mixed"]
    assert [row[0] for row in rows] == [f"'{token}" for token in risky] + safe
    assert {tuple(row[1:5]) for row in rows} == {("'-a", -1 / 3, -2, -0.5)}
    assert [row[5] for row in rows[:4]] == [-1, "'-1", "", ""]
    assert (tmp_path / "table.csv").read_bytes().startswith("\ufeff".encode())
    restored = pd.read_csv(tmp_path / "table.csv")["'=token"].str.replace(r"^'(?='*\s*[=+\-@])", "", regex=True)
    assert restored.tolist() == risky + safe


def test_a_csv_takes_a_result_or_a_series_with_its_index(spectrum, tmp_path):
    path = tmp_path / "table.csv"
    tj.write_csv(spectrum, path)
    assert path.read_bytes().startswith(b'"rank"')
    pd.testing.assert_frame_equal(pd.read_csv(path), spectrum.to_frame())
    tj.write_csv(pd.Series([-1.5], pd.Index([3], name="layer"), name="rank"), path)
    assert read_back(path) == [["layer", "rank"], [3, -1.5]]
    tj.write_csv(pd.DataFrame({"x": [1]}, ["=a"]), path)
    assert read_back(path) == [["", "x"], ["'=a", 1]]
