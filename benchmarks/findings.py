"""The results that docs/jacobians.md sets beside the paper's."""

import tl_jacobian as tj
from benchmarks.harness import QUIET


def bottleneck(bench):
    prompts, twin = bench.passages[: bench.count(64)], tj.untrained_twin(bench.model)
    for context in ("full", "isolated"):
        options = {"context": context, "max_tokens": 32, **QUIET}
        runs = [(bench.model, prompts), (twin, prompts), *((bench.model, prompt) for prompt in prompts[:3])]
        stacks = [tj.layer_jacobians(*run, **options) for run in runs]
        trained, untrained, *singles = (round(stack.cumulative().effective_rank(), 1) for stack in stacks)
        print(f"{context}: product of means {trained}, untrained {untrained}, single prompts {singles}", flush=True)
