"""The command, run on a tiny model. .ci/run runs it on GPT-2."""

import logging
import sys
import warnings

import pytest
import torch

import tl_jacobian as tj
from tests.support import models, reference
from tl_jacobian import cli
from tl_jacobian.host.loading import quiet_host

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
    assert all(words in printed for words in ("product of means", "end-to-end derivative", "three legs"))

    assert "no error bars" in printed
    assert tj.load(folder / "surgery.safetensors").verdicts["untrained"] != "not run"

    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert "--overwrite" in command("tiny", "--position", "0")
    assert "position 9" in command("tiny", "--position", "9", "--overwrite")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert command("tiny", "--position", "0", "--overwrite") == 0
    assert {path.name for path in folder.iterdir()} == set(cli.STACK_FILES)
    assert command("tiny", "--groups", "3", "--overwrite") == 0
    errors = tj.layer_jacobians(model, PROMPTS, groups=3).rank_errors()
    assert f"0 {ranks[0]:.1f} {errors[0]:.1f}" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "cannot load the model 'missing': no such repository"),
        (["tiny", "--prompts", "absent.txt"], "absent.txt"),
        (["tiny", "--prompts", "."], "directory"),
        (["tiny", "--prompts", "empty.txt"], "no prompts"),
        (["tiny", "--field", "text"], "--prompts"),
        (["missing", "--out", "new/results"], "cannot load"),
        (["tiny", "--out", "empty.txt/results"], "not a writable folder"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(command, tmp_path, arguments, message):
    (tmp_path / "empty.txt").touch()
    line = command(*arguments)
    assert message in line
    assert "\n" not in line
    assert [path.name for path in tmp_path.iterdir()] == ["empty.txt"]


def test_the_field_and_revision_reach_the_run(command, model, monkeypatch, tmp_path):
    seen = {}

    def stop(host, texts, **options):
        seen.update(texts=texts, folders=[path.name for path in tmp_path.glob("tl-*")])
        raise ValueError("far enough")

    monkeypatch.setattr(cli, "load_model", lambda name, **options: seen.update(options) or model)
    monkeypatch.setattr(cli, "read_prompts", stop)
    (tmp_path / "a.csv").write_text("id,text\n1,The cat \n")
    assert "'id', 'text'. Choose one with --field." in command("tiny", "--prompts", "a.csv")
    assert "far enough" in command("tiny", "--prompts", "a.csv", "--field", "text", "--revision", "step8")
    assert (seen["texts"], seen["revision"], seen["folders"]) == (["The cat "], "step8", ["tl-jacobian-tiny-step8"])


def test_a_second_command_is_kept_out_of_a_folder_in_use(command, monkeypatch):
    second = []

    def load(name, **options):
        if name == "first":
            second.append(command("second", "--out", "results", "--overwrite"))
        raise OSError("far enough")

    monkeypatch.setattr(cli, "load_model", load)
    command("first", "--out", "results")
    assert "another command is writing to results" in second[0]
    assert "far enough" in command("third", "--out", "results")


def test_our_warnings_reach_the_user_on_one_line_and_the_libraries_do_not(capsys, monkeypatch):
    monkeypatch.setattr(logging, "disable", lambda level: None)
    with warnings.catch_warnings():
        quiet_host()
        for module in ("tl_jacobian.jacobian.routes", "tl_jacobian.jacobian.routes", "transformer_lens"):
            exec("warn(f'from\\n {__name__}', stacklevel=2)", {"__name__": module, "warn": warnings.warn})
    assert capsys.readouterr().err == "tl-jacobian: warning: from tl_jacobian.jacobian.routes\n"


@pytest.mark.skipif(not models.BRIDGE, reason="only the bridge has these families")
@pytest.mark.parametrize("family", ["opt", "gptj", "qwen3_5_text"])
def test_the_command_runs_on_a_saved_model_of_another_family(family, command, monkeypatch, tmp_path):
    from tests.support import census, tokenizers

    census.hugging_face(family).save_pretrained(tmp_path / "saved")
    tokenizers.sentencepiece().save_pretrained(tmp_path / "saved")
    prompts = [[token % census.VOCAB for token in prompt] for prompt in PROMPTS]
    monkeypatch.setattr(cli, "load_model", tj.load_model)
    monkeypatch.setattr(cli, "sample_passages", lambda: prompts)
    monkeypatch.setattr(cli, "_write_figures", lambda *_: None)
    assert command("saved") == 0
    found = tj.load(tmp_path / "tl-jacobian-saved/stack.safetensors").matrices
    assert reference.error(found, reference.means(census.build(family), prompts)[0]) < 1e-4
