"""Fitted layer maps and communities of coordinates, against plain references, nulls and planted effects."""

import numpy as np
import pytest
import scipy.stats
import torch

import tl_jacobian as tj
from tests.support import models, reference
from tests.support.models import vector
from tests.support.results import same
from tl_jacobian.core.checks import seeded
from tl_jacobian.core.moments import Moments, PairedMoments
from tl_jacobian.experiments.communities import residual_communities
from tl_jacobian.experiments.maps import _split, layer_maps

PROMPTS = [tuple(p) for p in models.prompts(*[9, 5, 12, 1] * 4)]
FIRST, LAST = "blocks.0.hook_resid_pre", "blocks.3.hook_resid_post"
QUIET = {"progress": False}


def streams(model, prompts, layer):
    return torch.cat([reference.run(model, list(prompt))[1][layer][0, 1:] for prompt in prompts]).detach()


def replacing(site, make):
    def hook(x, hook):
        return make(x)

    hook.portable = True
    return [(site, hook)]


@pytest.mark.any_host
def test_paired_moments_equal_the_joint_ones_beside_a_large_mean():
    first, second, target = 1e6 + vector(3, 20, 4)
    paired = PairedMoments(2, 4)
    for rows in (slice(0, 7), slice(7, 7), slice(7, 8), slice(8, 20)):
        paired.add([first[rows], second[rows]], target[rows])
    found, expected = paired.joint(1), Moments.of(torch.cat([second, target], 1))
    assert found.count == 20
    assert reference.error(found.scatter, expected.scatter) < 1e-8
    assert reference.error(found.mean, expected.mean) < 1e-14


@pytest.mark.parametrize("name", ["gpt2", "llama", "toy"])
def test_layer_maps_match_a_plain_ridge_regression(name):
    model = models.build(name)
    prompts = [(first, *prompt[1:]) for first, prompt in enumerate(PROMPTS)]
    is_fitted, _ = _split(prompts, 16, seeded(0))
    parts = [[p for p, fitted in zip(prompts, is_fitted) if fitted == wanted] for wanted in (True, False)]
    assert list(map(len, parts)) == [12, 4]
    found = layer_maps(model, prompts, start=1, stop=3, ridge=0.01).table
    y, new_y = (streams(model, part, 4) for part in parts)
    for layer, row in zip((1, 2), found.itertuples(), strict=True):
        x, new_x = (streams(model, part, layer) for part in parts)
        scatter = (x - x.mean(0)).T @ (x - x.mean(0))
        weight = torch.linalg.solve(scatter + 0.01 * scatter.trace() / 16 * torch.eye(16), (x - x.mean(0)).T @ y)
        errors = (new_x - x.mean(0)) @ weight + y.mean(0) - new_y
        r2 = 1 - errors.square().sum() / (new_y - new_y.mean(0)).square().sum()
        expected = (layer, reference.effective_rank(weight), float(r2))
        assert (row.layer, row.effective_rank, row.r2) == pytest.approx(expected, rel=1e-4)


@pytest.mark.any_host
def test_a_planted_map_of_rank_three_is_found(model):
    seen, projector = [], tj.Subspace(vector(16, 3))
    hooks = replacing(FIRST, lambda x: seen.append(x) or x) + replacing(LAST, lambda x: projector.project(seen[-1]))
    with model.hooks(fwd_hooks=hooks):
        found = layer_maps(model, PROMPTS, stop=1, ridge=0).table
    assert (found["effective_rank"][0], found["r2"][0]) == pytest.approx((3, 1))


@pytest.mark.any_host
def test_noise_scores_no_r2_even_when_prompts_repeat_or_share_their_openings(model):
    openings = models.prompts(*[12] * 2, seed=3)
    prompts = [opening + ending for opening in openings for ending in models.prompts(*[1] * 12)] * 3
    # A fixed but patternless function of the context: it can be memorised, and not predicted.
    with model.hooks(fwd_hooks=replacing(LAST, lambda x: (1e3 * x).sin())):
        assert layer_maps(model, prompts, start=3).table["r2"][0] < 0.1


def test_communities_match_their_definitions(model):
    stack = tj.layer_jacobians(model, PROMPTS, start=1)
    found = residual_communities(model, PROMPTS, stack, neighbours=3, k=2)
    assert found.table["layer"].tolist() == [1, 2, 3]
    for row, labels, jacobian in zip(found.table.itertuples(), found.labels.numpy(), stack.matrices):
        x = streams(model, PROMPTS, row.layer).numpy()
        strengths = np.abs(np.corrcoef(x.T)) - np.eye(16)
        near = strengths >= np.sort(strengths)[:, [-3]]
        weights = strengths * (near | near.T)
        degrees, groups = weights.sum(1), [labels == label for label in range(row.communities)]
        expected = (weights - np.outer(degrees, degrees) / degrees.sum())[labels[:, None] == labels].sum()
        assert row.modularity == pytest.approx(expected / degrees.sum())
        participation = 1 - sum((weights[:, group].sum(1) / degrees) ** 2 for group in groups)
        coupling = scipy.stats.spearmanr(participation.round(12), jacobian.norm(dim=0))[0]
        assert row.coupling == pytest.approx(coupling)
        channel = np.linalg.svd(stack.cumulative(row.layer).matrix.numpy())[2][:2]
        inside = sum(((channel[:, g] @ np.linalg.svd((x - x.mean(0))[:, g])[2][0]) ** 2).sum() for g in groups)
        assert (row.channel_overlap, row.chance) == pytest.approx((inside / 2, row.communities / 16))


def simulated(model, mixing, matrix, seed):
    """The result where block 0 reads noise times `mixing`, and has this Jacobian."""
    generator = seeded(seed)
    with model.hooks(fwd_hooks=replacing(FIRST, lambda x: torch.randn(x.shape, generator=generator).to(x) @ mixing)):
        stack = tj.JacobianStack(matrix[None])
        return residual_communities(model, models.prompts(*[30] * 10), stack, neighbours=4, k=4, seed=seed, **QUIET)


@pytest.mark.any_host
def test_independent_coordinates_and_an_unrelated_jacobian_sit_at_every_null(model):
    runs = [simulated(model, torch.eye(16).double(), vector(16, 16, seed=100 + seed), seed) for seed in range(60)]
    table = {column: np.array([run.table[column][0] for run in runs]) for column in runs[0].table}
    for gap in (
        table["modularity"] - table["shuffled_modularity"],
        table["coupling"],
        table["channel_overlap"] - table["chance"],
        table["channel_overlap"] - table["regrouped_overlap"],
    ):
        assert abs(gap.mean()) < 3 * gap.std() / 60**0.5
    assert table["coupling"].std() == pytest.approx(table["coupling_spread"][0], rel=0.25)


@pytest.mark.any_host
def test_planted_communities_channel_and_coupling_are_found(model):
    blocks = torch.block_diag(*[torch.ones(4, 4).double()] * 4)
    found = simulated(model, blocks + 0.5 * torch.eye(16), blocks + 0.01 * vector(16, 16), 0)
    row, labels = found.table.iloc[0], found.labels[0]
    assert torch.equal(labels[:, None] == labels, blocks.bool())
    assert row["modularity"] > row["shuffled_modularity"] + 0.3
    assert row["channel_overlap"] > 0.98 > 0.6 > row["regrouped_overlap"]
    # The first unit of each community also listens to the next one, and its column is the longest.
    bridged = blocks + 0.5 * torch.eye(16)
    bridged[:, ::4] += 0.6 * blocks[:, ::4].roll(1, 1)
    row = simulated(model, bridged, torch.diag(1 + (torch.arange(16) % 4 == 0).double()), 0).table.iloc[0]
    assert row["coupling"] > 2 * row["coupling_spread"]


@pytest.mark.any_host
def test_a_constant_coordinate_belongs_to_no_community(model):
    mixing = torch.eye(16).double()
    mixing[5, 5] = 0
    found = simulated(model, mixing, vector(16, 16), 0)
    assert (found.labels[0] < 0).nonzero().tolist() == [[5]]
    assert found.table.notna().all(axis=None)


def test_results_take_numpy_options_save_plot_and_leave_the_model_alone(model, tmp_path):
    stack, before = tj.layer_jacobians(model, PROMPTS), models.state(model)
    maps = layer_maps(model, PROMPTS, ridge=np.float32(0.5), seed=np.int64(1), start=np.int64(1))
    communities = residual_communities(model, PROMPTS, stack, neighbours=np.int64(3), k=np.int64(2), seed=np.int64(1))
    assert models.state(model) == before
    assert same(communities, residual_communities(model, PROMPTS, stack, neighbours=3, k=2, seed=1))
    for result, measures in (
        (maps, ["effective_rank", "r2"]),
        (communities, ["modularity", "coupling", "channel_overlap"]),
    ):
        result.save(tmp_path / "a")
        assert same(tj.load(tmp_path / "a"), result)
        assert len(repr(result)) < 160
        for measure in measures:
            assert result.plot(measure=measure).lines[0].get_ydata().tolist() == result.table[measure].tolist()


def test_too_few_tokens_and_a_foreign_stack_are_refused(model, monkeypatch):
    stack = tj.layer_jacobians(model, PROMPTS)
    for few in ([PROMPTS[0]] * 50, [[1]] * 50, PROMPTS[:2]):
        with pytest.raises(ValueError, match="more than 16 tokens"):
            layer_maps(model, few)
        with pytest.raises(ValueError, match="more than 16 tokens"):
            residual_communities(model, few, stack)
    foreign = tj.layer_jacobians(models.build("gpt2", seed=1), PROMPTS)
    for bad in (foreign, stack.operated(0), tj.JacobianStack(vector(2, 3, 3)), stack.cumulative()):
        with pytest.raises((ValueError, TypeError), match="layer_jacobians"):
            residual_communities(model, PROMPTS, bad)
    monkeypatch.setattr("tl_jacobian.core.checks.free_memory", lambda device="cpu": 1000)
    with pytest.raises(ValueError, match="start="):
        layer_maps(model, PROMPTS)
    with pytest.raises(ValueError, match="fewer blocks"):
        residual_communities(model, PROMPTS, stack)
