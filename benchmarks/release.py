"""What the checks cost: today's calls beside those of release 0.1, which had few. It needs the git history."""

import functools
import importlib
import io
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import tl_jacobian as tj
from benchmarks.harness import QUIET, compare

COMMIT, NAME = "bd3d5c9", "tl_jacobian_0_1"


@functools.cache
def released():
    """That release's package, under another name."""
    command = ["git", "archive", COMMIT, "tl_jacobian"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, check=True).stdout
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        for member in filter(tarfile.TarInfo.isfile, files):
            path = Path(folder, member.name.replace("tl_jacobian", NAME))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(files.extractfile(member).read().replace(b"tl_jacobian", NAME.encode()))
        sys.path.append(folder)
        return importlib.import_module(NAME)


def run(bench):
    model = bench.model

    def both(work, call, budget=25):
        compare(work, "release 0.1", lambda: call(tj), lambda: call(released()), budget=budget)

    released()
    tokens = bench.tokens(bench.count(256), 64)
    both(f"layer_jacobians, {len(tokens)} x 64 tokens", lambda p: p.layer_jacobians(model, tokens, **QUIET), 60)
    both("layer_jacobians, one prompt", lambda p: p.layer_jacobians(model, tokens[:1], **QUIET), 5)
    shapes = ((48, 24, 32, 8), (16, 256, 32, 8), (32, 24, 256, 2))
    grids = [(bench.tokens(bench.count(n), h), bench.tokens(m, f, seed=1)) for n, h, m, f in shapes]
    for histories, futures in [*grids, (bench.ragged(bench.count(24))[0], grids[0][1])]:
        work = f"logit_matrix, {len(histories)} histories of up to {max(map(len, histories))} x {len(futures)} futures"
        both(work, lambda p, h=histories, f=futures: p.logit_matrix(model, h, f, **QUIET))

    references, futures = bench.tokens(bench.count(32), 24), bench.tokens(16, 4, seed=1)
    generators = {
        p: p.fit_linear_generator(model, tokens[0, :24], references, futures, columns=50, **QUIET)
        for p in (tj, released())
    }
    both("generate, 10 tokens", lambda p: generators[p].generate(model, 10, **QUIET), 8)
    both("sample_from_model, 64 x 16 tokens", lambda p: p.sample_from_model(model, 64, 16, **QUIET), 8)


def unknown_hook(bench):
    """The price of showing a hook one whole prompt at a time."""
    model, tokens, futures = bench.model, bench.tokens(bench.count(32), 64), bench.tokens(8, 8, seed=1)

    def under(hook, call):
        with model.hooks(fwd_hooks=[(bench.site, hook)]):
            call()

    calls = {
        f"layer_jacobians, {len(tokens)} x 64 tokens": lambda: tj.layer_jacobians(model, tokens, **QUIET),
        "logit_matrix, 16 histories of 24 x 8 futures": lambda: tj.logit_matrix(
            model, tokens[:16, :24], futures, **QUIET
        ),
    }
    for work, call in calls.items():
        shift = functools.partial(lambda x, hook: x + 1)
        compare(
            f"{work}, under a hook that adds a constant",
            "the same hook, marked portable",
            functools.partial(under, shift, call),
            functools.partial(under, tj.portable(shift), call),
        )
    work, call = next(iter(calls.items()))
    compare(f"{work}, under a nonlinear hook", "no hook", lambda: under(lambda x, hook: x + x.tanh(), call), call)
