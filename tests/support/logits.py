"""Shared models, and a quicker plain reference, for the logit tests."""

import functools
from collections import defaultdict

import torch

from tests.support import models

# An analysis leaves its model as it was, so tests can share one.
shared_model = functools.cache(models.build)


@torch.no_grad()
def plain_logits(model, histories, futures):
    """`reference.logit_matrix`, with pairs of one length in one batch. There is still no padding, mask or cache."""
    by_length, logits = defaultdict(list), {}
    for pair in dict.fromkeys((*h, *f) for h in histories for f in futures):
        by_length[len(pair)].append(pair)
    for pairs in by_length.values():
        logits.update(zip(pairs, model(torch.tensor(pairs))[:, -1]))
    whole = torch.stack([torch.stack([logits[(*h, *f)] for f in futures]) for h in histories])
    return whole - whole.mean(-1, keepdim=True)
