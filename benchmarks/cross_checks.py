"""The results in docs/cross-checks.md, and the cost of its two calls."""

import pandas as pd
import torch

import tl_jacobian as tj
from benchmarks.harness import QUIET, forward, report, seconds, with_peak
from tl_jacobian.core.checks import seeded

SAMPLES = 3


def run(bench, kinds=("trained", "untrained")):
    """Means and standard errors over disjoint random samples of the passages, each with its own twin."""
    order = torch.randperm(len(bench.passages), generator=seeded(0)).tolist()
    for kind in kinds:
        tables = []
        for seed in range(SAMPLES):
            model = bench.model if kind == "trained" else tj.untrained_twin(bench.model, seed=seed)
            prompts = [bench.passages[index] for index in order[seed::SAMPLES][:128]]
            stack = tj.layer_jacobians(model, prompts[: bench.count(64)], max_tokens=32, **QUIET)
            maps = tj.layer_maps(model, prompts, max_tokens=64, seed=seed, **QUIET)
            communities = tj.residual_communities(model, prompts, stack, max_tokens=64, seed=seed, **QUIET)
            tables.append(maps.to_frame().merge(communities.to_frame()))
        by_layer = pd.concat(tables).groupby("layer")
        for name, table in (("mean", by_layer.mean()), ("standard error", by_layer.sem())):
            print(f"{kind}, {name} over {SAMPLES} samples", table.round(3).to_string(), sep="\n", flush=True)


def speed(bench):
    model, tokens = bench.model, bench.tokens(bench.count(1000), 64)
    stack = tj.layer_jacobians(model, tokens[:8], **QUIET)
    baseline = seconds(lambda: forward(model, tokens))
    calls = {
        "layer_maps": lambda: tj.layer_maps(model, tokens, **QUIET),
        "residual_communities": lambda: tj.residual_communities(model, tokens, stack, **QUIET),
    }
    for name, call in calls.items():
        _, ours, peak = with_peak(call)
        report(f"{name}, {len(tokens)} x 64 tokens, {peak:.1f} GB", "a forward pass", ours, baseline)
