"""How time and memory grow, and a model with Llama 3.1 8B's blocks. Each memory figure has a fresh process."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
import transformers
from transformer_lens.model_bridge.sources import build_bridge_from_module

import tl_jacobian as tj
from benchmarks.harness import Bench, forward, report, seconds, with_peak


def in_fresh_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def measure(name, prose, work, n, length):
    bench = Bench(name, prose, small=False)
    model, tokens = bench.model, bench.tokens(n, length)
    if work == "layer_jacobians":
        return with_peak(lambda: tj.layer_jacobians(model, tokens, progress=False))[1:]
    return with_peak(lambda: tj.logit_matrix(model, tokens, bench.tokens(32, 2, seed=1), progress=False))[1:]


def growth(bench):
    cases = [
        ("layer_jacobians", (bench.count(256), 64), (10 * bench.count(256), 64)),
        ("layer_jacobians", (bench.count(32), 64), (bench.count(32), 640)),
        ("logit_matrix", (bench.count(64), 24), (10 * bench.count(64), 24)),
    ]
    for work, *sizes in cases:
        results = [in_fresh_process(measure, bench.name, bench.prose, work, *size) for size in sizes]
        usual, tenfold = (f"{n} x {length} tokens" for n, length in sizes)
        for small, large, unit in zip(*results, ("s", "GB")):
            report(f"{work}, {tenfold}", usual, large, small, unit)


def measure_surgery(d_model, memory, options):
    torch.manual_seed(0)
    stack = tj.JacobianStack(torch.randn(2, d_model, d_model).div_(3 * d_model**0.5) + torch.eye(d_model))
    tj.schur_surgery(tj.JacobianStack(stack.matrices[:, :64, :64]), progress=False)  # Loads the solvers.
    return with_peak(lambda: tj.schur_surgery(stack, memory=memory, progress=False, **options))[1:]


def surgery_memory(bench, d_model=1024, **options):
    """The default surgery on two random layers. All it holds grows as d², and so does its budget: 8 GB at d = 4,096."""
    memory = 8 * (d_model / 4096) ** 2
    # glibc returns a freed block to the system only if it is large, as every matrix is at d = 4,096.
    with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_=str(2 * d_model**2)):
        time, peak = in_fresh_process(measure_surgery, d_model, memory, options)
    print(f"surgery at d = {d_model:,} with memory={memory:g}: peak {peak:.2f} GB above the stack, {time:.0f} s")


def imports(bench):
    script = (
        "from time import perf_counter as now; a = now(); import transformer_lens; b = now(); import tl_jacobian; "
        "print(now() - b, b - a)"
    )
    runs = [map(float, subprocess.check_output([sys.executable, "-c", script]).split()) for _ in range(3)]
    report("importing tl_jacobian after it", "importing transformer_lens", *map(min, zip(*runs)))


def llama(bench):
    config = transformers.LlamaConfig(
        hidden_size=4096,
        intermediate_size=14336,
        num_attention_heads=32,
        num_key_value_heads=8,
        num_hidden_layers=2,
        vocab_size=1000,
        attn_implementation="eager",
    )
    torch.manual_seed(0)
    model = build_bridge_from_module(transformers.LlamaForCausalLM(config), "LlamaForCausalLM", hf_config=config).eval()
    tokens = torch.randint(1000, (bench.count(256), 64))
    stack, jacobians, peak = with_peak(lambda: tj.layer_jacobians(model, tokens, progress=False))
    limit = seconds(lambda: forward(model, tokens))
    report(f"layer_jacobians, two 8B-shaped blocks, {len(tokens)} x 64 tokens", "forward pass", jacobians, limit)
    print(f"peak above the model: {peak:.1f} GB; route {stack.provenance.route}")
    _, spectrum, peak = with_peak(lambda: stack.cumulative().spectrum)
    print(f"cumulative spectrum: {spectrum:.0f} s, {peak:.1f} GB", flush=True)
    _, surgery, peak = with_peak(lambda: tj.schur_surgery(stack, orders=["descending"], controls=(), progress=False))
    print(f"surgery, nine doses in one order: {surgery:.0f} s, {peak:.1f} GB", flush=True)

    # The last block's MLP runs on one token a prompt, which saves 81% of one block's pass, once in any model.
    saving = 0.81 * limit / 2
    projected = ((jacobians + saving) * 16 - saving) * 1000 / len(tokens)
    hours = f"Jacobians {projected / 3600:.1f} h, surgery {surgery * 16 / 3600:.1f} h"
    print(f"projection, 32 blocks and 1,000 prompts: {hours}")
