"""The command, run on a tiny model. .ci/run runs it on GPT-2."""

import sys

import pytest
import torch

import tl_jacobian as tj
from tests.support import models
from tl_jacobian import cli

PROMPTS = models.prompts(5, 4, 6)


@pytest.fixture
def command(model, monkeypatch, tmp_path):
    """Runs the command, and returns its exit status, which is its one line of error if it has one."""

    def load(name, **options):
        if name != "tiny":
            raise OSError("no such\nrepository")
        return model

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "load_model", load)
    monkeypatch.setattr(cli, "quiet_host", lambda: None)
    monkeypatch.setattr(cli, "sample_passages", lambda: PROMPTS)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tl-jacobian", *arguments])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code

    return run


def test_the_command_reports_writes_and_overwrites_only_when_asked(command, model, tmp_path, capsys):
    assert command("tiny", "--surgery") == 0
    folder, printed = tmp_path / "tl-jacobian-tiny", capsys.readouterr().out
    assert {path.name for path in folder.iterdir()} == {*cli.STACK_FILES, *cli.SURGERY_FILES}
    stack = tj.layer_jacobians(model, PROMPTS)
    assert torch.equal(tj.load(folder / "stack.safetensors").matrices, stack.matrices)
    ranks = [stack.cumulative().effective_rank(), *(tj.cumulative_jacobian(model, p).effective_rank() for p in PROMPTS)]
    assert " ".join(["0", *(f"{rank:.1f}" for rank in ranks)]) in " ".join(printed.split())
    assert all(words in printed for words in ("product of means", "end-to-end derivative", "eigenvalue orders"))

    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert "--overwrite" in command("tiny", "--position", "0")
    assert "position 9" in command("tiny", "--position", "9", "--overwrite")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert command("tiny", "--position", "0", "--overwrite") == 0
    assert {path.name for path in folder.iterdir()} == set(cli.STACK_FILES)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "cannot load the model 'missing': no such repository"),
        (["tiny", "--prompts", "absent.txt"], "absent.txt"),
        (["tiny", "--prompts", "."], "directory"),
        (["tiny", "--prompts", "empty.txt"], "no prompts"),
        (["tiny", "--out", "empty.txt/results"], "not a writable folder"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(command, tmp_path, arguments, message):
    (tmp_path / "empty.txt").touch()
    line = command(*arguments)
    assert message in line
    assert "\n" not in line
    assert [path.name for path in tmp_path.iterdir()] == ["empty.txt"]
