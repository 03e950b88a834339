"""Each fast path is broken in turn, or given a model that it does not fit, and the checks must notice."""

import dataclasses

import pytest
import torch

import tl_jacobian as tj
from tests.support import models, reference
from tests.support.reference import error
from tl_jacobian.host import parts
from tl_jacobian.jacobian.closed_form import algebra, heads, kernels, reading

RAGGED = models.prompts(7, 5, 7, 6, 6, 4)
bridge_only = pytest.mark.skipif(not models.BRIDGE, reason="only the bridge has these families")


def changed(owner, name, change):
    """A breakage: `change` is applied to what the function returns."""

    def apply(patch):
        real = getattr(owner, name)
        patch.setattr(owner, name, lambda *args, **kwargs: change(real(*args, **kwargs)))

    return apply


BREAKAGES = {
    "the cross term": changed(kernels.Dense, "weighted", torch.zeros_like),
    "the sum over prompts": changed(algebra, "_mlp_after_attention", lambda x: 1.01 * x),
    "a norm's derivative": changed(reading, "read_branch", lambda x: (dataclasses.replace(x[0], before=None), x[1])),
    "a norm's value": changed(parts.Norm, "output", lambda x: 1.2 * x),
    "a rotation's value": changed(heads, "fit_rotations", lambda x: x.mT),
    "a rotation's derivative": lambda patch: patch.setattr(heads.Turn, "pull", lambda self, y: y),
    "the query path": changed(reading, "read_attention", lambda x: (dataclasses.replace(x[0], query=None), x[1])),
    "a reading that raises": lambda patch: patch.setattr(reading, "read_mlp", lambda *_: 1 / 0),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("part", BREAKAGES)
def test_a_broken_closed_form_is_refused_in_any_precision(part, dtype, monkeypatch):
    model = models.build("llama", dtype)
    assert tj.layer_jacobians(model, RAGGED, method="closed_form").provenance.route == "closed_form"
    BREAKAGES[part](monkeypatch)
    with pytest.raises(ValueError, match="closed form does not hold"):
        tj.layer_jacobians(model, RAGGED, method="closed_form")


@pytest.mark.parametrize("part", BREAKAGES)
def test_a_broken_closed_form_falls_back_says_why_and_warns_once(part, monkeypatch):
    model = models.build("llama")
    BREAKAGES[part](monkeypatch)
    with pytest.warns(tj.SlowRouteWarning) as caught:
        stack = tj.layer_jacobians(model, RAGGED)
    assert error(stack.matrices, reference.means(model, RAGGED)[0]) < 1e-5
    assert [warning.category for warning in caught].count(tj.SlowRouteWarning) == 1
    assert all(route.partition(": ")[2] for route in stack.provenance.routes.values())


@pytest.mark.parametrize(("product", "rank"), [("dense", None), ("push", 2)])
def test_matrices_and_forward_products_are_checked_too(model, product, rank, monkeypatch):
    expected = torch.linalg.svdvals(reference.means(model, RAGGED)[1])[:2]
    changed(algebra.BlockMap, product, lambda x: 1.01 * x)(monkeypatch)
    assert error(tj.cumulative_jacobian(model, RAGGED, rank=rank).spectrum.values[:2], expected) < 1e-4
    with pytest.raises(ValueError, match=r"fails? (its|their) check"):
        tj.cumulative_jacobian(model, RAGGED, rank=rank, method="closed_form")


@pytest.mark.parametrize("kind", [torch.OutOfMemoryError, MemoryError, KeyboardInterrupt])
def test_lack_of_memory_and_interrupts_pass_through(model, kind, monkeypatch):
    def fail(*_):
        raise kind

    before = models.state(model)
    monkeypatch.setattr(reading, "read_mlp", fail)
    with pytest.raises(kind):
        tj.layer_jacobians(model, RAGGED)
    assert models.state(model) == before


def test_the_derivative_is_checked_again_in_each_chunk(model, monkeypatch):
    real = reading.read_attention

    def wrong_on_short_prompts(description, activations, *rest):
        found, output = real(description, activations, *rest)
        return dataclasses.replace(found, query=None) if activations.indices.max() < 3 else found, output

    monkeypatch.setattr(reading, "read_attention", wrong_on_short_prompts)
    with pytest.raises(ValueError, match="fails its check against autograd"):
        tj.layer_jacobians(model, models.prompts(4, *[3] * 600), method="closed_form", memory=1e-3)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_an_mlp_wider_than_one_tile(name):
    setting = "d_mlp" if not models.BRIDGE else "n_inner" if name == "gpt2" else "intermediate_size"
    model, prompts = models.build(name, **{setting: 3100}), models.prompts(*[3, 4] * 4)
    stack = tj.layer_jacobians(model, prompts, method="closed_form")
    layers, whole = reference.means(model, prompts)
    assert error(stack.matrices, layers) < models.tolerance(name)
    assert error(tj.cumulative_jacobian(model, prompts, method="closed_form").matrix, whole) < models.tolerance(name)


@pytest.mark.parametrize("seed", range(3))
def test_ablating_a_seeded_direction_cannot_blind_the_check(seed, monkeypatch):
    model = models.build("llama", torch.float32)
    BREAKAGES["the query path"](monkeypatch)
    direction = torch.randn(2, models.WIDTH, generator=torch.Generator().manual_seed(seed))
    with model.hooks(fwd_hooks=tj.ablate(direction, at="blocks.2.hook_resid_pre")):
        assert tj.layer_jacobians(model, RAGGED[0], start=1, stop=2).provenance.route == "autograd"


@bridge_only
def test_a_block_that_changes_with_the_data_is_guarded_on_every_prompt():
    from tests.support import census

    model, prompts = (
        census.build("olmo", clip_qkv=2.4),
        [[token % 40 for token in p] for p in models.prompts(*[2] * 30)],
    )
    routes = [tj.layer_jacobians(model, prompt).provenance.route for prompt in prompts]
    assert len(set(routes)) > 1
    prompts.insert(0, prompts[routes.index("closed_form")])  # The one that faces autograd is not clipped.
    assert error(tj.layer_jacobians(model, prompts).matrices, reference.means(model, prompts)[0]) < 1e-5


@bridge_only
def test_a_block_that_changes_with_the_length_is_guarded_while_recording():
    from tests.support import census

    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "llama_4_scaling_beta": 0.5,
        "original_max_position_embeddings": 8,
    }
    model, prompts = census.build("ministral3", rope_parameters=rope), [[3, 4, 5], list(range(3, 23))]
    with torch.no_grad(), tj.record_jacobians(model) as recorder:
        for prompt in prompts:
            model(torch.tensor([prompt]))
    assert recorder.result().provenance.route == "autograd+closed_form"
    assert error(recorder.result().matrices, reference.means(model, prompts)[0]) < 1e-5


def long_rope(dtype, factor):
    from tests.support import census

    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [factor] * 4}
    settings = {"original_max_position_embeddings": 8, "sliding_window": None}
    return census.bridged(census.hugging_face("phi3", rope_parameters=rope, **settings).to(dtype))


@bridge_only
def test_position_tables_that_switch_with_the_length_defeat_no_shortcut():
    model = long_rope(torch.float32, 4.0)
    prompts, futures = [list(range(n, 2 * n)) for n in (12, 10, 9, 7, 6, 6)], [[9], [20, 21, 22, 23]]
    for position in (-1, 5):
        found = tj.layer_jacobians(model, prompts, position=position).matrices
        assert error(found, reference.means(model, prompts, position)[0]) < 1e-5
    with pytest.warns(tj.SlowRouteWarning, match="length of the pass"):
        matrix = tj.logit_matrix(model, prompts[3:], futures, columns=range(40))
    assert error(matrix.values, reference.logit_matrix(model, prompts[3:], futures)) < 1e-5
    for sample in tj.sample_from_model(model, 2, 20, temperature=0):
        assert sample[1:] == [int(model(torch.tensor([sample[:n]]))[0, -1].argmax()) for n in range(1, 21)]


@bridge_only
def test_half_precision_notices_a_slight_switch_of_position_tables():
    histories = [list(range(n, 2 * n)) for n in (7, 6)]
    for factor, route in ((1.0, "trees"), (1.1, "plain")):
        assert tj.logit_matrix(long_rope(torch.bfloat16, factor), histories, [[9], [4, 5, 6]]).provenance.route == route


@bridge_only
def test_a_window_that_no_setting_names_is_found_on_the_real_lengths(monkeypatch):
    monkeypatch.setattr("tl_jacobian.logits.grid.Grid._tree_widths", lambda self: [64])
    model, futures = models.build("mistral", sliding_window=8), [[1, 2, 3], [4, 5]]
    for length, route in ((4, "trees"), (7, "cache")):
        histories = models.prompts(length, 3)
        matrix = tj.logit_matrix(model, histories, futures, columns=range(50))
        assert matrix.provenance.route == route
        assert error(matrix.values, reference.logit_matrix(model, histories, futures)) < 1e-6


def test_a_black_box_that_mixes_rows_or_looks_ahead_is_run_plainly():
    toy, histories, futures = tj.LowRankToy(), [[1, 2], [3, 4], [5, 6]], [[7], [7, 8]]
    for axis, route in ((0, "alone"), (1, "plain")):

        def box(tokens, axis=axis):
            return toy(tokens) + toy(tokens).mean(axis, keepdim=True)

        matrix = tj.logit_matrix(box, histories, futures, columns=range(29))
        assert matrix.provenance.route == route
        assert error(matrix.values, reference.logit_matrix(box, histories, futures)) < 1e-9


def test_a_model_that_mixes_rows_is_not_batched(model, monkeypatch):
    kind = type(model.blocks[1].mlp)
    monkeypatch.setattr(kind, "forward", lambda self, x, real=kind.forward: real(self, x + x.mean(0)))
    prompts = models.prompts(*[5] * 6)
    assert error(tj.layer_jacobians(model, prompts).matrices, reference.means(model, prompts)[0]) < 1e-9


@pytest.mark.parametrize(("site", "message"), [("forward", "identity|not on the gradient"), ("mlp", "hook_mlp_out")])
def test_a_missing_derivative_is_an_error_and_not_the_identity(model, site, message, monkeypatch):
    block = model.blocks[1]
    for part in [block.mlp] if site == "mlp" else [block.mlp, block.attn]:
        monkeypatch.setattr(type(part), "forward", torch.no_grad()(type(part).forward))
    with pytest.raises(ValueError, match=message):
        tj.layer_jacobians(model, RAGGED)
    if site == "forward":
        with pytest.raises(ValueError, match="identity"), tj.record_jacobians(model):
            model(torch.tensor(RAGGED[:1]))


@pytest.mark.parametrize("width", [7, 16])
@pytest.mark.parametrize("eps", [1e-3, 1e-6])
@pytest.mark.parametrize("centres", [False, True])
def test_a_norm_is_measured_by_calling_it(centres, eps, width):
    gain, bias = models.vector(2, width)

    def norm(x):
        x = x - centres * x.mean(-1, keepdim=True)
        return (1 + gain) * x / (x.square().mean(-1, keepdim=True) + eps).sqrt() + bias

    found = parts.measure_norm(norm, width, gain)
    assert (found.centres, found.eps) == (centres, pytest.approx(eps, rel=1e-9))
    assert max(error(found.gain, 1 + gain), error(found.bias, bias)) < 1e-12
    with pytest.raises(Exception, match="neither LayerNorm nor RMSNorm"):
        parts.measure_norm(lambda x: norm(x).tanh(), width, gain)
