"""Frozen quantities, by detaching them with hooks on the modules that make them. For gpt2 and llama."""

import contextlib

import torch

from tests.support import models


def _frozen_norm(module, args, output):
    x = args[0]
    inner = getattr(module, "original_component", module)
    gain = inner.weight if models.BRIDGE else inner.w
    if "RMS" not in type(inner).__name__:
        x = x - x.mean(-1, keepdim=True)
    eps = getattr(inner, "eps", None) or inner.variance_epsilon
    linear = gain * x / (x.square().mean(-1, keepdim=True) + eps).sqrt().detach()
    return output.detach() + linear - linear.detach()


@contextlib.contextmanager
def frozen(model, kinds):
    with contextlib.ExitStack() as stack:

        def at(name, edit):
            stack.enter_context(model.hook_dict[name].register_forward_hook(lambda _, __, x: edit(x)))

        if "norms" in kinds:
            for norm in [model.ln_final, *(norm for block in model.blocks for norm in (block.ln1, block.ln2))]:
                stack.enter_context(norm.register_forward_hook(_frozen_norm))
        for layer in range(model.cfg.n_layers):
            name, kept = f"blocks.{layer}.", []
            if "patterns" in kinds:
                at(name + "attn.hook_pattern", torch.Tensor.detach)
            if "gates" in kinds and model.cfg.gated_mlp:
                at(name + "mlp.hook_pre", torch.Tensor.detach)
            elif "gates" in kinds:
                at(name + "mlp.hook_pre", kept.append)
                at(name + "mlp.hook_post", lambda y, kept=kept: (y / kept[-1]).detach() * kept[-1])
        yield
