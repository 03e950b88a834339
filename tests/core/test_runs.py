"""Merging, checkpoints and several processes give what one plain run gives."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tl_jacobian as tj
from tests.support import models
from tests.support.reference import error

pytestmark = pytest.mark.any_host

PROMPTS, FUTURES = models.prompts(7, 6, 5, 4, 3, 7, 2), [[], [1, 2], [3]]
RUNS = {
    "layers": (tj.layer_jacobians, "matrices"),
    "cumulative": (tj.cumulative_jacobian, "matrix"),
    "logits": (lambda model, prompts, **options: tj.logit_matrix(model, prompts, FUTURES, **options), "values"),
}


@pytest.fixture(params=RUNS)
def run(request):
    function, field = RUNS[request.param]

    def call(*args, **options):
        return function(*args, **options)

    call.numbers = lambda result: getattr(result, field)
    return call


def test_merging_unequal_parts_equals_one_run(model, run):
    merged = tj.merge([run(model, PROMPTS[:2]), run(model, PROMPTS[2:])])
    assert merged.provenance.n_prompts == 7
    assert error(run.numbers(merged), run.numbers(run(model, PROMPTS))) < 1e-12


def test_merge_refuses_other_weights_hooks_and_options(model, run):
    first = run(model, PROMPTS)
    with model.hooks(fwd_hooks=tj.steer(models.vector(), at="blocks.0.hook_resid_pre")):
        steered = run(model, PROMPTS)
    with pytest.raises(ValueError, match="hooks"):
        tj.merge([first, steered])
    list(model.parameters())[-1].data.view(-1)[3] += 1e-9
    with pytest.raises(ValueError, match="weights"):
        tj.merge([first, run(model, PROMPTS)])


def test_merge_refuses_what_does_not_average(model):
    stack = tj.layer_jacobians(model, PROMPTS)
    with pytest.raises(ValueError, match="context"):
        tj.merge([stack, tj.layer_jacobians(model, PROMPTS, context="isolated")])
    with pytest.raises(ValueError, match="merge the stacks"):
        tj.merge([stack.cumulative()] * 2)
    with pytest.raises(TypeError, match="JacobianStack"):
        tj.merge([stack, stack.cumulative()])
    with pytest.raises(ValueError, match="futures"):
        tj.merge([tj.logit_matrix(model, PROMPTS, future) for future in ([1], [2])])
    with pytest.raises(ValueError, match="different columns"):
        tj.merge([tj.logit_matrix(model, PROMPTS, FUTURES, columns=[n, 9]) for n in (1, 2)])


def test_convergence_curve_ends_at_the_whole_sample(model):
    table = tj.convergence_curve(model, PROMPTS).to_frame()
    assert table["n_prompts"].tolist() == [1, 2, 4, 7]
    whole = tj.layer_jacobians(model, PROMPTS).cumulative().effective_rank()
    assert table["effective_rank"].iloc[-1] == pytest.approx(whole)


def test_an_interrupted_run_resumes_without_repeating_its_work(model, run, tmp_path, monkeypatch):
    monkeypatch.setattr("tl_jacobian.core.runs.WORK_PER_SAVE", 0)
    options, seen, fatal = {"memory": 1e-6, "checkpoint": tmp_path / "run"}, [], [4]

    def watch(x, hook):
        seen.append(x[0].tolist())
        if x.shape[1] in fatal and x[0].equal(model.W_E[PROMPTS[3]]):
            raise KeyboardInterrupt
        return 2 * x  # A hook that changed nothing would first be tried on every prompt, to identify it.

    with model.hooks(fwd_hooks=[("hook_embed", watch)]):
        before = models.state(model)
        with pytest.raises(KeyboardInterrupt):
            run(model, PROMPTS, **options)
        assert models.state(model) == before
        assert tj.load(tmp_path / "run").done == 4
        fatal.clear()
        seen.clear()
        resumed = run(model, PROMPTS, **options)
        assert model.W_E[PROMPTS[1]].tolist() not in seen
        assert model.W_E[PROMPTS[4]].tolist() in seen
        assert torch.equal(run.numbers(run(model, PROMPTS, **options)), run.numbers(resumed))
        assert error(run.numbers(resumed), run.numbers(run(model, PROMPTS))) < 1e-12


def test_a_checkpoint_from_another_run_is_refused_and_kept(model, run, tmp_path):
    path = tmp_path / "run"

    def steered(strength, other=model, prompts=PROMPTS):
        with other.hooks(fwd_hooks=tj.steer(models.vector(), at="blocks.1.hook_resid_pre", strength=strength)):
            run(other, prompts, checkpoint=path)

    steered(1.0)
    saved = path.read_bytes()
    with pytest.raises(ValueError, match="weights"):
        steered(1.0, other=models.build("gpt2", seed=1))
    with pytest.raises(ValueError, match="prompts differ"):
        steered(1.0, prompts=PROMPTS[::-1])
    with pytest.raises(ValueError, match=r"what the hooks do|prompts differ"):
        steered(1.1)
    assert path.read_bytes() == saved
    tj.Spectrum([1.0]).save(path)
    with pytest.raises(ValueError, match="holds a Spectrum"):
        steered(1.0)


def test_a_checkpoint_with_other_options_is_refused(model, tmp_path):
    tj.layer_jacobians(model, PROMPTS, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="position"):
        tj.layer_jacobians(model, PROMPTS, position=0, checkpoint=tmp_path / "run")


def test_two_processes_equal_one_and_stop_together(model, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launch, "--nproc-per-node=2", "-m", "tests.support.worker", str(tmp_path)]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], timeout=300)
    for name, (function, field) in RUNS.items():
        for count in (7, 1):
            expected = getattr(function(model, PROMPTS[:count]), field)
            for rank in (0, 1):
                found = tj.load(tmp_path / f"{name}-{count}-{rank}")
                assert found.provenance.n_prompts == count
                assert error(getattr(found, field), expected) < 1e-12
    assert "prompts differ" in (tmp_path / "refusal-1").read_text()
    grouped = tj.layer_jacobians(model, PROMPTS, groups=3)
    assert error(tj.load(tmp_path / "groups-1").groups.means, grouped.groups.means) < 1e-12
    lens = tj.fit_jacobian_lens(model, PROMPTS, [1], 0).jacobians[1]
    assert error(torch.load(tmp_path / "lens-1"), lens) < 1e-6

    # An error in one process stops the other, early or late in the call, and both can go on to other work.
    assert (tmp_path / "late-1").read_text() == "OSError: the disk is gone"
    assert (tmp_path / "late-0").read_text() == "DistError: process 1 failed: OSError: the disk is gone"
    assert int((tmp_path / "passes-0").read_text()) < 1000  # Its share of the prompts.
    assert (tmp_path / "early-0").read_text().startswith("DistError: process 1 failed: ValueError")
    assert error(tj.load(tmp_path / "afterwards-0").matrices, tj.layer_jacobians(model, PROMPTS).matrices) < 1e-12
