"""Where each host keeps the parts of a block.

A description is only a proposal. A probe fills in what names cannot tell, such as how the heads are rotated, and
whoever uses the result checks it against the live model, so a wrong one costs only speed.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from tl_jacobian.core.fallback import Failed
from tl_jacobian.host.blocks import Attention, Block, Branch, Heads, Latent, Linear, Mixture, Mlp, StreamNorm
from tl_jacobian.host.components import (
    activation,
    bridge_mlp,
    child,
    head_norm,
    input_of,
    linear,
    original,
    stream_norm,
)
from tl_jacobian.host.experts import bridge_mixture, hooked_mixture
from tl_jacobian.host.model import Host
from tl_jacobian.host.operands import AttentionTap
from tl_jacobian.host.parts import Affine, measure_norm
from tl_jacobian.host.taps import Tap


def propose_block(host: Host, layer: int) -> Block:
    """Raises `Failed` if the block has a part that a description cannot express. The user's hooks must be muted."""
    try:
        return (_bridge_block if host.is_bridge else _hooked_block)(host, host.model.blocks[layer])
    except (AttributeError, KeyError) as error:
        raise Failed("it is not plain attention and an MLP") from error


def _bridge_block(host: Host, block: Any) -> Block:
    inner, mixer = block.original_component, child(block, "attn", "mixer")
    if child(block, "mamba") is not None:
        raise Failed("it has a state-space layer")
    attention = _bridge_attention(host, mixer)
    like = attention.out.bias.new_empty(0, dtype=attention.out.weight().dtype)

    def norm(*names: str) -> StreamNorm | None:
        return stream_norm(child(block, *names), host.d_model, like)

    def inner_norm(module: Any, name: str, core: Attention | Mlp) -> StreamNorm | None:
        return stream_norm(child(module, name), core.out.weight().shape[1], like)

    gain = getattr(block, "residual_contribution_scale", 1.0)
    sub_norm = inner_norm(mixer, "attn_sub_norm", attention)
    branches = [Branch(attention, norm("ln1", "norm"), norm("ln1_post"), sub_norm, gain=gain)]
    parallel = bool(getattr(inner, "use_parallel_residual", type(block).__name__ == "ParallelBlockBridge"))
    mlp, shared = child(block, "moe", "mlp", "shared_mlp"), child(block, "shared_mlp")
    if mlp is None and original(own := block._modules.get("mlp")) is None:
        mlp = own  # The bridge's stand-in, where the block keeps the MLP's maps itself.
    if mlp is not None and not host.cfg.attn_only:
        core: Mlp | Mixture
        if child(mlp, "experts") is None:
            core = bridge_mlp(mlp, inner)
            sub_norm = inner_norm(mlp, "ffn_sub_norm", core)
        else:
            core, sub_norm = bridge_mixture(mlp, shared), None
        before = norm("ln2") or (branches[0].before if parallel else None)
        branches.append(Branch(core, before, norm("ln2_post"), sub_norm, gain=gain))
    if child(block, "experts") is not None:
        raise Failed("it has a mixture of experts beside its MLP")
    if getattr(inner, "hidden_size_per_layer_input", 0):
        core = Mlp(
            linear(child(block, "per_layer_input_gate")),
            None,
            linear(child(block, "per_layer_projection")).map,
            activation(inner),
            lambda call: call[1 if 1 in call else "per_layer_input"],
        )
        branches.append(Branch(core, None, norm("post_per_layer_input_norm")))
    mlp_input = Tap(mlp, input=True) if len(branches) > 1 and shared is None else None
    scale = float(getattr(inner, "layer_scalar", 1.0))
    return Block(tuple(branches), parallel, scale, mlp_input, host.d_model, like.device)


def _bridge_attention(host: Host, module: Any) -> Attention:
    inner, projection = original(module), child(module, "o", "o_proj")
    out = linear(projection).map
    like, width = out.weight(), out.weight().shape[1]
    softcap = getattr(inner, "attn_logit_softcapping", getattr(inner, "attn_scores_soft_cap", None))
    parts = {"out": out, "operands": AttentionTap(module), "softcap": _cap(softcap), "sinks": _sinks(inner)}
    if child(module, "kv_b_proj") is not None:
        return Attention(*_latent_heads(module, like), **parts)  # type: ignore[arg-type]
    d_head = getattr(inner, "head_dim", host.cfg.d_head)

    def heads(name: str, *norms: str) -> Heads:
        return Heads(linear(child(module, name, f"{name}_proj")), head_norm(child(module, *norms), d_head, like))

    query, key, value = heads("q", "q_norm", "qk_norm"), None, None
    if not getattr(inner, "is_kv_shared_layer", False):
        key = heads("k", "k_norm", "qk_norm")
        value = heads("k" if getattr(inner, "use_alternative_attention", False) else "v", "v_norm")
    gate = None if (found := child(module, "gate")) is None else linear(found)
    if gate and len(gate.map.bias) < width:  # One number for each head.
        gate = gate.part(torch.arange(width, device=like.device) // d_head)
    if len(query.linear.map.bias) == 2 * width:  # Each head's queries are followed by its gates.
        rows, gate = _split_heads(query.linear, d_head, d_head)
        query = replace(query, linear=rows)
    return Attention(query, key, value, gate=gate, gated=gate and input_of(projection), **parts)  # type: ignore[arg-type]


def _latent_heads(module: Any, like: Tensor) -> tuple[Heads, Heads, Heads]:
    """Keys and values come from one latent, and the queries perhaps from another. All keys end alike."""
    inner = original(module)

    def through(down: Linear, name: str) -> Linear:
        norm = measure_norm(child(module, f"{name}_a_layernorm").forward, len(down.map.bias), like)
        return replace(linear(child(module, f"{name}_b_proj")), latent=Latent(down, norm))

    direct, joint = child(module, "q_proj"), linear(child(module, "kv_a_proj_with_mqa"))
    query = through(linear(child(module, "q_a_proj")), "q") if direct is None else linear(direct)
    down, common = joint.part(slice(inner.kv_lora_rank)), joint.part(slice(inner.kv_lora_rank, None))
    key, value = _split_heads(through(down, "kv"), inner.qk_nope_head_dim, inner.v_head_dim)
    return Heads(query), Heads(key, common=common), Heads(value)


def _split_heads(joint: Linear, first: int, second: int) -> tuple[Linear, Linear]:
    rows = torch.arange(len(joint.map.bias), device=joint.map.bias.device).view(-1, first + second)
    return joint.part(rows[:, :first].flatten()), joint.part(rows[:, first:].flatten())


def _hooked_block(host: Host, block: Any) -> Block:
    cfg, attn = host.cfg, block.attn
    if cfg.use_split_qkv_input or cfg.use_attn_in:
        raise Failed("it keeps a copy of the stream for each head")

    def affine(weight: Callable[[], Tensor], bias: Tensor | None) -> Affine:
        return Affine(weight, weight().new_zeros(()) if bias is None else bias.detach().flatten())

    def heads(name: str) -> Heads:
        prefix = "_" if hasattr(attn, f"_W_{name}") else ""  # `_W_K` has the KV heads alone.
        pattern = "head d_model d_head -> (head d_head) d_model"
        weights = affine(
            lambda: rearrange(getattr(attn, f"{prefix}W_{name}"), pattern), getattr(attn, f"{prefix}b_{name}")
        )
        norm = head_norm(child(attn, f"{name.lower()}_norm"), cfg.d_head, attn.W_O)
        return Heads(Linear(weights, Tap(getattr(attn, f"hook_{name.lower()}"))), norm)

    def branch(core: Attention | Mlp | Mixture, name: str) -> Branch:
        norm, post = (stream_norm(child(block, n), host.d_model, attn.W_O) for n in (name, f"{name}_post"))
        norms_after = cfg.original_architecture in ("Olmo2ForCausalLM", "Olmo3ForCausalLM")
        return Branch(core, None, norm) if norms_after else Branch(core, norm, post)

    out = affine(lambda: rearrange(attn.W_O, "head d_head d_model -> d_model (head d_head)"), attn.b_O)
    softcap = _cap(cfg.attn_scores_soft_cap)
    attention = Attention(heads("Q"), heads("K"), heads("V"), out, AttentionTap(attn), softcap, _sinks(attn))
    branches, mlp = [branch(attention, "ln1")], None if cfg.attn_only else block.mlp
    if hasattr(mlp, "experts"):
        branches.append(branch(hooked_mixture(mlp), "ln2"))
    elif mlp is not None:
        gate, up, bias = Linear(affine(lambda: mlp.W_in.T, mlp.b_in), Tap(mlp.hook_pre)), None, mlp.b_out
        if hasattr(mlp, "W_gate"):  # Here b_in is added after the gate, and so belongs to the output.
            gate = Linear(affine(lambda: mlp.W_gate.T, None), Tap(mlp.hook_pre))
            up = Linear(affine(lambda: mlp.W_in.T, None), Tap(mlp.hook_pre_linear))
            bias = mlp.b_out.to(host.work_dtype) + mlp.b_in @ mlp.W_out
        branches.append(branch(Mlp(gate, up, affine(lambda: mlp.W_out.T, bias), activation(mlp)), "ln2"))
    mlp_input = None if mlp is None else Tap(mlp, input=True)
    return Block(tuple(branches), cfg.parallel_attn_mlp, 1.0, mlp_input, host.d_model, attn.W_O.device)


def _sinks(attention: Any) -> Tensor | None:
    sinks = getattr(attention, "sinks", None)
    return None if sinks is None else sinks.detach()


def _cap(value: float | None) -> float | None:
    return value if value and value > 0 else None
