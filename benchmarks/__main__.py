"""Time each public call beside its baseline. It needs TransformerLens 4, and an otherwise idle machine."""

import argparse

from benchmarks import (
    channel,
    cross_checks,
    factors,
    findings,
    follow,
    jacobians,
    lens,
    logit_rank,
    logits,
    operators,
    release,
    results,
    scale,
    single_prompts,
    spectra,
    steering,
    surgery,
)
from benchmarks.harness import Bench

USUAL = {
    "jacobians": jacobians.run,
    "autograd": jacobians.against_autograd,
    "unknown-hook": release.unknown_hook,
    "operators": operators.run,
    "follow": follow.run,
    "spectra": spectra.run,
    "logits": logits.run,
    "generators": logits.generators,
    "factors": factors.run,
    "probes": factors.probes,
    "steering": steering.run,
    "results": results.run,
    "imports": scale.imports,
}
SLOW = {
    "release": release.run,
    "ranks": operators.ranks,
    "parts": operators.parts,
    "operator-memory": operators.growth,
    "lens": lens.run,
    "optimisers": factors.optimisers,
    "experts": jacobians.experts,
    "default-surgery": spectra.default_surgery,
    "surgery-memory": scale.surgery_memory,
    "fit-growth": logits.fit_growth,
    "square": logits.square,
    "growth": scale.growth,
    "llama": scale.llama,
    "cross-check-speed": cross_checks.speed,
    # The results that the docs quote.
    "bottleneck": findings.bottleneck,
    "prompt-ranks": single_prompts.ranks,
    "bottleneck-parts": single_prompts.parts,
    "surgery": surgery.run,
    "surgery-replicates": surgery.replicates,
    "cross-checks": cross_checks.run,
    "channel": channel.run,
    "exponents": logit_rank.exponents,
    "exponent-errors": logit_rank.exponent_errors,
    "angles": logit_rank.angles,
    "generation": logit_rank.generation,
}
SUITES = USUAL | SLOW

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"from {', '.join(SUITES)}; by default, the first {len(USUAL)}")
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--prose", help="a prompts file to take the text from; by default, the sample passages")
    parser.add_argument("--small", action="store_true", help="use an eighth of the prompts and histories")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}")
    bench = Bench(arguments.model, arguments.prose, arguments.small)
    print("| Work | Baseline | Ours | Theirs | Ours / theirs | Speed-up |")
    for name in arguments.suites or USUAL:
        print(f"\n{name}", flush=True)
        SUITES[name](bench)
