"""Logit matrices and linear generation, against scripts that use a KV cache and unembed only the last position."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter

import torch
from transformers import DynamicCache

import tl_jacobian as tj
from benchmarks.harness import QUIET, Bench, best, compare, forward, report, seconds, with_peak

CACHED = "a KV cache, unembedding the last position"
BATCH_TOKENS = 1024


@torch.no_grad()
def last_states(model, tokens, cache):
    return model.original_model.base_model(tokens, past_key_values=cache, use_cache=True).last_hidden_state[:, -1]


@torch.no_grad()
def unembed(model, states):
    logits = model.original_model.get_output_embeddings()(states)
    return logits - logits.mean(-1, keepdim=True)


def cached_matrix(model, histories, futures, token_ids):
    """Each history is run once, and its keys and values serve a row for each future. The columns are given free."""
    rows = []
    for some in histories.split(max(1, BATCH_TOKENS // futures.numel())):
        cache = DynamicCache()
        last_states(model, some, cache)
        cache.batch_repeat_interleave(len(futures))
        logits = unembed(model, last_states(model, futures.repeat(len(some), 1), cache))
        rows.append(logits.unflatten(0, (len(some), -1)).gather(-1, token_ids.expand(len(some), -1, -1)))
    return torch.cat(rows)


def cached_generation(model, generator, n_tokens):
    """Greedy linear generation, with all the references in one batch."""
    cache, tokens, drawn = DynamicCache(), torch.tensor(generator.references), []
    for _ in range(n_tokens):
        drawn.append((generator.coefficients.float() @ unembed(model, last_states(model, tokens, cache))).argmax())
        tokens = drawn[-1].expand(len(tokens), 1)
    return torch.stack(drawn)


def distinct_tokens(histories, futures):
    prefixes = {tuple(future[: n + 1]) for future in futures.tolist() for n in range(len(future))}
    return sum(map(len, histories)) + len(histories) * len(prefixes)


def run(bench):
    model, sample = bench.model, bench.tokens(64, 32)
    passes = best(lambda: forward(model, sample), lambda: forward(model, sample, 512), budget=4)
    per_token, limit = min(passes) / sample.numel(), "a forward pass over the distinct tokens (scaled)"
    for n, history, n_futures, future in ((48, 24, 32, 8), (16, 256, 32, 8), (32, 24, 256, 2)):
        histories, futures = bench.tokens(bench.count(n), history), bench.tokens(n_futures, future, seed=1)
        work = f"{len(histories)} histories of {history} x {n_futures} futures of {future}"
        matrix, ours, _ = with_peak(lambda h=histories, f=futures: tj.logit_matrix(model, h, f, **QUIET))
        report(work, limit, ours, per_token * distinct_tokens(histories, futures))
        some = histories[: max(4, len(histories) // 6)]
        values, theirs, _ = with_peak(lambda h=some, f=futures, m=matrix: cached_matrix(model, h, f, m.token_ids))
        torch.testing.assert_close(values, matrix.values[: len(some)], atol=0.05, rtol=0)
        report(work, f"{CACHED} (scaled)", ours, theirs * len(histories) / len(some))
    (ragged, _), futures = bench.ragged(bench.count(24)), bench.tokens(32, 8, seed=1)
    ours = seconds(lambda: tj.logit_matrix(model, ragged, futures, **QUIET))
    work = f"{len(ragged)} histories of 2 to 512 x 32 futures of 8"
    report(work, limit, ours, per_token * distinct_tokens(ragged, futures))


def generators(bench):
    model, targets = bench.model, bench.tokens(4, 24, seed=2)
    references, futures = bench.tokens(bench.count(32), 24), bench.tokens(16, 4, seed=1)
    together = seconds(lambda: tj.fit_linear_generators(model, targets, references, futures, **QUIET))
    generator, alone, _ = with_peak(lambda: tj.fit_linear_generator(model, targets[0], references, futures, **QUIET))
    report("fit_linear_generators, four targets", "one call for each target (scaled)", together, 4 * alone)
    early, late = step_times(model, generator)
    report(f"generate from {len(references)} references, step 50", "step 5", late, early)
    compare(
        f"generate from {len(references)} references, 20 tokens",
        CACHED,
        lambda: generator.generate(model, 20, temperature=0, **QUIET),
        lambda: cached_generation(model, generator, 20),
    )
    start = torch.full((bench.count(64), 1), model.tokenizer.bos_token_id)
    compare(
        f"sample_from_model, {len(start)} x 16 tokens",
        "the host's generate",
        lambda: tj.sample_from_model(model, len(start), 16, **QUIET),
        lambda: model.generate(start, max_new_tokens=16, stop_at_eos=False, verbose=False),
    )


def measure_fit(name, prose, n_references, memory):
    """Seconds and gigabytes. It runs in a process of its own, whose memory no earlier work has raised."""
    bench = Bench(name, prose, False)
    (target, *references), futures = bench.tokens(1 + n_references, 8), bench.tokens(8, 2, seed=1)
    bench.model(target[None])  # This pages the unembedding in.
    return with_peak(lambda: tj.fit_linear_generator(bench.model, target, references, futures, memory=memory, **QUIET))[
        1:
    ]


def fit_growth(bench):
    found, n = [], bench.count(100)
    for size in (n, 10 * n):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found.append(pool.submit(measure_fit, bench.name, bench.prose, size, 0.1).result())
    for small, large, unit in zip(*found, ("s", "GB")):
        report(f"fit_linear_generator, memory=0.1, {10 * n} references of 8 tokens", f"{n}", large, small, unit)


def step_times(model, generator):
    """The median seconds a token, around steps 5 and 50."""
    clock = []

    def tick(module, args):
        clock.append(perf_counter())

    tick.portable = True
    with model.embed.register_forward_pre_hook(tick):
        generator.generate(model, 55, **QUIET)
    steps = torch.tensor(clock[-54:], dtype=torch.float64).diff()
    return steps[1:8].median().item(), steps[46:53].median().item()


def square(bench):
    n = bench.count(200)
    histories, futures = bench.tokens(n, 24), bench.tokens(n, 2, seed=1)
    compare(
        f'columns="all" with its spectrum, {n} histories of 24 x {n} futures of 2',
        "50 columns",
        lambda: tj.logit_matrix(bench.model, histories, futures, columns="all", **QUIET).spectrum,
        lambda: tj.logit_matrix(bench.model, histories, futures, **QUIET).spectrum,
    )
