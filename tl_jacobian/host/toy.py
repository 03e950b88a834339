"""A small trainable transformer on either host, with its weights under names that are the same on both."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tl_jacobian.host.model import Host
from tl_jacobian.host.versions import has_bridge

SIZES = ("n_layers", "d_model", "n_heads", "d_head", "d_mlp", "n_ctx", "d_vocab")
_SETTINGS = {"act_fn": "relu", "normalization_type": "LN", "positional_embedding_type": "standard"}


def build_toy(sizes: dict[str, int], device: torch.device | str) -> Any:
    """A pre-norm ReLU transformer with learned positions. Set its weights through `toy_weights`."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.device("cpu"):
        if not has_bridge():
            from transformer_lens import HookedTransformer, HookedTransformerConfig

            return HookedTransformer(
                HookedTransformerConfig(**sizes, **_SETTINGS, model_name="toy", device=str(device))
            )
        from transformer_lens.config import TransformerBridgeConfig
        from transformer_lens.model_bridge import TransformerBridge

        config = TransformerBridgeConfig(**sizes, **_SETTINGS)
        model = TransformerBridge.boot_native(config, device=device, model_name="toy")
        for module in model.modules():
            if hasattr(module, "use_native_layernorm_autograd"):  # One fused operation instead of seven.
                module.use_native_layernorm_autograd = True
        return model


def toy_sizes(model: Any) -> dict[str, int]:
    host = Host(model)
    extras = ("gated_mlp", "attn_only", "parallel_attn_mlp", "n_key_value_heads", "original_architecture")
    plain = all(getattr(host.cfg, name) == value for name, value in _SETTINGS.items())
    if host.name != "toy" or not plain or any(getattr(host.cfg, name) for name in extras):
        raise ValueError(f"{host.name} was not made by toy_transformer. Save it with its own library.")
    return {name: int(getattr(host.cfg, name)) for name in SIZES}


def toy_weights(model: Any) -> dict[str, Tensor]:
    """Writable views of the parameters. Flattened, a matrix is [out, in], and an embedding [index, d_model]."""
    found = _bridge_weights(model) if Host(model).is_bridge else _hooked_weights(model)
    return {f"{part}.{kind}": x.detach() for part, pair in found.items() for kind, x in zip(("weight", "bias"), pair)}


def hidden_matrices(model: Any) -> dict[Tensor, int]:
    """Any model's weight matrices inside blocks, each with an axis that makes it a matrix if the rest are flattened."""
    if Host(model).is_bridge:
        return {weight: 0 for weight in model.blocks.parameters() if weight.ndim == 2}
    # Here heads have an axis, in biases too. Weights are [head, d_model, d_head], but W_O is [head, d_head, d_model].
    return {
        weight: 0 if weight.ndim == 2 else 2 if name.endswith("W_O") else 1
        for name, weight in model.blocks.named_parameters()
        if not name.rpartition(".")[2].lstrip("_").startswith("b") and weight.ndim > 1
    }


def _bridge_weights(model: Any) -> dict[str, tuple[Tensor, ...]]:
    parts = {"ln_final": model.ln_final, "unembed": model.unembed}
    for layer, block in enumerate(model.blocks):
        inside = {"ln1": block.ln1, "ln2": block.ln2, "up": block.mlp._modules["in"], "down": block.mlp.out}
        inside |= {name: block.attn._modules[name] for name in "qkvo"}
        parts |= {f"blocks.{layer}.{name}": module for name, module in inside.items()}
    return {
        "embed": (model.embed.original_component.weight,),
        "pos_embed": (model.pos_embed.original_component.weight,),
        **{name: (part.original_component.weight, part.original_component.bias) for name, part in parts.items()},
    }


def _hooked_weights(model: Any) -> dict[str, tuple[Tensor, ...]]:
    found: dict[str, tuple[Tensor, ...]] = {
        "embed": (model.embed.W_E,),
        "pos_embed": (model.pos_embed.W_pos,),
        "ln_final": (model.ln_final.w, model.ln_final.b),
        "unembed": (model.unembed.W_U.T, model.unembed.b_U),
    }
    for layer, block in enumerate(model.blocks):
        attn, mlp = block.attn, block.mlp
        inside = {
            "ln1": (block.ln1.w, block.ln1.b),
            "ln2": (block.ln2.w, block.ln2.b),
            "up": (mlp.W_in.T, mlp.b_in),
            "down": (mlp.W_out.T, mlp.b_out),
            "q": (attn.W_Q.mT, attn.b_Q),
            "k": (attn.W_K.mT, attn.b_K),
            "v": (attn.W_V.mT, attn.b_V),
            "o": (attn.W_O.permute(2, 0, 1), attn.b_O),
        }
        found |= {f"blocks.{layer}.{name}": pair for name, pair in inside.items()}
    return found
