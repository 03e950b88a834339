"""A model's untrained twin."""

from __future__ import annotations

import copy

import torch

from tl_jacobian.core.checks import seeded
from tl_jacobian.host.model import Host, Model


def untrained_twin(model: Model, *, seed: int = 0) -> Model:
    """A new model with the same architecture, tokenizer, dtype and devices, and fresh seeded weights.

    The weights come from the model's own initialiser: Hugging Face's for a bridge around one of its models,
    and otherwise that of TransformerLens. The twin has none of the model's hooks. It is the control that tells what
    training did from what the architecture does.

    Args:
        model: a TransformerBridge or HookedTransformer.
        seed: for the weights, which are the same on every device.

    Returns:
        A model of the same class, in eval mode.
    """
    host = Host(model)
    cfg, name = copy.deepcopy(host.cfg), f"{host.name} (untrained)"
    cfg.seed, cfg.init_weights, cfg.model_name = None, True, name
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.device("cpu"):
        torch.default_generator.manual_seed(seeded(seed).initial_seed())
        if host.hf_config is not None:
            from transformer_lens.model_bridge.sources import build_bridge_from_module

            fresh = type(model.original_model)._from_config(copy.deepcopy(host.hf_config), dtype=host.dtype)
            if len(host.devices) > 1 and hasattr(model.original_model, "hf_device_map"):
                from accelerate import dispatch_model

                dispatch_model(fresh, model.original_model.hf_device_map)
            else:
                fresh.to(host.device)
            twin = build_bridge_from_module(fresh, cfg.architecture, hf_config=fresh.config, model_name=name)
            twin.cfg.n_devices = cfg.n_devices
        elif host.is_bridge:
            twin = type(model).boot_native(cfg, None, host.device, host.dtype, name)
        else:
            cfg.device, cfg.n_devices, cfg.tokenizer_name = "cpu", 1, None
            twin = type(model)(cfg).to(host.dtype, print_details=False)
            twin.cfg.device, twin.cfg.n_devices = host.cfg.device, host.cfg.n_devices
            for path, part in twin.named_modules():  # Each goes where its original is, so a split model stays split.
                original = model.get_submodule(path)
                if len(devices := {x.device for x in (*original.parameters(), *original.buffers())}) == 1:
                    torch.nn.Module.to(part, *devices)
    # The constructors would set the tokenizer up afresh, and the twin could then read a text as other tokens.
    twin.tokenizer = copy.deepcopy(host.tokenizer)
    for setting, value in vars(host.cfg).items():
        if setting.startswith("tokenizer_") or setting == "default_prepend_bos":
            setattr(twin.cfg, setting, value)
    return twin.eval()
