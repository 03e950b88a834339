"""The smaller calls that make, join, measure and save results."""

import tempfile
from pathlib import Path

import torch

import tl_jacobian as tj
from benchmarks.harness import QUIET, compare


def run(bench):
    model, tokens = bench.model, bench.tokens(bench.count(64), 32)
    compare("untrained_twin", "load_model", lambda: tj.untrained_twin(model), lambda: tj.load_model(bench.name))
    compare(
        f"convergence_curve, {len(tokens)} x 32 tokens",
        "one layer_jacobians",
        lambda: tj.convergence_curve(model, tokens, **QUIET),
        lambda: tj.layer_jacobians(model, tokens, **QUIET),
    )
    stack = tj.layer_jacobians(model, tokens[:2], **QUIET)
    compare(
        "merge, eight stacks",
        "stack and mean",
        lambda: tj.merge([stack] * 8),
        lambda: torch.stack([stack.matrices] * 8).mean(0),
    )
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours"), Path(folder, "theirs")
        compare(
            "save and load",
            "torch.save and torch.load",
            lambda: (stack.save(ours), tj.load(ours)),
            lambda: (torch.save(stack.matrices, theirs), torch.load(theirs)),
        )

    toy, n = tj.LowRankToy(epsilon=0.05), bench.count(400)
    matrix = tj.logit_matrix(toy, tj.sample_from_model(toy, n, 8), tj.sample_from_model(toy, n, 3, seed=1), **QUIET)
    measures = {"spectrum": lambda m: m.spectrum, "kl_curve": tj.LogitMatrix.kl_curve}
    for name, measure in {**measures, "persistence": tj.LogitMatrix.persistence}.items():
        compare(
            f"{name}, {n} histories x {n} futures",
            "one SVD",
            lambda measure=measure: measure(tj.merge([matrix])),  # A fresh copy, with nothing cached.
            lambda: torch.linalg.svd(matrix.values.flatten(1).double(), full_matrices=False),
        )
