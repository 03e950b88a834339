"""The results that docs/jacobians.md and docs/logit-rank.md set beside the papers'."""

import pandas as pd

import tl_jacobian as tj

QUIET = {"progress": False}


def bottleneck(bench):
    prompts, twin = bench.passages[: bench.count(64)], tj.untrained_twin(bench.model)
    for context in ("full", "isolated"):
        options = {"context": context, "max_tokens": 32, **QUIET}
        runs = [(bench.model, prompts), (twin, prompts), *((bench.model, prompt) for prompt in prompts[:3])]
        stacks = [tj.layer_jacobians(*run, **options) for run in runs]
        trained, untrained, *singles = (round(stack.cumulative().effective_rank(), 1) for stack in stacks)
        print(f"{context}: product of means {trained}, untrained {untrained}, single prompts {singles}")
        response = tj.schur_surgery(stacks[0], doses=[0, 2], controls=(), **QUIET)
        print(response.verdict(), response.to_frame().round(1).to_string(index=False), sep="\n", flush=True)


def logit_rank(bench):
    model, n = bench.model, bench.count(100)
    ragged = tj.sample_from_corpus(model, bench.passages, n)
    even = [history[:24] for history in tj.sample_from_corpus(model, bench.passages, n + 4, characters=(150, 200))]
    futures = [future[:8] for future in tj.sample_from_corpus(model, bench.passages, 32, futures=True, seed=1)]
    for name, subject in (("trained", model), ("untrained", tj.untrained_twin(model))):
        for kind, histories, columns in (("even", even[:n], 50), ("even", even[:n], "all"), ("ragged", ragged, 50)):
            matrix = tj.logit_matrix(subject, histories, futures, columns=columns, prefixes=True, **QUIET)
            print(f"{name}, {kind}: exponent {matrix.spectrum.power_law().exponent:.2f}, {matrix}", flush=True)
    for kind, references in (("unrelated", even[:n]), ("nonsense", tj.sample_nonsense(model, even[:n]))):
        generators = tj.fit_linear_generators(model, even[n:], references, futures, **QUIET)
        steps = pd.concat([generator.compare(model, 15, **QUIET) for generator in generators])
        summed = steps[["kl", "kl_one_step", "kl_short_context"]].sum() / len(generators)
        print(f"{kind} references, KL summed over 15 tokens: {summed.round(2).to_dict()}", flush=True)
