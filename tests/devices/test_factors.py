"""Worlds, toys and probes, wherever the user keeps the model and the tokens."""

import functools

import pytest
import torch

import tl_jacobian as tj
from tests.support import models
from tests.support.reference import error
from tl_jacobian import worlds

SITE = "blocks.2.hook_resid_post"
PAIR = worlds.independent([worlds.mess3(), worlds.sns()])
PROMPTS = models.prompts(*[2] * 30)
SMALL = {"n_layers": 1, "d_model": 6, "n_ctx": 3}
TRAINING = {"optimizer": "muon", "steps": 2, "batch_size": 4, "targets": "sampled", "probe_at": []}


def on_the_cpu(call):
    """The expected value, worked out once for every layout."""

    @functools.cache
    def expected(*args):
        with torch.device("cpu"):
            return call(*args)

    return expected


@pytest.mark.any_host
@pytest.mark.parametrize("kind", ["chain", "channel", "mixture"])
def test_a_world_gives_the_same_numbers_for_tokens_anywhere(placement, kind):
    coin = worlds.from_operators(torch.tensor([[[0.25, 0.25]] * 2] * 2, device=placement.device))
    plain = worlds.chain([[worlds.sns().to(placement.device)], [coin, worlds.sns(0.3)]])
    plain = worlds.independent([worlds.mess3(), coin]) if kind == "mixture" else plain
    world = plain if kind == "chain" else worlds.noisy(plain, 0.2, kind)
    moved, sample = (
        placement.use(world).to(placement.device),
        placement.use(world.sample(2, 2, device=placement.device)),
    )
    tokens = sample.tokens.cpu()
    assert sample.with_bos().device.type == torch.device(placement.device).type
    assert error(sample.beliefs[1].cpu(), world.beliefs(tokens.tolist())[1]) < 1e-12
    for name in ("log_prob", "joint_beliefs", "next_token_probs"):
        assert error(getattr(moved, name)(sample.tokens).cpu(), getattr(world, name)(tokens)) < 1e-12
    assert world.join([world.split(tokens)[0].tolist(), world.split(sample.tokens)[1]]).tolist() == tokens.tolist()
    assert world.marginals(torch.ones(world.vocab_size, device=placement.device))[0].sum() == world.vocab_size
    assert moved.factored_gap(2) == pytest.approx(world.factored_gap(2))
    assert kind == "mixture" or sample.hidden_states[0].shape == (2, 2)


@on_the_cpu
def toy_report():
    return tj.probe_factors(tj.toy_transformer(PAIR, **SMALL), PAIR, n=16, frozen=1)


def test_a_toy_is_the_same_on_any_device_and_trains_there(placement, tmp_path):
    if placement.layout == "split":
        pytest.skip("a toy is on one device")
    tj.save_toy(tj.toy_transformer(PAIR, **SMALL, device=placement.device), tmp_path / "toy")
    toy = tj.load_toy(tmp_path / "toy", device=placement.device)
    assert {parameter.device.type for parameter in toy.parameters()} == {torch.device(placement.device).type}
    report = placement.use(tj.probe_factors(toy, PAIR, n=16, frozen=1))
    for name in ("r2", "untrained_r2", "overlap"):
        assert error(getattr(report, name), getattr(toy_report(), name)) < 1e-2
    moved = report.to(placement.device)
    moved._repr_html_(), moved.plot_overlap(), moved.plot_beliefs()
    before = toy.W_in.detach().cpu().clone()
    placement.use(tj.train_on_world(toy, PAIR, **TRAINING))
    assert 0 < error(toy.W_in.detach().cpu(), before) < 0.2


def test_a_model_of_the_users_own_trains_in_any_layout(placement, monkeypatch):
    if placement.devices and placement.layout == "split":  # Fused Adam sorts weights by their real device.
        adam = torch.optim.Adam
        monkeypatch.setattr(torch.optim, "Adam", lambda weights, **_: adam(weights, foreach=False))
    world = worlds.from_operators([[[1 / (models.VOCAB - 1)]]] * (models.VOCAB - 1))
    history = tj.train_on_world(placement.model(), world, length=1, **TRAINING | {"steps": 1})
    assert history.table["kl"].between(0, 10).all()


@on_the_cpu
def probe(n, classes):
    tokens = torch.tensor(PROMPTS[:n])
    return tj.fit_probe(models.build("llama"), tokens, tokens[:, 0] < 25 if classes else tokens, at=SITE)


@pytest.mark.parametrize(("n", "classes"), [(12, False), (30, True)])
def test_a_probe_is_the_cpus_and_reads_on_the_device(placement, n, classes):
    model, tokens = placement.model(), torch.tensor(PROMPTS[:n], device=placement.device if classes else "cpu")
    found = placement.use(tj.fit_probe(model, tokens, tokens[:, 0] < 25 if classes else tokens, at=SITE))
    assert error(found.weight, probe(n, classes).weight) < 1e-3
    readings, moved = [], found.to(placement.device)
    model.run_with_hooks(tokens[:1].to(placement.device), fwd_hooks=found.hooks(readings) + moved.hooks(readings))
    assert torch.equal(*readings)
    assert moved.subspace.overlap(found.subspace) == pytest.approx(1)
    moved.to_frame(), moved.plot()
    if placement.devices and placement.layout != "mps":
        assert placement.devices.solved_on["cuda"] >= 2


def test_template_subspaces_are_the_cpus(placement, monkeypatch):
    """The tiny models have no tokenizer, so each word of a text is a token id."""
    monkeypatch.setattr(
        "tl_jacobian.factors.templates.read_prompts", lambda _, texts: [tuple(map(int, t.split())) for t in texts]
    )
    found = placement.use(template(placement.model()))
    assert error(found.overlap, template_on_the_cpu().overlap) < 1e-3
    placement.use(found.to(placement.device))


def template(model):
    return tj.factor_subspaces(model, "{a} {b}", {"a": [3, 4], "b": [5, 6]}, at=SITE)


template_on_the_cpu = on_the_cpu(lambda: template(models.build("llama")))
