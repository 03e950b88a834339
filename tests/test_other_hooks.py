"""Other people's hooks and modules give the numbers that a plain pass and plain autograd give."""

import contextlib

import pytest
import torch

import tl_jacobian as tj
from tests.support import models, reference
from tests.support.reference import error

PROMPTS, FUTURES, V = models.prompts(6, 5, 5, 5, 5), [[9], [20], [9, 4]], models.vector()
SITE = "blocks.1.hook_resid_post"


def first_row(x, hook):
    x[0, -1] += 3 * V


def gradient_hook(x, hook):
    if x.requires_grad:
        x.register_hook(lambda gradient: 2 * gradient)


def carry(origin, target):
    kept = []
    return [(origin, lambda x, hook: kept.append(x)), (target, lambda x, hook: 0.5 * (x + kept.pop()))]


def at_site(hook):
    return lambda model: model.hooks(fwd_hooks=[(SITE, hook)])


@contextlib.contextmanager
def replaced_forward(model):
    mlp = model.blocks[1].mlp
    vars(mlp)["forward"] = lambda x: type(mlp).forward(mlp, x) * x.norm()
    yield
    del vars(mlp)["forward"]


def on_every_module(model):
    def hook(module, args, output):
        return output.tanh() if module is model.blocks[1].mlp else None

    return torch.nn.modules.module.register_module_forward_hook(hook)


CHANGES = {
    "first row": at_site(first_row),
    "norm of the batch": at_site(lambda x, hook: x + 0.1 * x.norm() * V),
    "later tokens": at_site(lambda x, hook: x + x[:, -1:].tanh()),
    "gradient hook": at_site(gradient_hook),
    "backward hook": lambda m: m.hooks(bwd_hooks=[("blocks.1.hook_mlp_out", lambda g, hook: (g * float(g.shape[1]),))]),
    "within a block": lambda m: m.hooks(fwd_hooks=carry("blocks.1.hook_attn_out", "blocks.1.hook_mlp_out")),
    "the model's output": lambda m: m.register_forward_hook(lambda _, __, y: y + models.vector(50)),
    "the model's input": lambda m: m.register_forward_pre_hook(lambda _, args: ((args[0] + 1) % 50, *args[1:])),
    "the final norm": lambda m: m.ln_final.register_forward_hook(lambda _, __, y: y + y[0, 0]),
    "a replaced forward": replaced_forward,
    "every module": on_every_module,
}


def assert_plain(model, tolerance=1e-9):
    layers, whole = reference.means(model, PROMPTS)
    assert error(tj.layer_jacobians(model, PROMPTS).matrices, layers) < tolerance
    assert error(tj.cumulative_jacobian(model, PROMPTS).matrix, whole) < tolerance
    logits = reference.logit_matrix(model, PROMPTS, FUTURES)
    assert error(tj.logit_matrix(model, PROMPTS, FUTURES, columns=range(50)).values, logits) < tolerance
    return torch.cat([layers.flatten(), logits.flatten()])


@pytest.fixture(scope="module")
def unhooked():
    return assert_plain(models.build("gpt2"))


@pytest.mark.parametrize("change", CHANGES)
def test_every_analysis_sees_what_a_plain_pass_sees(model, change, unhooked):
    with CHANGES[change](model):
        assert error(assert_plain(model), unhooked) > 1e-3
        (sample,) = {tuple(row) for row in tj.sample_from_model(model, 3, 4, temperature=0, futures=True)}
        start = [1 if models.BRIDGE else 0]
        assert list(sample) == [int(model(torch.tensor([[*start, *sample[:n]]]))[0, -1].argmax()) for n in range(4)]
        response = tj.steering_response(model, PROMPTS, V, at="blocks.0.hook_resid_pre", strengths=[1, 2])
        each = [reference.run(model, p, at0=lambda x: x + V)[0][-1] - reference.run(model, p)[0][-1] for p in PROMPTS]
        assert response.to_frame()["actual"][0] == pytest.approx(
            torch.stack(each).var(-1, correction=0).mean().sqrt().item()
        )


def test_an_unknown_hook_sees_one_whole_prompt_and_a_portable_one_sees_batches(model):
    shapes = []

    def watch(x, hook):
        shapes.append(tuple(x.shape[:2]))

    with model.hooks(fwd_hooks=[(SITE, watch)]):
        tj.layer_jacobians(model, PROMPTS, position=2)
        tj.logit_matrix(model, PROMPTS, FUTURES, columns=[1, 2])
    assert {rows for rows, _ in shapes} == {1}
    assert min(width for _, width in shapes) == 5
    with model.hooks(fwd_hooks=[(SITE, tj.portable(watch))]):
        assert tj.logit_matrix(model, PROMPTS, FUTURES).provenance.route in ("trees", "cache")
    assert not hasattr(watch, "portable")


@pytest.mark.parametrize("origin", ["blocks.0.hook_resid_post", "blocks.0.hook_mlp_out"])
def test_a_product_that_leaves_out_a_carried_tensor_is_refused(model, origin):
    with model.hooks(fwd_hooks=carry(origin, SITE)):
        assert_plain(model)
        stack, tail = tj.layer_jacobians(model, PROMPTS[0]), reference.jacobian(model, PROMPTS[0], 1, 4)
        with tj.record_jacobians(model) as recorder, torch.no_grad():
            model(torch.tensor(PROMPTS[:1]))
    for found in (stack, recorder.result()):
        assert error(found.cumulative(1).matrix, tail) < 1e-9
        with pytest.raises(ValueError, match="carries a tensor into block 1"):
            found.cumulative()


def test_a_product_under_a_hook_that_looks_ahead_is_not_called_a_derivative(model):
    with CHANGES["later tokens"](model):
        product = tj.layer_jacobians(model, PROMPTS[0]).cumulative()
        assert error(product.matrix, reference.jacobian(model, PROMPTS[0], 0, 4)) > 1e-3
    assert "not a derivative" in product.kind


def test_sites_and_directions_are_read_through_a_hooked_head_or_refused(model):
    with CHANGES["the final norm"](model):
        found = tj.logit_matrix(model, PROMPTS, FUTURES, columns=range(50), at="blocks.3.hook_resid_post")
        assert error(found.values, reference.logit_matrix(model, PROMPTS, FUTURES)) < 1e-9
        with pytest.raises(ValueError, match="an active hook changes its logits"):
            tj.decode_channel(model, V)
    with model.ln_final.register_forward_hook(lambda *_: None):
        read_only = tj.decode_channel(model, V).to_frame()
    assert read_only.equals(tj.decode_channel(model, V).to_frame())


@pytest.mark.skipif(not models.BRIDGE, reason="only the bridge has these")
@pytest.mark.parametrize("family", ["granite", "opt"])
def test_the_hosts_own_hooks_are_not_the_users(family):
    from tests.support import census

    model = census.build(family, **{"residual_multiplier": 0.3} if family == "granite" else {})
    model(torch.tensor([[3, 4]]))  # Some are attached by the first pass.
    provenance = tj.logit_matrix(model, [[3, 4], [5]], FUTURES).provenance
    assert (provenance.hooks, provenance.route) == ((), "trees")


@pytest.mark.skipif(not models.BRIDGE, reason="PEFT wraps Hugging Face models")
@pytest.mark.parametrize("targets", [["q_proj", "down_proj"], ["lm_head"]])
def test_a_small_adapter_is_noticed_in_half_precision(targets):
    peft = pytest.importorskip("peft")
    from tests.support import census

    def adapted(dtype):
        base = census.hugging_face("llama").to(torch.bfloat16)
        model = peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=targets), base.to(dtype))
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.data = (0.01 * models.vector(*parameter.shape)).to(torch.bfloat16).to(dtype)
        return census.bridged(model.eval())

    exact, half, prompts = adapted(torch.float32), adapted(torch.bfloat16), [[3, 4, 5], [6, 7]]
    assert error(tj.layer_jacobians(exact, prompts).matrices, reference.means(exact, prompts)[0]) < 1e-5
    logits = tj.logit_matrix(exact, prompts, FUTURES, columns=range(40)).values
    assert error(logits, reference.logit_matrix(exact, prompts, FUTURES)) < 1e-5
    if targets == ["lm_head"]:
        assert tj.logit_matrix(half, prompts, FUTURES, columns="all").values is not None  # No formula stood in.
    else:
        assert "adapter" in tj.layer_jacobians(half, prompts).provenance.routes["blocks.1"]


@pytest.mark.parametrize("error_term", [False, True])
@pytest.mark.parametrize(
    ("site", "width"),
    [
        ("blocks.1.hook_resid_pre", 16),
        ("blocks.1.hook_resid_mid", 16),
        ("blocks.3.hook_resid_post", 16),
        ("blocks.1.hook_mlp_out", 16),
        ("blocks.2.mlp.hook_post", 24),
    ],
)
def test_an_attached_autoencoder_is_a_hook(site, width, error_term):
    sae_lens = pytest.importorskip("sae_lens")
    from sae_lens.saes.sae import SAEMetadata

    model, plain = models.build("llama", torch.float32), models.build("llama", torch.float32)
    if models.BRIDGE:
        from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge

        model.__class__ = SAETransformerBridge  # As its boot_transformers does.
        model._acts_to_saes, model._transcoder_output_hooks = {}, {}
    else:
        model = sae_lens.HookedSAETransformer(model.cfg).eval()
        model.load_state_dict(plain.state_dict())
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        sae = sae_lens.StandardSAE(sae_lens.StandardSAEConfig(width, 32, metadata=SAEMetadata(hook_name=site)))
    model.add_sae(sae, use_error_term=error_term)

    with plain.hooks(fwd_hooks=[(site, lambda x, hook: sae(x) + error_term * (x - sae(x)).detach())]):
        (layers, whole), logits = reference.means(plain, PROMPTS), reference.logit_matrix(plain, PROMPTS, FUTURES)
    stack = tj.layer_jacobians(model, PROMPTS)
    assert stack.provenance.route == "autograd+closed_form"
    assert error(stack.matrices, layers) < 1e-5
    assert error(tj.cumulative_jacobian(model, PROMPTS).matrix, whole) < 1e-5
    assert error(tj.logit_matrix(model, PROMPTS, FUTURES, columns=range(50)).values, logits) < 1e-5
    model.reset_saes()
    with pytest.raises(ValueError, match="hooks"):
        tj.merge([stack, tj.layer_jacobians(model, PROMPTS)])


def test_a_position_before_the_start_of_a_prompt_is_an_error_in_analyses_too(model):
    with model.hooks(fwd_hooks=tj.steer(V, at=SITE, positions=[0, -6])):
        assert tj.logit_matrix(model, PROMPTS, FUTURES).provenance.hooks
        with pytest.raises(ValueError, match="position -6"):
            tj.logit_matrix(model, PROMPTS, [[]])
        with pytest.raises(ValueError, match="position -6"):
            tj.layer_jacobians(model, PROMPTS)


@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_hook_that_reuses_a_blocks_input_keeps_that_path(model, layer, share):
    kept, blocks = [], f"blocks.{layer}."
    hooks = [
        (blocks + "hook_resid_pre", lambda x, hook: kept.append(x)),
        (blocks + "hook_resid_post", lambda x, hook: kept[-1] + share * (x - kept[-1]) if share else kept[-1]),
    ]
    eye, plain = torch.eye(16), reference.jacobian(model, PROMPTS[0], layer, layer + 1)
    with model.hooks(fwd_hooks=hooks):
        expected = reference.jacobian(model, PROMPTS[0], layer + 1, 4) @ (eye + share * (plain - eye))
        assert error(tj.layer_jacobians(model, PROMPTS[0]).cumulative(layer).matrix, expected) < 1e-9
        assert error(tj.cumulative_jacobian(model, PROMPTS[0], start=layer).matrix, expected) < 1e-9
        across = tj.prompt_jacobians(model, [PROMPTS[0]] * 2, start=layer, source=[0, -1])
        assert error(across[1].dense(), expected) < 1e-9


def test_a_skipped_block_is_left_out_of_the_end_to_end_derivative(model):
    kept = []
    with model.hooks(
        fwd_hooks=[("blocks.0.hook_resid_post", lambda x, hook: kept.append(x)), (SITE, lambda x, hook: kept[-1])]
    ):
        assert error(tj.cumulative_jacobian(model, PROMPTS[0]).matrix, reference.derivative(model, PROMPTS[0])) < 1e-9


@pytest.mark.parametrize("site", ["blocks.2.hook_resid_pre", SITE, "blocks.3.hook_resid_post", "a block"])
def test_backward_hooks_between_blocks_count(model, site):
    plain = reference.derivative(model, PROMPTS[0], to="logits")
    if site == "a block":
        hooked = model.blocks[1].register_full_backward_hook(lambda _, inputs, __: (V * inputs[0], *inputs[1:]))
    else:
        hooked = model.hooks(bwd_hooks=[(site, lambda gradient, hook: (V * gradient,))])
    with hooked:
        expected = reference.derivative(model, PROMPTS[0], to="logits")
        assert error(expected, plain) > 0.1
        assert error(tj.prompt_jacobians(model, PROMPTS[0], to="logits")[0].dense(), expected) < 1e-9
        stack = tj.layer_jacobians(model, PROMPTS[0])
        if site == "a block":
            assert stack.carried == (1,)
        else:
            assert error(stack.cumulative().matrix, tj.cumulative_jacobian(model, PROMPTS[0]).matrix) < 1e-9


def test_a_hook_with_a_value_for_each_row_is_refused(model):
    rows = models.vector(5, 1, 16)
    with model.hooks(fwd_hooks=[(SITE, lambda x, hook: x + rows)]):
        for call in (tj.layer_jacobians, lambda *args: tj.logit_matrix(*args, FUTURES)):
            with pytest.raises(ValueError, match="turned a batch of 1 into one of 5"):
                call(model, PROMPTS)


def test_recording_leaves_a_retained_gradient_alone(model):
    def gradient():
        kept = []
        hooks = [("blocks.1.hook_mlp_out", lambda x, hook: x.retain_grad() or kept.append(x))]
        model.run_with_hooks(torch.tensor(PROMPTS[:1]), fwd_hooks=hooks)[0, -1, 3].backward()
        return kept[0].grad

    with tj.record_jacobians(model):
        found = gradient()
    assert error(found, gradient()) < 1e-12


def test_a_lone_token_keeps_its_position_for_our_hooks(model):
    def rank(position):
        with model.hooks(fwd_hooks=tj.ablate(models.vector(3, 16), at="blocks.3.hook_resid_post", positions=position)):
            stack = tj.layer_jacobians(model, PROMPTS, position=4, context="isolated")
        return int(torch.linalg.matrix_rank(stack.matrices[3]))

    assert [rank(0), rank(4)] == [16, 13]
    with (
        model.hooks(fwd_hooks=[(SITE, lambda x, hook: x + x[:, 2:][:, 0])]),
        pytest.raises(ValueError, match="lone token"),
    ):
        tj.layer_jacobians(model, PROMPTS, context="isolated")
