"""A tiny random model of every causal Hugging Face family that the bridge knows."""

import dataclasses
from unittest import mock

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCAB, WIDTH, LAYERS = 40, 16, 2

# Each family takes those of these settings that its configuration has.
SMALL = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCAB),
    **dict.fromkeys(("hidden_size", "attention_hidden_size", "word_embed_proj_dim", "lru_width"), WIDTH),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "intermediate_size_mlp"), 24),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 8),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("head_dim", "global_head_dim", "kv_channels", "v_head_dim", "kv_lora_rank", "q_lora_rank"), 8),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim", "hidden_size_per_layer_input"), 4),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "state_size", "mamba_d_state"), 4),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "num_experts_per_tok", "moe_k"), 2),
    **dict.fromkeys(("n_group", "topk_group", "n_groups", "mamba_n_groups", "first_k_dense_replace"), 1),
    **dict.fromkeys(("sliding_window", "window_size", "attention_window_size", "attention_chunk_size"), 5),
    **dict.fromkeys(("chunk_size", "mamba_chunk_size"), 4),
    **{"depth": 1, "out_hidden_size": WIDTH, "num_heads": 2, "image_size": 28, "patch_size": 14},
    **{"mamba_n_heads": 4, "mamba_d_head": 8, "moe_num_experts": 4},
    **{"num_hidden_layers": LAYERS, "num_attention_heads": 2, "num_key_value_heads": 1},
    **{"max_position_embeddings": 64, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0},
}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_LATENT = {"num_key_value_heads": 2, "head_dim": 4}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.75, "mrope_section": [1, 1, 1]}
SPECIAL = {
    "afmoe": _MIXED,
    "bamba": {"attn_layer_indices": [1]},
    "codegen": {"num_attention_heads": 4},
    "cohere2": _MIXED,
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "deepseek_v4": {
        "o_groups": 1,
        "o_lora_rank": 4,
        "index_n_heads": 2,
        "index_head_dim": 8,
        "partial_rotary_factor": 0.5,
    },
    "exaone4": _MIXED,
    "falcon_h1": {"mamba_d_ssm": 32},
    "gemma3_text": _MIXED,
    "gemma3n_text": {**_MIXED, "num_kv_shared_layers": 0, "laurel_rank": 4},
    "gemma4_text": _MIXED,
    "gemma4_unified_text": _MIXED,
    "glm4_moe_lite": _LATENT,
    "glm_moe_dsa": {**_LATENT, "index_head_dim": 8, "index_n_heads": 2},
    "gpt_neo": {"attention_types": [[["local", "global"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "position_embedding_type": "rope"},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 4},
    "minicpm3": _LATENT,
    "modernbert-decoder": {"cls_token_id": 1, "sep_token_id": 2},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "ssm_state_size": 4,
    },
    "olmo3": _MIXED,
    "olmo_hybrid": _HYBRID,
    "qwen3_5_text": {**_HYBRID, "rope_parameters": _MROPE},
    "qwen3_5_moe_text": {**_HYBRID, "rope_parameters": _MROPE},
    "qwen3_next": _HYBRID,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    **{name: {"rope_parameters": _MROPE} for name in ("qwen3_vl_text", "glm4v_text")},
    "qwen2_5_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "youtu": _LATENT,
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "n_mamba_heads": 2, "use_mamba_kernels": False},
}


# Text models inside a vision-language wrapper. They are run on text alone.
WITH_VISION = (
    "llava",
    "llava_next",
    "llava_onevision",
    "mistral3",
    "idefics3",
    "qwen3_5",
    "qwen3_vl",
    "qwen2_5_vl",
    "glm4v",
)
ENCODERS = ("bert",)


def families():
    """Model types, read from the installed libraries, so that a family which they add joins the census."""
    from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES

    names = {name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() if name in SUPPORTED_ARCHITECTURES}
    kinds = {getattr(transformers, name).config_class.model_type for name in names}
    return sorted((kinds | set(WITH_VISION)) - set(ENCODERS))


def configure(family, **overrides):
    kind = transformers.CONFIG_MAPPING[family]
    fields = {field.name for field in dataclasses.fields(kind)}
    renamed = {kind.attribute_map.get(name, name): value for name, value in SMALL.items()}
    settings = {name: value for name, value in {**renamed, **SMALL}.items() if name in fields}
    for name in kind.sub_configs.keys() & {"text_config", "vision_config"}:
        part = getattr(kind(), name)
        settings[name] = part and configure(part.model_type)
    special = {**SPECIAL.get(family, {}), **overrides}
    return kind(**{**settings, **{kind.attribute_map.get(name, name): value for name, value in special.items()}})


def hugging_face(family, seed=0, **overrides):
    config = configure(family, **overrides)
    if family == "gemma3n":  # Its own vision tower needs timm, and its audio tower is large. Text uses neither.
        tower = configure("siglip_vision_model")
        vars(tower).update(vocab_offset=VOCAB, vocab_size=2, rms_norm_eps=1e-6)
        vars(config).update(vision_config=tower, audio_config=tower)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        kind = transformers.AutoModelForImageTextToText if family in WITH_VISION else transformers.AutoModelForCausalLM
        model = kind.from_config(config, attn_implementation="eager")
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.config.architectures = [type(model).__name__]
    return model.eval()


def bridged(model):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    # The libraries that some adapters ask for serve images alone.
    with mock.patch("transformer_lens.model_bridge.ArchitectureAdapter._check_required_libraries"):
        return build_bridge_from_module(model, type(model).__name__, hf_config=model.config).eval()


def build(family, **overrides):
    return bridged(hugging_face(family, **overrides))
