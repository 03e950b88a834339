"""Keeping the channel, and the errors and nulls of the channel's experiments."""

import numpy as np
import pytest
import torch

import tl_jacobian as tj
from tests.support import models, reference

SITE = "blocks.2.hook_resid_pre"
BASIS = torch.linalg.qr(models.vector(16, 16, seed=1)).Q
SPAN = tj.Subspace(BASIS[:, :3], SITE)
PROMPTS = models.prompts(6, 4, 6, 7, 1, 8)


def ablation(model, span, prompts, **options):
    return tj.ablate_channel(model, span, prompts, progress=False, **options).table.set_index("subspace")


@pytest.mark.any_host
def test_keeping_a_subspace_is_ablating_its_complement(model):
    kept = ablation(model, SPAN, PROMPTS, keep=True).loc["channel"]
    removed = ablation(model, tj.Subspace(BASIS[:, 3:], SITE), PROMPTS).loc["channel"]
    assert kept.drop("k").tolist() == pytest.approx(removed.drop("k").tolist())
    assert kept["kl"] > 1e-3
    assert ablation(model, tj.Subspace(BASIS, SITE), PROMPTS, keep=True)["kl"].abs().max() < 1e-12


@pytest.mark.any_host
def test_a_planted_channel_that_holds_everything_is_enough(model):
    with model.hooks(fwd_hooks=tj.ablate(BASIS[:, 3:].T, at=SITE)):
        found = tj.ablate_channel(model, SPAN, models.prompts(*[8] * 30), keep=True, draws=20)
    table = found.table.set_index("subspace")
    assert table["kl"]["channel"] < 1e-12 < 3 * table["kl_error"]["random"] < table["kl"]["random"]
    assert "3 dimensions kept" in repr(found)
    assert found.plot().get_xlabel() == "dimensions kept"


def test_the_components_and_the_mean_can_come_from_other_prompts(model):
    others = models.prompts(5, 6, 7, seed=5)
    streams = torch.cat([reference.run(model, prompt)[1][2][0, 1:] for prompt in others]).detach()
    principal = torch.linalg.svd(streams - streams.mean(0)).Vh[:3]
    tokens = torch.tensor(PROMPTS[:1])
    hooks = tj.clamp(principal, streams.mean(0), at=SITE, positions=range(1, 6))
    with torch.no_grad():
        clean, edited = (model.run_with_hooks(tokens, fwd_hooks=h)[0, 1:].log_softmax(-1) for h in ([], hooks))
    found = ablation(model, SPAN, PROMPTS[:1], fit_on=others).loc["principal components"]
    assert found["kl"] == pytest.approx(float((clean.exp() * (clean - edited)).sum(-1).mean()), rel=1e-6)
    assert np.isnan(found["kl_error"])


@pytest.mark.any_host
def test_the_errors_match_the_spread_over_independent_samples():
    model, fitting = models.build("toy"), models.prompts(*[8] * 8, seed=999)
    tables = [
        ablation(model, SPAN, models.prompts(*[4, 9] * 10, seed=seed), fit_on=fitting, draws=4, seed=seed)
        for seed in range(50)
    ]
    for name in ("channel", "principal components", "random"):
        for measure in ("kl", "loss_change"):
            values, errors = np.array([table.loc[name, [measure, f"{measure}_error"]] for table in tables]).T
            assert np.sqrt(np.mean(errors**2)) == pytest.approx(values.std(ddof=1), rel=0.3), (name, measure)


@pytest.mark.any_host
def test_the_overlaps_null_matches_independent_random_channels():
    feature = {"f": models.vector(2, 16, seed=999)}
    rows = [
        tj.channel_overlap(models.vector(3, 16, seed=seed), feature, draws=19, seed=np.int64(1000 + seed)).table.iloc[0]
        for seed in range(80)
    ]
    overlap, spread, p = (np.array([row[name] for row in rows]) for name in ("overlap", "chance_spread", "p_value"))
    assert abs(overlap.mean() - rows[0]["chance"]) < 3 * overlap.std() / 80**0.5
    assert spread.mean() == pytest.approx(overlap.std(), rel=0.25)
    assert (p <= 0.1).mean() < 0.2


@pytest.mark.any_host
def test_numpy_options_work_and_impossible_sizes_are_refused(model, tmp_path):
    options = {"ranks": np.array([1, 3]), "draws": np.int64(2), "seed": np.int64(1), "keep": np.True_}
    tj.ablate_channel(model, SPAN, PROMPTS, **options).save(tmp_path / "a")
    expected = tj.ablate_channel(model, SPAN, PROMPTS, ranks=[1, 3], draws=2, seed=1, keep=True)
    assert tj.load(tmp_path / "a").table.equals(expected.table)
    with pytest.raises(ValueError, match="more than 3 tokens"):
        tj.ablate_channel(model, SPAN, [[1, 2, 3]])
    with pytest.raises(ValueError, match="draws="):
        tj.ablate_channel(model, SPAN, PROMPTS, draws=10**12)
    with pytest.raises(ValueError, match="draws="):
        tj.channel_overlap(SPAN, {"a": SPAN}, draws=10**12)
