"""Transformer blocks described as data: which norms, where, which gate, and where to read each part.

`describe_block` only proposes a description. Whoever uses it checks it against the live model.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.host.hooks import Tap
from tl_jacobian.host.model import Host

BlockCall = dict[str | int, Any]  # The arguments that a block was called with, by name or by place.
_POST_NORM = ("Olmo2ForCausalLM", "Olmo3ForCausalLM")
_ONE_PLUS_WEIGHT = ("GemmaRMSNorm", "Gemma2RMSNorm", "Gemma3RMSNorm")


class Undescribed(Exception):
    """The block has a part that the description cannot express."""


@dataclass(frozen=True, eq=False)
class Norm:
    """x ↦ gain · y / √(mean(y²) + eps), where y is x, less its mean if `centres`."""

    gain: Float[Tensor, " width"] | None
    centres: bool
    eps: float
    input: Tap


@dataclass(frozen=True, eq=False)
class Linear:
    """`weight` is read on demand, because on HookedTransformer it can be a copy."""

    weight: Callable[[], Float[Tensor, "out in"]]
    output: Tap


@dataclass(frozen=True, eq=False)
class Rotary:
    """`tables` gives the cosines and sines, for the leading coordinates of each head."""

    tables: Callable[[BlockCall], tuple[Float[Tensor, "#batch pos rotary"], Float[Tensor, "#batch pos rotary"]]]
    adjacent_pairs: bool


@dataclass(frozen=True, eq=False)
class Attention:
    """`shared` gives finished keys and values when the block borrows them, and has no `key` or `value`."""

    query: Linear
    key: Linear | None
    value: Linear | None
    out: Callable[[], Float[Tensor, "d_model head*d_head"]]
    pattern: Tap
    scale: float
    softcap: float | None = None
    rotary: Rotary | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    shared: Callable[[BlockCall], tuple[Tensor, Tensor]] | None = None


@dataclass(frozen=True, eq=False)
class Mlp:
    """out(activation(gate x) · linear x · factor), where `linear` and `factor` may be absent."""

    gate: Linear
    linear: Linear | None
    out: Callable[[], Float[Tensor, "d_model d_mlp"]]
    activation: Callable[[Tensor], Tensor]
    factor: Callable[[BlockCall], Float[Tensor, "batch pos d_mlp"]] | None = None


@dataclass(frozen=True, eq=False)
class Branch:
    """What a block adds to the stream: after(core(before(x)))."""

    core: Attention | Mlp
    before: Norm | None
    after: Norm | None

    def taps(self) -> list[Tap]:
        core = self.core
        linears = (core.gate, core.linear) if isinstance(core, Mlp) else (core.query, core.key, core.value)
        taps = [linear.output for linear in linears if linear]
        taps += [norm.input for norm in (self.before, self.after) if norm]
        return [*taps, core.pattern] if isinstance(core, Attention) else taps


@dataclass(frozen=True, eq=False)
class Block:
    """Attention, then an MLP, then a narrow third branch, each added in turn or all in `parallel`."""

    branches: tuple[Branch, ...]
    parallel: bool
    scale: float
    mlp_input: Tap | None


def describe_block(host: Host, layer: int) -> Block:
    block = host.model.blocks[layer]
    if host.setting("num_experts") or host.setting("num_local_experts"):
        raise Undescribed("it is a mixture of experts")
    try:
        return (_bridge_block if host.is_bridge else _hooked_block)(host, block)
    except (AttributeError, KeyError) as error:
        raise Undescribed(f"it lacks a part that the closed form needs ({error})") from error


def final_norm(host: Host) -> Norm | None:
    return _norm(getattr(host.model, "ln_final", None))


def _bridge_block(host: Host, block: Any) -> Block:
    parts, inner = block._modules, block.original_component
    attn, source = block.attn._modules, block.attn.original_component

    def weight(module: Any) -> Callable[[], Tensor]:
        linear = module.original_component
        if not linear.weight.is_floating_point():
            raise Undescribed("its weights are quantised")
        return lambda: linear.weight.T if type(linear).__name__ == "Conv1D" else linear.weight

    def linear(module: Any) -> Linear:
        return Linear(weight(module), Tap(module.hook_out))

    rotary = None
    if (native := getattr(source, "rotary", None)) is not None:
        rotary = Rotary(
            lambda call: (native.cos_cached[call["position_ids"]], native.sin_cached[call["position_ids"]]),
            True,
        )
    elif host.cfg.positional_embedding_type == "rotary":
        rotary = Rotary(lambda call: call["position_embeddings"], bool(host.cfg.rotary_adjacent_pairs))

    borrows = getattr(source, "is_kv_shared_layer", False)
    key = None if borrows else linear(attn["k"])
    attention = Attention(
        query=linear(attn["q"]),
        key=key,
        value=key if borrows or getattr(source, "use_alternative_attention", False) else linear(attn["v"]),
        out=weight(attn["o"]),
        pattern=Tap(block.attn.hook_pattern),
        scale=getattr(source, "scaling", None) or 1 / getattr(source, "scale", host.cfg.d_head**0.5),
        softcap=_cap(getattr(source, "attn_logit_softcapping", getattr(source, "attn_scores_soft_cap", None))),
        rotary=rotary,
        query_norm=_norm(attn.get("q_norm")),
        key_norm=None if borrows else _norm(attn.get("k_norm")),
        value_norm=None if borrows else _norm(attn.get("v_norm")),
        shared=(lambda call: call["shared_kv_states"][source.layer_type]) if borrows else None,
    )
    branches = [Branch(attention, _norm(parts.get("ln1")), _norm(parts.get("ln1_post")))]
    if not host.cfg.attn_only:
        mlp = block.mlp._modules
        gate, up = (linear(mlp["gate"]), linear(mlp["in"])) if "gate" in mlp else (linear(mlp["in"]), None)
        core = Mlp(gate, up, weight(mlp["out"]), _activation(block.mlp.original_component))
        branches.append(Branch(core, _norm(parts.get("ln2")), _norm(parts.get("ln2_post"))))
    if getattr(inner, "hidden_size_per_layer_input", 0):
        core = Mlp(
            linear(parts["per_layer_input_gate"]),
            None,
            weight(parts["per_layer_projection"]),
            _activation(inner),
            lambda call: call[1 if 1 in call else "per_layer_input"],
        )
        branches.append(Branch(core, None, _norm(parts["post_per_layer_input_norm"])))
    parallel = getattr(inner, "use_parallel_residual", type(block).__name__ == "ParallelBlockBridge")
    return Block(tuple(branches), parallel, float(getattr(inner, "layer_scalar", 1.0)), _mlp_input(host, block))


def _hooked_block(host: Host, block: Any) -> Block:
    cfg, attn = host.cfg, block.attn

    def heads(name: str) -> Linear:
        stored = f"_W_{name}" if hasattr(attn, f"_W_{name}") else f"W_{name}"  # `_W_K` has the KV heads alone.
        return Linear(
            lambda: rearrange(getattr(attn, stored), "head d_model d_head -> (head d_head) d_model"),
            Tap(getattr(attn, f"hook_{name.lower()}")),
        )

    def tables(call: BlockCall) -> tuple[Tensor, Tensor]:
        mask = call.get("attention_mask")
        positions = torch.arange(call[0].shape[1])[None] if mask is None else (mask.cumsum(1) - 1).clamp(min=0)
        positions = positions.to(attn.rotary_cos.device)
        return attn.rotary_cos[positions], attn.rotary_sin[positions]

    def branch(core: Attention | Mlp, name: str) -> Branch:
        norm = _norm(getattr(block, name))
        if cfg.original_architecture in _POST_NORM:
            return Branch(core, None, norm)
        return Branch(core, norm, _norm(getattr(block, f"{name}_post", None)))

    if cfg.use_split_qkv_input or cfg.use_attn_in:
        raise Undescribed("it keeps a copy of the stream for each head")
    attention = Attention(
        query=heads("Q"),
        key=heads("K"),
        value=heads("V"),
        out=lambda: rearrange(attn.W_O, "head d_head d_model -> d_model (head d_head)"),
        pattern=Tap(attn.hook_pattern),
        scale=1 / float(attn.attn_scale),
        softcap=_cap(cfg.attn_scores_soft_cap),
        rotary=Rotary(tables, cfg.rotary_adjacent_pairs) if cfg.positional_embedding_type == "rotary" else None,
        query_norm=_norm(getattr(attn, "q_norm", None)),
        key_norm=_norm(getattr(attn, "k_norm", None)),
    )
    branches = [branch(attention, "ln1")]
    if not cfg.attn_only:
        mlp, gated = block.mlp, hasattr(block.mlp, "W_gate")
        gate = Linear(lambda: (mlp.W_gate if gated else mlp.W_in).T, Tap(mlp.hook_pre))
        up = Linear(lambda: mlp.W_in.T, Tap(mlp.hook_pre_linear)) if gated else None
        branches.append(branch(Mlp(gate, up, lambda: mlp.W_out.T, _activation(mlp)), "ln2"))
    return Block(tuple(branches), cfg.parallel_attn_mlp, 1.0, _mlp_input(host, block))


def _mlp_input(host: Host, block: Any) -> Tap | None:
    return None if host.cfg.attn_only else Tap(block.mlp, input=True)


def _norm(module: Any) -> Norm | None:
    inner = getattr(module, "original_component", module)
    if inner is None or isinstance(inner, torch.nn.Identity):
        return None
    kind = type(inner).__name__
    gain = getattr(inner, "weight", getattr(inner, "w", None))
    if gain is not None:
        gain = gain.detach().to(torch.promote_types(gain.dtype, torch.float32))
        gain = gain + 1 if kind in _ONE_PLUS_WEIGHT else gain
    eps = getattr(inner, "eps", getattr(inner, "variance_epsilon", 1e-5))
    tap = Tap(module, input=True) if inner is module else Tap(module.hook_in)
    return Norm(gain, "RMS" not in kind, float(eps), tap)


def _activation(mlp: Any) -> Callable[[Tensor], Tensor]:
    for name in ("act_fn", "act", "activation_fn"):
        if callable(function := getattr(mlp, name, None)):
            return getattr(function, "forward", function)  # Past any hooks that the user put on the module.
    raise Undescribed("its MLP has no plain activation function")


def _cap(value: float | None) -> float | None:
    return value if value and value > 0 else None
