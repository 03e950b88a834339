"""Jacobians, against the forward pass and against what one would write with jacrev."""

import torch
import torch.nn.functional as F
import transformers
from transformer_lens.model_bridge.sources import build_bridge_from_module

import tl_jacobian as tj
from benchmarks.harness import QUIET, best, compare, forward, report, seconds


def run(bench):
    model, n = bench.model, bench.count(256)
    tokens = bench.tokens(n, 64)
    plain, base = f"layer_jacobians, {n} x 64 tokens", "forward pass"
    compare(plain, base, lambda: tj.layer_jacobians(model, tokens, **QUIET), lambda: forward(model, tokens), budget=50)

    compare(
        f"groups=8, {n} x 64 tokens",
        "without groups",
        lambda: tj.layer_jacobians(model, tokens, groups=8, **QUIET),
        lambda: tj.layer_jacobians(model, tokens, **QUIET),
    )

    n = bench.count(128)
    tokens, (ragged, lengths) = tokens[:n], bench.ragged(n)
    limit = seconds(lambda: forward(model, tokens))

    def record():
        with tj.record_jacobians(model):
            forward(model, tokens)

    def hooked(hooks):
        with model.hooks(fwd_hooks=hooks):
            tj.layer_jacobians(model, tokens, **QUIET)

    direction = torch.ones(model.cfg.d_model).cumsum(0).sin()
    work = {
        "isolated": lambda: tj.layer_jacobians(model, tokens, context="isolated", **QUIET),
        "record_jacobians": record,
        "under steer": lambda: hooked(tj.steer(direction, at=bench.site)),
        "under an unknown hook that adds a vector": lambda: hooked([(bench.site, lambda x, hook: x + direction)]),
        "under ablate": lambda: hooked(tj.ablate(direction, at=bench.site)),
    }
    for name, call in work.items():
        report(f"{name}, {n} x 64 tokens", base, seconds(call), limit)
    ours = seconds(lambda: tj.layer_jacobians(model, ragged, **QUIET))
    report(f"{n} prompts of 2 to 512 tokens", f"{base} on as many tokens", ours, limit * sum(lengths) / tokens.numel())


def against_autograd(bench):
    model, n = bench.model, bench.count(256)
    tokens, layers = bench.tokens(n, 64), model.cfg.n_layers
    one = tokens[:1]
    model.requires_grad_(False)
    whole = seconds(lambda: whole_block_jacrev(model, one, layers // 2)) * layers
    many = seconds(lambda: tj.layer_jacobians(model, tokens, **QUIET))
    single, general, full, top = best(
        lambda: tj.layer_jacobians(model, one, **QUIET),
        lambda: tj.layer_jacobians(model, tokens[:2], method="autograd", **QUIET),
        lambda: tj.cumulative_jacobian(model, tokens[:8], **QUIET).input_subspace(8),
        lambda: tj.cumulative_jacobian(model, tokens[:8], rank=8, **QUIET).input_subspace(8),
        budget=20,
    )
    base = "jacrev on whole blocks (scaled)"
    report(f"layer_jacobians, {n} x 64 tokens", base, many, whole * n)
    report("layer_jacobians, one prompt", base, single, whole)
    report('method="autograd", 2 prompts', base, general, whole * 2)
    report("cumulative_jacobian, 8 prompts", base, full, whole * 8)
    report("cumulative_jacobian(rank=8), 8 prompts", "the same without rank=", top, full)
    if model.cfg.architecture == "GPT2LMHeadModel":
        found, expected = cached_gpt2_jacrev(model, one), tj.layer_jacobians(model, one, **QUIET).matrices
        assert (found - expected).norm() < 1e-4 * expected.norm()
        single, cached = best(
            lambda: tj.layer_jacobians(model, one, **QUIET), lambda: cached_gpt2_jacrev(model, one), budget=15
        )
        report(f"layer_jacobians, {n} x 64 tokens", "jacrev on a cached one-token block (scaled)", many, cached * n)
        report("layer_jacobians, one prompt", "jacrev on a cached one-token block", single, cached)
    model.requires_grad_(True)


def experts(bench):
    """Two random blocks of OLMoE's shape. Autograd takes as long for each prompt, so it is timed on two and scaled."""
    sizes = {"hidden_size": 2048, "intermediate_size": 1024, "num_experts": 64, "num_experts_per_tok": 8}
    config = transformers.OlmoeConfig(**sizes, num_hidden_layers=2, vocab_size=1000, pad_token_id=None)
    config._attn_implementation = config._experts_implementation = "eager"  # Autograd's fastest on a CPU.
    torch.manual_seed(0)
    model = build_bridge_from_module(transformers.OlmoeForCausalLM(config), "OlmoeForCausalLM", hf_config=config).eval()
    tokens, found = torch.randint(1000, (bench.count(256), 64)), {}

    def measure(prompts, method):
        return seconds(lambda: found.update({method: tj.layer_jacobians(model, prompts, method=method, **QUIET)}))

    many = measure(tokens, "closed_form")
    few, general = measure(tokens[:2], "closed_form"), measure(tokens[:2], "autograd")
    assert (found["closed_form"].matrices - found["autograd"].matrices).norm() < 1e-4 * found[
        "autograd"
    ].matrices.norm()
    work, base = "layer_jacobians, two OLMoE-shaped blocks", 'method="autograd"'
    report(f"{work}, {len(tokens)} x 64 tokens", f"{base} (scaled)", many, general * len(tokens) / 2)
    report(f"{work}, 2 prompts", base, few, general)


def whole_block_jacrev(model, tokens, layer):
    block, calls = model.blocks[layer], []
    with block.register_forward_pre_hook(lambda _, args, kwargs: calls.append((args, kwargs)), with_kwargs=True):
        forward(model, tokens)
    (stream, *args), kwargs = calls[0]

    def last_output(token):
        output = block(torch.cat([stream[:, :-1], token[None, None]], 1), *args, **kwargs)
        return (output[0] if isinstance(output, tuple) else output)[0, -1]

    return torch.func.jacrev(last_output, chunk_size=32)(stream[0, -1])


def cached_gpt2_jacrev(model, tokens):
    """An expert's script: GPT-2's block written out for one token, against cached keys and values."""
    with torch.no_grad():
        _, cache = model.run_with_cache(
            tokens,
            names_filter=lambda name: name.endswith(("resid_pre", "hook_k", "hook_v")),
            stop_at_layer=model.cfg.n_layers,
        )

    def jacobian(layer, block):
        ln1, ln2, mlp = block.ln1.original_component, block.ln2.original_component, block.mlp._modules
        q, k, v, o = (block.attn._modules[name].original_component for name in "qkvo")
        keys, values = (cache[f"blocks.{layer}.attn.hook_{name}"][0, :-1].transpose(0, 1) for name in "kv")

        def step(x):
            query, key, value = (part(ln1(x)).view(len(keys), 1, -1) for part in (q, k, v))
            pattern = (query @ torch.cat([keys, key], 1).mT / keys.shape[-1] ** 0.5).softmax(-1)
            x = x + o((pattern @ torch.cat([values, value], 1)).flatten())
            hidden = F.gelu(mlp["in"].original_component(ln2(x)), approximate="tanh")
            return x + mlp["out"].original_component(hidden)

        return torch.func.jacrev(step, chunk_size=128)(cache[f"blocks.{layer}.hook_resid_pre"][0, -1])

    return torch.stack([jacobian(layer, block) for layer, block in enumerate(model.blocks)])
