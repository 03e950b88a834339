"""Both routes against plain autograd, on every family."""

import pytest
import torch

import tl_jacobian as tj
from tests.support import models, reference
from tests.support.reference import error

RAGGED = models.prompts(7, 5, 7, 2, 6, 1)


@pytest.mark.parametrize("context", ["full", "isolated"])
def test_both_routes_match_plain_autograd(family, context):
    model = models.build(family)
    expected = reference.mean_layers(model, RAGGED, context=context)
    for method, route in (("auto", "closed_form"), ("autograd", "autograd")):
        stack = tj.layer_jacobians(model, RAGGED, context=context, method=method)
        assert stack.provenance.route == route
        assert error(stack.matrices, expected) < models.tolerance(family)


def test_one_prompt_matches_plain_autograd_at_an_inner_position(family):
    model = models.build(family)
    stack = tj.layer_jacobians(model, RAGGED[0], position=4)
    assert stack.provenance.route == "closed_form"
    assert error(stack.matrices, reference.mean_layers(model, RAGGED[:1], position=4)) < models.tolerance(family)


@pytest.mark.parametrize("method", ["auto", "autograd"])
def test_cumulative_jacobian_is_the_mean_end_to_end_derivative(family, method):
    model = models.build(family)
    expected = torch.stack([reference.jacobian(model, prompt, 1, 4) for prompt in RAGGED]).mean(0)
    found = tj.cumulative_jacobian(model, RAGGED, start=1, method=method)
    assert error(found.matrix, expected) < models.tolerance(family)


def test_product_of_layers_equals_end_to_end_derivative(family):
    model = models.build(family)
    product = tj.layer_jacobians(model, RAGGED[0]).cumulative()
    gap = error(product.matrix, reference.jacobian(model, RAGGED[0], 0, 4))
    if family == "gemma4":
        assert gap > 1e-3
        assert "not a derivative" in repr(product)
    else:
        assert gap < models.tolerance(family)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_large_sample_gives_the_mean_of_its_parts(name):
    model, prompts = models.build(name), models.prompts(*[3, 4, 5] * 100)
    whole = tj.layer_jacobians(model, prompts)
    assert error(whole.matrices, tj.layer_jacobians(model, prompts, method="autograd").matrices) < 1e-5
    assert error(whole.matrices, tj.layer_jacobians(model, prompts, memory=1e-4).matrices) < 1e-5


@pytest.mark.parametrize("position", [0, 1, -2])
@pytest.mark.parametrize("method", ["auto", "autograd"])
def test_positions_count_each_prompts_own_tokens(model, position, method):
    stack = tj.layer_jacobians(model, RAGGED[:5], position=position, method=method, start=1, stop=3)
    assert stack.layers == range(1, 3)
    assert error(stack.matrices, reference.mean_layers(model, RAGGED[:5], position=position)[1:3]) < 1e-9


@pytest.mark.skipif(not models.BRIDGE, reason="only the bridge has Gemma 4")
def test_closed_form_covers_values_that_reuse_the_keys():
    model = models.build("gemma4", attention_k_eq_v=True, num_global_key_value_heads=1)
    stack = tj.layer_jacobians(model, RAGGED, method="closed_form")
    assert error(stack.matrices, reference.mean_layers(model, RAGGED)) < 1e-5


def test_an_activation_that_mixes_neurons_fails_the_check_and_goes_to_autograd():
    model = models.build("toy", act_fn="solu_ln")
    stack = tj.layer_jacobians(model, RAGGED)
    assert stack.provenance.route == "autograd"
    assert error(stack.matrices, reference.mean_layers(model, RAGGED)) < 1e-9
    with pytest.raises(ValueError, match="closed form does not hold for layer 0"):
        tj.layer_jacobians(model, RAGGED, method="closed_form")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma3", "olmo3"])
def test_half_precision_keeps_the_closed_form(name, dtype):
    stack = tj.layer_jacobians(models.build(name, dtype), RAGGED)
    assert stack.provenance.route == "closed_form"
    assert stack.matrices.dtype == torch.float32
    exact = reference.mean_layers(models.build(name), RAGGED)
    assert error(stack.matrices, exact) < 16 * torch.finfo(dtype).eps


@pytest.mark.parametrize("name", ["gpt2", "gemma4", "mixtral"])
def test_top_k_matches_the_full_decomposition_and_knows_that_it_is_truncated(name):
    model = models.build(name)
    full, top = tj.cumulative_jacobian(model, RAGGED), tj.cumulative_jacobian(model, RAGGED, rank=2)
    assert error(top.spectrum.values, full.spectrum.values[:2]) < 1e-4
    assert top.input_subspace(2).overlap(full.input_subspace(2)) > 0.999
    assert top.output_subspace(2).overlap(full.output_subspace(2)) > 0.999
    with pytest.raises(ValueError, match="truncated"):
        top.effective_rank()
    with pytest.raises(ValueError, match="k must be between 1 and 2"):
        top.input_subspace(3)


def test_top_k_keeps_going_on_a_flat_spectrum():
    from tl_jacobian.jacobian.top_k import top_singular

    matrix = models.vector(200, 200)
    _, values, _ = top_singular(lambda y: y @ matrix, lambda x: x @ matrix.T, 200, 5, 0, 0.0)
    assert error(values, torch.linalg.svdvals(matrix)[:5]) < 1e-4
