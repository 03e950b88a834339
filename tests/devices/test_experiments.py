"""The hooks and the experiments give the CPU's numbers wherever the model and the user's vectors are."""

from unittest import mock

import numpy as np
import pytest
import torch

import tl_jacobian as tj
from tests.support import models
from tests.support.placement import placed
from tests.support.tokenizers import with_tokenizer

PROMPTS, LONG = models.prompts(3, 4), models.prompts(12, 12, 12)
SITE, FIRST = "blocks.2.hook_resid_pre", "blocks.1.hook_resid_mid"  # They lie on either side of the split.
V, ROWS, DONOR = models.vector(), models.vector(2, 16, seed=1), models.vector(2, 3, 16)


def hooked(model, put):
    tokens, mask = torch.tensor([PROMPTS[0]] * 2, device=model.W_E.device), put(torch.tensor([[True, False, True]]))
    hooks = tj.steer(put(V), at=FIRST, positions=mask) + tj.ablate(put(ROWS), at=SITE, positions=[[0], [-1]])
    hooks += tj.clamp(put(ROWS), put(DONOR), at=SITE, positions=slice(1, None)) + tj.clamp(V, put(V), at=FIRST)
    return model.run_with_hooks(tokens, fwd_hooks=hooks)


def generated(model, put):
    with model.hooks(fwd_hooks=tj.steer(put(V), at=SITE, positions=[-1, 3])):
        tokens = torch.tensor(PROMPTS[:1], device=model.W_E.device)
        return model.generate(tokens, max_new_tokens=2, do_sample=False, stop_at_eos=False, verbose=False)


def communities(model, put):
    return tj.residual_communities(model, LONG, tj.JacobianStack(put(models.vector(1, 16, 16))), neighbours=3, k=2)


CALLS = {
    "hooks": hooked,
    "generate": generated,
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


def narrowed(x):
    return x.float() if x.is_floating_point() else x


@pytest.fixture(scope="module", params=["float64 inputs on the CPU", "inputs on the device"])
def case(request):
    """Whether the inputs go to the device, and what the CPU gives for them. MPS cannot hold float64."""
    moves, model = "device" in request.param, with_tokenizer(models.build("llama", torch.float32))
    return moves, {name: numbers(call(model, narrowed if moves else lambda x: x)) for name, call in CALLS.items()}


def test_every_call_gives_the_cpus_numbers(case, placement):
    (moves, expected), model = case, with_tokenizer(placement.model())
    for name, call in CALLS.items():
        result = call(model, lambda x: narrowed(x).to(placement.device) if moves else x.cpu())
        np.testing.assert_allclose(numbers(result), expected[name], rtol=2e-3, atol=1e-4, err_msg=name)
        if moves and not isinstance(result, torch.Tensor) and placement.layout in ("mps", "default cuda"):
            placement.use(result)


@pytest.mark.any_host
@pytest.mark.parametrize("name", ["follow", "ablate_channel", "decode_channel", "steering_response", "smallest_edit"])
def test_no_whole_vocabulary_row_goes_to_the_cpu_but_the_slope_that_is_returned(name):
    def copied(vocab):
        with placed("cuda:1", real=False) as placement:
            model = models.build("toy", torch.float32, d_vocab=vocab).to("cuda:1", print_details=False)
            placement.devices.copied_to_cpu = 0
            CALLS[name](model, lambda x: x)
        return placement.devices.copied_to_cpu

    with mock.patch("tl_jacobian.host.model.weights_checksum", return_value=""):
        assert copied(150) - copied(50) == 100 * (name == "steering_response")


@pytest.mark.any_host
@pytest.mark.parametrize("name", ["ablate_channel", "decode_channel", "layer_maps"])
def test_the_eigenvectors_are_found_on_the_accelerator(name):
    with placed("cuda:1", real=False) as placement:
        CALLS[name](placement.model(), lambda x: x.to("cuda:1"))
    assert placement.devices.solved_on["cuda"] > placement.devices.solved_on["cpu"]
