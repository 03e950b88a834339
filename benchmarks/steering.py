"""Steering hooks and the channel experiments, against plain hooked passes."""

import torch

import tl_jacobian as tj
from benchmarks.harness import best, compare, forward, report


def run(bench):
    model, site = bench.model, bench.site
    span = tj.Subspace(torch.randn(model.cfg.d_model, 8, generator=torch.Generator().manual_seed(0)), site)
    vector = span.basis[:, 0]

    def hooked(hooks, tokens):
        with model.hooks(fwd_hooks=hooks):
            forward(model, tokens)

    lists = {
        "steer at one position": tj.steer(vector, at=site, positions=-1),
        "ablate": tj.ablate(span),
        "clamp": tj.clamp(span, vector),
    }
    for tokens in (bench.tokens(1, 16), bench.tokens(8, 64)):
        calls = [lambda hooks=hooks, tokens=tokens: hooked(hooks, tokens) for hooks in ([], *lists.values())]
        plain, *times = map(min, zip(*(best(*calls) for _ in range(2))))
        for name, taken in zip(lists, times):
            report(f"{name}, {tokens.shape[0]} x {tokens.shape[1]} tokens", "forward pass", taken, plain)

    @torch.no_grad()
    def full_pass(hooks, tokens):
        return model.run_with_hooks(tokens, fwd_hooks=hooks).log_softmax(-1)

    tokens = bench.tokens(bench.count(16), 32)
    for some in (tokens[:1], tokens):
        compare(
            f"steering_response, 10 strengths, {len(some)} x 32 tokens",
            "a hooked pass for each strength, with no prediction",
            lambda some=some: tj.steering_response(
                model, some, vector, at=site, strengths=range(1, 11), progress=False
            ),
            lambda some=some: full_pass(tj.steer(vector, at=site), some),
            scale=11,
        )
    compare(
        f"ablate_channel, 7 subspaces, {len(tokens)} x 32 tokens",
        "a hooked pass for each, and two clean ones",
        lambda: tj.ablate_channel(model, span, tokens, progress=False),
        lambda: full_pass(tj.clamp(span, vector), tokens),
        scale=9,
    )
    compare(
        "smallest_edit, refined",
        "one hooked pass",
        lambda: tj.smallest_edit(model, tokens[0], [400, 500], [1.0, -1.0], at=site),
        lambda: full_pass(tj.steer(vector, at=site), tokens[:1]),
    )
    compare(
        "decode_channel and channel_overlap",
        "an SVD of the unembedding",
        lambda: (tj.decode_channel(model, span), tj.channel_overlap(span, {"vector": vector})),
        lambda: torch.linalg.svd(model.unembed.W_U.detach().T, full_matrices=False),
    )
