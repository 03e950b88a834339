import numpy
import pytest
import torch

import tl_jacobian as tj
from tests.support import models
from tests.support.logits import plain_logits, shared_model
from tests.support.reference import error
from tl_jacobian.logits.packing import pack

HISTORIES = models.prompts(5, 3, 5, 1, 8, 5)
# Shared prefixes, a repeat, the empty future, and the pad, BOS and EOS ids.
FUTURES = [[7, 2, 9], [], [7, 2], [7, 0, 0, 4], [2], [1, 8, 8, 3, 0], [7, 2], [0]]
V = models.vector()


def expected_values(model, matrix, histories=HISTORIES):
    whole = plain_logits(model, histories, matrix.futures)
    return whole.gather(-1, matrix.token_ids.expand(len(histories), -1, -1))


def test_entries_match_a_plain_pass_for_each_pair(family):
    model = shared_model(family)
    matrix = tj.logit_matrix(model, HISTORIES, FUTURES, columns=6, prefixes=True)
    assert matrix.futures[:8] == tuple(map(tuple, FUTURES))
    assert set(matrix.futures) == {tuple(future[:n]) for future in FUTURES for n in range(6)}
    assert (matrix.values - expected_values(model, matrix)).abs().max() < 1e-5
    windowed = family in ("mistral", "gemma2", "gemma3", "gemma4", "olmo3")
    on_bridge = "rows" if family in models.TOYS else "cache" if windowed else "trees"
    assert matrix.provenance.route == (on_bridge if models.BRIDGE else "cache")


def test_whole_vocabulary_spectrum_matches_the_built_matrix(family):
    model = shared_model(family)
    matrix = tj.logit_matrix(model, HISTORIES, FUTURES, columns="all")
    left, values, _ = torch.linalg.svd(plain_logits(model, HISTORIES, FUTURES).flatten(1))
    assert matrix.values is None
    assert error(matrix.spectrum.values, values) < 1e-6
    assert error(matrix.history_subspace(2).project(left.T[:2]), left.T[:2]) < 1e-5


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "toy"])
def test_a_small_memory_budget_changes_nothing(name):
    model = shared_model(name)
    for memory in (1e-6, 5e-5):
        matrix = tj.logit_matrix(model, HISTORIES, FUTURES, columns=6, memory=memory)
        assert error(matrix.values, expected_values(model, matrix)) < 1e-6


def test_each_column_rule_picks_what_it_says(model):
    bos = 1 if models.BRIDGE else 0
    alone = plain_logits(model, [[bos]], FUTURES)[0]
    assert torch.equal(tj.logit_matrix(model, HISTORIES, FUTURES, columns=4).token_ids, alone.topk(4).indices)
    peaks = plain_logits(model, HISTORIES, FUTURES).amax(0)
    largest = tj.logit_matrix(model, HISTORIES, FUTURES, columns=4, choose="largest")
    assert torch.equal(largest.token_ids, peaks.topk(4).indices)
    given = tj.logit_matrix(model, HISTORIES, FUTURES, columns=torch.tensor([9, 3]))
    assert given.token_ids.tolist() == [[9, 3]] * 8
    assert error(given.values, expected_values(model, given)) < 1e-9
    assert tj.logit_matrix(model, HISTORIES, [[]], columns=999).values.shape == (6, 1, 50)


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_sites_are_read_through_the_final_norm_and_unembedding(name):
    model = shared_model(name)
    sites = ["blocks.0.hook_resid_pre", "blocks.1.hook_resid_post", "blocks.3.hook_resid_post"]
    together = tj.logit_matrix(model, HISTORIES, FUTURES, columns=5, at=sites)
    for site in sites:
        held = []
        shortcut = [(site, lambda x, hook, held=held: held.append(x)), (sites[-1], lambda x, hook, held=held: held[-1])]
        with model.hooks(fwd_hooks=shortcut):
            expected = expected_values(model, together[site])
        assert error(together[site].values, expected) < 1e-6
        assert error(tj.logit_matrix(model, HISTORIES, FUTURES, columns=5, at=site).values, expected) < 1e-6


@pytest.mark.parametrize("name", ["gpt2", "gemma3", "toy"])
@pytest.mark.parametrize(
    ("hooks", "shares"),
    [
        (tj.ablate(V, at="blocks.1.hook_resid_pre"), True),
        (tj.steer(V, at="blocks.0.hook_resid_pre", positions=[0, 4, 6]), True),
        (tj.steer(V, at="blocks.2.hook_resid_mid", positions=6), True),
        (tj.clamp(V, models.vector(7, 16), at="blocks.3.hook_resid_post"), True),
        (tj.steer(V, at="blocks.1.hook_resid_post", positions=-1), False),
        ([("blocks.1.hook_resid_post", lambda x, hook: torch.cat([x[:, :-1], x[:, -1:] + V], 1))], False),
        ([("blocks.1.hook_resid_post", lambda x, hook: x - x.mean(1, keepdim=True))], False),
    ],
)
def test_hooks_are_honoured(name, hooks, shares):
    model = shared_model(name)
    with model.hooks(fwd_hooks=hooks):
        matrix = tj.logit_matrix(model, HISTORIES, FUTURES, columns=6)
        assert error(matrix.values, expected_values(model, matrix)) < 1e-6
    assert error(matrix.values, expected_values(model, matrix)) > 1e-3
    assert (matrix.provenance.route != "alone") == shares


def test_a_hook_on_the_unembedding_is_honoured(model):
    with model.unembed.register_forward_hook(lambda module, args, logits: logits.sin()):
        matrix = tj.logit_matrix(model, HISTORIES, FUTURES, columns=6)
        assert error(matrix.values, expected_values(model, matrix)) < 1e-9


@pytest.mark.parametrize("capacity", [0, 5, 1000])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.any_host
def test_packs_spell_every_future(capacity, seed):
    futures = [tuple(t % 3 for t in future) for future in models.prompts(*[0, 1, 2, 3, 4] * 6, seed=seed)]
    packs = pack(futures, capacity)
    spelled = {
        i: tuple(torch.tensor(p.tokens)[p.visible[c]].tolist()) for p in packs for i, c in zip(p.futures, p.ends)
    }
    assert spelled == {i: future for i, future in enumerate(futures) if future}
    if capacity == 1000:
        assert len(packs[0].tokens) == len({future[:n] for future in futures for n in range(5)}) - 1


@pytest.mark.any_host
def test_kl_curve_matches_its_definition_and_obeys_its_bound(model):
    matrix = tj.logit_matrix(model, HISTORIES, FUTURES, columns=10)
    table = matrix.kl_curve(range(7))
    left, values, right = torch.linalg.svd(matrix.values.flatten(1), full_matrices=False)

    def kl(guess):
        truth, guess = (torch.distributions.Categorical(logits=x) for x in (matrix.values, guess))
        return float(torch.distributions.kl_divergence(truth, guess).mean())

    expected = [kl(((left[:, :r] * values[:r]) @ right[:r]).view_as(matrix.values)) for r in range(7)]
    assert table["kl"].tolist() == pytest.approx(expected, abs=1e-12)
    assert table["baseline"][0] == pytest.approx(kl(matrix.values.mean(0)))
    assert (table["kl"] <= table["bound"] + 1e-15).all()


@pytest.mark.any_host
def test_whole_vocabulary_matrices_merge_and_subsample_like_built_ones(model):
    merged = tj.merge([tj.logit_matrix(model, part, FUTURES, columns="all") for part in (HISTORIES[:2], HISTORIES[2:])])
    built = tj.logit_matrix(model, HISTORIES, FUTURES, columns=range(50))
    assert merged.persistence()["value"].tolist() == pytest.approx(built.persistence()["value"].tolist())
    assert merged.history_angles(built, 3)["angle"].max() < 1e-6


def test_what_cannot_fit_is_refused_before_any_work(model):
    widths = []
    with model.hooks(fwd_hooks=[("hook_embed", lambda x, hook: widths.append(x.shape[1]))]):
        with pytest.raises(ValueError, match="history 1 and future 0 have 33 tokens"):
            tj.logit_matrix(model, [[1], [1] * 30], [[1, 2, 3]])
        with pytest.raises(ValueError, match=r"GB.*columns="):
            tj.logit_matrix(model, [[1]] * 100_000, [[2]] * 100_000)
    assert not widths


@pytest.mark.parametrize("columns", [0, "some", [50], [0.5], [[1], [2]]])
@pytest.mark.any_host
def test_bad_columns_are_refused(model, columns):
    with pytest.raises((ValueError, TypeError), match="columns"):
        tj.logit_matrix(model, HISTORIES, FUTURES, columns=columns)


def test_non_finite_logits_name_the_pair(model):
    hooks = [("blocks.0.hook_resid_post", lambda x, hook: x / 0 if x.shape[1] == 13 else x)]
    with model.hooks(fwd_hooks=hooks), pytest.raises(ValueError, match="history 4 and future 5"):
        tj.logit_matrix(model, HISTORIES, FUTURES)


@pytest.mark.any_host
def test_the_toy_takes_a_numpy_seed():
    assert torch.equal(tj.LowRankToy(seed=numpy.int64(3)).shifts, tj.LowRankToy(seed=3).shifts)
