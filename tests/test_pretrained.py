"""Real models, with real tokenizers."""

import pytest
import torch

import tl_jacobian as tj
from tests.support import models, reference
from tests.support.reference import error

pytestmark = pytest.mark.pretrained
TEXTS = ["The cat sat on the mat by the", "Hello there", "Prices rose by 3% in"]
SITE = "blocks.6.hook_resid_pre"


@pytest.mark.parametrize("name", ["gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"])
def test_both_routes_match_plain_autograd(pretrained, name):
    if not models.BRIDGE and "SmolLM2" in name:
        pytest.skip("HookedTransformer has no SmolLM2")
    model, rows, texts = pretrained(name), [0, 77, 300], [*TEXTS, "Yes"]
    if "pythia" in name:  # Its attention scores are so large that float32 autograd is itself off by 1e-4.
        assert tj.layer_jacobians(model, tj.sample_passages()[:8]).provenance.route == "closed_form"
        model = tj.load_model(name, device="cpu", dtype=torch.float64)
    prompts = [model.to_tokens(text)[0].tolist() for text in texts]
    closed = tj.layer_jacobians(model, texts, method="closed_form")
    for layer in (0, model.cfg.n_layers - 1):
        each = torch.stack([reference.jacobian(model, prompt, layer, layer + 1, rows=rows) for prompt in prompts])
        general = tj.layer_jacobians(model, texts[0], method="autograd", start=layer, stop=layer + 1)
        assert error(closed.matrices[layer, rows], each.mean(0)) < 1e-5
        assert error(general.matrices[0, rows], each[0]) < 1e-5


def test_a_string_gets_the_hosts_tokens_and_is_never_cut_silently(gpt2):
    matrix = tj.logit_matrix(gpt2, ["Hello", "<|endoftext|>Hello"], ["", " world", "<|endoftext|>"])
    assert matrix.histories == ((50256, 15496), (50256, 50256, 15496))
    assert matrix.futures == ((), (995,), (50256,))
    expected = reference.logit_matrix(gpt2, matrix.histories[:1], matrix.futures)[0].gather(1, matrix.token_ids)
    assert error(matrix.values[0], expected) < 1e-5
    with pytest.raises(ValueError, match="1,101 tokens"):
        tj.layer_jacobians(gpt2, " a" * 1100)


@pytest.mark.parametrize("side", ["left", "right"])
def test_texts_beside_longer_ones_are_recorded_and_steered_as_they_are_alone(gpt2, side, monkeypatch):
    hooks = tj.steer(5 * models.vector(768), at=SITE, positions=[1, -1])
    with gpt2.hooks(fwd_hooks=hooks), torch.no_grad():
        alone = tj.merge(tj.layer_jacobians(gpt2, text, start=11) for text in TEXTS)
        monkeypatch.setattr(gpt2.tokenizer, "padding_side", side)
        assert error(tj.layer_jacobians(gpt2, TEXTS, start=11).matrices, alone.matrices) < 1e-5
        with tj.record_jacobians(gpt2, start=11) as recorder:
            gpt2.run_with_cache(TEXTS)
    assert gpt2.tokenizer.padding_side == side
    assert error(recorder.result().matrices, alone.matrices) < 1e-5


def test_steering_does_not_take_an_analysis_own_tokens_for_padding(gpt2):
    histories = [[50256], [50256, 50256, 13], [50256, 464]]
    with gpt2.hooks(fwd_hooks=tj.steer(5 * models.vector(768), at=SITE, positions=[0, 1])):
        together = tj.logit_matrix(gpt2, histories, [[13]], columns=[11, 13])
        alone = tj.merge(tj.logit_matrix(gpt2, [history], [[13]], columns=[11, 13]) for history in histories)
    assert error(together.values, alone.values) < 1e-5


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_tensor_is_read_as_its_strings(gpt2, side):
    strings, tensor = (
        tj.layer_jacobians(gpt2, prompts, start=11) for prompts in (TEXTS, gpt2.to_tokens(TEXTS, padding_side=side))
    )
    assert torch.equal(tensor.matrices, strings.matrices)


def test_futures_keep_their_spaces_and_newlines(gpt2):
    futures = [".", " .", "\n", "\n\nA", "  two", "0", "é", " "]
    found = tj.logit_matrix(gpt2, "Hello", futures, columns=[11]).futures
    assert [list(future) for future in found] == gpt2.tokenizer(futures, add_special_tokens=False)["input_ids"]


def test_padded_tokens_with_no_mask_are_refused(gpt2):
    with tj.record_jacobians(gpt2, start=11), pytest.raises(ValueError, match="attention_mask"):
        gpt2(gpt2.to_tokens(TEXTS))


@pytest.mark.parametrize("site", ["blocks.0.hook_resid_pre", SITE])
@pytest.mark.parametrize(("prompt", "position"), [("The cat sat on", 3), ("The cat sat on", -1), ("", 3)])
def test_steering_a_position_gives_the_same_text_with_and_without_the_cache(gpt2, site, prompt, position):
    tokens, vector = gpt2.to_tokens(prompt), 10 * models.vector(768).float()

    def generate(cache):
        options = {"do_sample": False, "stop_at_eos": False, "verbose": False, "use_past_kv_cache": cache}
        return gpt2.generate(tokens, max_new_tokens=5, **options).tolist()

    def by_index(x, hook):
        index = position % tokens.shape[1] if position < 0 else position
        return x + (torch.arange(x.shape[1]) == index)[:, None] * vector

    with gpt2.hooks(fwd_hooks=[(site, by_index)]):
        expected = generate(False)
    with gpt2.hooks(fwd_hooks=tj.steer(vector, at=site, positions=position)):
        assert generate(True) == generate(True) == generate(False) == expected
    assert generate(True) != expected


def test_steering_works_inside_the_hosts_patching_tools(gpt2):
    from transformer_lens import patching

    clean, corrupt = gpt2.to_tokens("Yes"), gpt2.to_tokens("No")
    hooks = tj.steer(models.vector(768), at=SITE, positions=-1)
    with torch.no_grad(), gpt2.hooks(fwd_hooks=hooks):
        logits, cache = gpt2.run_with_cache(clean)
        found = patching.get_act_patch_resid_pre(gpt2, corrupt, cache, lambda x: x[0, -1, 11])
    assert found[:, -1].tolist() == pytest.approx([logits[0, -1, 11].item()] * 12, rel=1e-5)
    assert gpt2(clean)[0, -1, 11].item() != pytest.approx(logits[0, -1, 11].item(), rel=1e-4)


def test_the_smallest_edit_moves_probabilities_and_not_the_common_offset(gpt2):
    edit = tj.smallest_edit(gpt2, "The capital of France is", " London", 2.0, at=SITE).to_frame()
    assert edit["achieved"].item() == pytest.approx(2.0, abs=1e-3)
    assert edit["log_prob_change"].item() > 1


def test_processed_weights_are_recorded_and_centre_the_jacobian(gpt2):
    if models.BRIDGE:
        processed = tj.load_model("gpt2", device="cpu")
        processed.enable_compatibility_mode(disable_warnings=True)
    else:
        processed = type(gpt2).from_pretrained("gpt2", device="cpu")
    with processed.hooks(fwd_hooks=tj.steer(torch.ones(768), at=SITE, strength=0)):
        raw, stack = (tj.layer_jacobians(model, TEXTS, start=5, stop=6) for model in (gpt2, processed))
    assert raw.provenance.processing == ()
    assert {"fold_ln", "center_writing_weights"} <= set(stack.provenance.processing)
    assert stack.provenance.route == "closed_form"
    branch = raw.matrices[0] - torch.eye(768)
    assert error(stack.matrices[0], torch.eye(768) + branch - branch.mean(0)) < 1e-4


def test_template_slots_are_read_at_the_last_token_whatever_their_length(gpt2):
    colours, animals = ["red", "ultramarine", "very pale green"], ["cat", "hippopotamus"]
    found = tj.factor_subspaces(gpt2, "The {colour} {animal} is", {"colour": colours, "animal": animals}, at=SITE)
    with torch.no_grad():
        states = [gpt2.run_with_cache(f"The {c} {a} is")[1][SITE][0, -1] for c in colours for a in animals]
    grid = torch.stack(states).view(3, 2, -1)
    for axis, (slot, k) in enumerate([("colour", 2), ("animal", 1)]):
        directions = torch.linalg.svd((grid - grid.mean(axis, keepdim=True)).flatten(0, 1)).Vh[:k]
        assert found.subspaces[slot].dim == k
        assert found.subspaces[slot].overlap(tj.Subspace(directions.T)) > 1 - 1e-5
    with pytest.raises(ValueError, match="slots"):
        tj.factor_subspaces(gpt2, "The {colour}", {"animal": animals}, at=SITE)


def test_corpus_snippets_come_from_the_corpus(gpt2):
    passages = tj.sample_passages()[:8]
    histories = tj.sample_from_corpus(gpt2, passages, 20, characters=(20, 40))
    futures = tj.sample_from_corpus(gpt2, passages, 20, characters=(20, 40), futures=True)
    assert all(row[0] == 50256 for row in histories + tj.sample_nonsense(gpt2, histories))
    assert len({tuple(row[:5]) for row in histories}) == 20
    assert len(tj.sample_from_corpus(gpt2, "only one way", 3, characters=(12, 12))) == 3
    for row in [history[1:] for history in histories] + futures:
        text = gpt2.tokenizer.decode(row, clean_up_tokenization_spaces=False)
        assert 19 <= len(text) <= 40
        assert any(text in passage for passage in passages)


@pytest.mark.skipif(not models.BRIDGE, reason="the host's lens reads out only on the bridge")
def test_the_host_accepts_the_exported_lens(gpt2, tmp_path):
    lens = tj.layer_jacobians(gpt2, TEXTS, start=10).to_jacobian_lens().validate_model(gpt2)
    lens.save(str(tmp_path / "lens.pt"))
    assert type(lens).load(str(tmp_path / "lens.pt")).source_layers == [9, 10]
