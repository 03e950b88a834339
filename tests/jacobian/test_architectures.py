"""The closed form beyond plain attention and an MLP. Each piece is held to plain autograd, and then broken."""

import dataclasses
import functools

import pytest
import torch

import tl_jacobian as tj
from tests.jacobian.test_checks import bridge_only, changed
from tests.support import following, models, reference
from tests.support.reference import error
from tl_jacobian.host import products
from tl_jacobian.jacobian.closed_form import algebra, assemble, attention, mixture, probe, reading

PROMPTS = [[token % 40 for token in prompt] for prompt in models.prompts(7, 6, 4, 6, 5, 1)]
LAST = {"start": 1, "stop": 2}
# The census has each family at its usual settings. Here each kind of mathematics is tested in depth.
ON_THE_BRIDGE = {
    "scaled branches": ("granitemoe", {"residual_multiplier": 0.3, "attention_multiplier": 0.7}),
    "norms of the sum": ("openai-gpt", {}),
    "norms before the output maps": ("bitnet", {}),
    "norms after the rotation": ("hunyuan_v1_dense", {}),
    "alibi": ("falcon", {"alibi": True, "parallel_attn": False, "multi_query": False}),
    "sinks and a clamped gate": ("gpt_oss", {}),
    "latent attention": ("deepseek_v3", {"v_head_dim": 6}),
    "latent keys alone": ("deepseek_v2", {"q_lora_rank": None}),
    "gated heads": ("laguna", {"moe_routed_scaling_factor": 2.5}),
    "a gated shared expert": ("qwen2_moe", {}),
}
ON_HOOKED = {
    "alibi": ("gpt2", {"positional_embedding_type": "alibi"}),
    "unscaled scores": ("gpt2", {"use_attn_scale": False}),
    "experts": ("mixtral", {}),
}
if models.HAS_LENS:  # So new a host also has GPT-OSS.
    ON_HOOKED["sinks"] = ("mixtral", {"original_architecture": "GptOssForCausalLM", "use_attention_sinks": True})
VARIANTS = ON_THE_BRIDGE if models.BRIDGE else ON_HOOKED


@functools.cache
def build(variant, dtype=torch.float32):
    family, settings = VARIANTS[variant]
    if not models.BRIDGE:
        return models.build(family, dtype, **settings)
    from tests.support import census

    return census.bridged(census.hugging_face(family, **settings).to(dtype))


@functools.cache
def derivatives(variant):
    return torch.stack([reference.derivative(build(variant), prompt, 1, 2) for prompt in PROMPTS])


@pytest.mark.parametrize("variant", VARIANTS)
def test_sums_matrices_and_products_match_plain_autograd(variant):
    model, expected = build(variant), derivatives(variant)
    assert error(tj.layer_jacobians(model, PROMPTS, method="closed_form", **LAST).matrices[0], expected.mean(0)) < 1e-5
    found, v = tj.prompt_jacobians(model, PROMPTS, method="closed_form", **LAST), models.vector().float()
    assert max(error(found.dense(), expected), error(found @ v, expected @ v), error(v @ found, v @ expected)) < 1e-5


@pytest.mark.parametrize("variant", VARIANTS)
def test_frozen_norms_and_patterns_are_those_of_autograd(variant):
    for kind in ("norms", "patterns"):
        closed, general = (
            tj.layer_jacobians(build(variant), PROMPTS[2], freeze=kind, method=method, **LAST).matrices
            for method in ("closed_form", "autograd")
        )
        assert error(closed, general) < 1e-5
        assert error(closed[0], derivatives(variant)[2]) > 1e-3


@pytest.mark.skipif(not models.HAS_LENS, reason="this host has no JacobianLens")
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_lens_keeps_its_closed_form(variant):
    lens = tj.fit_jacobian_lens(build(variant), PROMPTS[1:2], skip_first_positions=2)
    assert set(lens.metadata["routes"].values()) == {"closed_form"}
    assert following.lens_error(lens, following.lens(build(variant), PROMPTS[1:2], 2)) < 1e-5


@bridge_only
def test_both_routes_find_the_same_heads_where_values_are_wider_than_the_host_thinks():
    from tests.support import census

    model = census.build("deepseek_v3", qk_nope_head_dim=8, qk_rope_head_dim=4, v_head_dim=8)
    closed, general = (
        tj.attribute_rank(model, PROMPTS[:2], heads=True, method=method, start=1).to_frame()
        for method in ("closed_form", "autograd")
    )
    assert general["part"].tolist() == closed["part"].tolist() == ["attention", "mlp", "L1H0", "L1H1"]
    assert general["effective_rank"].tolist() == pytest.approx(closed["effective_rank"].tolist(), rel=1e-4)


@bridge_only
@pytest.mark.parametrize(
    "variant", ["norms of the sum", "norms before the output maps", "latent attention", "gated heads"]
)
def test_a_head_is_held_constant_as_if_detached(variant):
    model = build(variant)
    table = tj.attribute_rank(model, PROMPTS[:4], heads=True, method="closed_form", start=1).to_frame()

    def detach_second_head(_, __, z):
        first, second = z.flatten(2).chunk(2, -1)
        return torch.cat([first, second.detach()], -1).view(z.shape)

    with model.blocks[1].attn.o.hook_in.register_forward_hook(detach_second_head):
        expected = torch.stack([reference.derivative(model, prompt, 1) for prompt in PROMPTS[:4]]).mean(0)
    assert table.set_index("part")["effective_rank"]["L1H1"] == pytest.approx(reference.effective_rank(expected), 1e-4)


def misread(name, **fields):
    return changed(reading, name, lambda found: (dataclasses.replace(found[0], **fields), found[1]))


def mismeasured(name, **fields):
    return changed(probe, name, lambda found: dataclasses.replace(found, **fields))


def misrouted(**fields):
    return changed(
        probe, "_with_router", lambda x: dataclasses.replace(x, router=dataclasses.replace(x.router, **fields))
    )


def without_shared_gate(found):
    return dataclasses.replace(found[0], outputs=None), found[1]


BREAKAGES = {
    "the scale of the scores": ("scaled branches", mismeasured("_with_scores", scale=1.0)),
    "a branch's gain": ("scaled branches", mismeasured("_measured", gain=1.0)),
    "the direction of a norm of the sum": ("norms of the sum", misread("read_branch", on_sum=None)),
    "the scale of a norm of the sum": ("norms of the sum", misread("read_branch", sum_scale=None)),
    "the sum through norms": ("norms of the sum", changed(algebra.BlockMap, "_sum_with_norms", lambda x: 1.01 * x)),
    "an inner norm": ("norms before the output maps", misread("read_branch", inner=None)),
    "the pairs that rotate": ("norms after the rotation", mismeasured("_with_turns", rotary=None)),
    "the slopes": ("alibi", mismeasured("_with_scores", slopes=torch.ones(2))),
    "a sink's value": ("sinks and a clamped gate", mismeasured("_with_turns", sinks=None)),
    "a sink's derivative": ("sinks and a clamped gate", changed(attention, "_read_scores", lambda x: (x[0], None))),
    "a latent's norm": ("latent attention", changed(assemble._Assembler, "_attention_path", lambda x: (x[0], []))),
    "the common key": ("latent attention", misread("read_attention", common_key=None)),
    "a gate's function": ("gated heads", mismeasured("_with_gate", activation=torch.tanh)),
    "a gate's path": ("gated heads", misread("read_attention", gate=None)),
    "the router's form": ("a gated shared expert", misrouted(form="sigmoid")),
    "the router's scale": ("gated heads", misrouted(scale=1.0)),
    "the router's derivative": ("gated heads", changed(mixture, "routing_weights", lambda x: (x[0], 0 * x[1]))),
    "the shared expert": ("a gated shared expert", misread("read_mixture", shared=None)),
    "the shared expert's gate": ("a gated shared expert", changed(mixture, "read_shared", without_shared_gate)),
    "an expert's prompts": (
        "gated heads",
        changed(algebra.BranchMap, "select", lambda x: x.scaled(0 * x.reads[:, :1, :1])),
    ),
}


@bridge_only
@pytest.mark.parametrize("part", BREAKAGES)
def test_a_wrong_description_or_derivative_costs_only_speed(part, monkeypatch):
    variant, breakage = BREAKAGES[part]
    breakage(monkeypatch)
    with pytest.warns(tj.SlowRouteWarning, match="does not reproduce|fails its check"):
        stack = tj.layer_jacobians(build(variant), PROMPTS[:4], **LAST)
    assert error(stack.matrices[0], derivatives(variant)[:4].mean(0)) < 1e-5


@bridge_only
def test_a_graph_free_pass_may_use_the_faster_product(monkeypatch):
    model, shapes = models.build("neox", torch.float32), []
    expected = reference.means(model, PROMPTS)[0][1]
    monkeypatch.setattr(products, "LARGE_PRODUCT", 0)
    monkeypatch.setattr(products, "times", lambda x, w, real=products.times: shapes.append(x.shape) or real(x, w))
    before = models.state(model)
    assert error(tj.layer_jacobians(model, PROMPTS, method="closed_form", **LAST).matrices[0], expected) < 1e-5
    assert shapes
    assert models.state(model) == before


@pytest.mark.parametrize("variant", VARIANTS)
def test_half_precision_keeps_the_closed_form(variant):
    closed, general = (
        tj.layer_jacobians(build(variant, torch.bfloat16), PROMPTS[:4], method=method, **LAST).matrices
        for method in ("closed_form", "autograd")
    )
    assert error(closed, general) < 0.03


@bridge_only
def test_a_gate_that_is_near_zero_by_chance_keeps_the_closed_form():
    from tests.support import census

    model = census.build("qwen2_moe")
    _, cache = model.run_with_cache(torch.tensor(PROMPTS[:1]), names_filter="blocks.1.ln2.hook_out")
    x, weight = cache["blocks.1.ln2.hook_out"][0, -1], model.blocks[1].mlp.shared_expert_gate.original_component.weight
    weight.data -= (weight.data @ x) * x / (x @ x)
    assert tj.layer_jacobians(model, PROMPTS[0]).provenance.route == "closed_form"


def test_a_token_that_shows_no_rotation_takes_autograd_and_later_ones_do_not():
    model, prompts = models.build("llama", torch.float32), [PROMPTS[0], PROMPTS[2]]
    model.W_E.data[prompts[0][-1]] = 0
    for name, parameter in model.blocks[0].named_parameters():
        if name.rpartition(".")[2].lstrip("_").startswith("b"):
            parameter.data.zero_()
    with pytest.warns(tj.SlowRouteWarning, match="queries and keys are zero"):
        stack = tj.layer_jacobians(model, prompts, stop=1)
    assert stack.provenance.route == "autograd+closed_form"
    assert error(stack.matrices, reference.means(model, prompts)[0][:1]) < 1e-5


@pytest.mark.parametrize(
    ("site", "edit", "route"),
    [
        ("hook_expert_indices", lambda x, hook: x.clone(), "closed_form"),
        ("hook_expert_indices", lambda x, hook: (x + 1) % 4, "autograd"),
        ("hook_expert_weights", lambda x, hook: x.detach(), "autograd"),
    ],
)
def test_hooks_on_the_router_are_honoured(site, edit, route):
    model = models.build("mixtral")
    with model.hooks(fwd_hooks=[(f"blocks.1.mlp.{'gate.' * models.BRIDGE}{site}", edit)]):
        stack = tj.layer_jacobians(model, PROMPTS[:2], **LAST)
        expected = torch.stack([reference.derivative(model, prompt, 1, 2) for prompt in PROMPTS[:2]]).mean(0)
    assert error(stack.matrices[0], expected) < 1e-5
    assert stack.provenance.route == route
