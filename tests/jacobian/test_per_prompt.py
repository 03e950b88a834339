"""Each prompt's Jacobian, across tokens, to the logits and frozen, against plain autograd."""

import functools

import numpy
import pytest
import torch

import tl_jacobian as tj
from tests.support import models, reference
from tests.support.frozen import frozen
from tests.support.reference import error

RAGGED = models.prompts(7, 5, 7, 3, 6)
EVERYTHING = ("norms", "patterns", "gates")
OPTIONS = {
    "same token": {},
    "inner blocks": {"start": 1, "stop": 3, "position": [2, -1, 0, 1, -2]},
    "one source": {"source": 1, "start": 1},
    "own sources": {"source": [0, 2, -1, 1, 3], "position": [3, -1, -1, 2, 4]},
    "all tokens": {"source": "all", "position": -2},
    "logits": {"to": "logits", "start": 2},
    "all tokens to logits": {"to": "logits", "source": "all", "start": 2},
}


def expected(model, prompts=RAGGED, **options):
    def own(number):
        return {name: value[number] if isinstance(value, list) else value for name, value in options.items()}

    return torch.stack([reference.derivative(model, prompt, **own(n)) for n, prompt in enumerate(prompts)])


def assert_acts_as(operator, matrices, tolerance):
    _, d_out, d_in = matrices.shape
    u, v = models.vector(d_out).to(matrices), models.vector(d_in, seed=1).to(matrices)
    assert error(operator @ v, matrices @ v) < tolerance
    assert error(u @ operator, u @ matrices) < tolerance
    assert error(operator.dense(), matrices) < tolerance


@functools.cache
def from_first_and_last_block(name, option_name):
    model, options = models.build(name), OPTIONS[option_name]
    layers = options.get("start", 0), options.get("stop", 4) - 1
    return {layer: expected(model, **{**options, "start": layer}) for layer in layers}


@pytest.mark.parametrize("memory", [None, 1e-6])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_products_means_and_ranks_match_plain_autograd(name, options, memory):
    model, by_layer, options = models.build(name), from_first_and_last_block(name, options), OPTIONS[options]
    operator, matrices = tj.prompt_jacobians(model, RAGGED, memory=memory, **options), by_layer[min(by_layer)]
    assert_acts_as(operator, matrices, models.tolerance(name))
    mean = matrices.mean(0)
    for found in (operator.mean(), tj.cumulative_jacobian(model, RAGGED, memory=memory, **options)):
        assert error(found.matrix, mean) < models.tolerance(name)
        assert found.effective_rank() == pytest.approx(reference.effective_rank(mean), rel=1e-5)
        assert found.output_subspace(2).overlap(tj.Subspace(torch.linalg.svd(mean).U[:, :2])) > 1 - 1e-6
    ranks = operator.ranks().to_frame().set_index(["layer", "prompt"])
    for layer, each in by_layer.items():
        values = torch.linalg.svdvals(each)
        assert ranks["effective_rank"][layer].tolist() == pytest.approx(
            [*map(reference.effective_rank, each)], rel=1e-5
        )
        assert ranks["stable_rank"][layer].tolist() == pytest.approx((values / values[:, :1]).square().sum(1), rel=1e-5)


def test_every_family_on_this_host(family):
    model = models.build(family)
    for options in ({"to": "logits"}, {"source": 0}):
        operator, matrices = (
            tj.prompt_jacobians(model, RAGGED[:2], start=1, **options),
            expected(model, RAGGED[:2], start=1, **options),
        )
        assert_acts_as(operator, matrices, 1e-5)
        assert operator[1].ranks().to_frame()["effective_rank"][0] == pytest.approx(
            reference.effective_rank(matrices[1])
        )


@pytest.mark.parametrize("options", ["same token", "all tokens to logits"])
def test_it_broadcasts_and_indexes_as_a_tensor_does(model, options):
    operator, matrices = tj.prompt_jacobians(model, RAGGED, **OPTIONS[options]), expected(model, **OPTIONS[options])
    assert (len(operator), operator.shape) == (5, matrices.shape)
    d_out = matrices.shape[1]
    for index in (slice(None), 3, -1, slice(1, 4), [4, 0, 0]):
        part, dense = operator[index], matrices[index]
        assert error(part.dense(), dense) < 1e-9
        for batch in ((), (1,), dense.shape[:-2], (2, 1)):
            u, v = models.vector(*batch, 3, d_out), models.vector(*batch, 16, 3)
            for found, product in ((part @ v, dense @ v), (u @ part, u @ dense)):
                assert found.shape == product.shape
                assert error(found, product) < 1e-9
    half = models.vector(d_out).to(torch.bfloat16)
    assert error(half @ operator, half.double() @ matrices) < 1e-9
    assert error(numpy.arange(16.0) @ operator.dense()[0].T.numpy(), (operator @ numpy.arange(16.0))[0]) < 1e-9
    assert error(half.float().numpy() @ operator, half.double() @ matrices) < 1e-9


def carry():
    kept = []
    return [
        ("blocks.0.hook_mlp_out", lambda x, hook: kept.append(x)),
        ("blocks.2.hook_mlp_out", lambda x, hook: x + kept[-1]),
    ]


HOOKS = {
    "ours": lambda: {"fwd_hooks": tj.ablate(models.vector(), at="blocks.1.hook_resid_post", positions=[1, 2])},
    "unknown": lambda: {
        "fwd_hooks": [("blocks.1.hook_resid_post", lambda x, hook: x.relu() + x.softmax(-1) * x.norm())]
    },
    "carried": lambda: {"fwd_hooks": carry()},
    "backward": lambda: {"bwd_hooks": [("blocks.1.hook_mlp_out", lambda g, hook: (2 * g,))]},
    "on the head": lambda: {"fwd_hooks": [("ln_final.hook_normalized", lambda x, hook: x.tanh())]},
}


@pytest.mark.parametrize("memory", [None, 1e-6])
@pytest.mark.parametrize("hooks", HOOKS)
def test_hooks_are_honoured(model, hooks, memory):
    with model.hooks(**HOOKS[hooks]()):
        for options in ({"to": "logits"}, {"to": "logits", "source": "all"}):
            operator, matrices = (
                tj.prompt_jacobians(model, RAGGED[:2], memory=memory, **options),
                expected(model, RAGGED[:2], **options),
            )
            assert_acts_as(operator, matrices, 1e-9)
            ranks = operator.ranks().to_frame().query("layer == 0")["effective_rank"]
            assert ranks.tolist() == pytest.approx([*map(reference.effective_rank, matrices)], rel=1e-6)


@pytest.mark.parametrize("source", [None, "all"])
def test_it_answers_for_the_model_as_it_was_or_raises(model, source):
    vector = models.vector()
    with model.hooks(fwd_hooks=[("blocks.1.hook_resid_post", lambda x, hook: x * vector)]):
        matrices = expected(model, source=source)
        kept, remade = (tj.prompt_jacobians(model, RAGGED, source=source, memory=m) for m in (None, 1e-6))
        assert_acts_as(remade, matrices, 1e-9)
        vector = 2 * vector
        with pytest.raises(ValueError, match="hooks have changed"):
            remade @ vector
    assert_acts_as(kept, matrices, 1e-9)
    with pytest.raises(ValueError, match="hooks have changed"):
        remade.ranks()
    model.blocks[1].mlp.W_out.data[0] *= 2
    with pytest.raises(ValueError, match="weights have changed"):
        kept @ vector


@pytest.mark.parametrize("kinds", [["norms"], ["patterns"], ["gates"], EVERYTHING])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_frozen_jacobians_match_detaching_hooks_and_keep_the_closed_form(name, kinds):
    model = models.build(name)
    with frozen(model, kinds):
        layers, across = reference.means(model, RAGGED)[0], expected(model, source="all", to="logits")
        same = expected(model, to="logits")
    assert error(reference.means(model, RAGGED)[0], layers) > 1e-2
    for method in ("closed_form", "autograd"):
        assert error(tj.layer_jacobians(model, RAGGED, freeze=kinds, method=method).matrices, layers) < 1e-5
    assert_acts_as(tj.prompt_jacobians(model, RAGGED, freeze=kinds, to="logits", method="closed_form"), same, 1e-5)
    for memory in (None, 1e-6):
        assert_acts_as(
            tj.prompt_jacobians(model, RAGGED, freeze=kinds, source="all", to="logits", memory=memory), across, 1e-5
        )


def test_a_hooks_own_activations_are_not_frozen(model):
    with model.hooks(**HOOKS["unknown"]()):
        found = tj.prompt_jacobians(model, RAGGED[:2], freeze=EVERYTHING)
        with frozen(model, EVERYTHING):
            matrices = expected(model, RAGGED[:2])
    assert_acts_as(found, matrices, 1e-9)


def test_the_detached_map_rebuilds_the_final_stream_of_a_model_without_biases(family):
    model, prompt = models.build(family), RAGGED[3]
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or name.rpartition(".")[2].lstrip("_").startswith("b"):
            parameter.data.zero_()
    with torch.no_grad():
        _, streams = reference.run(model, prompt)

    def rebuilt(freeze):
        operator = tj.prompt_jacobians(model, [prompt] * 3, source=[0, 1, 2], freeze=freeze)
        return (operator @ streams[0][0, :, :, None]).sum(0)[:, 0]

    if family != "gemma4":  # Its blocks also read a second embedding of each token.
        assert error(rebuilt(EVERYTHING), streams[4][0, -1]) < 1e-5
        assert error(rebuilt(EVERYTHING[::2]), streams[4][0, -1]) > 1e-3
    stack = tj.layer_jacobians(model, RAGGED, freeze=EVERYTHING)
    assert stack.provenance.route == "closed_form"


def test_the_top_directions_at_the_logits_and_merged_means(model, tmp_path):
    whole = tj.cumulative_jacobian(model, RAGGED, to="logits")
    top = tj.cumulative_jacobian(model, RAGGED, to="logits", rank=2)
    assert error(top.spectrum.values, whole.spectrum.values[:2]) < 1e-4
    assert top.output_subspace(2).overlap(whole.output_subspace(2)) > 0.999
    tj.cumulative_jacobian(model, RAGGED[:2], to="logits").save(tmp_path / "part")
    merged = tj.merge([tj.load(tmp_path / "part"), tj.prompt_jacobians(model, RAGGED, to="logits")[2:].mean()])
    assert error(merged.spectrum.values, whole.spectrum.values) < 1e-9
    with pytest.raises(ValueError, match="freeze"):
        tj.merge([whole, tj.cumulative_jacobian(model, RAGGED, to="logits", freeze="norms")])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": 2, "position": 1}, "source is token 2 and position is token 1"),
        ({"source": "every"}, "source must be"),
        ({"source": 5}, "source: position 5 is outside prompt 1"),
        ({"freeze": ["norm"]}, "freeze must be one of 'norms', 'patterns', 'gates'"),
        ({"to": "logits", "stop": 2}, "drop stop="),
        ({"source": 0, "method": "closed_form"}, "no closed form"),
    ],
)
def test_bad_options_are_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        tj.prompt_jacobians(model, RAGGED, **options)


def test_what_cannot_fit_or_multiply_is_refused(model, monkeypatch):
    operator = tj.prompt_jacobians(model, RAGGED, to="logits")
    with pytest.raises(ValueError, match=r"take \[50\]"):
        models.vector() @ operator
    monkeypatch.setattr("tl_jacobian.core.checks.free_memory", lambda device: 10_000)
    with pytest.raises(ValueError, match=r"5 Jacobians of 50 x 16 needs.*ranks"):
        operator.dense()


def test_an_interrupt_leaves_the_model_as_it_was(model, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    operator, before = tj.prompt_jacobians(model, RAGGED, memory=1e-6), models.state(model)
    monkeypatch.setattr("tl_jacobian.jacobian.per_prompt.rank_rows", interrupt)
    with pytest.raises(KeyboardInterrupt) as held:  # A notebook, too, holds on to the traceback.
        operator.ranks()
    assert held.tb
    assert models.state(model) == before


def test_equal_hooks_may_return_and_any_mode_may_be_on(model):
    hooks = tj.steer(models.vector(), at="blocks.1.hook_resid_pre")
    with model.hooks(fwd_hooks=hooks):
        operator, matrices = tj.prompt_jacobians(model, RAGGED, memory=1e-6), expected(model)
    with model.hooks(fwd_hooks=hooks), torch.inference_mode():
        assert_acts_as(operator, matrices, 1e-9)
        assert error(operator.mean().matrix, matrices.mean(0)) < 1e-9
        assert len(operator.ranks().to_frame()) == 20


@pytest.mark.parametrize("memory", [None, 1e-6])
@pytest.mark.parametrize("size", [1e-8, 3e4])
def test_products_stay_linear_in_half_precision(size, memory):
    operator, v = (
        tj.prompt_jacobians(models.build("gpt2", torch.float16), RAGGED, source=0, memory=memory),
        models.vector(),
    )
    assert error((size * v) @ operator / size, v @ operator) < 1e-2
    assert error(operator @ (size * v) / size, operator @ v) < 1e-2


def test_a_softmax_over_neurons_is_not_a_pattern():
    model = models.build("toy", act_fn="solu")
    with frozen(model, ["patterns"]):
        matrices = expected(model)
    assert_acts_as(tj.prompt_jacobians(model, RAGGED, freeze="patterns"), matrices, 1e-9)
