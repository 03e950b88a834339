import numpy as np
import pandas as pd
import pytest
import torch

import tl_jacobian as tj
from tests.support import models
from tests.support.reference import error
from tests.support.results import same
from tl_jacobian import worlds
from tl_jacobian.factors.fitting import RidgeSearch

SITE = "blocks.1.hook_resid_post"
PAIR = worlds.independent([worlds.mess3(), worlds.bloch_walk()])
PROMPTS = models.prompts(*[3, 6, 4] * 100)


def planted(world, directions, shuffle=False):
    """A toy whose last stream is the true beliefs, written along `directions`."""
    model, seen = tj.toy_transformer(world, n_layers=2, d_model=12), []
    others = world.sample(9999, 7, seed=99).tokens
    model.embed.register_forward_pre_hook(tj.portable(lambda module, args: seen.append(args[0][:, 1:])))

    def write(x, hook):
        tokens = others[[hash(tuple(row)) % len(others) for row in seen[-1].tolist()]] if shuffle else seen[-1]
        return torch.cat([x[:, :1], (torch.cat(world.beliefs(tokens), -1) @ directions + 5).float()], 1)

    model.add_hook(SITE, tj.portable(write))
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


@pytest.mark.any_host
def test_probe_factors_finds_nothing_when_the_beliefs_are_shuffled():
    report = tj.probe_factors(planted(PAIR, models.vector(6, 12), shuffle=True), PAIR, n=1024, frozen=1, baseline=False)
    assert report.r2.abs().max() < 0.02


@pytest.mark.any_host
def test_dependent_factors_use_the_regressions_directions():
    world = worlds.chain([[worlds.mess3()], [worlds.bloch_walk(1, beta) for beta in (2, 3, 4)]])
    directions = torch.linalg.qr(models.vector(12, 6)).Q.T
    report = tj.probe_factors(planted(world, directions), world, n=256, baseline=False)
    assert report.method == "regression"
    assert report.subspaces[1].overlap(tj.Subspace(directions[4:].T)) > 1 - 1e-6


def test_several_sites_give_the_reports_that_each_gives_alone():
    model, sites = tj.toy_transformer(PAIR, n_layers=2, d_model=12, n_ctx=4), ["blocks.0.hook_resid_pre", SITE]
    reports = tj.probe_factors(model, PAIR, at=sites, n=64, frozen=1)
    assert list(reports) == sites
    assert all(same(reports[site], tj.probe_factors(model, PAIR, at=site, n=64, frozen=1)) for site in sites)
    with pytest.raises(ValueError, match="too few to fit the 12 dimensions"):
        tj.probe_factors(model, PAIR, n=8, length=2)


@pytest.mark.any_host
def test_token_r2_is_what_the_current_token_explains():
    world = worlds.independent([worlds.mess3(0.05, 0.6), worlds.no_consecutive_ones()])
    report = tj.probe_factors(tj.toy_transformer(world, n_layers=1, d_model=12), world, frozen=1, baseline=False)
    other = world.sample(20_000, 7, seed=9)
    beliefs, tokens = other.beliefs[0].flatten(0, 1), other.tokens.flatten()
    within = sum(beliefs[tokens == token].var(0).sum() * (tokens == token).double().mean() for token in range(6))
    assert abs(report.token_r2[0] - (1 - within / beliefs.var(0).sum())) < 0.02
    assert report.token_r2[0] < 0.8
    assert report.token_r2[1] == pytest.approx(1)  # Its last token is its state.
    assert f"token alone {report.token_r2.mean():.3f}" in repr(report)


@pytest.mark.any_host
def test_two_state_beliefs_get_panels_as_large_as_the_others():
    world = worlds.independent([worlds.mess3(), worlds.even_ones(), worlds.sns()])
    report = tj.probe_factors(tj.toy_transformer(world, n_layers=1, d_model=12), world, n=64, frozen=1, baseline=False)
    figure = report.plot_beliefs()
    figure.canvas.draw()
    heights = [ax.get_position().height for ax in figure.axes]
    assert min(heights) > 0.7 * max(heights)
    assert figure.axes[2].collections[0].get_offsets()[:, 0].tolist() == report.true[2][:, 1].tolist()


@torch.no_grad()
def activations(model, prompts):
    """From the host's own cache, with a pass for each length."""
    found = {}
    for length in set(map(len, prompts)):
        alike = [tuple(prompt) for prompt in prompts if len(prompt) == length]
        found.update(zip(alike, model.run_with_cache(torch.tensor(alike))[1][SITE]))
    return [found[tuple(prompt)] for prompt in prompts]


def test_fit_probe_recovers_a_planted_readout_and_nothing_from_shuffled_labels(model):
    weight = models.vector(16, 2)
    targets = torch.stack([x[-1] for x in activations(model, PROMPTS)]) @ weight + 3
    probes = tj.fit_probe(model, PROMPTS, targets, at=["blocks.0.hook_resid_pre", SITE])
    assert probes[SITE].r2 > 1 - 1e-9 > 0.9 > probes["blocks.0.hook_resid_pre"].r2
    assert error(probes[SITE].weight, weight) < 1e-5
    assert probes[SITE].subspace.overlap(tj.Subspace(weight)) > 1 - 1e-9
    shuffled = targets[torch.randperm(300, generator=torch.Generator().manual_seed(0))]
    assert tj.fit_probe(model, PROMPTS, shuffled, at=SITE).r2 < 0.02


@pytest.mark.any_host
@pytest.mark.parametrize("n", [12, 40, 41, 150])
def test_the_ridge_search_is_plain_ridge_regression_with_few_examples_or_many(n):
    x, ridges, tunes = models.vector(n, 40).double() + 100, [1e-3, 1e-1, 10.0], torch.arange(n) % 4 == 0
    y = torch.stack([x[:, 0] - x[:, 1], models.vector(n, seed=1).double()], 1)

    def plain(rows, target, ridge):
        centred = x[rows] - x[rows].mean(0)
        gram = centred.T @ centred
        weight = torch.linalg.solve(gram + ridge * gram.trace() / 40 * torch.eye(40).double(), centred.T @ target[rows])
        return weight, (target[rows] - x[rows] @ weight).mean()

    search = RidgeSearch(40, torch.device("cpu"))
    for rows in torch.arange(n).split(7):
        search.add(torch.cat([x, y], 1)[rows], tunes[rows])
    fits, chosen = search.solve(1, ridges)
    for run, (target, (weight, bias)) in enumerate(zip(y.T, fits)):
        trials = {ridge: plain(~tunes, target, ridge) for ridge in ridges}
        best = min(ridges, key=lambda ridge: (x @ trials[ridge][0] + trials[ridge][1] - target)[tunes].norm())
        expected = plain(slice(None), target, best)
        assert error(weight[:, 0], expected[0]) < 1e-8
        assert bias.item() == pytest.approx(expected[1].item(), abs=1e-6)
        assert run or chosen == best


@pytest.mark.any_host
def test_an_activation_that_never_varies_predicts_the_mean(model):
    probe = tj.fit_probe(model, [[first, 7] for first in range(12)], models.vector(12), at="hook_embed")
    assert not probe.weight.any()


def test_a_probe_on_every_token_reads_during_the_users_own_pass(model):
    targets = [x[:, :3] for x in activations(model, PROMPTS[:30])]
    probe, readings = tj.fit_probe(model, PROMPTS[:30], targets, at=SITE), []
    tokens = torch.tensor(PROMPTS[40:41])
    assert torch.equal(model.run_with_hooks(tokens, fwd_hooks=probe.hooks(readings)), model(tokens))
    assert error(readings[0][0], activations(model, PROMPTS[40:41])[0][:, :3]) < 1e-5


@pytest.mark.any_host
def test_copies_of_a_prompt_cannot_leak_into_the_score(model):
    labels = models.vector(15).repeat(10)
    assert tj.fit_probe(model, PROMPTS[:15] * 10, labels, at=SITE, ridge=0).r2 < 0.5


STEMS = models.prompts(*[4] * 14)
BRANCHES = [[*stem, ending] for ending in range(6) for stem in STEMS]


@pytest.mark.any_host
def test_prompts_that_agree_up_to_the_position_cannot_leak_into_the_score(model):
    noise = models.vector(14).repeat(6)
    assert tj.fit_probe(model, BRANCHES, noise, at=SITE, position=3).r2 < 0.5


@pytest.mark.any_host
def test_tokens_that_prompts_start_with_cannot_leak_into_the_score(model):
    """Each stem's tokens have large random targets, which a probe can learn by heart. The endings have noise."""
    stems, endings = 100 * models.vector(3, 4, 1), models.vector(90, 1, 1, seed=1)
    prompts = [[*STEMS[index % 3], index // 3] for index in range(90)]
    targets = [torch.cat([stems[index % 3], endings[index]]) for index in range(90)]
    assert tj.fit_probe(model, prompts, targets, at=SITE).r2 < 0.1


@pytest.mark.any_host
def test_groups_keep_relatives_on_one_side(model):
    prompts = [[first, 7, last] for last in range(14) for first in range(8)]
    subjects, site = [prompt[-1] for prompt in prompts], "blocks.0.hook_resid_pre"
    noise = models.vector(14)[subjects]
    assert tj.fit_probe(model, prompts, noise, at=site).r2 > 0.99
    for groups in (torch.tensor(subjects), pd.Series(subjects).astype(str)):
        assert tj.fit_probe(model, prompts, noise, at=site, groups=groups).r2 < 0.5
    with pytest.raises(ValueError, match="1 groups with no prompt in common"):
        tj.fit_probe(model, prompts, noise, at=site, groups=subjects, position=0)


def last_activations(model):
    return torch.stack([x[-1] for x in activations(model, PROMPTS)])


@pytest.mark.any_host
def test_classes_in_any_form_are_found_and_their_control_is_the_majority(model):
    states = last_activations(model)
    flags = states[:, 0] > states[:, 0].quantile(0.7)
    words = np.where(flags, "yes", "no")
    forms = [flags, flags.numpy(), flags.tolist(), words, words.tolist(), pd.Series(words), pd.DataFrame({"a": words})]
    probes = [tj.fit_probe(model, PROMPTS, form, at=SITE) for form in [*forms, pd.Categorical(flags.int().tolist())]]
    assert [probe.classes for probe in probes] == [(False, True)] * 3 + [("no", "yes")] * 4 + [(0, 1)]
    assert len({(probe.accuracy, probe.control) for probe in probes}) == 1
    assert probes[0].accuracy > 0.85
    assert probes[0].control == pytest.approx(0.7, abs=0.03)
    assert (probes[0](states).argmax(1) == flags).double().mean() > 0.85
    numbers = tj.fit_probe(model, PROMPTS, flags.int(), at=SITE)
    assert numbers.classes is numbers.accuracy is None
    assert "regression" in repr(numbers)


def test_every_token_can_have_a_class(model):
    prompts = [[token % 12 for token in prompt] for prompt in PROMPTS[:60]]
    labels = [["abc"[token % 3] for token in prompt] for prompt in prompts]
    probe = tj.fit_probe(model, prompts, labels, at="hook_embed")
    assert probe.accuracy == 1 > 0.5 > probe.control


@pytest.mark.any_host
@pytest.mark.parametrize("classes", [True, False])
def test_the_error_is_the_spread_over_independent_samples(model, classes):
    """With near-copies in groups, which would halve an error that counted prompts."""
    probes, generator = [], torch.Generator().manual_seed(0)
    signal = model.W_E.detach()[:, 0] / model.W_E.detach()[:, 0].std()
    for _ in range(40):
        lasts = torch.randint(models.VOCAB, (200,), generator=generator)
        values = (signal[lasts] + 0.7 * torch.randn(200, generator=generator)).repeat_interleave(4)
        prompts = [
            [group % 50, group // 50, copy, last] for group, last in enumerate(lasts.tolist()) for copy in range(4)
        ]
        options = {"at": "hook_embed", "groups": np.arange(800) // 4, "held_out": 0.3}
        probes.append(tj.fit_probe(model, prompts, values > 0 if classes else values, **options))
    scores = np.array([probe.accuracy if classes else probe.r2 for probe in probes])
    assert np.mean([probe.error for probe in probes]) == pytest.approx(scores.std(ddof=1), rel=0.3)


@pytest.mark.any_host
def test_the_control_is_what_meaningless_labels_score(model):
    draws = np.random.default_rng(0).choice(["a", "b", "c"], (30, 150), p=[0.5, 0.3, 0.2])
    probes = [tj.fit_probe(model, PROMPTS[:150], labels, at=SITE) for labels in draws]
    gains = np.array([probe.accuracy - probe.control for probe in probes])
    assert abs(gains.mean()) < 3 * gains.std(ddof=1) / 30**0.5
    assert (gains > [2 * probe.error for probe in probes]).mean() <= 0.1


@pytest.mark.any_host
@pytest.mark.parametrize(
    ("count", "targets", "message"),
    [
        (9, torch.ones(8), "9 prompts but 8"),
        (9, torch.ones(9), "do not vary"),
        (3, models.vector(3), "too few"),
        (9, ["a"] * 9, "two classes"),
        (9, list("aaaabbbbc"), "class 'c' is in too few"),
        (9, [*"aaaabbbb", None], "entry 8 of the targets is missing"),
        (9, [["a", "b"]] * 9, "3 tokens with any BOS, but 2 labels"),
    ],
)
def test_bad_targets_are_refused(model, count, targets, message):
    with pytest.raises(ValueError, match=message):
        tj.fit_probe(model, PROMPTS[:count], targets, at=SITE)
