"""Files that release 0.1 wrote. The fixtures are never regenerated."""

import dataclasses
import json
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch
import torch

import tl_jacobian as tj
from tests.support.results import read_raw, same

pytestmark = pytest.mark.any_host

FILES = {path.stem: path for path in sorted(Path(__file__).with_name("format_1").iterdir())}


def holds(value, stored, tensors):
    """Whether a loaded value has all that the file stored. It may have gained fields and options since."""
    if isinstance(stored, list):
        return len(value) == len(stored) and all(holds(*pair, tensors) for pair in zip(value, stored))
    if not isinstance(stored, dict):
        return repr(value) == repr(stored)
    if "tensor" in stored:
        return same(value, tensors[stored["tensor"]])
    if "complex" in stored:
        return holds(torch.view_as_real(value), stored["complex"], tensors)
    if "table" in stored:
        return value[list(stored["table"])].equals(pd.DataFrame(stored["table"]))
    if "dict" in stored:
        return all(holds(value[key], item, tensors) for key, item in stored["dict"].items())
    fields = stored["fields"].items()
    return value._tag == stored["type"] and all(holds(getattr(value, key), item, tensors) for key, item in fields)


@pytest.mark.parametrize("name", FILES)
def test_a_file_opens_whole_and_saves_again(name, tmp_path):
    result, (description, tensors) = tj.load(FILES[name]), read_raw(FILES[name])
    assert description["version"] == 1
    assert holds(result, description["result"], tensors)
    assert not tensors or not holds(result, description["result"], {key: x + 1 for key, x in tensors.items()})
    assert repr(result)
    if hasattr(result, "to_frame"):
        assert len(result.to_frame())
    result.save(tmp_path / "again")
    assert same(tj.load(tmp_path / "again"), result)


@pytest.mark.parametrize(
    ("name", "measure", "value"),
    [  # Computed by release 0.1.
        ("stack", lambda stack: stack.cumulative().effective_rank(), 6.6271033),
        ("operated", lambda stack: stack.cumulative().effective_rank(), 8.5410895),
        ("own_stack", lambda stack: stack.cumulative().effective_rank(), 1.4078777),
        ("cumulative", lambda product: product.effective_rank(), 6.6271033),
        ("top_k", lambda product: product.spectrum.values[0], 5.8038745),
        ("spectrum", lambda spectrum: spectrum.stable_rank(), 3.0035920),
        ("logits", lambda matrix: matrix.spectrum.values[1], 1.8945127),
        ("all_logits", lambda matrix: matrix.spectrum.values[1], 7.8108456),
        ("world", lambda world: world.log_prob([[1, 2, 3]]), -17.292104),
        ("report", lambda report: report.mean_overlap, 0.70985099),
        ("template", lambda slots: slots.mean_overlap, 0.0023489239),
        ("probe", lambda probe: probe(torch.ones(16))[0], -0.40064877),
        ("toy", lambda toy: toy.build()(torch.tensor([[0, 1]]))[0, 1, 0].detach(), -0.18764994),
    ],
)
def test_a_result_gives_the_numbers_that_it_gave(name, measure, value):
    assert float(measure(tj.load(FILES[name]))) == pytest.approx(value, rel=1e-5)


def test_files_merge_with_each_other():
    stack, logits = (tj.merge([tj.load(FILES[name]), tj.load(FILES[name])]) for name in ("stack", "logits"))
    assert stack.n_prompts == len(logits.histories) == 16
    assert stack.cumulative().effective_rank() == pytest.approx(6.6271033)


def test_a_world_whose_p_was_for_a_zero_keeps_its_meaning_under_todays_name(tmp_path):
    """Release 0.1 called today's even_ones(0.7) even_ones(0.3)."""
    world = tj.worlds.even_ones(0.7)
    path = tmp_path / "world"
    tj.World((dataclasses.replace(world.factors[0], name="even_ones(0.3)"),)).save(path)
    assert tj.load(path).factors[0].name == "even_ones(0.3)"

    def as_format_1(source):
        description, tensors = read_raw(source)
        text = json.dumps(description | {"version": 1}).replace("even_ones(0.5)", "even_ones(0.3)")
        safetensors.torch.save_file(tensors, path, {"tl_jacobian": text})
        return tj.load(path)

    assert same(as_format_1(path), world)
    assert as_format_1(FILES["report"]).names[2] == "even_ones(0.7)"
    assert "even_ones(0.7)" in as_format_1(FILES["history"]).provenance.options["world"]
