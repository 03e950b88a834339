"""The file format, and saves that go wrong."""

import dataclasses
import json
import resource
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import tl_jacobian as tj
from tests.support.results import read_raw, same
from tl_jacobian.core import files, storage

pytestmark = pytest.mark.any_host


@pytest.fixture
def define(monkeypatch):
    """Defines a saved class, as some release might have it, for this test alone."""
    monkeypatch.setattr(storage.Savable, "types", dict(storage.Savable.types))

    def make(name="Box", fields=("value",), namespace=None, **keywords):
        body = {"__annotations__": dict.fromkeys(fields, Any), "__module__": __name__, **(namespace or {})}
        return dataclasses.dataclass(frozen=True, eq=False)(type(name, (storage.Savable,), body, **keywords))

    return make


def reopened(result, folder):
    result.save(folder / "a")
    return tj.load(folder / "a")


def test_awkward_values_reopen_unchanged(define, tmp_path):
    shared = torch.arange(6.0)
    table = pd.DataFrame({"a": np.float32([0.1, np.nan]), "b": [True, False], "c": ["NA", "007"], "d": [1, 2]})
    box = define()(
        {
            "tensors": (shared, shared[2:], shared[::6], torch.tensor(2), torch.ones(0, 3), shared.bfloat16()),
            "a.b": torch.ones(1),
            "a": {"b": torch.zeros(1)},
            "keys": {1: "one", (2, 3): shared > 2},
            "lists": ((), ((), ()), ((1,), (), (2, 3)), (True, False), (1, 2.0), (2**64,), (0, -1)),
            "tables": (table, table[["a", "d"]][:0]),
        }
    )
    assert same(reopened(box, tmp_path), box)


def test_numpy_values_are_saved_as_plain_ones(define, tmp_path):
    box = define()({"ridge": np.float32(0.5), "seed": np.int64(3), "flag": np.bool_(True), "ranks": np.array([1, 2])})
    assert same(reopened(box, tmp_path).value, {"ridge": 0.5, "seed": 3, "flag": True, "ranks": (1, 2)})
    with pytest.raises(TypeError, match="a set cannot be saved"):
        type(box)({1}).save(tmp_path / "b")


def test_the_header_does_not_grow_with_token_lists_or_tables(define, tmp_path):
    histories = tuple(tuple(range(n % 50)) for n in range(2000))
    box = define()((histories, tuple(range(9999)), pd.DataFrame({"kl": np.linspace(0, 1, 9999)})))
    assert same(reopened(box, tmp_path), box)
    assert int.from_bytes((tmp_path / "a").read_bytes()[:8], "little") < 1000


def test_a_flipped_bit_anywhere_in_a_file_is_refused(tmp_path):
    path = tmp_path / "a"
    tj.Spectrum([3.0, 2.0, 1.0]).save(path)
    whole = path.read_bytes()
    for index in range(len(whole)):
        path.write_bytes(whole[:index] + bytes([whole[index] ^ 1]) + whole[index + 1 :])
        with pytest.raises(ValueError, match=r"damaged|did not write it|format version 3"):
            tj.load(path)


def test_a_class_can_be_renamed_under_its_tag(define, tmp_path):
    define("Old")(1).save(tmp_path / "a")
    renamed = define("New", tag="Old")
    assert type(tj.load(tmp_path / "a")) is renamed
    assert reopened(renamed(2), tmp_path).value == 2
    assert read_raw(tmp_path / "a")[0]["result"]["type"] == "Old"
    with pytest.raises(TypeError, match="belongs to a class in tl_jacobian"):
        define("Spectrum")


def test_a_migration_renames_a_field(define, tmp_path, monkeypatch):
    define(fields=["old"])(7).save(tmp_path / "a")
    monkeypatch.setattr(storage, "FORMAT_VERSION", storage.FORMAT_VERSION + 1)
    later = define(
        fields=["new"], namespace={"_migrate": classmethod(lambda _, fields, version: {"new": fields["old"]})}
    )
    assert tj.load(tmp_path / "a").new == 7
    assert reopened(later(8), tmp_path).new == 8


def test_an_added_option_is_filled_in_so_that_old_results_still_match(define, tmp_path):
    before = tj.Provenance("model", options={"position": 2})
    today = before.with_options(frozen=False)
    define(fields=["provenance"])(before).save(tmp_path / "old")
    assert tj.load(tmp_path / "old").provenance.difference(today)
    later = define(fields=["provenance"], added_options={"frozen": False, "position": -1})
    assert tj.load(tmp_path / "old").provenance.difference(today) is None
    assert reopened(later(before), tmp_path).provenance == before


def test_a_type_or_field_from_a_newer_release_asks_for_an_upgrade(define, tmp_path):
    define(fields=["value", "extra"])(1, 2).save(tmp_path / "a")
    define()
    with pytest.raises(ValueError, match=r"field 'extra'.*Upgrade"):
        tj.load(tmp_path / "a")
    del storage.Savable.types["Box"]
    with pytest.raises(ValueError, match=r"type 'Box'.*Upgrade"):
        tj.load(tmp_path / "a")


def test_a_full_disk_is_an_os_error_and_loses_nothing(tmp_path):
    tj.Spectrum([1.0]).save(tmp_path / "a")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"^cannot write .*too large.*\Z"):
            tj.Spectrum(torch.ones(9999)).save(tmp_path / "a")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert tj.load(tmp_path / "a").values.tolist() == [1.0]
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


STALLED_SAVE = """
import pathlib, runpy, sys
with runpy.run_path(sys.argv[1])["replacing"](pathlib.Path(sys.argv[2])) as draft:
    draft.write_text("half")
    print(flush=True)
    input()
"""


def test_a_save_removes_a_killed_saves_draft_but_not_a_running_ones(tmp_path):
    path = tmp_path / "a[1]"
    arguments = [sys.executable, "-c", STALLED_SAVE, files.__file__, path]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        tj.Spectrum([1.0]).save(path)
        assert [draft.read_text() for draft in tmp_path.glob(".*/file")] == ["half"]
        other.kill()
    tj.Spectrum([1.0]).save(path)
    assert list(tmp_path.iterdir()) == [path]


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
    safetensors.torch.save_file(
        {"x": torch.ones(1)}, path, {"tl_jacobian": json.dumps({"version": storage.FORMAT_VERSION + 1})}
    )
    with pytest.raises(ValueError, match="Upgrade"):
        tj.load(path)
