"""Error bars for ranks, against the real spread over independent samples."""

import pytest
import torch

import tl_jacobian as tj
from tests.support import models, reference
from tests.support.reference import error
from tl_jacobian.core.uncertainty import jackknife_variance
from tl_jacobian.jacobian.groups import Groups, deal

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


@pytest.fixture(scope="module")
def samples():
    """Thirty samples of 64 prompts, and each prompt's Jacobians of blocks 2 and 3."""
    model, prompts = models.build("gpt2"), [models.prompts(*[4] * 64, seed=seed) for seed in range(30)]
    everything = [prompt for sample in prompts for prompt in sample]
    each = [tj.prompt_jacobians(model, everything, start=layer, stop=layer + 1).dense() for layer in (2, 3)]
    return list(zip(prompts, torch.stack(each, 1).split(64)))


def dealt(prompts, each):
    group_of = torch.tensor(deal(list(map(tuple, prompts)), 8, seed=0))
    means = torch.stack([each[group_of == group].mean(0) for group in range(8)])
    return tj.JacobianStack(each.mean(0), start=2, groups=Groups(means, group_of.bincount()))


@pytest.mark.parametrize("n_prompts", [64, 60])
def test_the_error_matches_the_spread_over_independent_samples(model, samples, n_prompts):
    stacks = [dealt(prompts[:n_prompts], each[:n_prompts]) for prompts, each in samples]
    measured = tj.layer_jacobians(model, samples[0][0][:n_prompts], groups=8, start=2)
    assert measured.rank_errors().tolist() == pytest.approx(stacks[0].rank_errors().tolist())
    spread = torch.tensor([stack.cumulative_ranks()[2] for stack in stacks]).std()
    typical = torch.tensor([stack.rank_errors()[2] for stack in stacks]).square().mean().sqrt()
    assert 0.7 < typical / spread < 1.4  # The spread of 30 samples is itself good to 13%.


def test_the_jackknife_of_a_mean_is_unbiased_for_groups_of_any_sizes():
    sizes, draws = [1, 2, 17], models.vector(2000, 20)
    without = torch.stack([(draws.sum(1) - part.sum(1)) / (20 - part.shape[1]) for part in draws.split(sizes, 1)], 1)
    weighted, plain = ([jackknife_variance(row, given) for row in without.numpy()] for given in (sizes, None))
    assert sum(weighted) / 2000 == pytest.approx(1 / 20, rel=0.1)
    assert sum(plain) / 2000 > 2 / 20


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
