"""The results in docs/surgery.md."""

import tl_jacobian as tj
from benchmarks.harness import QUIET


def run(bench, contexts=("full", "isolated"), sample=0, doses=(0, 1, 2)):
    n = bench.count(64)
    prompts, models = bench.passages[sample * n :][:n], (bench.model, tj.untrained_twin(bench.model, seed=sample))
    for context in contexts:
        stack, twin = (tj.layer_jacobians(model, prompts, context=context, max_tokens=32, **QUIET) for model in models)
        response = tj.schur_surgery(stack, untrained=twin, doses=doses, controls=["random"], seed=sample, **QUIET)
        table = response.to_frame().pivot(index=["variant", "dose"], columns="order", values="effective_rank")
        print(f"{bench.name}, sample {sample}, {context} context. {response.summary()}", table.round(1), sep="\n")


def replicates(bench):
    """The same on the next two samples of prompts, each with another twin and other draws."""
    if len(bench.passages) < 3 * bench.count(64):
        raise ValueError(f"three samples need {3 * bench.count(64)} passages. Pass --prose, or --small.")
    for sample in (1, 2):
        run(bench, sample=sample, doses=(0, 1))
