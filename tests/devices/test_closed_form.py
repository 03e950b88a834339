"""Wherever the model is, each kind of block keeps the closed form and gives the CPU's numbers."""

import functools

import pytest
import torch

import tl_jacobian as tj
from tests.support import models
from tests.support.reference import error

PROMPTS = models.prompts(4, 3, 4, 2)
BLOCKS = {"start": 1, "stop": 3, "method": "closed_form"}  # They straddle the split.


def jacobians(model):
    return tj.layer_jacobians(model, PROMPTS, **BLOCKS).matrices


def lens(model):
    fitted = tj.fit_jacobian_lens(model, PROMPTS[:1], source_layers=[1], skip_first_positions=1)
    assert set(fitted.metadata["routes"].values()) == {"closed_form"}
    return fitted.jacobians[1]


@functools.cache
def on_cpu(call, family):
    with torch.device("cpu"):
        return call(models.build(family, torch.float32))


@pytest.mark.parametrize(("call", "family"), [(jacobians, "mixtral"), (jacobians, "neox"), (lens, "mixtral")])
def test_the_closed_form_gives_the_cpus_numbers(call, family, placement):
    if call is lens and not models.HAS_LENS:
        pytest.skip("this host has no JacobianLens")
    assert error(call(placement.model(family)).cpu(), on_cpu(call, family)) < 1e-4


@pytest.mark.skipif(not models.BRIDGE, reason="only the bridge has these families")
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "laguna", "bloom", "openai-gpt"])
def test_the_other_kinds_of_block_are_placed_rightly(family, placement):
    from tests.support import census

    if placement.layout not in ("mps", "cuda:0"):
        pytest.skip("MPS has the strictest rules")
    model, prompts = census.build(family), [[token % census.VOCAB for token in prompt] for prompt in PROMPTS]
    expected = tj.layer_jacobians(model, prompts[0], start=1).matrices
    found = tj.layer_jacobians(model.to(placement.device), prompts[0], start=1, method="closed_form").matrices
    assert error(found.cpu(), expected) < 1e-4
