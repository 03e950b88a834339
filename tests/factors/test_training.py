import numpy as np
import pytest
import torch

import tl_jacobian as tj
from tests.support import models
from tests.support.reference import error
from tl_jacobian import worlds
from tl_jacobian.factors import muon, training
from tl_jacobian.host.toy import hidden_matrices, toy_weights

WORLD = worlds.independent([worlds.mess3(0.05, 0.9), worlds.bloch_walk()])


def small_toy(world=WORLD, **options):
    return tj.toy_transformer(world, **{"n_layers": 1, "d_model": 24, "n_ctx": 4, **options})


def test_exact_gradient_equals_the_expected_sampled_gradient():
    world = worlds.mess3(0.1, 0.8)
    model = small_toy(world, n_ctx=3).to(torch.float64)
    sequences = torch.cartesian_prod(*[torch.arange(3)] * 3)
    gradients = {}
    for targets in ("exact", "sampled"):
        losses = []
        for row in sequences[:, None]:
            sample = worlds.Sample(row, world)
            optimal = world.predict([state[:, :-1] for state in sample.states])
            logits = model(sample.with_bos()[:, :-1])
            losses.append(training.batch_loss(logits, row if targets == "sampled" else None, optimal)[0])
        gradients[targets] = [
            torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)])
            for loss in (world.log_prob(sequences).exp() @ torch.stack(losses), losses[0])
        ]
    assert error(gradients["exact"][0], gradients["sampled"][0]) < 1e-6
    assert error(gradients["exact"][1], gradients["sampled"][1]) > 0.1


@pytest.mark.any_host
def test_training_batches_pair_each_input_with_its_true_next_distribution():
    inputs, following, optimal = next(training.training_batches(WORLD, 5, 3, 0, torch.device("cpu"), torch.float64))
    assert inputs[:, 0].eq(WORLD.bos).all()
    assert torch.equal(inputs[:, 1:], following[:, :-1])
    assert error(optimal[:, 1:], WORLD.next_token_probs(inputs[:, 1:])) < 1e-12


@pytest.mark.parametrize(
    ("optimizer", "targets"),
    [
        ("adam", "exact"),
        pytest.param("adam", "sampled", marks=pytest.mark.any_host),
        pytest.param("muon", "exact", marks=pytest.mark.any_host),
    ],
)
def test_training_approaches_the_optimal_predictor(optimizer, targets):
    options = {"optimizer": optimizer, "targets": targets, "learning_rate": 0.01}
    table = tj.train_on_world(small_toy(), WORLD, steps=150, probe_at=[0, 150], **options).to_frame()
    assert 0 < table["kl"].iloc[-1] < 0.1 * table["kl"][0]
    assert table["loss"][-20:].mean() == pytest.approx(WORLD.optimal_loss(4), abs=0.06)
    assert table.dropna()["step"].tolist() == [0, 150]


@pytest.mark.any_host
def test_a_model_of_dependent_factors_passes_under_the_factored_gap():
    coins = [worlds.from_operators([[[p, 0], [0, p]], [[0, 1 - p], [1 - p, 0]]]) for p in (0.1, 0.5, 0.9)]
    world = worlds.chain([[worlds.mess3()], coins])
    history = tj.train_on_world(small_toy(world), world, steps=60, learning_rate=0.01, probe_at=[60])
    last = history.table.iloc[-1]
    assert history.factored_gap == world.factored_gap(4) > 2 * last["kl"]
    assert last["dims_99"] > last["dims"]
    assert history.plot().lines[-1].get_ydata()[0] == history.factored_gap
    assert [line.get_ydata()[0] for line in history.plot_probes().axes[1].lines] == [last["dims"], last["dims_99"]]


@pytest.mark.any_host
def test_clamping_one_factor_moves_its_own_prediction_ten_times_more_than_the_others():
    world = worlds.independent([worlds.mess3(), worlds.bloch_walk(), worlds.bloch_walk()])
    model = tj.toy_transformer(world, n_layers=1, d_model=48, n_ctx=5)
    tokens, donors = (world.sample(256, 4, seed=seed).with_bos() for seed in (1, 2))

    @torch.no_grad()
    def selectivity():
        subspaces, ratios = tj.probe_factors(model, world, n=64, frozen=4, baseline=False).subspaces, []
        donor = model.run_with_cache(donors)[1][subspaces[0].site]
        before = world.marginals(model(tokens)[:, 1:].softmax(-1))
        for index, subspace in enumerate(subspaces):
            logits = model.run_with_hooks(tokens, fwd_hooks=tj.clamp(subspace, donor))
            moved = [(a - b).abs().sum() for a, b in zip(world.marginals(logits[:, 1:].softmax(-1)), before)]
            ratios.append(moved.pop(index) / max(moved))
        return min(ratios)

    assert selectivity() < 2
    tj.train_on_world(model, world, steps=600, learning_rate=3e-3, probe_at=[])
    assert selectivity() > 10


def test_training_is_seeded_and_probing_does_not_disturb_it():
    runs = [(0, []), (0, [1, 2]), (1, [])]
    losses = [
        tj.train_on_world(small_toy(), WORLD, steps=4, seed=s, probe_at=p).table["loss"].tolist() for s, p in runs
    ]
    assert losses[0] == losses[1] != losses[2]


def test_an_interrupt_leaves_the_model_of_the_last_whole_step():
    interrupted, finished, calls = small_toy(), small_toy(), []

    def interrupt(x, hook):
        calls.append(1)
        if len(calls) == 4:
            raise KeyboardInterrupt

    options = {"decay": False, "probe_at": []}
    with interrupted.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", interrupt)]):
        modes, hooks, _, random_state = models.state(interrupted)
        with pytest.raises(KeyboardInterrupt):
            tj.train_on_world(interrupted, WORLD, **options)
        tj.train_on_world(finished, WORLD, steps=3, **options)
        assert models.state(interrupted) == (modes, hooks, models.state(finished)[2], random_state)


def test_an_interrupt_between_the_two_optimisers_leaves_no_half_step(monkeypatch):
    def interrupt(x):
        raise KeyboardInterrupt

    toy = small_toy()
    monkeypatch.setattr(muon, "orthogonalised", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tj.train_on_world(toy, WORLD, optimizer="muon", probe_at=[])
    assert all(map(torch.equal, toy.parameters(), small_toy().parameters()))


@pytest.mark.any_host
@pytest.mark.parametrize("shape", [(8, 8), (8, 20), (20, 8)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    left, _, right = torch.linalg.svd(models.vector(2, *shape).double(), full_matrices=False)
    values = torch.logspace(0, -2.5, 8).double() * torch.tensor([1e-4, 50]).double()[:, None]
    core = left.mT @ muon.orthogonalised(left * values[:, None] @ right) @ right.mT
    found = core.diagonal(dim1=1, dim2=2)
    assert error(core, found.diag_embed()) < 1e-9
    assert 0.68 < found.min() < found.max() < 1.21


def test_muon_updates_each_whole_matrix_on_every_host_by_the_plain_formula():
    toy, carrier = small_toy().to(torch.float64), small_toy().to(torch.float64)
    expected = {name: view.clone() for name, view in toy_weights(toy).items()}
    rows = {"q": 24, "k": 24, "v": 24, "o": 24, "up": 96, "down": 24}
    momenta, optimiser = dict.fromkeys(rows, 0), muon.Muon(hidden_matrices(toy))
    optimiser.param_groups[0]["lr"] = 0.1
    for step in range(3):
        for index, (weight, gradient) in enumerate(zip(toy.parameters(), carrier.parameters())):
            weight.grad = gradient.detach().copy_(models.vector(*weight.shape, seed=100 * step + index)).clone()
        optimiser.step()
        for part, n_rows in rows.items():
            name = f"blocks.0.{part}.weight"
            gradient = toy_weights(carrier)[name].reshape(n_rows, -1)
            momenta[part] = muon.MOMENTUM * momenta[part] + gradient
            left, values, right = torch.linalg.svd(gradient + muon.MOMENTUM * momenta[part], full_matrices=False)
            values = values / values.norm()
            for _ in range(5):
                values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
            expected[name] -= (
                0.1 * 0.2 * max(gradient.shape) ** 0.5 * (left * values @ right).view(expected[name].shape)
            )
    assert all(torch.allclose(view, expected[name], atol=1e-9) for name, view in toy_weights(toy).items())


@pytest.mark.parametrize(("family", "n_matrices"), [("gpt2", 6), ("llama", 7)])
def test_muon_trains_every_block_matrix_of_another_model_and_leaves_frozen_ones(family, n_matrices):
    model, world = models.build(family), worlds.from_operators([[[1 / 49]]] * 49)
    model(torch.tensor([[1, 2]])).sum().backward()
    # The bridge also lists GPT-2's joint QKV matrix, which the pass reads only as three parts.
    matrices = [weight for weight in hidden_matrices(model) if weight.grad is not None]
    before = [weight.detach().clone() for weight in matrices]
    frozen = matrices[-1].requires_grad_(False)
    tj.train_on_world(model, world, optimizer="muon", steps=1, length=2)
    assert torch.equal(frozen, before[-1])
    assert sum(not torch.equal(*pair) for pair in zip(before, matrices)) == n_matrices * models.LAYERS - 1


@pytest.mark.any_host
def test_adam_is_the_default_and_each_optimiser_has_its_own_settings():
    histories = [tj.train_on_world(small_toy(), WORLD, steps=1, probe_at=[], **o) for o in ({}, {"optimizer": "muon"})]
    settings = [[h.provenance.options[key] for key in ("optimizer", "batch_size", "learning_rate")] for h in histories]
    assert settings == [["adam", 128, 1e-3], ["muon", 64, 1e-2]]
    with pytest.raises(ValueError, match="optimizer must be one of"):
        tj.train_on_world(small_toy(), WORLD, optimizer="sgd")
    toy = small_toy()
    toy.blocks.requires_grad_(False)
    with pytest.raises(ValueError, match="none is trainable"):
        tj.train_on_world(toy, WORLD, optimizer="muon")


def test_a_saved_toy_reopens_with_the_same_logits(tmp_path):
    model, tokens = small_toy(), WORLD.sample(4, 3).with_bos()
    tj.train_on_world(model, WORLD, steps=3, probe_at=[])
    tj.save_toy(model, tmp_path / "toy")
    assert torch.equal(tj.load_toy(tmp_path / "toy")(tokens), model(tokens))
    with pytest.raises(ValueError, match="not made by toy_transformer"):
        tj.save_toy(models.build("gpt2"), tmp_path / "other")


def test_a_toy_computes_the_same_function_on_every_host():
    """Against a plain torch layer, loaded with the weights under their host-neutral names."""
    model, tokens = small_toy(), WORLD.sample(4, 3).with_bos()
    tj.train_on_world(model, WORLD, steps=3, learning_rate=0.05, probe_at=[])
    flat = {name.removeprefix("blocks.0."): view.flatten() for name, view in toy_weights(model).items()}
    layer = torch.nn.TransformerEncoderLayer(24, 3, 96, dropout=0, batch_first=True, norm_first=True)
    names = {"self_attn.in_proj_": "qkv", "self_attn.out_proj.": "o", "linear1.": ["up"], "linear2.": ["down"]}
    for prefix, parts in (names | {"norm1.": ["ln1"], "norm2.": ["ln2"]}).items():
        for kind in ("weight", "bias"):
            layer.state_dict()[prefix + kind].view(-1).copy_(torch.cat([flat[f"{part}.{kind}"] for part in parts]))
    stream = flat["embed.weight"].view(-1, 24)[tokens] + flat["pos_embed.weight"].view(-1, 24)
    stream = layer(stream, torch.nn.Transformer.generate_square_subsequent_mask(4))
    normed = torch.nn.functional.layer_norm(stream, [24], flat["ln_final.weight"], flat["ln_final.bias"])
    assert error(model(tokens), normed @ flat["unembed.weight"].view(-1, 24).T + flat["unembed.bias"]) < 1e-5


@pytest.mark.parametrize("call", [tj.train_on_world, tj.probe_factors])
def test_a_model_that_does_not_fit_the_world_is_refused(call):
    with pytest.raises(ValueError, match=r"vocabulary has 13 tokens.*needs 4"):
        call(small_toy(), worlds.mess3())
    with pytest.raises(ValueError, match="context of 4"):
        call(small_toy(), WORLD, length=4)


@pytest.mark.any_host
def test_numpy_scalars_train_the_same_model(tmp_path):
    toy = small_toy(d_model=np.int64(24), n_heads=np.int8(3), seed=np.int32(1))
    options = {"learning_rate": np.float32(0.25), "probe_at": np.array([2]), "seed": np.int32(1)}
    tj.train_on_world(toy, WORLD, steps=np.int64(2), **options).save(tmp_path / "history")
    plain = tj.train_on_world(small_toy(seed=1), WORLD, steps=2, learning_rate=0.25, probe_at=[2], seed=1)
    assert tj.load(tmp_path / "history").table.equals(plain.table)


@pytest.mark.any_host
@pytest.mark.parametrize(
    "call",
    [
        lambda: small_toy(d_model=300_000),
        lambda: small_toy(n_layers=10**9),
        lambda: small_toy(n_ctx=10**7),
        lambda: tj.train_on_world(small_toy(), WORLD, batch_size=10**11),
        lambda: tj.probe_factors(small_toy(), WORLD, frozen=10**9),
        lambda: tj.fit_probe(small_toy(), [[t] for t in range(8)], torch.rand(8, 10**6), at="blocks.0.hook_resid_post"),
    ],
)
def test_a_size_that_cannot_fit_is_refused(call):
    with pytest.raises(ValueError, match="GB of memory"):
        call()
