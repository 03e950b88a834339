"""The results in docs/logit-rank.md."""

import pandas as pd

import tl_jacobian as tj
from benchmarks.harness import QUIET


def sample(bench, n_histories, n_futures, seed=0):
    """Histories of BOS and 15 tokens, and futures of 3, from random places in the text."""
    bos = bench.model.tokenizer.bos_token_id
    histories = [[bos, *row] for row in bench.tokens(n_histories, 15, seed=2 * seed).tolist()]
    return histories, bench.tokens(n_futures, 3, seed=2 * seed + 1).tolist()


def exponents(bench):
    histories, futures = sample(bench, *((24, 6) if bench.small else (100, 40)))
    for model in (bench.model, tj.untrained_twin(bench.model)):
        for columns in (50, "all"):
            matrix = tj.logit_matrix(model, histories, futures, columns=columns, prefixes=True, **QUIET)
            needed = matrix.centred().persistence(energy=0.9)["rank_needed"].unique().tolist()
            print(matrix, matrix.exponent(), matrix.spectrum, matrix.centred().spectrum, sep="\n  ")
            print(f"  centred, the rank that keeps 90% as the sample doubles: {needed}", flush=True)


def exponent_errors(bench):
    """The stated error, against the real spread over independent samples."""
    samples = (sample(bench, 60, 20, seed) for seed in range(bench.count(24)))
    runs = [tj.logit_matrix(bench.model, *both, prefixes=True, **QUIET).exponent() for both in samples]
    table = pd.DataFrame(runs)
    covered = ((table["value"] - table["value"].mean()).abs() <= table["margin"]).sum()
    print(f"{len(runs)} samples: exponent {table['value'].mean():.3f}, spread {table['value'].std():.4f}")
    print(f"mean stated error {table['error'].mean():.4f}; {covered} intervals cover the mean")


def angles(bench):
    n = 24 if bench.small else 100
    (histories, futures), (others, more) = (sample(bench, n, bench.count(16), seed) for seed in (0, 1))
    nonsense = tj.sample_nonsense(bench.model, more, futures=True)

    def build(model, rows, ends):  # With no prefixes, the two matrices do not share the empty future.
        return tj.logit_matrix(model, rows, ends, **QUIET).centred()

    for model in (bench.model, tj.untrained_twin(bench.model)):
        first = build(model, histories, futures)
        pairs = {"other futures": (histories, more), "nonsense futures": (histories, nonsense)}
        for name, (rows, ends) in {**pairs, "other histories": (others, futures)}.items():
            found = first.history_angles(build(model, rows, ends), 10).iloc[0]
            print(first.provenance.model, name, found.drop(["angle", "cosine"]).round(3).to_dict(), flush=True)


def generation(bench, kinds=("unrelated", "nonsense")):
    model = bench.model

    def snippets(passages, n):
        return [row[:16] for row in tj.sample_from_corpus(model, passages, n, characters=(100, 120))]

    targets, real = snippets(bench.passages[::2], bench.count(20)), snippets(bench.passages[1::2], bench.count(100))
    futures = bench.tokens(bench.count(32), 4, seed=1)
    for kind in kinds:
        references = tj.sample_nonsense(model, real) if kind == "nonsense" else real
        generators = tj.fit_linear_generators(model, targets, references, futures, **QUIET)
        tables = [generator.compare(model, 15, seed=seed, **QUIET) for seed, generator in enumerate(generators)]
        columns = ["kl", "kl_one_step", "kl_short_context"]
        for name, steps in (("first step", slice(1)), ("summed over 15 steps", slice(None))):
            kls = pd.DataFrame([table[columns][steps].sum() for table in tables])
            kls = kls.join(kls[columns[1:]].sub(kls["kl"], axis=0).add_suffix(" - kl"))
            print(
                f"{kind} references, {name}, {len(kls)} targets",
                kls.agg(["mean", "sem"]).round(2).to_string(),
                sep="\n",
            )
