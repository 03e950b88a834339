"""Per-prompt Jacobians, and the parts of the bottleneck."""

import torch

import tl_jacobian as tj
from benchmarks.harness import QUIET, compare, forward, report, seconds, with_peak
from benchmarks.release import released


def run(bench):
    model, tokens = bench.model, bench.tokens(bench.count(64), 64)
    v = torch.ones(model.cfg.d_model).cumsum(0).sin()
    for name, source in (("same token", None), ("across tokens", "all")):

        def make(source=source):
            return tj.prompt_jacobians(model, tokens, source=source, **QUIET)

        for product, call in (("J @ v", lambda make=make: make() @ v), ("u @ J", lambda make=make: v @ make())):
            work = f"{product}, {name}, {len(tokens)} x 64 tokens, making J included"
            compare(work, "forward pass", call, lambda: forward(model, tokens), budget=10)


def ranks(bench):
    model, tokens = bench.model, bench.tokens(bench.count(32), 64)
    loop = released().layer_jacobians
    compare(
        f"ranks(), {len(tokens)} prompts",
        "a loop over release 0.1's cumulative_ranks()",
        lambda: tj.prompt_jacobians(model, tokens, **QUIET).ranks(),
        lambda: [loop(model, prompt, **QUIET).cumulative_ranks() for prompt in tokens[:4]],
        scale=len(tokens) / 4,
    )


def parts(bench):
    model, tokens = bench.model, bench.tokens(bench.count(64), 64)
    layer, n_heads = model.cfg.n_layers // 2, model.cfg.n_heads
    chosen = (torch.arange(n_heads) == 0)[:, None]
    detach = tj.portable(lambda z, hook: torch.where(chosen, z.detach(), z))
    with model.hooks(fwd_hooks=[(f"blocks.{layer}.attn.hook_z", detach)]):
        one = seconds(lambda: tj.layer_jacobians(model, tokens[:16], start=layer, stop=layer + 1, **QUIET))
    ours = seconds(lambda: tj.attribute_rank(model, tokens, heads=True, **QUIET))
    theirs = one * len(tokens) / len(tokens[:16]) * model.cfg.n_layers * n_heads
    report(
        f"attribute_rank(heads=True), {len(tokens)} prompts",
        "each head's one block under a detaching hook (scaled)",
        ours,
        theirs,
    )


def growth(bench):
    """Only the last two blocks, and little kept, so that both samples are past what is kept."""
    model, peaks = bench.model, {}
    for n in (16, 64):
        jacobians = tj.prompt_jacobians(model, bench.tokens(n, 16), start=model.cfg.n_layers - 2, memory=0.005, **QUIET)
        peaks[n] = [with_peak(call)[2] for call in (jacobians.ranks, jacobians.mean)]
    for name, few, many in zip(("ranks()", "mean()"), *peaks.values()):
        print(f"| {name}, peak memory | {many:.2f} GB for 64 prompts | {few:.2f} GB for 16 |", flush=True)
