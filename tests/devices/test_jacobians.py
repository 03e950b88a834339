"""The Jacobian calls give the CPU's numbers wherever the model is."""

import pytest
import torch

import tl_jacobian as tj
from tests.support import models
from tl_jacobian.host.model import Host

PROMPTS = models.prompts(3, 4, 3, 2, 4)
SITE = "blocks.2.hook_resid_pre"
BLOCKS = {"start": 1, "stop": 3}  # They straddle the split.
BEND = [("blocks.1.hook_mlp_out", lambda x, hook: x.tanh())]


def under(hooks, call):
    def run(model, device):
        with model.hooks(fwd_hooks=hooks):
            return call(model, device)

    return run


def recorded(model, device):
    with tj.record_jacobians(model, **BLOCKS) as recorder:
        model(torch.tensor([PROMPTS[0], PROMPTS[2]], device=device))
    return recorder.result().matrices


def products(**options):
    def run(model, device):
        jacobians = tj.prompt_jacobians(model, PROMPTS[:2], start=1, **options)
        v, u = models.vector(jacobians.shape[-1]), models.vector(jacobians.shape[-2]).float().to(device)
        ranks = torch.tensor(jacobians.ranks().table["stable_rank"].tolist(), device="cpu")
        one = jacobians[torch.tensor([1], device=device)].dense()
        return torch.cat([x.flatten() for x in (jacobians @ v, u @ jacobians, ranks, one)])

    return run


def parts(model, device):
    return torch.tensor(tj.attribute_rank(model, PROMPTS[:1], heads=True, **BLOCKS).table["change"].tolist())


def stack(prompts=PROMPTS[:1], **options):
    return lambda model, device: tj.layer_jacobians(model, prompts, **BLOCKS, **options).matrices


def cumulative(**options):
    return lambda model, device: tj.cumulative_jacobian(model, PROMPTS[:2], start=1, **options).matrix


CALLS = {
    "batched": stack(PROMPTS, groups=2),
    "autograd": stack(method="autograd"),
    "isolated": stack(context="isolated", freeze="norms"),
    "ablated": under(tj.ablate(tj.Subspace(models.vector(16, 3), SITE)), stack()),
    "unknown hook": under(BEND, lambda model, device: cumulative()(model, device) + stack()(model, device)[0]),
    "recorded": recorded,
    "to logits": cumulative(to="logits"),
    "top": cumulative(rank=16, stop=3),
    "products": products(to="logits"),
    "products across": products(source="all", memory=1e-6),
    "parts": parts,
}


@pytest.fixture(scope="module")
def on_cpu():
    model = models.build("gemma2", torch.float32)
    return {name: call(model, "cpu") for name, call in CALLS.items()}


def test_every_call_gives_the_cpus_numbers(on_cpu, placement):
    model = placement.model("gemma2")
    for name, call in CALLS.items():
        found, expected = call(model, placement.device).cpu(), on_cpu[name]
        assert (found - expected).norm() < 1e-4 * expected.norm(), name


def test_a_run_resumes_merges_and_finds_a_twin(placement, tmp_path):
    model = placement.model("gpt2")
    runs = [tj.cumulative_jacobian(model, PROMPTS[:1], start=3, to="logits", checkpoint=tmp_path / "c") for _ in "ab"]
    assert torch.allclose(placement.use(tj.merge(runs)).matrix, runs[0].matrix)
    twin = tj.untrained_twin(model)
    assert [p.device for p in twin.parameters()] == [p.device for p in model.parameters()]
    assert tj.layer_jacobians(twin, PROMPTS[:1], **BLOCKS).provenance.route == "closed_form"


def test_an_accelerator_takes_as_many_prompts_as_fit(placement):
    host, size = Host(placement.model()), 4096**2
    assert host.matrices_at_once(20, size) == 9
    assert host.graph_tokens(20, 0, size, shortest=64) == 9 * 64
    assert host.graph_tokens(1e-3, 0, size, shortest=64) == 64
