import pytest
import torch

import tl_jacobian as tj
from tests.support import models, reference
from tests.support.reference import error

PROMPTS = models.prompts(7, 4, 6, 7, 3)
TOKENS = torch.tensor(models.prompts(6, 6, 6, 6))


def padded(side):
    def pad(row):
        return row + [0] * (7 - len(row)) if side == "right" else [0] * (7 - len(row)) + row

    return torch.tensor([pad(p) for p in PROMPTS]), torch.tensor([pad([1] * len(p)) for p in PROMPTS])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["gpt2", "gemma4", "mixtral", "toy"])
def test_recorder_rides_on_run_with_cache_and_changes_nothing(name, mode):
    model = models.build(name)
    expected = reference.mean_layers(model, TOKENS.tolist())
    with mode():
        plain_logits, plain_cache = model.run_with_cache(TOKENS)
        before = models.state(model)
        with tj.record_jacobians(model) as recorder:
            logits, cache = model.run_with_cache(TOKENS.clone())
    assert error(recorder.result().matrices, expected) < models.tolerance(name)
    assert recorder.result().provenance.hooks == ()
    assert torch.equal(logits, plain_logits)
    assert logits.requires_grad == plain_logits.requires_grad
    assert all(torch.equal(cache[key], plain_cache[key]) for key in plain_cache)
    assert models.state(model) == before


@pytest.mark.parametrize("method", ["auto", "autograd"])
def test_the_users_hooks_run_once_and_their_backward_pass_is_untouched(model, method):
    calls = []
    hooks = [("blocks.1.hook_resid_post", lambda x, hook: calls.append(1) or x.tanh())]

    def gradients():
        loss = model.run_with_hooks(TOKENS, fwd_hooks=hooks, return_type="loss")
        return torch.autograd.grad(loss, list(model.parameters()), allow_unused=True, materialize_grads=True)

    expected = gradients()
    with tj.record_jacobians(model, method=method):
        found = gradients()
    assert len(calls) == 2
    assert all(torch.allclose(a, b, atol=1e-12) for a, b in zip(found, expected))


@pytest.mark.parametrize("position", [-1, 0, 2])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("name", "method"), [("gpt2", "auto"), ("gpt2", "autograd"), ("gemma3", "auto")])
def test_padding_changes_nothing(name, method, side, position):
    model = models.build(name, torch.float32)
    tokens, mask = padded(side)
    with tj.record_jacobians(model, position=position, method=method) as recorder:
        model(tokens, attention_mask=mask)
    assert recorder.result().provenance.route == ("closed_form" if method == "auto" else method)
    assert error(recorder.result().matrices, reference.mean_layers(model, PROMPTS, position=position)) < 1e-5


def test_passes_add_up_and_other_analyses_do_not_count(model):
    with tj.record_jacobians(model, start=1, stop=3) as recorder:
        model(TOKENS[:1])
        assert recorder.result().n_prompts == 1
        tj.layer_jacobians(model, PROMPTS)
        model.reset_hooks()
        model(TOKENS[1:], stop_at_layer=4)
    model(TOKENS)
    assert recorder.result().n_prompts == 4
    assert error(recorder.result().matrices, reference.mean_layers(model, TOKENS.tolist())[1:3]) < 1e-9


def test_what_cannot_be_recorded_is_refused(model):
    with tj.record_jacobians(model, position=6) as recorder:
        with pytest.raises(ValueError, match="position 6 is outside row 0"):
            model(TOKENS)
        with pytest.raises(ValueError, match="did not run all of blocks"):
            model(torch.tensor(PROMPTS[:1]), stop_at_layer=2)
    with pytest.raises(ValueError, match="nothing was recorded"):
        recorder.result()


def test_weights_that_change_while_recording_are_refused(model):
    def record():
        with tj.record_jacobians(model), torch.no_grad():
            model(TOKENS)
            next(model.parameters()).add_(1)

    with pytest.raises(ValueError, match="weights changed"):
        record()
