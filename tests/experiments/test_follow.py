import dataclasses

import numpy as np
import pytest
import torch

import tl_jacobian as tj
from tests.support import following, models, results
from tests.support.reference import error

PROMPTS, DIRECTION, SITE = models.prompts(6, 5, 5, 3, 2, 1), 3 * models.vector(), "blocks.2.hook_resid_pre"


def worst(model, followed, numbers=(3,), site=SITE, positions=None, direction=DIRECTION):
    def one(number):
        own = None if positions is None else positions[number]
        expected = following.changes(model, PROMPTS[number], direction, site, own)
        return following.follow_error(followed, number, *expected, direction)

    return max(map(one, numbers))


def test_follow_equals_plain_autograd_on_a_ragged_batch(family):
    model = models.build(family)
    model(torch.tensor(PROMPTS[:1]))  # On its first pass, transformers hooks a mixture of experts.
    before = models.state(model)
    followed = tj.follow(model, PROMPTS, DIRECTION, at=SITE)
    assert models.state(model) == before
    assert followed.provenance.route == "forward_mode"
    assert worst(model, followed) < models.tolerance(family)


@pytest.mark.parametrize(
    ("positions", "each"),
    [
        (-1, [[-1]] * 6),
        (slice(-2, None), [slice(-2, None)] * 6),
        ([[1, -1], [0], [2], [0, 1], [1], [0]], [[1, 5], [0], [2], [0, 1], [1], [0]]),
        (torch.tensor([[True, False, True, False, False, False]]), [[0, 2]] * 4 + [[0]] * 2),
    ],
)
def test_positions_mean_what_they_do_in_steer(model, positions, each):
    followed = tj.follow(model, PROMPTS, DIRECTION, at=SITE, positions=positions)
    assert worst(model, followed, (0, 3, 4), positions=each) < 1e-9
    assert worst(model, followed, (3,)) > 0.01


@pytest.mark.parametrize(
    "site", ["hook_embed", "blocks.2.hook_resid_mid", "blocks.2.mlp.hook_post", "blocks.3.hook_resid_post"]
)
def test_it_predicts_what_a_small_steer_does(model, site):
    direction = models.vector(models.D_MLP) if "mlp" in site else DIRECTION
    followed = tj.follow(model, PROMPTS, direction, at=site, positions=-1)

    def final(strength):
        streams = []
        steer = tj.steer(direction, at=site, strength=strength, positions=-1)
        with model.hooks(fwd_hooks=steer), following.block_outputs(model, lambda _, x: streams.append(x[0, -1])):
            model(torch.tensor(PROMPTS[3:4]))
        return streams[-1].detach()

    assert followed.final_gains()[3] == pytest.approx(
        float((final(1e-6) - final(-1e-6)).norm() / 2e-6 / direction.norm()), 1e-6
    )
    assert followed.to_frame()["cosine"].isna().all() == ("mlp" in site)


def centre_on_last_token(x, hook):
    assert len(x) == 1
    assert x.shape[1] in map(len, PROMPTS)
    return x - x[0, -1] / x.norm()


def constant_scale(x, hook):
    with torch.no_grad():
        scale = x.norm(dim=-1, keepdim=True)
    return x / scale


def halve_gradient(x, hook):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient / 2)


@pytest.mark.parametrize(
    ("hooks", "route"),
    [
        ({"fwd_hooks": tj.ablate(models.vector(2, 16), at="blocks.3.hook_resid_pre")}, "forward_mode"),
        ({"fwd_hooks": [("blocks.2.hook_mlp_out", centre_on_last_token)]}, "forward_mode"),
        ({"fwd_hooks": [("blocks.2.hook_mlp_out", lambda x, hook: x.detach())]}, "forward_mode"),
        ({"fwd_hooks": [("blocks.2.hook_mlp_out", lambda x, hook: x.mul_(2))]}, "forward_mode"),
        ({"fwd_hooks": [("ln_final.hook_normalized", lambda x, hook: x.tanh())]}, "forward_mode"),
        ({"fwd_hooks": [("blocks.2.hook_mlp_out", constant_scale)]}, "autograd"),
        ({"fwd_hooks": [("blocks.2.hook_mlp_out", tj.portable(halve_gradient))]}, "autograd"),
        ({"bwd_hooks": [("blocks.2.hook_mlp_out", lambda gradient, hook: (gradient / 2,))]}, "autograd"),
    ],
)
def test_under_hooks_it_is_what_plain_autograd_gives(model, hooks, route, recwarn):
    with model.hooks(**hooks):
        followed = tj.follow(model, PROMPTS, DIRECTION, at=SITE)
        assert sum(warning.category is tj.SlowRouteWarning for warning in recwarn) == (route == "autograd")
        streams, logits = following.changes(model, PROMPTS[3], DIRECTION, SITE)
        response = tj.steering_response(model, PROMPTS[3], DIRECTION, at=SITE, strengths=[1])
    assert following.follow_error(followed, 3, streams, logits, DIRECTION) < 1e-9
    assert error(response.slope[0] - response.slope.mean(), logits) < 1e-9
    assert followed.provenance.route == response.provenance.route == route


def test_a_hook_that_changes_the_gradient_of_one_prompt_is_noticed(model):
    def hook(x, hook):
        return constant_scale(x, hook) if x.shape[1] == 3 else x

    with model.hooks(fwd_hooks=[("blocks.2.hook_mlp_out", hook)]):
        assert worst(model, tj.follow(model, PROMPTS, DIRECTION, at=SITE)) < 1e-9


@pytest.mark.pretrained
def test_the_rounding_in_pythias_attention_is_not_taken_for_a_fault(pretrained):
    model, direction = pretrained("EleutherAI/pythia-70m"), models.vector(512)
    with model.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", lambda x, hook: x)]):  # Now every prompt is checked.
        followed = tj.follow(model, tj.sample_passages()[:4], direction, at="blocks.1.hook_resid_pre")
    assert followed.provenance.route == "forward_mode"


def test_a_backward_hook_that_is_not_linear_is_refused(model):
    hooks = [("blocks.2.hook_mlp_out", lambda gradient, hook: (gradient.sign(),))]
    with model.hooks(bwd_hooks=hooks), pytest.raises(ValueError, match="must be linear"):
        tj.follow(model, PROMPTS, DIRECTION, at=SITE)


def test_a_branch_that_passes_no_derivative_is_an_error():
    model = models.build("gpt2")
    mlp = model.blocks[3].mlp
    mlp = mlp.out.original_component if models.BRIDGE else mlp
    mlp.__class__ = type("Quantised", (type(mlp),), {"forward": torch.no_grad()(type(mlp).forward)})
    with pytest.raises(ValueError, match="no gradient passes"):
        tj.follow(model, PROMPTS, DIRECTION, at=SITE)


def test_half_precision_and_inference_mode_give_the_same_answer():
    expected = tj.follow(models.build("llama"), PROMPTS, DIRECTION, at=SITE).final_gains().to_numpy()
    for dtype, tolerance in ((torch.bfloat16, 0.05), (torch.float32, 1e-5)):
        with torch.inference_mode():
            followed = tj.follow(models.build("llama", dtype), PROMPTS, 1e-30 * DIRECTION, at=SITE)
        assert followed.provenance.route == "forward_mode"
        assert error(followed.final_gains().to_numpy().copy(), expected.copy()) < tolerance


@pytest.mark.any_host
def test_the_result_states_its_answer_draws_it_and_reopens(model, tmp_path):
    followed = tj.follow(model, PROMPTS, DIRECTION, at=SITE, positions=-1, top=3)
    table, top = followed.to_frame(), followed.top_tokens()
    assert list(table) == ["prompt", "layer", "position", "token", "gain", "cosine"]
    assert table.query("prompt == 3 and layer == 3")["token"].tolist() == list(map(str, PROMPTS[3]))
    slope = tj.steering_response(model, PROMPTS, DIRECTION, at=SITE, positions=-1, strengths=[1]).slope.mean(0)
    assert top["promotion"].tolist() == pytest.approx((slope - slope.mean()).topk(3).values.tolist())
    assert f"gain {followed.final_gains().median():.3g}" in repr(followed)
    assert f"promotes '{int(slope.argmax())}'" in repr(followed)
    for value in ("gain", "cosine"):
        drawn = followed.plot(prompt=3, value=value).images[0].get_array()
        assert drawn.mask[:, :2].all()
        assert drawn[:, 2].tolist() == table.query("prompt == 3 and position == 2")[value].tolist()
    followed.save(tmp_path / "followed")
    assert results.same(tj.load(tmp_path / "followed"), followed)


@pytest.mark.any_host
@pytest.mark.parametrize("spread", [1, 1000])
def test_explore_has_a_column_for_each_token_and_keeps_text_as_text(model, tmp_path, spread):
    followed = tj.follow(model, PROMPTS[:2], DIRECTION, at=SITE, positions=slice(1, None))
    table = followed.to_frame()
    table["token"] = table["position"].map(dict(enumerate(["a", "a", "</script>", "<b>", "$x$", "%{x}\n"])))
    table.loc[table["position"] == 1, "gain"] *= spread
    dataclasses.replace(followed, table=table).save(tmp_path / "followed")
    reopened = tj.load(tmp_path / "followed")
    figure, rows = reopened.explore(), table.query("prompt == 0")
    gain, cosine = figure.data
    assert figure.layout.xaxis.ticktext == ("a", "a", "&lt;/script&gt;", "&lt;b&gt;", "&#36;x&#36;", r"&#37;{x}\n")
    shown = np.nan_to_num(gain.z if spread == 1 else 10**gain.z)
    assert shown.flatten() == pytest.approx(rows["gain"].to_numpy())
    assert cosine.z.flatten() == pytest.approx(rows["cosine"].to_numpy(), nan_ok=True)
    cell = rows.query("layer == 3 and position == 3").iloc[0]
    numbers = f"gain {cell['gain']:.3g}, cosine {cell['cosine']:.2f}"
    assert gain.text[1][3] == f"“&lt;b&gt;”, position 3<br>after block 3<br>{numbers}"
    assert gain.text[0][0].endswith("no change")
    assert reopened.explore(-1).data[0].z.shape == (2, 5)
    assert list(reopened._plots()) == []
    ax = reopened.plot(label="$a", cmap="magma", vmax=5000)
    ax.figure.canvas.draw()
    assert (ax.images[0].cmap.name, ax.images[0].norm.vmax) == ("magma", 5000)


def test_an_edit_that_cannot_reach_the_last_token_names_no_tokens(model, tmp_path):
    followed = tj.follow(model, PROMPTS[0], DIRECTION, at="blocks.3.hook_resid_post", positions=0)
    assert followed.to_frame()["gain"].tolist() == pytest.approx([1, 0, 0, 0, 0, 0])
    followed.save(tmp_path / "followed")
    assert "does not move the last logits" in repr(tj.load(tmp_path / "followed"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"direction": torch.zeros(16)}, "direction is zero"),
        ({"direction": torch.ones(5)}, "width 5"),
        ({"at": "blocks.9.hook_resid_pre"}, "no hook point"),
        ({"at": "ln_final.hook_normalized"}, "steering_response"),
        ({"at": "blocks.1.attn.hook_pattern"}, "vector for each token"),
        ({"positions": 4}, "outside prompt 3"),
        ({"top": 0}, "top must be"),
    ],
)
def test_bad_input_is_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        tj.follow(model, PROMPTS, **{"direction": DIRECTION, "at": SITE, **options})


def test_an_edit_that_a_hook_cuts_off_is_an_error(model):
    cut = [("blocks.2.hook_resid_post", lambda x, hook: x.detach())]
    with model.hooks(fwd_hooks=cut), pytest.raises(ValueError, match="no first-order effect"):
        tj.follow(model, PROMPTS, DIRECTION, at=SITE)
