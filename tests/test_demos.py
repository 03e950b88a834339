"""Every demo runs to its end, and writes the figures that it announces."""

import re
import runpy
import sys
from pathlib import Path

import pytest

DEMOS = Path(__file__).parents[1] / "demos"

pytestmark = [pytest.mark.any_host, pytest.mark.pretrained, pytest.mark.usefixtures("shared_models")]


@pytest.mark.parametrize("name", sorted(path.name for path in DEMOS.glob("*.py") if path.name != "common.py"))
def test_the_quick_run_writes_its_figures(name, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--quick", "--out", str(tmp_path)])
    monkeypatch.syspath_prepend(DEMOS)
    runpy.run_path(str(DEMOS / name), run_name="__main__")
    announced = {Path(found) for found in re.findall(r"^\[(.*\.png)\]$", capsys.readouterr().out, re.M)}
    assert announced
    assert announced == set(tmp_path.glob("*.png"))
