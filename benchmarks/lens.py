"""`fit_jacobian_lens`, against the host's fit, on one prompt of 128 tokens.

Both fit the last quarter of the layers. The host's time is scaled from a few of its backward passes, at its best
`dim_batch`, and leaves out its forward pass. Ours is a whole call.
"""

import contextlib
import importlib
import time
from unittest import mock

import torch

import tl_jacobian as tj
from benchmarks.harness import QUIET, report, seconds

TOKENS, SKIP = 128, 16


class Enough(Exception):
    pass


def part_of_hosts_fit(model, text, sources, dim_batch):
    """The seconds that all its passes would take at the pace of its fastest, and the first rows of each matrix."""
    module = importlib.import_module("transformer_lens.tools.analysis.jacobian_lens")
    plain, times, rows = module._ordinary_vjp, [], []

    def timed(*arguments):
        began = time.perf_counter()
        gradients = plain(*arguments)
        times.append(time.perf_counter() - began)
        rows.append(torch.stack([gradient[:, SKIP:-1].mean(1) for gradient in gradients]))
        if len(times) >= max(2, 8 // dim_batch):
            raise Enough
        return gradients

    with mock.patch.object(module, "_ordinary_vjp", timed), contextlib.suppress(Enough):
        options = {"source_layers": sources, "dim_batch": dim_batch, "show_progress": False}
        module.JacobianLens.fit(model.eval(), [text], corpus="benchmark", **options)
    return min(times) * model.cfg.d_model / dim_batch, torch.cat(rows, 1)


def run(bench):
    model, text = bench.model, " ".join(bench.passages[:16])
    last = model.cfg.n_layers - 1
    sources = list(range(last - bench.count(model.cfg.n_layers // 4), last))
    assert model.to_tokens(text).shape[1] >= TOKENS
    parts = {size: part_of_hosts_fit(model, text, sources, size) for size in (2, 4, 8, 16)}
    size = min(parts, key=lambda size: parts[size][0])
    theirs, rows = parts[size]
    lenses = []

    def fit():
        lenses.append(tj.fit_jacobian_lens(model, text, sources, **QUIET))

    work, baseline = f"fit_jacobian_lens, layers {sources[0]} to {sources[-1]}", f"host, dim_batch={size} (scaled)"
    report(work, baseline, seconds(fit), theirs)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        report(f"{work}, without oneDNN", baseline, seconds(fit), theirs)
    ours = torch.stack([lenses[0].jacobians[layer][: rows.shape[1]] for layer in sources])
    print("The host's seconds by dim_batch:", {size: round(part[0], 1) for size, part in parts.items()})
    print(f"Largest relative error in those rows: {((ours - rows).norm(dim=-1) / rows.norm(dim=-1)).max():.1e}")
