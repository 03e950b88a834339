"""merge and checkpoints tell runs apart, and still join equal ones."""

import dataclasses
from pathlib import Path

import pytest
import torch

import tl_jacobian as tj
from tests.support import models
from tests.support.reference import error

PROMPTS, SITE, PATTERN = models.prompts(6, 5, 3, 20), "blocks.1.hook_resid_pre", "blocks.1.attn.hook_pattern"
A, B = models.vector(2, 16)
RUNS = {
    "layers": lambda model, prompts, **options: tj.layer_jacobians(model, prompts, **options),
    "logits": lambda model, prompts, **options: tj.logit_matrix(
        model, prompts, [[], [9, 8]], columns=[1, 2], **options
    ),
}


def autoencoder(seed):
    """With its error term, so that only the derivative changes."""
    weight = models.vector(16, 16, seed=seed)
    return [(SITE, lambda x, hook: (y := (x @ weight).relu()) + (x - y).detach())]


def at_position(position, vector):
    return [(SITE, lambda x, hook: x + (torch.arange(x.shape[1]) == position)[:, None] * vector)]


PAIRS = {
    "steer and ablate": lambda: (tj.steer(A, at=SITE), tj.ablate(A, at=SITE)),
    "another vector": lambda: (tj.steer(A, at=SITE), tj.steer(A + 1e-6 * B, at=SITE)),
    "another position": lambda: (tj.steer(A, at=SITE, positions=2), tj.steer(A, at=SITE, positions=-1)),
    "another order": lambda: (
        tj.steer(A, at=SITE) + tj.ablate(B, at=SITE),
        tj.ablate(B, at=SITE) + tj.steer(A, at=SITE),
    ),
    "unknown vectors": lambda: (at_position(4, A), at_position(4, B)),
    "portable scales": lambda: tuple([(SITE, tj.portable(lambda x, hook, s=s: s * x))] for s in (1.1, 1.2)),
    "autoencoders": lambda: (autoencoder(1), autoencoder(2)),
    "detached pattern": lambda: ([(PATTERN, lambda x, hook: None)], [(PATTERN, lambda x, hook: x.detach())]),
}
SAME_LOGITS = ("autoencoders", "detached pattern")


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("pair", PAIRS)
def test_other_hooks_are_refused_and_equal_ones_accepted(model, pair, run, tmp_path):
    def under(which, prompts, **options):
        with model.hooks(fwd_hooks=PAIRS[pair]()[which]):
            return RUNS[run](model, prompts, **options)

    whole = under(0, PROMPTS, checkpoint=tmp_path / "run")
    under(0, PROMPTS[:2]).save(tmp_path / "part")
    first = tj.load(tmp_path / "part")
    for again in (tj.merge([first, under(0, PROMPTS[2:])]), under(0, PROMPTS, checkpoint=tmp_path / "run")):
        assert error(*(result.values if run == "logits" else result.matrices for result in (again, whole))) < 1e-9
    if run == "logits" and pair in SAME_LOGITS:
        return
    with pytest.raises(ValueError, match="what the hooks do"):
        tj.merge([first, under(1, PROMPTS[2:])])
    with pytest.raises(ValueError, match="what the hooks do"):
        under(1, PROMPTS, checkpoint=tmp_path / "run")


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("edit", [lambda w: w[[0, 1]].flip(0), lambda w: -w[[0, 1]]])
def test_weights_with_rows_swapped_or_negated_are_refused(model, edit, run):
    first, weight = RUNS[run](model, PROMPTS[:2]), model.blocks[2].mlp.W_out.data
    weight[[0, 1]] = edit(weight)
    with pytest.raises(ValueError, match="weights"):
        tj.merge([first, RUNS[run](model, PROMPTS[2:])])


@pytest.mark.parametrize("run", RUNS)
def test_the_same_weights_under_another_setting_are_refused(run):
    name = "layer_norm_epsilon" if models.BRIDGE else "eps"
    parts = [RUNS[run](models.build("gpt2", **{name: eps}), PROMPTS[:2]) for eps in (1e-5, 1e-2)]
    with pytest.raises(ValueError, match="settings"):
        tj.merge(parts)


def test_rounding_as_on_another_machine_does_not_keep_equal_runs_apart():
    def provenance(dtype):
        model = models.build("llama", torch.float32).to(dtype)
        with model.hooks(fwd_hooks=[(SITE, lambda x, hook: x.tanh())]):
            return tj.layer_jacobians(model, PROMPTS[:1]).provenance

    here = provenance(torch.float32)
    there = dataclasses.replace(here, behaviour=provenance(torch.float64).behaviour)
    assert here != there
    assert here.difference(there) is None


def test_recordings_merge_under_our_hooks_and_not_under_unknown_ones(model):
    def record(hooks):
        with tj.record_jacobians(model) as recorder, model.hooks(fwd_hooks=hooks):
            model.run_with_cache(torch.tensor(PROMPTS[:1]))
        return recorder.result()

    with model.hooks(fwd_hooks=tj.steer(A, at=SITE)):
        computed = tj.layer_jacobians(model, PROMPTS[1:])
    assert tj.merge([record([]), tj.layer_jacobians(model, PROMPTS[1:])]).n_prompts == 4
    assert tj.merge([record(tj.steer(A, at=SITE)), computed]).n_prompts == 4
    with pytest.raises(ValueError, match="what the hooks do"):
        tj.merge([record(tj.steer(B, at=SITE)), computed])
    with pytest.raises(ValueError, match="cannot be compared"):
        tj.merge([record(at_position(2, A)), record(at_position(2, B))])


def test_a_checkpoint_of_format_1_says_why_it_cannot_resume_and_is_kept(model, tmp_path):
    saved = (Path(__file__).parent / "format_1/checkpoint.safetensors").read_bytes()
    (tmp_path / "run").write_bytes(saved)
    with pytest.raises(ValueError, match=r"0\.1 kept too little"):
        tj.layer_jacobians(model, PROMPTS, checkpoint=tmp_path / "run")
    assert (tmp_path / "run").read_bytes() == saved


@pytest.mark.parametrize("run", RUNS)
def test_hooks_that_wait_for_a_token_are_told_apart(model, run, tmp_path):
    prompts = [[7, 7, 7, 7], [7, 7], [3, 3, 7]]

    def under(vector, prompts, **options):
        seen = []
        watch = model.embed.register_forward_pre_hook(lambda _, args: seen.append(args[0][0, :2].tolist() == [3, 3]))
        with watch, model.hooks(fwd_hooks=[(SITE, lambda x, hook: x + vector if seen[-1] else None)]):
            return RUNS[run](model, prompts, **options)

    first = under(A, prompts, checkpoint=tmp_path / "run")
    assert under(A, prompts, checkpoint=tmp_path / "run").provenance == first.provenance
    with pytest.raises(ValueError, match="what the hooks do"):
        under(B, prompts, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="cannot be compared"):
        tj.merge([first, under(B, [[3, 3, 8]])])
