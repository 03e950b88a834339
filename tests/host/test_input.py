"""Bad input fails at once, and no analysis leaves anything behind."""

import pytest
import torch
import transformers

import tl_jacobian as tj
from tests.support import models
from tests.support.reference import error

PROMPTS, SITE, V = models.prompts(*[5, 4] * 3), "blocks.1.hook_resid_post", models.vector()
ANALYSES = {
    "layer_jacobians": lambda model: tj.layer_jacobians(model, PROMPTS),
    "autograd": lambda model: tj.layer_jacobians(model, PROMPTS, method="autograd"),
    "top_k": lambda model: tj.cumulative_jacobian(model, PROMPTS, rank=2),
    "logit_matrix": lambda model: tj.logit_matrix(model, PROMPTS, [[1, 2]]),
    "generate": lambda model: tj.fit_linear_generator(model, [3], PROMPTS, [[1, 2]]).generate(model, 3),
    "sample_from_model": lambda model: tj.sample_from_model(model, 2, 4),
    "fit_probe": lambda model: tj.fit_probe(model, PROMPTS, models.vector(6), at="blocks.3.hook_resid_post"),
    "ablate_channel": lambda model: tj.ablate_channel(model, V, PROMPTS, at=SITE),
    "steering_response": lambda model: tj.steering_response(model, PROMPTS, V, at=SITE),
    "smallest_edit": lambda model: tj.smallest_edit(model, PROMPTS[0], 3, 0.1, at=SITE),
}


@pytest.mark.parametrize("name", ANALYSES)
def test_nothing_is_left_behind_after_a_return_or_an_interrupt(model, name):
    armed = []

    def interrupt(x, hook):
        if armed:
            raise KeyboardInterrupt

    model.train()
    next(model.parameters()).requires_grad_(False)
    with model.hooks(fwd_hooks=[("blocks.2.hook_mlp_out", interrupt)]):
        before = models.state(model)
        ANALYSES[name](model)
        assert models.state(model) == before
        armed.append(True)
        with pytest.raises(KeyboardInterrupt):
            ANALYSES[name](model)
        assert models.state(model) == before
    assert models.state(model) != before


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([], {}, "list is empty"),
        ("", {}, "prompt 0 is empty"),
        ([[1], []], {}, "prompt 1 is empty"),
        ([[1] * 33], {}, "33 tokens.*at most 32.*max_tokens=32"),
        ([[1, 50]], {}, "token id 50"),
        ([[-1]], {}, "token id -1"),
        (torch.ones(2, 3), {}, "integer token ids"),
        (torch.ones(2, 3, 4, dtype=torch.long), {}, "flat list"),
        (None, {}, "NoneType"),
        ("text", {}, "no tokenizer"),
        ([[1, 2, 3], [1]], {"position": 1}, "position 1 is outside prompt 1"),
        ([[1]], {"position": -2}, "position -2"),
        ([[1]], {"position": 0.5}, "position must be an integer"),
        ([[1]], {"start": 4}, "start must be between 0 and 3"),
        ([[1]], {"start": 2, "stop": 2}, "stop must be between 3 and 4"),
        ([[1]], {"context": "alone"}, "context must be one of"),
        ([[1]], {"method": "fast"}, "method must be one of"),
        ([[1]], {"memory": 0}, "memory must be"),
        ([[1]], {"distributed": True}, "init_process_group"),
    ],
)
def test_bad_input_gets_a_clear_error(model, prompts, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tj.layer_jacobians(model, prompts, **options)


def test_every_form_of_tokens_gives_the_same_result(model):
    tokens = torch.tensor(models.prompts(4, 4))
    expected = tj.layer_jacobians(model, tokens).matrices
    for form in (tokens.tolist(), list(tokens), tokens.numpy(), tokens.int()):
        assert torch.equal(tj.layer_jacobians(model, form).matrices, expected)
    assert torch.equal(tj.layer_jacobians(model, tokens.repeat(1, 9), max_tokens=4).matrices, expected)


def test_encoders_and_other_objects_are_refused():
    with pytest.raises(TypeError, match="but got Linear"):
        tj.layer_jacobians(torch.nn.Linear(1, 1), [1])
    with pytest.raises(ValueError, match="encoder"):
        tj.layer_jacobians(models.build("toy", attention_dir="bidirectional"), [1])


@pytest.mark.skipif(not models.BRIDGE, reason="needs the bridge")
def test_bert_is_refused():
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    config = transformers.BertConfig(hidden_size=8, num_attention_heads=2, num_hidden_layers=1, vocab_size=9)
    bert = build_bridge_from_module(transformers.BertForMaskedLM(config), "BertForMaskedLM", hf_config=config)
    with pytest.raises(ValueError, match="encoder"):
        tj.layer_jacobians(bert, [1])


@pytest.mark.skipif(models.BRIDGE, reason="needs an older host")
def test_the_3x_bridge_is_refused_with_both_ways_out():
    bridges = pytest.importorskip("transformer_lens.model_bridge")
    with pytest.raises(TypeError, match=r"Upgrade.*HookedTransformer"):
        tj.layer_jacobians(object.__new__(bridges.TransformerBridge), [1])


def test_an_unknown_site_gets_a_suggestion(model):
    with pytest.raises(ValueError, match=r"perhaps to 'blocks\.1\.hook_resid_post'"):
        tj.logit_matrix(model, PROMPTS, [[1]], at="blocks.1.resid_post")


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "toy"])
def test_an_untrained_twin_is_fresh_seeded_and_leaves_the_model_alone(name):
    model = models.build(name)
    with model.hooks(fwd_hooks=tj.steer(V, at=SITE)):
        before = models.state(model)
        twins = [tj.untrained_twin(model, seed=seed) for seed in (0, 0, 1)]
        assert models.state(model) == before
    own, first, again, other = (tj.layer_jacobians(m, PROMPTS) for m in (model, *twins))
    assert [p.shape for p in twins[0].parameters()] == [p.shape for p in model.parameters()]
    assert (first.provenance.hooks, first.provenance.dtype) == ((), "float64")
    assert torch.equal(first.matrices, again.matrices)
    assert min(error(first.matrices, other.matrices), error(first.matrices, own.matrices)) > 1e-3
