"""Worlds, training and probes."""

import itertools
from functools import partial

import torch
from torch import nn

import tl_jacobian as tj
from benchmarks.harness import best, compare, forward, report, seconds
from tl_jacobian import worlds
from tl_jacobian.factors.training import training_batches


class BareModel(nn.Module):
    """The toy's shape in plain torch."""

    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Embedding(433, 120), nn.Parameter(torch.zeros(8, 120))
        layer = nn.TransformerEncoderLayer(120, 3, 480, dropout=0, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(layer, 4, nn.LayerNorm(120), enable_nested_tensor=False)
        self.unembed, self.mask = nn.Linear(120, 433), nn.Transformer.generate_square_subsequent_mask(8)

    def forward(self, tokens):
        return self.unembed(self.blocks(self.embed(tokens) + self.positions, self.mask, is_causal=True))


def bare_training(model, steps):
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3)
    tokens, targets = torch.randint(433, (128, 8)), torch.rand(1024, 433).softmax(-1)
    for _ in range(steps):
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


def run(bench):
    world, steps = worlds.five_factors(), 96
    toy, bare = tj.toy_transformer(world), BareModel()

    def draw():
        for _ in itertools.islice(training_batches(world, 128, 7, 0, torch.device("cpu"), torch.float32), steps):
            pass

    ours, theirs, drawing = best(
        lambda: tj.train_on_world(toy, world, steps=steps, probe_at=[], progress=False),
        lambda: bare_training(bare, steps),
        draw,
        budget=20,
    )
    report("a training step", "a bare torch loop on a fixed batch", 1e3 * ours / steps, 1e3 * theirs / steps, "ms")
    report("drawing a batch and its exact targets", "a training step", 1e3 * drawing / steps, 1e3 * ours / steps, "ms")

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    twelve = worlds.independent([worlds.mess3()] * 7 + [worlds.bloch_walk()] * 5)
    five, many = best(lambda: world.sample(125_000, 8).beliefs, lambda: twelve.sample(125_000, 8).beliefs)
    torch.set_num_threads(threads)
    report("a million tokens with beliefs on one core, 12 factors", "5 factors", many, five)

    sequences = world.sample(2 * (4096 + 5 * 2000), 7).with_bos()
    compare(
        "probe_factors, with its untrained twin",
        "forward pass",
        lambda: tj.probe_factors(toy, world, progress=False),
        lambda: forward(toy, sequences, 4096),
    )


def optimisers(bench, seeds=(1, 2, 3), names=("muon", "adam")):
    """The whole default call, with its eight small probes. Muon's settings were tuned on seeds 0 and 100."""
    world = worlds.five_factors()
    for name, seed in itertools.product(names, seeds):
        toy = tj.toy_transformer(world, seed=seed)
        taken = seconds(partial(tj.train_on_world, toy, world, optimizer=name, seed=seed, progress=False))
        found = tj.probe_factors(toy, world, baseline=False, seed=1000 + seed, progress=False)
        print(f"{name}, seed {seed}: {taken:.1f} s. {found}", flush=True)


def probes(bench):
    model, tokens = bench.model, bench.tokens(bench.count(256), 32)
    sites = [f"blocks.{layer}.hook_resid_post" for layer in (1, model.cfg.n_layers // 2, model.cfg.n_layers - 1)]
    compare(
        f"fit_probe at three sites, {len(tokens)} x 32 tokens",
        "forward pass",
        lambda: tj.fit_probe(model, tokens, tokens[:, -1].log1p(), at=sites, progress=False),
        lambda: forward(model, tokens),
    )
    few, every = tokens[:64, :8], [f"blocks.{layer}.hook_resid_post" for layer in range(model.cfg.n_layers)]
    compare(
        f"fit_probe at every block, {len(few)} x 8 tokens",
        "forward pass",
        lambda: tj.fit_probe(model, few, few[:, -1].log1p(), at=every, progress=False),
        lambda: forward(model, few),
    )
    values = {"a": ["red", "blue", "green", "black", "white", "brown"], "b": ["cat", "dog", "bird", "horse", "fish"]}
    values["c"] = ["Paris", "London", "Rome", "Berlin", "Madrid", "Tokyo"]
    template = "The {a} {b} lives in {c}."
    texts = [template.format(a=a, b=b, c=c) for a, b, c in itertools.product(*values.values())]
    compare(
        f"factor_subspaces, {len(texts)} prompts",
        "forward pass",
        lambda: tj.factor_subspaces(model, template, values, at=sites[-1], progress=False),
        lambda: forward(model, model.to_tokens(texts)),
    )
