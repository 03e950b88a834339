"""Time each public call beside its baseline. It needs TransformerLens 4, and an otherwise idle machine."""

import argparse

from benchmarks import (
    factors,
    findings,
    jacobians,
    logits,
    operators,
    release,
    results,
    scale,
    single_prompts,
    spectra,
    steering,
)
from benchmarks.harness import Bench

SUITES = {
    "jacobians": jacobians.run,
    "autograd": jacobians.against_autograd,
    "release": release.run,
    "unknown_hook": release.unknown_hook,
    "operators": operators.run,
    "ranks": operators.ranks,
    "parts": operators.parts,
    "operator_memory": operators.growth,
    "spectra": spectra.run,
    "logits": logits.run,
    "square": logits.square,
    "factors": factors.run,
    "probes": factors.probes,
    "steering": steering.run,
    "results": results.run,
    "growth": scale.growth,
    "llama": scale.llama,
    "imports": scale.imports,
    "bottleneck": findings.bottleneck,
    "prompt_ranks": single_prompts.ranks,
    "bottleneck_parts": single_prompts.parts,
}
SLOW = ("square", "growth", "llama", "bottleneck")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"from {', '.join(SUITES)}; by default, all but {', '.join(SLOW)}")
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--prose", help="a prompts file to take the text from; by default, the sample passages")
    parser.add_argument("--small", action="store_true", help="use an eighth of the prompts and histories")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}")
    bench = Bench(arguments.model, arguments.prose, arguments.small)
    print("| Work | Baseline | Ours | Theirs | Ours / theirs | Speed-up |")
    for name in arguments.suites or [name for name in SUITES if name not in SLOW]:
        print(f"\n{name}", flush=True)
        SUITES[name](bench)
