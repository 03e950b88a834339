"""Inputs, clocks and memory gauges that the suites share."""

import threading
import time
import warnings
from functools import cached_property

import psutil
import torch

import tl_jacobian as tj
from tl_jacobian.host.loading import quiet_host

QUIET = {"progress": False}


def seconds(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def best(*calls, budget=6):
    """The least time of each call, taken in turn up to five times, until the rounds have used `budget` seconds."""
    rounds = []
    while len(rounds) < 5 and sum(map(sum, rounds)) < budget:
        rounds.append([seconds(call) for call in calls])
    return [min(times) for times in zip(*rounds)]


def report(work, baseline, ours, theirs, unit="s"):
    mine, other, ratio, speed_up = (f"{float(f'{x:.3g}'):g}" for x in (ours, theirs, ours / theirs, theirs / ours))
    print(f"| {work} | {baseline} | {mine} {unit} | {other} {unit} | {ratio} | {speed_up}x |", flush=True)


def compare(work, baseline, ours, theirs, scale=1, budget=6):
    """Time both. The baseline does 1 / `scale` of the work, and its time is scaled up."""
    mine, other = best(ours, theirs, budget=budget)
    report(work, baseline + (" (scaled)" if scale != 1 else ""), mine, other * scale)


def with_peak(call):
    """The call's result, its seconds, and the most gigabytes by which it raised the resident memory."""
    process, done = psutil.Process(), threading.Event()
    readings = [process.memory_info().rss]

    def watch():
        while not done.wait(0.02):
            readings.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    began = time.perf_counter()
    try:
        result = call()
    finally:
        done.set()
        watcher.join()
    return result, time.perf_counter() - began, (max(readings) - readings[0]) / 1e9


@torch.no_grad()
def forward(model, tokens, batch_tokens=1024):
    """The host's own pass without the unembedding, at about its fastest batch size."""
    for batch in tokens.split(max(1, batch_tokens // tokens.shape[1])):
        model(batch, stop_at_layer=model.cfg.n_layers, use_cache=False)


class Bench:
    def __init__(self, name, prose, small):
        quiet_host()
        warnings.simplefilter("ignore", tj.SlowRouteWarning)
        self.name, self.prose, self.small = name, prose, small

    @cached_property
    def model(self):
        model = tj.load_model(self.name, device="cpu")
        forward(model, torch.zeros(16, 64, dtype=torch.long))  # The first pass pages the weights in.
        return model

    @property
    def site(self):
        return f"blocks.{self.model.cfg.n_layers // 2}.hook_resid_pre"

    def count(self, n):
        return max(2, n // 8) if self.small else n

    def tokens(self, n, length, seed=0):
        """Windows of the text, at random places."""
        starts = torch.randint(len(self._text) - length, (n, 1), generator=torch.Generator().manual_seed(seed))
        return self._text[starts + torch.arange(length)]

    def ragged(self, n):
        """Prompts of very unequal lengths, from 2 to 512 tokens, and each one's length."""
        lengths = torch.logspace(1, 9, n, base=2).long().tolist()
        return [row[:length].tolist() for row, length in zip(self.tokens(n, 512), lengths)], lengths

    @cached_property
    def passages(self):
        return tj.read_prompts_file(self.prose) if self.prose else tj.sample_passages()

    @cached_property
    def _text(self):
        return torch.tensor(self.model.tokenizer(" ".join(self.passages), verbose=False)["input_ids"])
