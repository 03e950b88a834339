"""`follow`, against the host's forward pass."""

import torch

import tl_jacobian as tj
from benchmarks.harness import QUIET, compare, forward


def run(bench):
    model = bench.model
    vector = torch.randn(model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    for count in (bench.count(64), 1):
        tokens = bench.tokens(count, 32)
        for site in (bench.site, "blocks.0.hook_resid_pre"):
            compare(
                f"follow from {site}, {count} x 32 tokens",
                "forward pass",
                lambda tokens=tokens, site=site: tj.follow(model, tokens, vector, at=site, **QUIET),
                lambda tokens=tokens: forward(model, tokens),
                budget=4 if count > 1 else 1,
            )
