"""The hooks and the experiments give the CPU's numbers wherever the model and the user's vectors are."""

import functools

import numpy as np
import pytest
import torch

import tl_jacobian as tj
from tests.support import models

PROMPTS, LONG = models.prompts(3, 4), models.prompts(12, 12, 12)
SITE, FIRST = "blocks.2.hook_resid_pre", "blocks.1.hook_resid_mid"  # They lie on either side of the split.
V, ROWS, DONOR = models.vector(), models.vector(2, 16, seed=1), models.vector(2, 3, 16)


def hooked(model, put):
    tokens, mask = put(torch.tensor([PROMPTS[0]] * 2)), put(torch.tensor([[True, False, True]]))
    hooks = tj.steer(put(V), at=FIRST, positions=mask) + tj.ablate(put(ROWS), at=SITE, positions=[[0], [-1]])
    hooks += tj.clamp(put(ROWS), put(DONOR), at=SITE, positions=slice(1, None)) + tj.clamp(V, put(V), at=FIRST)
    return model.run_with_hooks(tokens, fwd_hooks=hooks)


def communities(model, put):
    return tj.residual_communities(model, LONG, tj.JacobianStack(put(models.vector(1, 16, 16))), neighbours=3, k=2)


CALLS = {
    "hooks": hooked,
    "follow": lambda model, put: tj.follow(
        model, PROMPTS, put(V), at=FIRST, positions=put(torch.tensor([[False, True, True, False]]))
    ),
    "ablate_channel": lambda model, put: tj.ablate_channel(model, put(ROWS), PROMPTS[1:], at=SITE, draws=1),
    "decode_channel": lambda model, put: tj.decode_channel(model, put(ROWS), top=1),
    "channel_overlap": lambda model, put: tj.channel_overlap(put(ROWS), {"a": V, "b": put(V)}, draws=2),
    "steering_response": lambda model, put: tj.steering_response(model, PROMPTS[0], put(V), at=SITE),
    "smallest_edit": lambda model, put: tj.smallest_edit(
        model, PROMPTS[0], put(torch.tensor([3])), put(torch.tensor(0.01)), at=SITE, within=put(ROWS), refine=False
    ),
    "layer_maps": lambda model, put: tj.layer_maps(model, LONG, start=3),
    "residual_communities": communities,
}


def numbers(result):
    if isinstance(result, torch.Tensor):
        return result.detach().cpu().numpy()
    return result.table.select_dtypes("number").to_numpy(float)


@functools.cache
def on_the_cpu():
    model = models.build("llama", torch.float32)
    return {name: numbers(call(model, lambda x: x)) for name, call in CALLS.items()}


@pytest.fixture(scope="module")
def expected():
    return on_the_cpu()


@pytest.mark.parametrize("inputs", ["cpu", "device"])
def test_every_call_gives_the_cpus_numbers(expected, placement, inputs):
    """The inputs on the CPU are float64, which MPS cannot hold."""
    model = placement.model()

    def put(x):
        return x.cpu() if inputs == "cpu" else (x.float() if x.is_floating_point() else x).to(placement.device)

    for name, call in CALLS.items():
        result = call(model, put)
        np.testing.assert_allclose(numbers(result), expected[name], rtol=2e-3, atol=1e-4, err_msg=name)
        if inputs == "device" and name != "hooks":
            placement.use(result)
