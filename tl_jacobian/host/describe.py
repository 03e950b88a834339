"""Where each host keeps the parts of a block.

A description is only a proposal. Whoever uses it checks it against the live model, so a wrong one costs only speed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from tl_jacobian.core.fallback import Failed
from tl_jacobian.host.blocks import Attention, Block, Branch, Linear, Mlp, Rotary, StreamNorm
from tl_jacobian.host.model import Host
from tl_jacobian.host.parts import Affine, Norm, measure_affine, measure_norm
from tl_jacobian.host.taps import BlockCall, Tap


def describe_block(host: Host, layer: int) -> Block:
    """Raises `Failed` if the block has a part that a description cannot express. The user's hooks must be muted."""
    block = host.model.blocks[layer]
    mlp = getattr(block, "mlp", None)
    if any(hasattr(owner, "experts") for owner in (block, mlp)):
        raise Failed("it is a mixture of experts")
    try:
        return (_bridge_block if host.is_bridge else _hooked_block)(host, block)
    except (AttributeError, KeyError) as error:
        raise Failed("it is not plain attention and an MLP") from error


def _bridge_block(host: Host, block: Any) -> Block:
    parts, inner = block._modules, block.original_component
    attention = _bridge_attention(host, block.attn)
    like = attention.out.weight()

    def norm(name: str) -> StreamNorm | None:
        return _stream_norm(parts.get(name), host.d_model, like)

    branches = [Branch(attention, norm("ln1"), norm("ln1_post"))]
    parallel = bool(getattr(inner, "use_parallel_residual", type(block).__name__ == "ParallelBlockBridge"))
    if not host.cfg.attn_only:
        mlp = block.mlp._modules
        gate, up = (_linear(mlp["gate"]), _linear(mlp["in"])) if "gate" in mlp else (_linear(mlp["in"]), None)
        activation = _activation(block.mlp.original_component, block.mlp, inner)
        before = norm("ln2") or (branches[0].before if parallel else None)
        branches.append(Branch(Mlp(gate, up, _linear(mlp["out"]).map, activation), before, norm("ln2_post")))
    if getattr(inner, "hidden_size_per_layer_input", 0):
        core = Mlp(
            _linear(parts["per_layer_input_gate"]),
            None,
            _linear(parts["per_layer_projection"]).map,
            _activation(inner),
            lambda call: call[1 if 1 in call else "per_layer_input"],
        )
        branches.append(Branch(core, None, norm("post_per_layer_input_norm")))
    return Block(tuple(branches), parallel, float(getattr(inner, "layer_scalar", 1.0)), _mlp_input(host, block))


def _bridge_attention(host: Host, module: Any) -> Attention:
    parts, inner = module._modules, module.original_component
    rotary = None
    native: Any = getattr(inner, "rotary", None)
    if hasattr(native, "cos_cached"):
        rotary = Rotary(
            lambda call: (native.cos_cached[call["position_ids"]], native.sin_cached[call["position_ids"]]), True
        )
    elif host.cfg.positional_embedding_type == "rotary" and getattr(inner, "use_rope", True):
        rotary = Rotary(lambda call: call["position_embeddings"], bool(host.cfg.rotary_adjacent_pairs))

    borrows = getattr(inner, "is_kv_shared_layer", False)
    query, out = _linear(parts["q"]), _linear(parts["o"]).map
    key = None if borrows else _linear(parts["k"])
    d_head = getattr(inner, "head_dim", host.cfg.d_head)

    def head_norm(name: str) -> Norm | None:
        return _head_norm(parts.get(name), d_head, out.weight())

    return Attention(
        query=query,
        key=key,
        value=key if borrows or getattr(inner, "use_alternative_attention", False) else _linear(parts["v"]),
        out=out,
        pattern=Tap(module.hook_pattern),
        scale=getattr(inner, "scaling", None) or 1 / getattr(inner, "scale", d_head**0.5),
        softcap=_cap(getattr(inner, "attn_logit_softcapping", getattr(inner, "attn_scores_soft_cap", None))),
        rotary=rotary,
        query_norm=head_norm("q_norm"),
        key_norm=None if borrows else head_norm("k_norm"),
        value_norm=None if borrows else head_norm("v_norm"),
        shared=(lambda call: call["shared_kv_states"][inner.layer_type]) if borrows else None,
    )


def _hooked_block(host: Host, block: Any) -> Block:
    cfg, attn = host.cfg, block.attn
    if cfg.use_split_qkv_input or cfg.use_attn_in:
        raise Failed("it keeps a copy of the stream for each head")

    def affine(weight: Callable[[], Tensor], bias: Tensor | None) -> Affine:
        return Affine(weight, weight().new_zeros(()) if bias is None else bias.detach().flatten())

    def heads(name: str) -> Linear:
        prefix = "_" if hasattr(attn, f"_W_{name}") else ""  # `_W_K` has the KV heads alone.
        pattern = "head d_model d_head -> (head d_head) d_model"
        weights = affine(
            lambda: rearrange(getattr(attn, f"{prefix}W_{name}"), pattern), getattr(attn, f"{prefix}b_{name}")
        )
        return Linear(weights, Tap(getattr(attn, f"hook_{name.lower()}")))

    def tables(call: BlockCall) -> tuple[Tensor, Tensor]:
        mask = call.get("attention_mask")
        mask = torch.ones_like(call[0][:1, :, 0], dtype=torch.long) if mask is None else mask
        positions = (mask.cumsum(1) - 1).clamp(min=0).to(attn.rotary_cos.device)
        return attn.rotary_cos[positions], attn.rotary_sin[positions]

    def branch(core: Attention | Mlp, name: str) -> Branch:
        norm, post = (_stream_norm(getattr(block, n, None), host.d_model, attn.W_O) for n in (name, f"{name}_post"))
        norms_after = cfg.original_architecture in ("Olmo2ForCausalLM", "Olmo3ForCausalLM")
        return Branch(core, None, norm) if norms_after else Branch(core, norm, post)

    attention = Attention(
        query=heads("Q"),
        key=heads("K"),
        value=heads("V"),
        out=affine(lambda: rearrange(attn.W_O, "head d_head d_model -> d_model (head d_head)"), attn.b_O),
        pattern=Tap(attn.hook_pattern),
        scale=1 / float(attn.attn_scale),
        softcap=_cap(cfg.attn_scores_soft_cap),
        rotary=Rotary(tables, cfg.rotary_adjacent_pairs) if cfg.positional_embedding_type == "rotary" else None,
        query_norm=_head_norm(getattr(attn, "q_norm", None), cfg.d_head, attn.W_O),
        key_norm=_head_norm(getattr(attn, "k_norm", None), cfg.d_head, attn.W_O),
    )
    branches = [branch(attention, "ln1")]
    if not cfg.attn_only:
        mlp = block.mlp
        gate, up, bias = Linear(affine(lambda: mlp.W_in.T, mlp.b_in), Tap(mlp.hook_pre)), None, mlp.b_out
        if hasattr(mlp, "W_gate"):  # Here b_in is added after the gate, and so belongs to the output.
            gate = Linear(affine(lambda: mlp.W_gate.T, None), Tap(mlp.hook_pre))
            up = Linear(affine(lambda: mlp.W_in.T, None), Tap(mlp.hook_pre_linear))
            bias = mlp.b_out.to(host.work_dtype) + mlp.b_in @ mlp.W_out
        branches.append(branch(Mlp(gate, up, affine(lambda: mlp.W_out.T, bias), _activation(mlp)), "ln2"))
    return Block(tuple(branches), cfg.parallel_attn_mlp, 1.0, _mlp_input(host, block))


def _linear(module: Any) -> Linear:
    return Linear(measure_affine(module.original_component), Tap(module.hook_out))


def _mlp_input(host: Host, block: Any) -> Tap | None:
    return None if host.cfg.attn_only else Tap(block.mlp, input=True)


def is_absent(norm: Any) -> bool:
    inner = getattr(norm, "original_component", norm)
    return inner is None or isinstance(inner, torch.nn.Identity)


def _stream_norm(module: Any, width: int, like: Tensor) -> StreamNorm | None:
    if is_absent(module):
        return None
    tap = Tap(module.hook_in) if hasattr(module, "original_component") else Tap(module, input=True)
    return StreamNorm(measure_norm(module.forward, width, like), tap)


def _head_norm(module: Any, d_head: int, like: Tensor) -> Norm | None:
    """A norm of each head's queries, keys or values, or of all heads' together."""
    if is_absent(module):
        return None
    return measure_norm(module.forward, next((p.numel() for p in module.parameters()), d_head), like)


def _activation(*owners: Any) -> Callable[[Tensor], Tensor]:
    for owner in owners:
        for name in ("act_fn", "act", "activation_fn"):
            if callable(function := getattr(owner, name, None)):
                return getattr(function, "forward", function)  # Past any hooks that the user put on the module.
    raise Failed("its MLP has no plain activation function")


def _cap(value: float | None) -> float | None:
    return value if value and value > 0 else None
