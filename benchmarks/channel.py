"""The results in docs/steering.md."""

import pandas as pd
import torch

import tl_jacobian as tj
from benchmarks.harness import QUIET
from tl_jacobian.core.checks import seeded


def run(bench):
    model, fitting = bench.model, bench.passages[::2][: bench.count(128)]
    others = bench.passages[1::2]
    testing = [others[i] for i in torch.randperm(len(others), generator=seeded(0))[: bench.count(32)]]
    funnel = tj.layer_jacobians(model, fitting, start=model.cfg.n_layers // 2, max_tokens=32, **QUIET).cumulative()
    options = {"fit_on": fitting, "draws": 3, "max_tokens": 32, **QUIET}
    for keep, ranks in ((False, [8]), (True, [8, 128])):
        result = tj.ablate_channel(model, funnel.input_subspace(ranks[-1]), testing, ranks=ranks, keep=keep, **options)
        table = result.to_frame()
        print(
            result, table.drop(columns=table.filter(like="spread").columns).round(4).to_string(), sep="\n", flush=True
        )

    first, generator = funnel.input_subspace(1), seeded(0)
    prompts = [model.to_tokens(text)[0, :32].tolist() for text in testing[:8]]
    pushes = [
        tj.steering_response(model, prompts, direction, strengths=[1], positions=-1, **QUIET).table["actual"][0]
        for direction in (first, *(first.random_like(generator) for _ in range(8)))
    ]
    random = pd.Series(pushes[1:])
    print(f"A unit push moves the logits by {pushes[0]:.4f}; at random, {random.mean():.4f} ± {random.sem():.4f}")
