"""Jacobians are those of the model as hooked, and leave it as it was."""

import functools

import pytest
import torch

import tl_jacobian as tj
from tests.support import models, reference
from tests.support.reference import error

PROMPTS = models.prompts(7, 5, 7, 6, 5)
V = models.vector()


def in_place(x, hook):
    x[:, 3] *= 0.5


def only_for_short_prompts(x, hook):
    return x.tanh() if x.shape[1] == 5 else x


HOOKS = {
    "nonlinear between blocks": [("blocks.2.hook_resid_pre", lambda x, hook: x + x.tanh())],
    "nonlinear after the last block": [("blocks.3.hook_resid_post", lambda x, hook: x.sin())],
    "inside a block": [("blocks.1.hook_mlp_out", lambda x, hook: x * x)],
    "in place at one position": [("blocks.1.hook_resid_post", in_place)],
    "last position": [("blocks.1.hook_attn_out", lambda x, hook: torch.cat([x[:, :-1], 3 * x[:, -1:]], 1))],
    "mixes positions": [("blocks.1.hook_resid_post", lambda x, hook: x - x.mean(1, keepdim=True))],
    "some prompts only": [("blocks.0.hook_resid_post", only_for_short_prompts)],
    "frozen pattern": [("blocks.2.attn.hook_pattern", lambda x, hook: x.detach())],
    "shifted neurons": [("blocks.2.mlp.hook_pre", lambda x, hook: x + 1)],
    "steer": tj.steer(V, at="blocks.1.hook_resid_mid", positions=[2]),
    "ablate": tj.ablate(V, at="blocks.2.hook_resid_pre"),
    "ablate and clamp in a row": tj.ablate(models.vector(3, 16, seed=1), at="blocks.1.hook_resid_post")
    + tj.clamp(models.vector(2, 16, seed=2), V, at="blocks.2.hook_resid_pre")
    + tj.steer(V, at="blocks.2.hook_resid_pre", positions=[2])
    + tj.ablate(models.vector(2, 16, seed=3), at="blocks.2.hook_resid_pre")
    + tj.ablate(V, at="blocks.3.hook_resid_post"),
    "ablate beside another hook": [
        *tj.ablate(V, at="blocks.1.hook_resid_post"),
        ("blocks.1.hook_resid_post", lambda x, hook: x.tanh()),
    ],
    "clamp last": tj.clamp(V, 2 * V, at="blocks.2.hook_resid_mid", positions=-1),
}


@functools.cache
def unhooked(name):
    return reference.mean_layers(models.build(name), PROMPTS)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("hooks", HOOKS)
def test_jacobians_honour_hooks(name, hooks):
    model, plain = models.build(name), unhooked(name)
    with model.hooks(fwd_hooks=HOOKS[hooks]):
        expected = reference.mean_layers(model, PROMPTS)
        assert error(plain, expected) > 1e-3
        for method in ("auto", "autograd"):
            stack = tj.layer_jacobians(model, PROMPTS, method=method)
            assert error(stack.matrices, expected) < models.tolerance(name)
        with tj.record_jacobians(model) as recorder, torch.no_grad():
            for prompt in PROMPTS:
                model(torch.tensor([prompt]))
        assert error(recorder.result().matrices, expected) < models.tolerance(name)
        end_to_end = reference.jacobian(model, PROMPTS[1], 0, 4)
        assert error(tj.cumulative_jacobian(model, PROMPTS[1]).matrix, end_to_end) < models.tolerance(name)


def test_product_of_layers_is_the_derivative_under_a_nonlinear_hook(model):
    with model.hooks(fwd_hooks=HOOKS["nonlinear between blocks"]):
        stack = tj.layer_jacobians(model, PROMPTS[0])
        assert error(stack.cumulative().matrix, reference.jacobian(model, PROMPTS[0], 0, 4)) < 1e-9
        assert stack.provenance.route == "autograd+closed_form"
        assert len(stack.provenance.hooks) == 1
        with pytest.raises(ValueError, match=r"layer 1.*active hook"):
            tj.layer_jacobians(model, PROMPTS, method="closed_form")


def test_adding_a_vector_keeps_the_closed_form(model):
    with model.hooks(fwd_hooks=[("blocks.1.hook_resid_post", lambda x, hook: x + V)]):
        assert tj.layer_jacobians(model, PROMPTS).provenance.route == "closed_form"


def test_projections_between_blocks_keep_the_closed_form(model):
    with model.hooks(fwd_hooks=HOOKS["ablate and clamp in a row"]):
        whole = tj.cumulative_jacobian(model, PROMPTS, method="closed_form")
        top = tj.cumulative_jacobian(model, PROMPTS, rank=2, method="closed_form")
        assert tj.layer_jacobians(model, PROMPTS).provenance.route == "closed_form"
    assert error(top.spectrum.values, whole.spectrum.values[:2]) < 1e-4


def test_a_recorder_opened_under_a_projection_keeps_the_closed_form(model):
    with model.hooks(fwd_hooks=HOOKS["ablate"]), tj.record_jacobians(model) as recorder:
        model(torch.tensor(PROMPTS[:1]))
    assert recorder.result().provenance.route == "closed_form"


def test_a_recorder_keeps_passes_under_different_projections_apart(model):
    lists = [[], *(tj.ablate(models.vector(seed=seed), at="blocks.2.hook_resid_pre") for seed in (1, 2))]
    expected = []
    for hooks in lists:
        with model.hooks(fwd_hooks=hooks):
            expected.append(reference.mean_layers(model, PROMPTS[:1]))
    with tj.record_jacobians(model) as recorder:
        for hooks in lists:
            model.run_with_hooks(torch.tensor(PROMPTS[:1]), fwd_hooks=hooks)
    assert error(recorder.result().matrices, torch.stack(expected).mean(0)) < 1e-9


def test_isolated_context_honours_hooks(model):
    with model.hooks(fwd_hooks=HOOKS["nonlinear between blocks"] + HOOKS["inside a block"]):
        stack = tj.layer_jacobians(model, PROMPTS, context="isolated")
        assert error(stack.matrices, reference.mean_layers(model, PROMPTS, context="isolated")) < 1e-9


def test_backward_hooks_and_torch_hooks_are_honoured(model):
    plain = reference.mean_layers(model, PROMPTS)
    with (
        model.hooks(bwd_hooks=[("blocks.1.hook_mlp_out", lambda g, hook: (2 * g,))]),
        model.blocks[2].mlp.register_forward_hook(lambda module, args, out: out.tanh()),
    ):
        expected = reference.mean_layers(model, PROMPTS)
        assert error(tj.layer_jacobians(model, PROMPTS).matrices, expected) < 1e-9
    assert min(error(plain[layer], expected[layer]) for layer in (1, 2)) > 1e-3


def test_half_precision_notices_a_hook_far_below_the_tolerance_of_the_check():
    model = models.build("llama", torch.bfloat16)
    with model.hooks(fwd_hooks=[("blocks.1.hook_mlp_out", lambda x, hook: 1.01 * x)]):
        assert tj.layer_jacobians(model, PROMPTS).provenance.route == "autograd+closed_form"


def test_the_jacobian_into_an_ablated_site_has_no_component_in_the_subspace(model):
    span = tj.Subspace(models.vector(16, 3), "blocks.2.hook_resid_pre")
    assert (span.basis.T @ tj.layer_jacobians(model, PROMPTS).matrices[1]).norm() > 0.1
    with model.hooks(fwd_hooks=tj.ablate(span)):
        assert (span.basis.T @ tj.layer_jacobians(model, PROMPTS).matrices[1]).norm() < 1e-12


def test_a_detached_stream_is_an_error_and_not_zeros(model):
    hooks = [("blocks.1.hook_resid_post", lambda x, hook: x.detach())]
    with model.hooks(fwd_hooks=hooks), pytest.raises(ValueError, match="layer 1 has no gradient path"):
        tj.layer_jacobians(model, PROMPTS)


def test_non_finite_numbers_name_the_layer_and_the_prompt(model):
    hooks = [("blocks.2.hook_mlp_out", lambda x, hook: x / 0 if x.shape[1] == 6 else x)]
    with model.hooks(fwd_hooks=hooks), pytest.raises(ValueError, match=r"layer 2 is not finite.*prompt 3"):
        tj.layer_jacobians(model, PROMPTS)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("method", ["auto", "autograd"])
def test_the_callers_mode_changes_nothing(mode, method):
    model = models.build("llama", torch.float32)
    expected = reference.mean_layers(model, PROMPTS[:1])
    with mode():
        stack = tj.layer_jacobians(model, torch.tensor(PROMPTS[0]), method=method)
    assert error(stack.matrices, expected) < 1e-5


def test_dropout_is_off_while_measuring_and_back_on_after(model):
    expected = reference.mean_layers(model, PROMPTS)
    model.train()
    before = models.state(model)
    assert error(tj.layer_jacobians(model, PROMPTS).matrices, expected) < 1e-9
    assert models.state(model) == before


@pytest.mark.parametrize(
    ("name", "site", "route"),
    [
        ("llama", "attn.hook_pattern", "autograd"),
        ("llama", "ln2.hook_scale", "autograd"),
        ("mixtral", "mlp.hook_expert_weights", "autograd"),
        ("llama", "hook_resid_mid", "closed_form"),
        ("llama", "hook_mlp_out", "closed_form"),
        ("llama", "mlp.hook_post", "closed_form"),
        ("llama", "hook_resid_post", "closed_form"),
    ],
)
def test_in_half_precision_a_constant_keeps_the_closed_form_only_where_it_cannot_change_it(name, site, route):
    model, skip = models.build(name, torch.bfloat16), torch.eye(16)
    with model.hooks(fwd_hooks=[(f"blocks.1.{site}", lambda x, hook: x + 0.03)]):
        stack = tj.layer_jacobians(model, PROMPTS[0], start=1, stop=2)
        expected = reference.jacobian(model, PROMPTS[0], 1, 2).float()
    assert stack.provenance.route == route
    assert error(stack.matrices[0] - skip, expected - skip) < 0.02
