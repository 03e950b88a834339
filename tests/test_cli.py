"""The commands, run on tiny models. .ci/run also runs the installed one on GPT-2."""

import functools
import logging
import sys
import warnings

import pandas as pd
import pytest
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure

import tl_jacobian as tj
from tests.support import models, reference, words
from tl_jacobian import cli
from tl_jacobian.cli import factors, jacobians, logits, options
from tl_jacobian.cli import models as loading
from tl_jacobian.host.loading import quiet_host

PROMPTS = models.prompts(5, 4, 6)
SMALL_MATRIX = ("--prompts", "words.txt", "--max-tokens", "4", "--histories", "24", "--futures", "8", "--columns", "9")


@pytest.fixture
def command(model, monkeypatch, tmp_path, capsys):
    """Runs a command, and returns its output with single spaces; or its one line of error, if it must have `status`."""

    def load(name, **_):
        if name != "tiny":
            raise OSError("no such\nrepository")
        return model

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading, "load_model", load)
    monkeypatch.setattr(loading, "quiet_host", lambda: None)
    monkeypatch.setattr(factors, "quiet_host", lambda: None)
    monkeypatch.setattr(options, "sample_passages", lambda: PROMPTS)
    # Rendering would be most of the time. tests/test_report.py sees real pictures.
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["tl-jacobian", *arguments])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        printed, errors = capsys.readouterr()
        assert stopped.value.code == status, errors
        printed.encode("cp1252")  # What Windows uses for output that goes to a file. It has no Greek.
        if not status:
            return " ".join(printed.split())
        (line,) = errors.splitlines()
        assert line.startswith("tl-jacobian: ")
        return line

    return run


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(jacobians, "_write_figures", lambda *_: [])


@pytest.fixture
def wordy(command, monkeypatch, tmp_path):
    """Makes every name load a model that reads text, and puts such text in words.txt."""
    model = words.build()
    monkeypatch.setattr(loading, "load_model", lambda *_, **__: model)
    (tmp_path / "words.txt").write_text("\n".join(words.texts(40, 12)))
    return model


def names(folder):
    return {path.name for path in folder.iterdir()}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_model_alone_gets_its_ranks_beside_their_controls(command, model, monkeypatch, tmp_path):
    seen, surgery = {}, functools.partial(tj.schur_surgery, doses=[0, 1], orders=["descending"])
    monkeypatch.setattr(
        jacobians, "schur_surgery", lambda stack, **given: seen.update(given) or surgery(stack, **given)
    )
    printed, folder = command("tiny", "--surgery", "--memory", "2"), tmp_path / "tl-jacobian-tiny"
    assert names(folder) == {*jacobians.FILES, "report.html"}
    stack, twin = (tj.layer_jacobians(subject, PROMPTS) for subject in (model, tj.untrained_twin(model)))
    assert torch.equal(tj.load(folder / "stack.safetensors").matrices, stack.matrices)
    products = [stack.cumulative(), twin.cumulative(), *(tj.cumulative_jacobian(model, p) for p in PROMPTS)]
    ranks = [f"{product.effective_rank():.1f}" for product in products]
    assert " ".join(["0", *ranks]) in printed
    assert all(said in printed for said in ("end-to-end derivative", "three legs", "no error bars"))
    answer, page = f"rank {ranks[0]} of 16, against {ranks[1]} in an untrained twin", folder / "report.html"
    assert answer in printed
    assert answer in page.read_text("utf-8")
    assert page.read_text("utf-8").count("<img") == len([name for name in names(folder) if name.endswith(".png")])
    pd.testing.assert_frame_equal(pd.read_csv(folder / "profile.csv"), stack.profile())
    assert tj.load(folder / "surgery.safetensors").verdicts["untrained"] != "not run"
    assert seen["memory"] == 2
    assert not pyplot.get_fignums()


@pytest.mark.any_host
def test_groups_give_errors_and_the_figure_names_their_band(command, model, monkeypatch):
    legends = []

    def draw(stack, table, *_):
        legends.extend(text.get_text() for text in jacobians._rank_figure(stack, table).get_legend().get_texts())
        return []

    monkeypatch.setattr(jacobians, "_write_figures", draw)
    printed = command("--groups", "3", "tiny", "--singles", "1")
    stack = tj.layer_jacobians(model, PROMPTS, groups=3)
    assert f"0 {stack.cumulative_ranks()[0]:.1f} {stack.rank_errors()[0]:.1f}" in printed
    assert {"product of means", "untrained", "prompt 0 alone"} < set(legends)
    assert sum("standard error" in legend for legend in legends) == 1


@pytest.mark.any_host
def test_earlier_work_is_replaced_only_on_request_and_by_finished_work(command, no_figures, tmp_path):
    folder, quick = tmp_path / "tl-jacobian-tiny", ("--singles", "0", "--no-untrained")
    folder.mkdir()
    for name in (*jacobians.FILES, *logits.FILES, *factors.FILES, "report.html", "notes.txt"):
        (folder / name).write_text("earlier")
    before = contents(folder)
    assert len(before) == len(jacobians.FILES + logits.FILES + factors.FILES) + 2  # No two commands share a name.
    assert "--overwrite" in command("tiny", status=1)
    assert "--overwrite" in command("factors", "--out", str(folder), status=1)
    assert "position 9" in command("tiny", "--position", "9", "--overwrite", status=1)
    assert contents(folder) == before
    assert "control was not run" in command("jacobians", "tiny", "--position", "0", "--overwrite", *quick)
    assert names(folder) == before.keys() - set(jacobians.FILES) | {"stack.safetensors"}
    assert {name for name, held in contents(folder).items() if held != b"earlier"} == {
        "stack.safetensors",
        "report.html",
    }


@pytest.mark.any_host
def test_a_model_with_no_room_for_a_twin_still_gets_its_answer(command, no_figures, monkeypatch):
    def refuse(*_, **__):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(loading, "untrained_twin", refuse)
    with pytest.warns(UserWarning, match="without the untrained control: no room"):
        assert "control was not run" in command("tiny", "--singles", "0")


def test_logits_gives_the_exponent_beside_its_controls(command, wordy, tmp_path):
    printed = command("logits", "tiny", *SMALL_MATRIX, "--checkpoint", "run")
    folder = tmp_path / "tl-jacobian-logits-tiny"
    assert names(folder) == {*logits.FILES, "report.html"}
    assert len(list(tmp_path.glob("run.*"))) == 4
    saved = tj.load(folder / "logits.safetensors")
    assert len(set(saved.histories)) == 24
    assert {len(history) for history in saved.histories} == {4}
    exponents = [
        tj.logit_matrix(subject, saved.histories, saved.futures, columns=columns).exponent()
        for subject in (wordy, tj.untrained_twin(wordy))
        for columns in (9, "all")
    ]
    found = [f"{exponent.value:.3f} ± {exponent.error:.3f}" for exponent in exponents]
    for said in (printed, (folder / "report.html").read_text("utf-8")):
        assert f"9 likeliest tokens, the exponent is {found[0]}, against {found[2]} in an untrained twin" in said
        assert f"whole vocabulary, the exponent is {found[1]}, against {found[3]} in an untrained twin" in said
    table = pd.read_csv(folder / "exponents.csv")
    assert table["exponent"].tolist() == pytest.approx([exponent.value for exponent in exponents])


@pytest.mark.any_host
def test_logits_leaves_out_the_whole_vocabulary_of_a_softcapped_model(command, wordy, monkeypatch):
    monkeypatch.setattr(loading, "load_model", lambda *_, **__: words.build("gemma2"))
    monkeypatch.setattr("tl_jacobian.cli.folder.report", lambda *_, **__: None)
    assert "whole vocabulary was not tried" in command("logits", "tiny", *SMALL_MATRIX, "--no-untrained")


@pytest.mark.any_host
def test_logits_says_when_the_text_is_too_little(command, wordy, tmp_path):
    (tmp_path / "words.txt").write_text(words.texts(1, 12)[0])
    assert "Pass more text" in command("logits", "tiny", *SMALL_MATRIX, status=1)
    assert names(tmp_path) == {"words.txt"}


@pytest.mark.any_host
@pytest.mark.parametrize(
    ("values", "claims"),
    [
        ((0.7, 0.6, 0.4, 0.4), ["It is above ½ on both", "higher than the twin's on both"]),
        ((0.3, 0.3, 0.6, 0.6), ["It is below ½ on both", "lower than the twin's on both"]),
        ((0.7, 0.51, 0.4, 0.5), ["does not settle which side", "does not settle whether"]),
        ((0.7, 0.3, 0.5, 0.5), ["does not settle which side", "does not settle whether"]),
        ((0.7, 0.7, None, None), ["It is above ½ on both", "control was not run"]),
        ((0.7, None, 0.4, None), ["vocabulary was not tried", "above ½ on these columns", "twin's on these columns"]),
    ],
)
def test_logits_claims_only_what_holds_on_every_choice_of_columns(values, claims):
    exponents = {kind: tj.Exponent(x, 0.01, 0.02, x, 5, 50) for kind, x in zip(logits.MATRIX_FILES, values) if x}
    assert [claim for claim in claims if claim not in logits.answer(exponents, 50)] == []


@pytest.mark.any_host
def test_factors_trains_probes_and_sets_noise_beside_a_clean_run(command, monkeypatch, tmp_path):
    clean = tj.worlds.independent([tj.worlds.mess3()] * 2)
    probe = functools.partial(tj.probe_factors, n=64, frozen=1)
    monkeypatch.setattr(tj.worlds, "five_factors", lambda: clean)
    monkeypatch.setattr(
        factors, "toy_transformer", functools.partial(tj.toy_transformer, n_layers=1, d_model=12, n_ctx=4)
    )
    monkeypatch.setattr(factors, "train_on_world", functools.partial(tj.train_on_world, probe_at=[2]))
    monkeypatch.setattr(factors, "probe_factors", probe)
    printed = command("factors", "--steps", "2", "--noise", "0.3", "--optimizer", "muon", "--seed", "1")
    folder, noisy = tmp_path / "tl-jacobian-factors", tj.worlds.noisy(clean, 0.3)
    assert names(folder) == {*factors.FILES, "report.html"}
    found = probe(tj.load_toy(folder / "toy.safetensors"), noisy, seed=1)
    assert f"R² {found.r2.mean():.3f}, against {found.token_r2.mean():.3f} from the token alone" in printed
    assert f"overlap by {found.mean_overlap:.4f}, against {found.chance_overlap:.4f} by chance" in printed
    runs = [tj.load(folder / name) for name in ("training.safetensors", "training-clean.safetensors")]
    settings = [[run.provenance.options[name] for name in ("world", "steps", "optimizer", "seed")] for run in runs]
    assert settings == [[repr(world), 2, "muon", 1] for world in (noisy, clean)]
    dims = [run.to_frame()["dims_99"].iloc[-1] for run in runs]
    assert f"{dims[0]:.0f} dimensions, against {dims[1]:.0f} without noise" in printed


@pytest.mark.any_host
@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("missing", 1, "cannot load the model 'missing': no such repository"),
        ("missing --out new/results", 1, "cannot load"),
        # The rest must fail before that.
        ("missing --prompts absent.txt", 1, "absent.txt"),
        ("missing --prompts .", 1, "directory"),
        ("missing --prompts empty.txt", 1, "no prompts"),
        ("missing --field text", 1, "--prompts"),
        ("missing --out empty.txt/results", 1, "not a writable folder. Change --out"),
        ("missing --checkpoint empty.txt/run", 1, "not a writable folder. Change --checkpoint"),
        ("missing --checkpoint .", 2, "--checkpoint"),
        ("missing --position 4 --max-tokens 4", 1, "--position 4 is beyond"),
        ("missing --context some", 2, "'isolated'. See tl-jacobian --help."),
        ("missing --device gpu", 2, "cannot use 'gpu'"),
        ("missing --device cuda:99", 2, "cannot use 'cuda:99'"),
        ("missing --memory 0", 2, "--memory"),
        ("missing --memory nan", 2, "--memory"),
        ("missing --steps 3", 2, "--steps"),
        ("logit missing", 2, "See tl-jacobian --help."),
        ("", 2, "See tl-jacobian --help."),
        ("logits", 2, "Missing argument"),
        ("logits missing --histories 19", 2, "--histories"),
        ("logits missing", 1, "lower --max-tokens"),
        ("factors --steps 0", 2, "--steps"),
        ("factors --noise 1", 2, "--noise"),
        ("factors --noise nan", 2, "--noise"),
        ("factors --optimizer sgd", 2, "'muon'. See tl-jacobian factors --help."),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(command, tmp_path, arguments, status, message):
    (tmp_path / "empty.txt").touch()
    assert message in command(*arguments.split(), status=status)
    assert names(tmp_path) == {"empty.txt"}


@pytest.mark.any_host
def test_too_little_memory_for_surgery_is_refused_before_the_jacobians(command, tmp_path):
    assert "too little for surgery" in command("tiny", "--surgery", "--memory", "1e-6", status=1)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.any_host
def test_help_shows_the_three_commands_and_each_ones_options(command):
    assert all(f" {name} " in command("--help").split("Commands:")[1] for name in ("jacobians", "logits", "factors"))
    assert "--surgery" in command("gpt2", "--help")
    assert "--histories" in command("logits", "--help")
    assert "--noise" in command("factors", "--help")


@pytest.mark.any_host
def test_the_field_and_revision_reach_the_run(command, model, monkeypatch, tmp_path):
    seen = {}

    def stop(host, texts, **_):
        seen.update(texts=texts, folders=[path.name for path in tmp_path.glob("tl-*")])
        raise ValueError("far enough: pass max_tokens=1024.")

    monkeypatch.setattr(loading, "load_model", lambda name, **given: seen.update(given) or model)
    monkeypatch.setattr(jacobians, "read_prompts", stop)
    (tmp_path / "a.csv").write_text("id,text\n1,The cat \n")
    assert "'id', 'text'. Choose one with --field." in command("tiny", "--prompts", "a.csv", status=1)
    line = command("tiny", "--prompts", "a.csv", "--field", "text", "--revision", "step8", status=1)
    assert line.endswith("far enough: pass --max-tokens 1024.")
    assert (seen["texts"], seen["revision"], seen["folders"]) == (["The cat "], "step8", ["tl-jacobian-tiny-step8"])


@pytest.mark.any_host
def test_a_second_command_is_kept_out_of_a_folder_in_use(command, monkeypatch):
    second = []

    def load(name, **_):
        if name == "first":
            second.append(command("factors", "--out", "results", "--overwrite", status=1))
        raise OSError("far enough")

    monkeypatch.setattr(loading, "load_model", load)
    command("first", "--out", "results", status=1)
    assert "another command is writing to results" in second[0]
    assert "far enough" in command("third", "--out", "results", status=1)


@pytest.mark.any_host
def test_ctrl_c_ends_quietly_and_leaves_no_folder(command, monkeypatch, tmp_path, capsys):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(loading, "load_model", interrupt)
    monkeypatch.setattr(sys, "argv", ["tl-jacobian", "tiny"])
    with pytest.raises(SystemExit, match="130"):
        cli.main()
    assert (capsys.readouterr().err, names(tmp_path)) == ("", set())


def test_our_warnings_reach_the_user_on_one_line_and_the_libraries_do_not(capsys, monkeypatch):
    monkeypatch.setattr(logging, "disable", lambda level: None)
    with warnings.catch_warnings():
        quiet_host()
        for module in ("tl_jacobian.jacobian.routes", "tl_jacobian.jacobian.routes", "transformer_lens"):
            exec("warn(f'from\\n {__name__}', stacklevel=2)", {"__name__": module, "warn": warnings.warn})
    assert capsys.readouterr().err == "tl-jacobian: warning: from tl_jacobian.jacobian.routes\n"


@pytest.mark.skipif(not models.BRIDGE, reason="only the bridge has these families")
@pytest.mark.parametrize("family", ["opt", "gptj", "qwen3_5_text"])
def test_the_command_runs_on_a_saved_model_of_another_family(family, command, no_figures, monkeypatch, tmp_path):
    from tests.support import census, tokenizers

    census.hugging_face(family).save_pretrained(tmp_path / "saved")
    tokenizers.sentencepiece().save_pretrained(tmp_path / "saved")
    prompts = [[token % census.VOCAB for token in prompt] for prompt in PROMPTS]
    monkeypatch.setattr(loading, "load_model", tj.load_model)
    monkeypatch.setattr(options, "sample_passages", lambda: prompts)
    assert "in an untrained twin" in command("saved", "--singles", "1")
    found = tj.load(tmp_path / "tl-jacobian-saved/stack.safetensors").matrices
    assert reference.error(found, reference.means(census.build(family), prompts)[0]) < 1e-4
