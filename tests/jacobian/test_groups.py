"""Error bars for ranks, against the real spread over independent samples."""

import pytest
import torch

import tl_jacobian as tj
from tests.support import models, reference
from tests.support.reference import error

pytestmark = pytest.mark.any_host

PROMPTS = models.prompts(*[3, 4, 5] * 4)


def test_the_error_is_the_jackknife_of_plain_runs(model):
    stack = tj.layer_jacobians(model, PROMPTS, groups=4, seed=3)
    each = torch.stack([reference.layers_and_whole(model, prompt)[0] for prompt in PROMPTS])
    assert error(stack.matrices, each.mean(0)) < 1e-9
    group_of = torch.randperm(12, generator=torch.Generator().manual_seed(3)) % 4
    without = [each[group_of != group].mean(0).flip(0) for group in range(4)]
    ranks = torch.tensor(
        [[reference.effective_rank(torch.linalg.multi_dot(list(s[:n]))) for n in (4, 3)] for s in without]
    )
    assert stack.rank_errors()[:2].tolist() == pytest.approx((3 * ranks.var(0, correction=0)).sqrt().tolist(), rel=1e-4)
    halves = [tj.JacobianStack(each[group_of % 2 == half].mean(0)).cumulative(1).input_subspace(3) for half in (0, 1)]
    assert stack.stability(3, start=1) == pytest.approx(halves[0].overlap(halves[1]))


@pytest.mark.parametrize("n_prompts", [64, 60])
def test_the_error_matches_the_spread_over_independent_samples(model, n_prompts):
    samples = (models.prompts(*[4] * n_prompts, seed=seed) for seed in range(30))
    stacks = [tj.layer_jacobians(model, sample, groups=8, start=2) for sample in samples]
    spread = torch.tensor([stack.cumulative_ranks()[2] for stack in stacks]).std()
    typical = torch.tensor([stack.rank_errors()[2] for stack in stacks]).square().mean().sqrt()
    assert 0.7 < typical / spread < 1.4  # The spread of 30 samples is itself good to 13%.


def test_a_planted_channel_is_stable_and_a_planted_drop_in_rank_exceeds_the_errors(model):
    prompts, direction = models.prompts(*[4] * 32), models.vector()
    plain = tj.layer_jacobians(model, prompts, groups=8, start=2)
    stretch = tj.portable(lambda x, hook: x + 30 * (x @ direction)[..., None] * direction)
    with model.hooks(fwd_hooks=[("blocks.2.hook_attn_out", stretch), ("blocks.3.hook_resid_post", stretch)]):
        planted = tj.layer_jacobians(model, prompts, groups=8, start=3)
    assert (
        plain.cumulative_ranks()[3] - planted.cumulative_ranks()[3]
        > 5 * (plain.rank_errors() + planted.rank_errors())[3]
    )
    assert planted.stability(1) > 0.9


def test_groups_survive_merging_saving_and_resuming(model, tmp_path):
    parts = [tj.layer_jacobians(model, half, groups=3) for half in (PROMPTS[:5], PROMPTS[5:])]
    tj.merge(parts).save(tmp_path / "merged")
    merged = tj.load(tmp_path / "merged")
    assert merged.groups.sizes.tolist() == [5, 4, 3]
    assert error(merged.groups.mean(range(3)), tj.layer_jacobians(model, PROMPTS).matrices) < 1e-9
    assert (merged.rank_errors() > 0).all()

    def run(stop):
        def interrupt(x, hook):
            if stop and (tmp_path / "run").exists() and tj.load(tmp_path / "run").done:
                raise KeyboardInterrupt

        with model.hooks(fwd_hooks=[("blocks.0.hook_resid_pre", interrupt)]):
            return tj.layer_jacobians(model, PROMPTS, groups=3, checkpoint=tmp_path / "run")

    with pytest.raises(KeyboardInterrupt):
        run(True)
    assert 0 < tj.load(tmp_path / "run").done < 12
    assert error(run(False).groups.means, tj.layer_jacobians(model, PROMPTS, groups=3).groups.means) < 1e-9


def test_too_few_prompts_or_no_groups_is_an_error(model):
    with pytest.raises(ValueError, match="2 distinct prompts are too few for groups=8"):
        tj.layer_jacobians(model, PROMPTS[:2] * 8, groups=8)
    plain = tj.layer_jacobians(model, PROMPTS)
    with pytest.raises(ValueError, match="groups=8"):
        plain.rank_errors()
    with pytest.raises(ValueError, match="different numbers of groups"):
        tj.merge([plain, tj.layer_jacobians(model, PROMPTS, groups=2)])


def test_each_prompt_may_have_its_own_position(model):
    positions = [0, -1, 2] * 4
    layers, whole = zip(*(reference.layers_and_whole(model, p, position) for p, position in zip(PROMPTS, positions)))
    stack = tj.layer_jacobians(model, PROMPTS, position=torch.tensor(positions))
    assert error(stack.matrices, torch.stack(layers).mean(0)) < 1e-9
    assert error(tj.cumulative_jacobian(model, PROMPTS, position=positions).matrix, torch.stack(whole).mean(0)) < 1e-9
    assert error(tj.convergence_curve(model, PROMPTS, position=positions).stack.matrices, stack.matrices) < 1e-9
