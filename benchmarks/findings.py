"""The results that docs/jacobians.md sets beside the paper's."""

import tl_jacobian as tj
from benchmarks.harness import QUIET


def bottleneck(bench):
    prompts, twin = bench.passages[: bench.count(64)], tj.untrained_twin(bench.model)
    for context in ("full", "isolated"):
        options = {"context": context, "max_tokens": 32, **QUIET}
        for name, model in (("trained", bench.model), ("untrained", twin)):
            stack = tj.layer_jacobians(model, prompts, groups=8, **options)
            rank, error = stack.cumulative().effective_rank(), stack.rank_errors()[0]
            print(f"{context}, {name}: {rank:.1f} ± {error:.1f}, stability {stack.stability(7):.2f}", flush=True)
