import pytest
import torch

import tl_jacobian as tj
from tests.support import models, reference
from tests.support.reference import error

SITE, V = "blocks.2.hook_resid_pre", models.vector()
SPAN = tj.Subspace(models.vector(16, 3, seed=1), SITE)
PROMPTS = models.prompts(6, 4, 6, 7, 1)


def logits(model, prompt, hooks=()):
    with torch.no_grad():
        return model.run_with_hooks(torch.tensor([prompt]), fwd_hooks=list(hooks))[0]


@pytest.mark.parametrize("name", ["gpt2", "gemma4", "toy"])
def test_channel_ablation_matches_plain_passes(name):
    model = models.build(name)
    with model.hooks(fwd_hooks=tj.steer(V, at=SITE) + tj.steer(V, at="blocks.0.hook_mlp_out")):
        table = tj.ablate_channel(model, SPAN, PROMPTS, ranks=[1, 3]).to_frame().set_index(["subspace", "k"])
        streams = torch.cat([reference.run(model, prompt)[1][2][0, 1:] for prompt in PROMPTS]).detach()
        principal = torch.linalg.svd(streams - streams.mean(0)).Vh
        for key, rows in ((("channel", 1), SPAN.basis.T[:1]), (("principal components", 3), principal[:3])):
            hooks = tj.clamp(rows, streams.mean(0), at=SITE, positions=range(1, 9))
            changes, kls = [], []
            for prompt in PROMPTS:
                clean, edited = (logits(model, prompt, h).log_softmax(-1) for h in ([], hooks))
                changes += [clean[t, prompt[t + 1]] - edited[t, prompt[t + 1]] for t in range(1, len(prompt) - 1)]
                kls += (clean.exp() * (clean - edited)).sum(-1)[1:].tolist()
            assert table["loss_change"][key] == pytest.approx(float(sum(changes)) / len(changes), rel=1e-4)
            assert table["kl"][key] == pytest.approx(sum(kls) / len(kls), rel=1e-4)
    assert table["kl_spread"]["random", 3] > 0 == table["kl_spread"]["channel", 3]
    assert table["variance"].idxmax() == ("principal components", 3)


@pytest.mark.any_host
@pytest.mark.parametrize("hooks", [[], [("unembed.hook_out", tj.portable(lambda x, hook: x / 2))]])
def test_ablation_over_a_vocabulary_that_is_scored_a_few_tokens_at_a_time(hooks):
    model, prompt = models.build("toy", d_vocab=2**17), PROMPTS[3]
    with model.hooks(fwd_hooks=hooks if models.BRIDGE else []):
        found = tj.ablate_channel(model, SPAN, [prompt], draws=1).table.iloc[0]
        mean = reference.run(model, prompt)[1][2][0, 1:].mean(0).detach()
        edits = ([], tj.clamp(SPAN, mean, positions=slice(1, None)))
        clean, edited = (logits(model, prompt, edit)[1:].log_softmax(-1) for edit in edits)
    assert found["kl"] == pytest.approx(float((clean.exp() * (clean - edited)).sum(-1).mean()))
    assert found["loss_change"] == pytest.approx(float((clean - edited)[range(5), prompt[2:]].mean()))


def test_a_sweep_runs_the_layers_before_the_site_once(model):
    rows = []

    def count(module, args):
        rows.append(len(args[0]))

    count.portable = True
    with model.blocks[0].mlp.register_forward_pre_hook(count):
        tj.steering_response(model, PROMPTS[0], V, at=SITE, strengths=range(1, 20))
    assert rows == [1]


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_decoding_gives_the_logit_changes_of_the_real_readout(name):
    model = models.build(name)
    direction = V - V.mean()
    direction /= direction.norm()
    first = tj.decode_channel(model, direction).to_frame().iloc[0]
    up, down = (
        logits(model, [1], [("blocks.3.hook_resid_post", lambda x, hook, s=s: 0 * x + s * direction)])[0]
        for s in (1e3, -1e3)
    )
    effect = (up - down) / (2 * 16**0.5)
    effect -= effect.mean()
    assert (first["promotes"], first["suppresses"]) == (str(int(effect.argmax())), str(int(effect.argmin())))
    assert (first["promotion"], first["suppression"]) == pytest.approx(
        (effect.max().item(), effect.min().item()), rel=1e-5
    )


def test_the_unembeddings_own_leading_directions_overlap_fully():
    model = models.build("toy_attention_only")
    weight = model.unembed.W_U.detach()
    directions = torch.linalg.svd(weight - weight.mean(1, keepdim=True)).U.T
    assert tj.decode_channel(model, directions[:3]).unembedding_overlap == pytest.approx(1)
    assert tj.decode_channel(model, directions[3:6]).unembedding_overlap == pytest.approx(0, abs=1e-9)


@pytest.mark.any_host
def test_channel_overlap_tells_a_contained_feature_from_an_orthogonal_one():
    table = tj.channel_overlap(SPAN, {"inside": SPAN.basis[:, 1], "outside": V - SPAN.project(V)}).to_frame()
    assert table["overlap"].tolist() == pytest.approx([1, 0])
    assert table["chance"].tolist() == [3 / 16] * 2
    assert table["p_value"].tolist() == [1 / 201, 1]


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "gemma4", "toy"])
@pytest.mark.parametrize(("site", "positions"), [(SITE, None), ("blocks.1.hook_resid_mid", -1)])
def test_the_error_of_the_prediction_falls_with_the_square_of_the_strength(name, site, positions):
    model = models.build(name)
    response = tj.steering_response(model, PROMPTS, V, at=site, positions=positions, strengths=[0.002, 0.004, 0.008, 9])
    table = response.to_frame()
    assert (table["error"][1:3] / table["error"].shift()[1:3]).tolist() == pytest.approx([4, 4], rel=0.05)
    assert response.linear_until() == 0.008
    hooks = tj.steer(V, at=site, strength=9, positions=positions)
    change = torch.stack([(logits(model, prompt, hooks) - logits(model, prompt))[-1] for prompt in PROMPTS])
    assert table["actual"][3] == pytest.approx(float(change.var(-1, correction=0).mean().sqrt()), rel=1e-5)


def test_a_site_off_the_gradients_path_is_an_error_and_not_zeros(model):
    with pytest.raises(ValueError, match="no first-order effect"):
        tj.steering_response(model, PROMPTS[0], V, at="blocks.3.hook_resid_post", positions=0)
    with model.hooks(fwd_hooks=[("blocks.3.hook_resid_pre", lambda x, hook: x.detach())]):
        with pytest.raises(ValueError, match="not on the gradient's path"):
            tj.steering_response(model, PROMPTS, V, at=SITE)
        with pytest.raises(ValueError, match="not on the gradient's path"):
            tj.smallest_edit(model, PROMPTS[0], 3, 1.0, at=SITE)


@pytest.mark.parametrize("within", [None, SPAN])
def test_the_smallest_edit_is_the_pseudoinverse_and_refines_to_the_real_change(model, within):
    prompt, tokens, wanted = PROMPTS[0], [3, 9], torch.tensor([0.2, -0.1]).double()
    basis = torch.eye(16).double() if within is None else SPAN.basis

    def jacobian(at):
        def chosen(edit):
            last = reference.run(model, prompt, at2=lambda x: x + torch.eye(6)[-1][:, None] * edit)[0][-1]
            return last[tokens] - last.mean()

        return torch.autograd.functional.jacobian(chosen, at) @ basis

    first = tj.smallest_edit(model, prompt, tokens, wanted, at=SITE, within=within, refine=False)
    assert error(first.vector, basis @ torch.linalg.pinv(jacobian(0 * V)) @ wanted) < 1e-9
    edit = tj.smallest_edit(model, prompt, tokens, wanted, at=SITE, within=within)
    moved = (logits(model, prompt, edit.hooks()) - logits(model, prompt))[-1]
    assert error(moved[tokens] - moved.mean(), wanted) < 2e-4
    assert error(first.to_frame()["achieved"].tolist(), wanted) > 1e-3
    # At a local minimum of the norm, the edit is a combination of the logits' gradients.
    assert tj.Subspace(basis @ jacobian(edit.vector).T).overlap(tj.Subspace(edit.vector)) > 0.999


@pytest.mark.any_host
def test_an_unreachable_change_is_refused(model):
    with pytest.raises(ValueError, match="no edit in these 3 directions"):
        tj.smallest_edit(model, PROMPTS[0], [1, 2, 3, 4], 1.0, within=SPAN)
    with pytest.raises(ValueError, match="no edit was found"):
        tj.smallest_edit(model, PROMPTS[0], 1, 1000.0, at=SITE)


@pytest.mark.parametrize(
    ("name", "hooks"),
    [
        ("gemma2", []),
        ("gpt2", [("unembed.hook_out" if models.BRIDGE else "ln_final.hook_normalized", lambda x, hook: x.tanh())]),
    ],
)
def test_the_smallest_edit_moves_the_real_logits_under_a_softcap_or_a_hook_on_the_head(name, hooks):
    model = models.build(name)
    with model.hooks(fwd_hooks=hooks):
        edit = tj.smallest_edit(model, PROMPTS[0], 3, 0.05, at=SITE)
        moved = (logits(model, PROMPTS[0], edit.hooks()) - logits(model, PROMPTS[0]))[-1]
    assert float(moved[3] - moved.mean()) == pytest.approx(0.05, rel=1e-3)


@pytest.mark.any_host
def test_a_search_that_ends_before_the_minimum_says_so(model, monkeypatch):
    def search():
        return tj.smallest_edit(model, PROMPTS[0], [3, 9], [0.2, -0.2], at="blocks.0.hook_resid_pre")

    shortest = search()
    monkeypatch.setattr("tl_jacobian.experiments.inverse.SHRINKING_STEPS", 0)
    longer = search()
    assert longer.vector.norm() > 1.001 * shortest.vector.norm()
    assert (shortest.could_be_shorter, longer.could_be_shorter) == (False, True)
    assert ["a shorter edit exists" in repr(edit) for edit in (shortest, longer)] == [False, True]


def test_the_lens_maps_each_blocks_output_to_the_end(model):
    stack = tj.layer_jacobians(model, PROMPTS[0])
    if not models.HAS_LENS:
        with pytest.raises(ValueError, match="no JacobianLens"):
            stack.to_jacobian_lens()
        return
    lens = stack.to_jacobian_lens()
    assert lens.source_layers == [0, 1, 2]
    assert "product of mean" in lens.metadata["matrices"]
    for layer in lens.source_layers:
        assert error(lens.jacobians[layer], reference.jacobian(model, PROMPTS[0], layer + 1, 4)) < 1e-6
    with pytest.raises(ValueError, match="up to the last"):
        tj.layer_jacobians(model, PROMPTS, stop=3).to_jacobian_lens()
