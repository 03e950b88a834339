import pytest
import torch

import tl_jacobian as tj
from tests.support import models
from tests.support.reference import error

SITE, V = "blocks.1.hook_resid_post", models.vector()
SPAN = tj.Subspace(models.vector(16, 3, seed=1), SITE)
TOKENS = torch.tensor(models.prompts(6, 6, 6))


def read(model, hooks, site=SITE, tokens=TOKENS, **options):
    with model.hooks(fwd_hooks=hooks):
        return model.run_with_cache(tokens, **options)[1][site]


@pytest.mark.parametrize(("positions", "columns"), [(None, range(6)), (3, [3]), ([0, -1, 5], [0, 5]), (9, [])])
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


@pytest.mark.parametrize("count", [1, 2, 3])
def test_clamps_on_consecutive_layers_do_not_undo_each_other(model, count):
    sites = [f"blocks.{layer}.hook_resid_post" for layer in range(count)]
    hooks = [hook for site in sites for hook in tj.clamp(SPAN, V, at=site)]
    for site in sites:
        assert error(SPAN.project(read(model, hooks, site)), SPAN.project(V).expand(3, 6, -1)) < 1e-12


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("position", [0, 1, -1])
def test_a_prompt_beside_longer_ones_is_steered_as_it_is_alone(side, position):
    model, short = models.build("llama", torch.float32), TOKENS[0, :3]
    real = slice(3, 6) if side == "left" else slice(0, 3)
    tokens, mask = TOKENS.clone(), torch.ones_like(TOKENS)
    tokens[0], mask[0] = 0, 0
    tokens[0, real], mask[0, real] = short, 1
    hooks = tj.steer(V, at=SITE, positions=position)
    assert (
        error(
            read(model, hooks, tokens=tokens, attention_mask=mask)[0, real], read(model, hooks, tokens=short[None])[0]
        )
        < 1e-5
    )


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
