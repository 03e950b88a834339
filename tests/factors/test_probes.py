import pytest
import torch

import tl_jacobian as tj
from tests.support import models
from tests.support.reference import error
from tl_jacobian import worlds

SITE = "blocks.1.hook_resid_post"
PAIR = worlds.independent([worlds.mess3(), worlds.bloch_walk()])
PROMPTS = models.prompts(*[3, 6, 4] * 100)


def planted(world, directions, shuffle=False):
    """A toy whose last stream is the true beliefs, written along `directions`."""
    model, seen = tj.toy_transformer(world, n_layers=2, d_model=12), []
    model.embed.register_forward_pre_hook(lambda module, args: seen.append(args[0][:, 1:]))

    def write(x, hook):
        tokens = seen[-1].roll(1, 0) if shuffle else seen[-1]
        return torch.cat([x[:, :1], (torch.cat(world.beliefs(tokens), -1) @ directions + 5).float()], 1)

    model.add_hook(SITE, write)
    return model


@pytest.mark.parametrize("orthogonal", [True, False])
def test_probe_factors_recovers_planted_subspaces(orthogonal):
    directions = torch.linalg.qr(models.vector(12, 6)).Q.T if orthogonal else models.vector(6, 12)
    report = tj.probe_factors(planted(PAIR, directions), PAIR, n=256, frozen=2)
    truth = [tj.Subspace((directions[:2] - directions[2]).T), tj.Subspace(directions[4:].T)]
    assert report.method == "vary_one"
    assert report.r2.min() > 1 - 1e-6
    assert report.spectrum.dims(1 - 1e-9) == PAIR.factored_dims == 4
    assert min(found.overlap(true) for found, true in zip(report.subspaces, truth)) > 1 - 1e-6
    assert report.mean_overlap == pytest.approx(truth[0].overlap(truth[1]), abs=1e-6)
    assert report.untrained_overlap > 0.01


def test_probe_factors_finds_nothing_when_the_beliefs_are_shuffled():
    report = tj.probe_factors(planted(PAIR, models.vector(6, 12), shuffle=True), PAIR, n=1024, frozen=1, baseline=False)
    assert report.r2.abs().max() < 0.02


def test_dependent_factors_use_the_regressions_directions():
    world = worlds.chain([[worlds.mess3()], [worlds.bloch_walk(1, beta) for beta in (2, 3, 4)]])
    directions = torch.linalg.qr(models.vector(12, 6)).Q.T
    report = tj.probe_factors(planted(world, directions), world, n=256, baseline=False)
    assert report.method == "regression"
    assert report.subspaces[1].overlap(tj.Subspace(directions[4:].T)) > 1 - 1e-6


def activations(model, prompts):
    with torch.no_grad():
        return [model.run_with_cache(torch.tensor([prompt]))[1][SITE][0] for prompt in prompts]


def test_fit_probe_recovers_a_planted_readout_and_nothing_from_shuffled_labels(model):
    weight = models.vector(16, 2)
    targets = torch.stack([x[-1] for x in activations(model, PROMPTS)]) @ weight + 3
    probes = tj.fit_probe(model, PROMPTS, targets, at=["blocks.0.hook_resid_pre", SITE])
    assert probes[SITE].r2 > 1 - 1e-9 > 0.9 > probes["blocks.0.hook_resid_pre"].r2
    assert error(probes[SITE].weight, weight) < 1e-5
    assert probes[SITE].subspace.overlap(tj.Subspace(weight)) > 1 - 1e-9
    shuffled = targets[torch.randperm(300, generator=torch.Generator().manual_seed(0))]
    assert tj.fit_probe(model, PROMPTS, shuffled, at=SITE).r2 < 0.02


def test_a_probe_on_every_token_reads_during_the_users_own_pass(model):
    targets = [x[:, :3] for x in activations(model, PROMPTS[:30])]
    probe, readings = tj.fit_probe(model, PROMPTS[:30], targets, at=SITE), []
    tokens = torch.tensor(PROMPTS[40:41])
    assert torch.equal(model.run_with_hooks(tokens, fwd_hooks=probe.hooks(readings)), model(tokens))
    assert error(readings[0][0], activations(model, PROMPTS[40:41])[0][:, :3]) < 1e-5


def test_copies_of_a_prompt_cannot_leak_into_the_score(model):
    labels = models.vector(15).repeat(10)
    assert tj.fit_probe(model, PROMPTS[:15] * 10, labels, at=SITE, ridge=0).r2 < 0.5


@pytest.mark.parametrize(
    ("count", "targets", "message"),
    [(9, torch.ones(8), "9 prompts but 8"), (9, torch.ones(9), "do not vary"), (3, models.vector(3), "too few")],
)
def test_bad_targets_are_refused(model, count, targets, message):
    with pytest.raises(ValueError, match=message):
        tj.fit_probe(model, PROMPTS[:count], targets, at=SITE)
