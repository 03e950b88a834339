import json

import numpy as np
import pytest
import torch

import tl_jacobian as tj
from tests.support import models
from tests.support.reference import error

SITE, V = "blocks.1.hook_resid_post", models.vector()
SPAN = tj.Subspace(models.vector(16, 3, seed=1), SITE)
TOKENS = torch.tensor(models.prompts(6, 6, 6))


@pytest.fixture(scope="module")
def model():
    """Shared, so a test that changes its model builds its own."""
    return models.build("gpt2")


def read(model, hooks, site=SITE, tokens=TOKENS, **options):
    with model.hooks(fwd_hooks=hooks):
        return model.run_with_cache(tokens, **options)[1][site]


@pytest.mark.parametrize(
    ("positions", "columns"),
    [
        (None, range(6)),
        (3, [3]),
        ([0, -1, 5], [0, 5]),
        (9, []),  # It may yet be generated.
        ([0, 1], [0, 1]),
        (np.int64(-2), [4]),
        (np.array([1, 4]), [1, 4]),
        (slice(2, None), [2, 3, 4, 5]),
        (slice(None, -1, 2), [0, 2, 4]),
        (slice(-3, None, 2), [3, 5]),
        (slice(-40, 2), [0, 1]),
        (torch.arange(6) > 3, [4, 5]),
    ],
)
def test_steer_adds_exactly_the_vector_where_asked(model, positions, columns):
    expected = read(model, []).clone()
    expected[:, list(columns)] += 2.5 * V
    assert torch.equal(read(model, tj.steer(V, at=SITE, strength=2.5, positions=positions)), expected)


def test_ablate_and_clamp_change_only_the_component_in_the_subspace(model):
    clean, donor = read(model, []), read(model, [], tokens=TOKENS.flip(1))
    outside = clean - SPAN.project(clean)
    assert error(read(model, tj.ablate(SPAN)), outside) < 1e-12
    for value in (V, donor[0], donor[:1], donor):
        assert error(read(model, tj.clamp(SPAN, value)), outside + SPAN.project(value)) < 1e-12
    short = read(model, tj.clamp(SPAN, donor[0, :4], positions=[1, 5]))
    assert (short != clean).any(-1).any(0).tolist() == [False, True, False, False, False, False]


def test_any_tensor_stands_for_the_span_of_its_rows(model):
    decoder = torch.nn.Parameter(models.vector(40, 16).half())
    rows = decoder[[3, 7, 3]]
    assert (read(model, tj.ablate(rows, at=SITE)) @ rows.double().T).abs().max() < 1e-5


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2", "olmo2", "toy"])
def test_an_edit_in_mid_block_reaches_the_skip(name):
    model = models.build(name)
    mid, attention = (read(model, tj.steer(V, at=f"blocks.1.hook_{site}")) for site in ("resid_mid", "attn_out"))
    assert error(mid, attention) < 1e-6


def test_an_edit_in_mid_block_leaves_the_users_tensors_and_the_mlps_output_alone(model):
    mid, mlp = "blocks.1.hook_resid_mid", "blocks.1.hook_mlp_out"
    clean, seen, hooks = read(model, [], mid).clone(), [], tj.steer(V, at=mid) + tj.ablate(SPAN, at=mid)
    patch = clean.clone()
    for earlier in (lambda x, hook: seen.append(x), lambda x, hook: patch):
        with model.hooks(fwd_hooks=[(mid, earlier), *hooks]):
            cache = model.run_with_cache(TOKENS)[1]
        assert error(cache[mid], clean + V - SPAN.project(clean + V)) < 1e-12
        assert error(cache[SITE], cache[mid] + cache[mlp]) < 1e-12
    assert torch.equal(seen[0], clean)
    assert torch.equal(patch, clean)


def test_an_edit_in_mid_block_gives_the_gradients_of_one_at_the_attentions_output():
    model = models.build("gpt2")

    def gradient(site):
        hooks = tj.steer(V, at=f"blocks.1.hook_{site}", positions=2)
        return read(model, hooks, "blocks.0.hook_resid_post_grad", return_type="loss", incl_bwd=True)

    assert error(gradient("resid_mid"), gradient("attn_out")) < 1e-12


def test_a_pass_that_stops_in_mid_block_leaves_no_hook_behind(model):
    mid = "blocks.1.hook_resid_mid"
    with model.hooks(fwd_hooks=tj.steer(V, at=mid)):
        before, logits = models.state(model), model(TOKENS)
        tj.logit_matrix(model, TOKENS, [[1]], at=mid)
        assert models.state(model) == before
        assert torch.equal(model(TOKENS), logits)


@pytest.mark.parametrize("site", ["hook_mlp_in", "attn.hook_result", "hook_q_input", "attn.hook_attn_scores"])
def test_a_site_that_the_host_would_ignore_is_refused(model, site):
    with pytest.raises(ValueError, match=site.rpartition(".")[2]):
        model.run_with_hooks(TOKENS, fwd_hooks=tj.steer(V, at=f"blocks.1.{site}"))


def test_a_site_that_has_been_switched_on_is_edited():
    model = models.build("gpt2")
    model.set_use_hook_mlp_in(True)
    site = "blocks.1.hook_mlp_in"
    assert error(read(model, tj.steer(V, at=site), site), read(model, [], site) + V) < 1e-12


@pytest.mark.parametrize("count", [1, 2, 3])
def test_clamps_on_consecutive_layers_do_not_undo_each_other(model, count):
    sites = [f"blocks.{layer}.hook_resid_post" for layer in range(count)]
    hooks = [hook for site in sites for hook in tj.clamp(SPAN, V, at=site)]
    for site in sites:
        assert error(SPAN.project(read(model, hooks, site)), SPAN.project(V).expand(3, 6, -1)) < 1e-12


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_prompt_beside_longer_ones_is_steered_as_it_is_alone(side):
    model, short = models.build("llama", torch.float32), TOKENS[0, :3]
    real = slice(3, 6) if side == "left" else slice(0, 3)
    tokens, mask = TOKENS.clone(), torch.ones_like(TOKENS)
    tokens[0], mask[0] = 0, 0
    tokens[0, real], mask[0, real] = short, 1
    for position in (0, 1, -1):
        hooks = tj.steer(V, at=SITE, positions=position)
        beside = read(model, hooks, tokens=tokens, attention_mask=mask)[0, real]
        assert error(beside, read(model, hooks, tokens=short[None])[0]) < 1e-5, position


@pytest.mark.any_host
def test_vectors_follow_each_activations_dtype_and_device():
    for hooks in (tj.steer(V, at=SITE), tj.ablate(SPAN, positions=0), tj.clamp(SPAN, V)):
        for x in (torch.ones(1, 2, 16, dtype=torch.bfloat16), torch.ones(1, 2, 16, device="meta")):
            edited = hooks[0][1](x, hook=None)
            assert (edited.dtype, edited.device) == (x.dtype, x.device)


def test_hooks_made_in_inference_mode_work_under_autograd(model):
    with torch.inference_mode():
        hooks = tj.ablate(models.vector(2, 16), at=SITE) + tj.clamp(V.clone(), V.clone(), at=SITE)
    with model.hooks(fwd_hooks=hooks):
        assert torch.linalg.matrix_rank(tj.layer_jacobians(model, TOKENS).matrices[1], rtol=1e-9) < 15


def test_bad_steering_is_refused(model):
    histories = tj.logit_matrix(model, models.prompts(*[3] * 16), [[1]]).history_subspace(1)
    for call in (tj.ablate, tj.steer, lambda span, at: tj.clamp(span, V, at=at)):
        with pytest.raises(ValueError, match="history subspace"):
            call(histories, at=SITE)
    with pytest.raises(ValueError, match="at must name"):
        tj.ablate(V)
    with pytest.raises(ValueError, match="one vector"):
        tj.steer(SPAN)
    with pytest.raises(ValueError, match="width 5"):
        read(model, tj.steer(V[:5], at=SITE))
    with pytest.raises(ValueError, match="donor batch of 2"):
        read(model, tj.clamp(SPAN, models.vector(2, 6, 16)))


@pytest.mark.parametrize("positions", [[[1], [3, -1], [0]], [1, (3, 5), slice(1)], "mask"])
def test_each_prompt_may_have_its_own_positions(model, positions):
    mask = torch.zeros(3, 6, dtype=torch.bool)
    mask[[0, 1, 1, 2], [1, 3, 5, 0]] = True
    hooks = tj.steer(V, at=SITE, positions=mask.numpy() if positions == "mask" else positions)
    assert torch.equal(read(model, hooks), read(model, []) + mask[..., None] * V)
    with model.hooks(fwd_hooks=hooks), pytest.raises(ValueError, match="analyses choose their own batches"):
        tj.layer_jacobians(model, TOKENS)


@pytest.mark.parametrize(
    ("positions", "message"),
    [
        (-7, "position -7 is outside prompt 0"),
        ([[1], [-7], [2]], "position -7 is outside prompt 1"),
        (32, "can never come"),
        (slice(4, -3), "selects nothing"),
        (slice(3, 3), "is empty"),
        (slice(None, None, -1), "step"),
        ([], "is empty"),
        ([[1], [2]], "lists for 2 prompts"),
        ([0, 0, 1, 0, 0, 0], "like a mask"),
        (torch.ones(3, 6, dtype=torch.long), "like a mask"),
        (torch.eye(2, dtype=torch.long), "like a mask"),
        (torch.ones(3, 5, dtype=torch.bool), r"has shape \(3, 5\)"),
        (torch.zeros(6, dtype=torch.bool), "False everywhere"),
        (True, "integer"),
        (0.5, "integer"),
        (range(10**13), "Pass a slice"),
    ],
)
def test_positions_that_cannot_be_meant_are_refused(model, positions, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read(model, tj.steer(V, at=SITE, positions=positions))


def test_a_response_with_positions_for_each_prompt_is_that_of_each_alone(model):
    prompts, positions = models.prompts(5, 3, 5), [[1], [0, -1], [3]]
    mask = [[False, True, False, False, False], [True, False, True, False, False], [False, False, False, True, False]]

    def slope(prompts, positions):
        return tj.steering_response(model, prompts, V, at=SITE, positions=positions, strengths=np.ones(1)).slope

    alone = torch.cat([slope(*pair) for pair in zip(prompts, positions)])
    assert error(slope(prompts, positions), alone) < 1e-12
    assert error(slope(prompts, mask), alone) < 1e-12
    real = torch.tensor([[1] * 5, [0, 0, 1, 1, 1], [1] * 5])
    left = {"input_ids": [prompts[0], [0, 0, *prompts[1]], prompts[2]], "attention_mask": real}
    assert error(slope(left, [mask[0], mask[1][::-1], mask[2]]), alone) < 1e-12
    assert error(slope(prompts, 1), alone) > 0.1


def test_the_smallest_edit_shows_an_unknown_hook_one_prompt_at_a_time(model):
    batches = set()
    with model.hooks(fwd_hooks=[(SITE, lambda x, hook: batches.add(len(x)))]):
        edit = tj.smallest_edit(model, TOKENS[0], np.int64(3), np.float32(0.1), at=SITE, positions=slice(-2, None))
        tj.steering_response(model, TOKENS[0], V, at=SITE)
    assert (batches, edit.positions) == ({1}, (4, 5))
    change = (model.run_with_hooks(TOKENS[:1], fwd_hooks=edit.hooks()) - model(TOKENS[:1]))[0, -1]
    assert (change[3] - change.mean()).item() == pytest.approx(0.1, rel=1e-3)


@pytest.mark.any_host
def test_a_description_tells_edits_apart_and_survives_saving(tmp_path):
    def describe(hooks):
        return json.dumps(hooks[0][1].description)

    edits = [tj.steer(V, at=SITE, positions=p) for p in (None, 1, [[1]], slice(1, None), [False, True])]
    edits += [tj.steer(V, at=SITE, strength=2), tj.steer(V.flip(0), at=SITE), tj.steer(V, at="blocks.0.hook_mlp_out")]
    edits += [tj.ablate(V, at=SITE), tj.ablate(SPAN), tj.clamp(SPAN, V), tj.clamp(SPAN, -V)]
    assert len(set(map(describe, edits))) == len(edits)
    SPAN.save(tmp_path / "span")
    assert describe(tj.ablate(tj.load(tmp_path / "span"), positions=[2, 1])) == describe(
        tj.ablate(SPAN, positions=(1, 2))
    )
    assert describe(tj.steer(V.float(), at=SITE)) == describe(tj.steer(V.float().double().numpy(), at=SITE))
