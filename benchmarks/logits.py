"""Logit matrices and linear generation, against full passes and against the distinct tokens."""

from time import perf_counter

import torch

import tl_jacobian as tj
from benchmarks.harness import QUIET, best, compare, forward, report, seconds


@torch.no_grad()
def full_passes(model, histories, futures):
    """Every pair as a row of a batch, through the whole model."""
    for history in histories:
        for batch in torch.cat([history.expand(len(futures), -1), futures], 1).split(32):
            logits = model(batch, use_cache=False)[:, -1]
            (logits - logits.mean(-1, keepdim=True)).topk(50)


def distinct_tokens(histories, futures):
    prefixes = {tuple(future[: n + 1]) for future in futures.tolist() for n in range(len(future))}
    return sum(map(len, histories)) + len(histories) * len(prefixes)


def run(bench):
    model, sample = bench.model, bench.tokens(64, 32)
    per_token = min(best(lambda: forward(model, sample), lambda: forward(model, sample, 512))) / sample.numel()
    limit = "a forward pass over the distinct tokens (scaled)"
    for n, history, n_futures, future in ((48, 24, 32, 8), (16, 256, 32, 8), (32, 24, 256, 2)):
        histories, futures = bench.tokens(bench.count(n), history), bench.tokens(n_futures, future, seed=1)
        work = f"{len(histories)} histories of {history} x {n_futures} futures of {future}"
        (ours,) = best(lambda h=histories, f=futures: tj.logit_matrix(model, h, f, **QUIET))
        report(work, limit, ours, per_token * distinct_tokens(histories, futures))
        theirs = seconds(lambda h=histories, f=futures: full_passes(model, h[:1], f[:32]))
        report(work, "batched full passes (scaled)", ours, theirs * len(histories) * n_futures / 32)
    (ragged, _), futures = bench.ragged(bench.count(24)), bench.tokens(32, 8, seed=1)
    ours = seconds(lambda: tj.logit_matrix(model, ragged, futures, **QUIET))
    report(
        f"{len(ragged)} histories of 2 to 512 x 32 futures of 8",
        limit,
        ours,
        per_token * distinct_tokens(ragged, futures),
    )

    references, futures = bench.tokens(bench.count(32), 24), bench.tokens(16, 4, seed=1)
    targets = bench.tokens(4, 24, seed=2)
    compare(
        "fit_linear_generators, four targets",
        "one call for each target",
        lambda: tj.fit_linear_generators(model, targets, references, futures, **QUIET),
        lambda: tj.fit_linear_generator(model, targets[0], references, futures, **QUIET),
        scale=4,
    )
    generator = tj.fit_linear_generator(model, targets[0], references, futures, **QUIET)
    early, late = step_times(model, generator)
    report(f"generate from {len(references)} references, step 50", "step 5", late, early)
    compare(
        "generate, 10 tokens",
        "next_logits at each step, with no cache",
        lambda: generator.generate(model, 10, **QUIET),
        lambda: generator.next_logits(model, [1] * 5),
        scale=10,
    )
    start = torch.full((bench.count(64), 1), model.tokenizer.bos_token_id)
    compare(
        f"sample_from_model, {len(start)} x 16 tokens",
        "the host's generate",
        lambda: tj.sample_from_model(model, len(start), 16, **QUIET),
        lambda: model.generate(start, max_new_tokens=16, stop_at_eos=False, verbose=False),
    )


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
