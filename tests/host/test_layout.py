"""An edit lands on the tokens asked for, however the model is run."""

import functools

import pytest
import torch
import transformers

import tl_jacobian as tj
from tests.support import models
from tests.support.tokenizers import with_tokenizer
from tl_jacobian.host.cache import CachedPass
from tl_jacobian.host.model import Host

V, PROMPT = models.vector().float(), torch.tensor([[5, 9, 17, 4, 30]])
SITES = ["blocks.0.hook_resid_pre", "blocks.0.hook_resid_post", "blocks.1.hook_resid_pre", "blocks.3.hook_resid_post"]
GREEDY = {"max_new_tokens": 4, "do_sample": False}
ENDLESS = {**GREEDY, "stop_at_eos": False}
OPTIONS = {**ENDLESS, "verbose": False}
OTHERS = {
    "granite": {"num_attention_heads": 4, "intermediate_size": 24, "residual_multiplier": 0.3},
    "rwkv": {"attention_hidden_size": 16},
    "mamba": {"state_size": 4},
    "lfm2": {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "intermediate_size": 24,
        "layer_types": ["conv", "full_attention"] * 2,
    },
}
needs_bridge = pytest.mark.skipif(not models.BRIDGE, reason="needs the bridge")


@functools.cache
def build(name):
    if name not in OTHERS:
        return with_tokenizer(models.build(name, torch.float32))
    if not models.BRIDGE:
        pytest.skip("needs the bridge")
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    sizes = {"vocab_size": models.VOCAB, "hidden_size": models.WIDTH, "num_hidden_layers": models.LAYERS}
    config = transformers.AutoConfig.for_model(name, **sizes, **OTHERS[name])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    config.architectures = [type(model).__name__]
    return build_bridge_from_module(model, type(model).__name__, hf_config=config).eval()


def edited(model, positions, run, site=SITES[2]):
    """For each row, the columns that changed. A pass of one token follows the last, and a wider one starts afresh."""
    before, passes = [], []
    hooks = [(site, lambda x, hook: before.append(x.clone())), *tj.steer(V, at=site, positions=positions)]
    with model.hooks(fwd_hooks=[*hooks, (site, lambda x, hook: passes.append((x != before.pop()).any(-1)))]):
        run()
    changed = passes[0]
    for new in passes[1:]:
        assert new.shape[1] == 1 or torch.equal(new[:, : changed.shape[1]], changed)
        changed = torch.cat([changed, new], 1) if new.shape[1] == 1 else new
    return [row.nonzero().flatten().tolist() for row in changed]


def hugging_face(model, tokens=PROMPT, **options):
    return model.original_model.generate(tokens, eos_token_id=None, pad_token_id=0, **GREEDY, **options)


WAYS = {
    "generate": lambda model: model.generate(PROMPT, **OPTIONS),
    "no cache": lambda model: model.generate(PROMPT, use_past_kv_cache=False, **OPTIONS),
    "embeddings": lambda model: model.generate(model.W_E[PROMPT].detach(), **OPTIONS),
}
if hasattr(build("gpt2"), "generate_stream"):
    WAYS["stream"] = lambda model: list(model.generate_stream(PROMPT, **OPTIONS))
if models.BRIDGE:
    WAYS |= {
        "hf_generate": lambda model: model.hf_generate(PROMPT, **ENDLESS),
        "direct": hugging_face,
        "direct, no cache": lambda model: hugging_face(model, use_cache=False),
        "direct, embeddings": lambda model: hugging_face(model, None, inputs_embeds=model.W_E[PROMPT].detach()),
    }


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "mamba", "lfm2"])
@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_generating_edits_the_same_tokens(name, way):
    if (name, way) == ("mamba", "embeddings"):
        pytest.skip("the bridge cannot generate from Mamba's embeddings")
    model = build(name)
    for site in SITES[::3]:
        assert edited(model, [0, -1, 6], lambda: WAYS[way](model), site) == [[0, 4, 6]]
    assert edited(model, slice(-2, None), lambda: WAYS[way](model)) == [[3, 4, 5, 6, 7]]
    assert edited(model, PROMPT == 17, lambda: WAYS[way](model)) == [[2]]


@needs_bridge
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}, {"prefill_chunk_size": 4}], ids=str
)
def test_a_left_padded_batch_is_followed_through_the_hugging_face_loops(options):
    model, mask = build("llama"), torch.tensor([[1] * 5, [0, 0, 1, 1, 1]])
    found = edited(model, [[1, -1], [0, 4]], lambda: hugging_face(model, PROMPT * mask, attention_mask=mask, **options))
    assert found == [row for row in ([1, 4], [2, 6]) for _ in range(options.get("num_beams", 1))]


def test_texts_of_unequal_length_are_followed_while_generating():
    model, texts = build("llama"), ["cat sat", "cat"]
    run = functools.partial(model.generate, texts, **OPTIONS)
    if not models.HAS_LENS:  # That host pads them on the right, and then reads the padding.
        with pytest.raises(ValueError, match="looks padded"):
            edited(model, -1, run)
        return
    assert edited(model, [0, -1], run) == [[0, 6], [3, 6]]


@pytest.mark.parametrize("site", ["hook_embed", SITES[0]])
@pytest.mark.parametrize(("side", "short"), [("left", [3, 6]), ("right", [0, 3])])
def test_padding_is_known_from_the_embedding_on(site, side, short):
    model = build("llama")
    assert edited(model, [0, -1], lambda: model(["cat sat", "cat"], padding_side=side), site) == [[0, 6], short]


@pytest.mark.skipif(models.BRIDGE, reason="the bridge runs hook_embed while generating")
def test_an_edit_that_generate_would_skip_is_refused():
    with pytest.raises(ValueError, match="never runs hook_embed"):
        edited(build("gpt2"), None, lambda: WAYS["generate"](build("gpt2")), "hook_embed")


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "lfm2"])
def test_a_loop_of_the_users_own_is_followed_through_its_cache(name):
    model = build(name)

    def loop():
        if models.BRIDGE:
            run, options = model.original_model, {"past_key_values": transformers.DynamicCache(config=run_config)}
        else:
            run, options = model, {"past_kv_cache": CachedPass(Host(model), PROMPT).options["past_kv_cache"]}
        for tokens in (PROMPT, PROMPT[:, :1], PROMPT[:, 1:2]):
            run(tokens, **options)

    run_config = model.original_model.config if models.BRIDGE else None
    for site in ["hook_embed", *SITES]:
        assert edited(model, [1, 5], loop, site) == [[1, 5]]
    with pytest.raises(ValueError, match="continues a cache"):
        edited(model, -1, loop)


def test_a_recurrent_cache_that_does_not_count_its_tokens_is_refused():
    model = build("mamba")
    cache = model.original_model(PROMPT, use_cache=True).cache_params
    with pytest.raises(ValueError, match="does not count its tokens"):
        edited(model, 5, lambda: model.original_model(PROMPT[:, :1], cache_params=cache, use_cache=True))


def test_a_block_that_runs_alone_has_no_positions():
    model = build("gpt2")
    with pytest.raises(ValueError, match="outside a pass of the whole model"):
        edited(model, 1, lambda: model.blocks[1](torch.ones(1, 3, 16)))


@needs_bridge
def test_a_padded_donor_batch_stays_aligned_while_generating():
    model, mask, site = build("llama"), torch.tensor([[1] * 5, [0, 0, 1, 1, 1]]), SITES[2]
    donor, seen = models.vector(2, 5, 16).float(), []
    with model.hooks(fwd_hooks=[*tj.clamp(torch.eye(16), donor, at=site), (site, lambda x, hook: seen.append(x))]):
        model.generate(PROMPT * mask, attention_mask=mask, use_past_kv_cache=False, **OPTIONS)
    assert len(seen) == 4
    assert all(torch.allclose(x[:, :5], donor, atol=1e-5) for x in seen)


def test_an_edit_in_mid_block_reaches_a_scaled_skip_or_is_refused():
    def logits(name, site):
        return build(name).run_with_hooks(PROMPT, fwd_hooks=tj.steer(V, at=f"blocks.1.hook_{site}"))

    assert torch.allclose(logits("granite", "resid_mid"), logits("granite", "attn_out"), atol=1e-5)
    with pytest.raises(ValueError, match="would miss the stream"):
        logits("rwkv", "resid_mid")
