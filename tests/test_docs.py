"""The manual's examples run, and its tables say what the code does."""

import re
from pathlib import Path

import pytest

import tl_jacobian as tj
from tests.support import models

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = {name: re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.S) for name, path in PAGES.items()}


@pytest.mark.pretrained
@pytest.mark.usefixtures("shared_models")
@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_the_examples_run(page, tmp_path, monkeypatch):
    if not models.BRIDGE and page != "README.md":
        pytest.skip("the other pages run on the bridge")
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in EXAMPLES[page]:
        exec(compile(block, page, "exec"), names)
    assert names["tj"] is tj


def test_the_table_of_models_gives_the_route_that_each_family_takes(family):
    rows = [line.split("|") for line in PAGES["models.md"].read_text("utf-8").splitlines() if f"`{family}`" in line]
    stated = rows[0][3 if models.BRIDGE else 4 if models.HAS_LENS else 5].strip()
    found = "none"
    if models.available(family):
        found = tj.layer_jacobians(models.build(family), [1, 2, 3]).provenance.route.replace("_", " ")
    assert stated == found


def test_the_api_page_lists_every_public_name():
    text = PAGES["api.md"].read_text("utf-8")
    assert [name for name in tj.__all__ + tj.worlds.__all__ if not re.search(rf"`(worlds\.)?{name}\b", text)] == []


def test_links_between_pages_resolve():
    links = [(path, link) for path in PAGES.values() for link in re.findall(r"\]\(([\w./-]+)", path.read_text("utf-8"))]
    assert [link for path, link in links if link != "https" and not (path.parent / link).exists()] == []
