"""A model's untrained twin."""

from __future__ import annotations

import copy
from typing import Any

import torch

from tl_jacobian.host.model import Host


def untrained_twin(model: Any, *, seed: int = 0) -> Any:
    """A new model with the same architecture, tokenizer, dtype and device, and fresh seeded weights.

    The weights come from the model's own initialiser: Hugging Face's for a bridge around one of its models,
    and otherwise that of TransformerLens. The twin has none of the model's hooks.
    """
    host = Host(model)
    cfg, name = copy.deepcopy(host.cfg), f"{host.name} (untrained)"
    cfg.seed, cfg.init_weights, cfg.model_name = None, True, name
    tokenizer = copy.deepcopy(host.tokenizer)
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(seed)
        if host.hf_config is not None:
            from transformer_lens.model_bridge.sources import build_bridge_from_module

            fresh = type(model.original_model)._from_config(copy.deepcopy(host.hf_config), dtype=host.dtype)
            twin = build_bridge_from_module(
                fresh,
                cfg.architecture,
                hf_config=fresh.config,
                tokenizer=tokenizer,
                device=host.device,
                model_name=name,
            )
            twin.cfg.default_prepend_bos = cfg.default_prepend_bos
        elif host.is_bridge:
            twin = type(model).boot_native(cfg, tokenizer, host.device, host.dtype, name)
        else:
            cfg.device, cfg.n_devices, cfg.tokenizer_name = "cpu", 1, None
            twin = type(model)(cfg, tokenizer).to(host.dtype, print_details=False)
            twin.to(host.device, print_details=False)
    return twin.eval()
