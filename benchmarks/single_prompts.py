"""The results that docs/operators.md quotes."""

import tl_jacobian as tj
from benchmarks.harness import QUIET


def ranks(bench):
    """Quartiles over the prompts, from block 0."""
    prompts = bench.passages[: bench.count(16)]
    variants = {
        "stream": {},
        "logits": {"to": "logits"},
        "detached": {"freeze": ("norms", "patterns", "gates")},
    }
    for name, options in variants.items():
        found = tj.prompt_jacobians(bench.model, prompts, max_tokens=32, **options, **QUIET).ranks()
        cells = (found.quartiles(measure).iloc[0].round(1).tolist() for measure in ("effective_rank", "stable_rank"))
        print(f"{name}: effective rank {next(cells)}, stable rank {next(cells)}", flush=True)


def parts(bench):
    """On two disjoint samples, so that each is the other's check."""
    n = bench.count(64)
    for prompts in (bench.passages[: 2 * n : 2], bench.passages[1 : 2 * n : 2]):
        found = tj.attribute_rank(bench.model, prompts, max_tokens=32, **QUIET)
        table = found.to_frame()
        top = table.loc[table["change"].abs().nlargest(5).index]
        widening = {part: f"{(rows['change'] > 0).sum()} of {len(rows)}" for part, rows in table.groupby("part")}
        print(f"{len(prompts)} prompts, rank {found.rank:.1f}; parts that raise it when held constant: {widening}")
        print(top.round(1).to_string(index=False), flush=True)
