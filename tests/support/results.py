"""One of every kind of result."""

import dataclasses
import json

import pandas as pd
import torch
from safetensors import safe_open

import tl_jacobian as tj
from tests.support import models


def every_result():
    model, prompts, site = models.build("gpt2"), models.prompts(*[5, 6] * 4), "blocks.1.hook_resid_post"
    stack = tj.layer_jacobians(model, prompts)
    channel = stack.cumulative(2).input_subspace(3)
    generator = tj.fit_linear_generator(model, prompts[0], prompts[1:], models.prompts(2, 3), columns=4)
    world = tj.worlds.independent([tj.worlds.mess3(), tj.worlds.bloch_walk(), tj.worlds.even_ones()])
    toy = tj.toy_transformer(world, n_layers=1, d_model=12, n_ctx=4)
    return {
        "stack": stack,
        "own_stack": tj.JacobianStack(models.vector(2, 3, 3)),
        "operated": stack.operated(0.5),
        "cumulative": stack.cumulative(),
        "top_k": tj.cumulative_jacobian(model, prompts, rank=2),
        "spectrum": stack.cumulative().spectrum,
        "subspace": channel,
        "surgery": tj.schur_surgery(stack, doses=[0, 1, 2]),
        "comparison": tj.compare_stacks({"_a $1": stack, "b $2$": stack.operated(0)}),
        "convergence": tj.convergence_curve(model, prompts),
        "logits": tj.logit_matrix(model, prompts, [[], [1, 2]], columns=5),
        "all_logits": tj.logit_matrix(model, prompts, [[], [1, 2]], columns="all"),
        "generator": generator,
        "trace": generator.trace(model, 3),
        "world": tj.worlds.noisy(tj.worlds.five_factor_chain(), 0.1),
        "history": tj.train_on_world(toy, world, steps=2, probe_at=[0, 2]),
        "report": tj.probe_factors(toy, world, n=8, frozen=1),
        "probe": tj.fit_probe(model, prompts, models.vector(8, 2), at=site),
        "classifier": tj.fit_probe(model, prompts, ["$a", "b"] * 4, at=site),
        "ablation": tj.ablate_channel(model, channel, prompts, ranks=[1, 3]),
        "tokens": tj.decode_channel(model, channel),
        "overlap": tj.channel_overlap(channel, {"$x_1$": models.vector(2, 16)}),
        "response": tj.steering_response(model, prompts, models.vector(), at=site),
        "edit": tj.smallest_edit(model, prompts[0], [3], 0.1, at=site),
    }


def read_raw(path):
    """A file's description and tensors, without the package."""
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return json.loads(file.metadata()["tl_jacobian"]), tensors


def same(a, b):
    if type(a) is not type(b):
        return False
    if isinstance(a, torch.Tensor):
        return a.dtype == b.dtype and a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)
    if isinstance(a, pd.DataFrame):
        return a.equals(b)
    if dataclasses.is_dataclass(a):
        return all(same(getattr(a, field.name), getattr(b, field.name)) for field in dataclasses.fields(a))
    if isinstance(a, dict):
        return list(a) == list(b) and all(same(a[key], b[key]) for key in a)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return a == b
