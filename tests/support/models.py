"""Tiny random models of every supported family, on whichever host is installed. No weights are downloaded."""

import functools
import importlib
from importlib.metadata import version

import pytest
import torch
import transformers

BRIDGE = int(version("transformer-lens").split(".")[0]) >= 4
HAS_LENS = not version("transformer-lens").startswith("2.")
VOCAB, WIDTH, HEADS, KV_HEADS, D_HEAD, LAYERS, D_MLP, CONTEXT, WINDOW = 50, 16, 4, 2, 4, 4, 24, 32, 3

_IDS = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_PLAIN = dict(
    _IDS,
    hidden_size=WIDTH,
    intermediate_size=D_MLP,
    num_hidden_layers=LAYERS,
    num_attention_heads=HEADS,
    max_position_embeddings=CONTEXT,
)
_GROUPED = dict(_PLAIN, num_key_value_heads=KV_HEADS, rms_norm_eps=1e-6)
_WINDOWED = dict(_GROUPED, sliding_window=WINDOW, layer_types=["sliding_attention", "full_attention"] * 2)
_GEMMA = dict(_WINDOWED, head_dim=D_HEAD)
_GEMMA4 = dict(
    _GEMMA,
    global_head_dim=8,
    vocab_size_per_layer_input=VOCAB,
    hidden_size_per_layer_input=4,
    num_kv_shared_layers=2,
    final_logit_softcapping=3.0,
)
HUGGING_FACE = {  # The model class, and its configuration.
    "gpt2": (
        "GPT2LMHeadModel",
        dict(_IDS, n_embd=WIDTH, n_inner=D_MLP, n_layer=LAYERS, n_head=HEADS, n_positions=CONTEXT),
    ),
    "neox": ("GPTNeoXForCausalLM", dict(_PLAIN, rotary_pct=0.5)),
    "llama": ("LlamaForCausalLM", _GROUPED),
    "mistral": ("MistralForCausalLM", dict(_GROUPED, head_dim=D_HEAD, sliding_window=WINDOW)),
    "qwen2": ("Qwen2ForCausalLM", _GROUPED),
    "qwen3": ("Qwen3ForCausalLM", dict(_GROUPED, head_dim=D_HEAD)),
    "gemma2": (
        "Gemma2ForCausalLM",
        dict(_GEMMA, query_pre_attn_scalar=D_HEAD, attn_logit_softcapping=2.0, final_logit_softcapping=3.0),
    ),
    "gemma3": ("Gemma3ForCausalLM", dict(_GEMMA, query_pre_attn_scalar=D_HEAD)),
    "gemma4": ("Gemma4ForCausalLM", _GEMMA4),
    "olmo2": ("Olmo2ForCausalLM", dict(_GROUPED, num_key_value_heads=HEADS)),
    "olmo3": ("Olmo3ForCausalLM", _WINDOWED),
    "mixtral": (
        "MixtralForCausalLM",
        dict(_GROUPED, head_dim=D_HEAD, num_local_experts=4, num_experts_per_tok=2),
    ),
}

_SIZES = {
    "n_layers": LAYERS,
    "d_model": WIDTH,
    "n_ctx": CONTEXT,
    "d_head": D_HEAD,
    "n_heads": HEADS,
    "d_mlp": D_MLP,
    "d_vocab": VOCAB,
    "device": "cpu",
}
_LLAMA = {
    "normalization_type": "RMS",
    "final_rms": True,
    "gated_mlp": True,
    "act_fn": "silu",
    "eps": 1e-6,
    "positional_embedding_type": "rotary",
    "rotary_dim": D_HEAD,
    "n_key_value_heads": KV_HEADS,
}
_LOCAL = dict(_LLAMA, use_local_attn=True, window_size=WINDOW, attn_types=["local", "global"] * 2)
_SANDWICH = dict(_LOCAL, act_fn="gelu_pytorch_tanh", use_normalization_before_and_after=True)
HOOKED = {  # The same families as HookedTransformer configurations.
    "gpt2": {"act_fn": "gelu_new"},
    "neox": {
        "act_fn": "gelu",
        "parallel_attn_mlp": True,
        "positional_embedding_type": "rotary",
        "rotary_dim": 2,
    },
    "llama": _LLAMA,
    "mistral": dict(_LOCAL, attn_types=["local"] * LAYERS),
    "qwen2": _LLAMA,
    "qwen3": dict(_LLAMA, use_qk_norm=True),
    "gemma2": dict(_SANDWICH, attn_scores_soft_cap=2.0, output_logits_soft_cap=3.0),
    "gemma3": dict(_SANDWICH, use_qk_norm=True, rotary_base=1_000_000, rotary_base_local=10_000),
    "olmo2": dict(_LLAMA, n_key_value_heads=None),
    "olmo3": _LOCAL,
    "mixtral": dict(_LLAMA, num_experts=4, experts_per_token=2),
}
TOYS = {
    "toy": {"act_fn": "gelu", "normalization_type": "LN"},
    "toy_rotary": dict(_LLAMA, rotary_adjacent_pairs=True),
    "toy_attention_only": {"attn_only": True, "normalization_type": None},
}
NAMES = [*HUGGING_FACE, *TOYS]


def available(name):
    if BRIDGE or name in TOYS:
        return True
    converter = f"transformer_lens.pretrained.weight_conversions.{name}"
    return name in HOOKED and (not name.startswith("olmo") or importlib.util.find_spec(converter) is not None)


def build(name, dtype=torch.float64, *, seed=0, **overrides):
    """Every weight is perturbed, norms and biases too, so that no error can hide behind a one or a zero."""
    if not available(name):
        pytest.skip(f"this host has no {name}")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        if not BRIDGE:
            from transformer_lens import HookedTransformer, HookedTransformerConfig

            settings = TOYS.get(name) or dict(HOOKED[name], original_architecture=HUGGING_FACE[name][0])
            model = HookedTransformer(HookedTransformerConfig(**{**_SIZES, **settings, **overrides}))
            return _perturb(model).to(dtype, print_details=False).eval()

        from transformer_lens.config import TransformerBridgeConfig
        from transformer_lens.model_bridge import TransformerBridge
        from transformer_lens.model_bridge.sources import build_bridge_from_module

        if name in TOYS:
            config = TransformerBridgeConfig(**{**_SIZES, **TOYS[name], **overrides})
            return _perturb(TransformerBridge.boot_native(config, dtype=dtype)).eval()
        architecture, settings = HUGGING_FACE[name]
        kind = getattr(transformers, architecture)
        config = kind.config_class(**{**settings, **overrides}, architectures=[architecture])
        config._attn_implementation = config._experts_implementation = "eager"
        model = _perturb(kind(config)).to(dtype)
        for key, buffer in model.named_buffers():
            if key.endswith("layer_scalar"):
                buffer.fill_(0.8)
        return build_bridge_from_module(model, architecture, hf_config=config).eval()


@functools.cache
def narrow_gpt2():
    """A random GPT-2 that is 16 wide and four blocks deep, with the real tokenizer. Tests share it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2", pad_token="<|endoftext|>")
    size, end = len(tokenizer), tokenizer.eos_token_id
    sizes = {"vocab_size": size, "n_positions": 256, "bos_token_id": end, "eos_token_id": end, "pad_token_id": end}
    model = build("gpt2", torch.float32, **sizes if BRIDGE else {"d_vocab": size, "n_ctx": 256})
    model.tokenizer = tokenizer
    model.cfg.tokenizer_prepends_bos, model.cfg.default_prepend_bos = False, True
    return model


def _perturb(model):
    for parameter in model.parameters():
        parameter.add_(0.2 * torch.randn(parameter.shape))
    return model


def tolerance(name):
    """Most families run their norms or softmax in float32, whatever the model's dtype."""
    return 1e-9 if name in ("gpt2", "toy", "toy_attention_only") else 1e-5


def prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(VOCAB, (length,), generator=generator, device="cpu").tolist() for length in lengths]


def vector(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*shape or [WIDTH], generator=generator, dtype=torch.float64, device="cpu")


def state(model):
    """Everything that an analysis promises to leave as it was."""
    modules = [*model.modules(), *getattr(model, "original_model", model).modules()]
    return (
        [(len(m._forward_hooks), len(m._backward_hooks), m.training, "forward" in vars(m)) for m in modules],
        [len(point._forward_pre_hooks) for point in model.hook_dict.values()],
        [(p.requires_grad, p.grad is None, float(p.detach().sum())) for p in model.parameters()],
        torch.get_rng_state().tolist(),
    )
