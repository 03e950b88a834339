"""Every causal family that the bridge can build, against plain references. The table in docs/models.md is its output.

To print that table's rows: python -m tests.test_census
"""

import contextlib
import re
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import tl_jacobian as tj
from tests.support import models, reference
from tests.support.reference import error

if not models.BRIDGE:
    pytest.skip("the census is of the bridge's families", allow_module_level=True)

from tests.support import census

PROMPTS = [[token % census.VOCAB for token in prompt] for prompt in models.prompts(9, 7, 4, 4, 1)]
FUTURES = [[7, 2, 9], [], [7, 3]]
SITE, DIRECTION = "blocks.1.hook_resid_pre", models.vector(census.WIDTH).float()
TOLERANCE = 1e-4


def outcome(check, model):
    """What the check returns, or "refused" for an error that the package raised on purpose. Others fail the test."""
    try:
        return check(model) or "right"
    except ValueError as refusal:
        frame = refusal.__traceback__
        while frame.tb_next:
            frame = frame.tb_next
        if not frame.tb_frame.f_globals["__name__"].startswith("tl_jacobian"):
            raise
        return "refused"


def jacobians(model):
    stack = tj.layer_jacobians(model, PROMPTS)
    layers, whole = zip(*(reference.layers_and_whole(model, prompt) for prompt in PROMPTS))
    assert error(stack.matrices, torch.stack(layers).mean(0)) < TOLERANCE
    assert error(tj.cumulative_jacobian(model, PROMPTS[:2]).matrix, torch.stack(whole[:2]).mean(0)) < TOLERANCE
    assert stack.chains == (error(layers[0][1] @ layers[0][0], whole[0]) < TOLERANCE)
    return stack.provenance.route.replace("_", " ").replace("autograd+closed form", "both")


def logits(model):
    matrix = tj.logit_matrix(model, PROMPTS[:3], FUTURES, columns=range(census.VOCAB))
    assert error(matrix.values, reference.logit_matrix(model, PROMPTS[:3], FUTURES)) < TOLERANCE
    generator = tj.LinearGenerator(
        *[torch.tensor([0.0, 1.0]).double()] * 2, (1,), tuple(map(tuple, PROMPTS[:2])), matrix.provenance
    )
    tokens = generator.generate(model, 3, temperature=0).tolist()
    with torch.no_grad():
        assert tokens == [int(model(torch.tensor([PROMPTS[1] + tokens[:n]]))[0, -1].argmax()) for n in range(3)]
    return matrix.provenance.route


def inner_logits(model):
    found = tj.logit_matrix(model, PROMPTS[:1], [[]], columns=range(census.VOCAB), at=SITE).values[0, 0]
    with torch.no_grad():
        stream = reference.run(model, PROMPTS[0])[1][1]
        expected = reference.run(model, PROMPTS[0], at2=lambda _: stream)[0][-1]
    assert error(found, expected - expected.mean()) < TOLERANCE


def decoding(model):
    table = tj.decode_channel(model, DIRECTION, top=census.VOCAB).to_frame()
    found = torch.tensor(table.set_index(table["promotes"].astype(int)).sort_index()["promotion"].to_numpy())
    expected = reference.head_effect(model, DIRECTION)
    assert error(found / found.norm(), expected / expected.norm()) < 10 * TOLERANCE


def steering(model):
    response = tj.steering_response(model, PROMPTS[1], DIRECTION, at=SITE, strengths=[0.5], positions=[2, 6])
    place = torch.eye(7)[[2, 6]].sum(0)[:, None]

    def steered(strength):
        return reference.run(model, PROMPTS[1], at1=lambda x: x + strength * place * DIRECTION)[0][-1]

    zero = torch.zeros((), requires_grad=True)
    clean, weights = steered(zero), models.vector(census.VOCAB).float()
    (slope,) = torch.autograd.grad(clean @ weights, zero)
    assert abs(response.slope[0] @ weights - slope) < TOLERANCE * response.slope.norm() * weights.norm()
    with torch.no_grad():
        hooks, expected = tj.steer(DIRECTION, at=SITE, strength=0.5, positions=[2, 6]), steered(0.5)
        assert error(model.run_with_hooks(torch.tensor(PROMPTS[1:2]), fwd_hooks=hooks)[0, -1], expected) < TOLERANCE
    assert response.to_frame()["actual"][0] == pytest.approx((expected - clean).std(correction=0).item(), rel=1e-3)


def operators(model):
    prompts = PROMPTS[1:3]
    for options in ({"source": "all"}, {"to": "logits", "start": 1}):
        found = tj.prompt_jacobians(model, prompts, memory=1e-6, **options)
        expected = torch.stack([reference.derivative(model, prompt, **options) for prompt in prompts])
        u, v = (models.vector(size).float() for size in expected.shape[1:])
        assert max(error(found @ v, expected @ v), error(u @ found, u @ expected)) < TOLERANCE
    assert found[0].ranks().to_frame()["effective_rank"][0] == pytest.approx(
        reference.effective_rank(expected[0]), rel=1e-3
    )


def freezing(model):
    """Frozen, the closed form and autograd must agree, and attention and MLPs without biases must be linear."""
    for name, parameter in model.named_parameters():
        if "bias" in name:
            parameter.data.zero_()
    prompt, everything = PROMPTS[2], ("norms", "patterns", "gates")
    route = tj.layer_jacobians(model, prompt, freeze=everything).provenance.route
    assert route == tj.layer_jacobians(model, prompt).provenance.route
    with torch.no_grad():
        _, streams = reference.run(model, prompt)
    found = tj.prompt_jacobians(model, [prompt] * 4, source=range(4), freeze=everything)
    rebuilt = (found @ streams[0][0].flatten(1)[..., None]).sum(0)[:, 0]
    return "linear" if error(rebuilt, streams[2][0, -1].flatten()) < TOLERANCE else "partly"


def held_constant(model, part):
    """By its hook point in block 1, or else by the modules that make it."""
    site = f"blocks.1.hook_{'attn' if part == 'attention' else 'mlp'}_out"
    if site in model.hook_dict:
        return model.hooks(fwd_hooks=[(site, lambda x, hook: x.detach())])
    stack = contextlib.ExitStack()
    for name in ["mixer"] if part == "attention" else ["moe", "shared_mlp"]:
        module = getattr(model.blocks[1], name)
        stack.enter_context(module.register_forward_hook(lambda _, __, y: tree_map_only(Tensor, Tensor.detach, y)))
    return stack


def parts(model):
    table = tj.attribute_rank(model, PROMPTS[2], start=1).to_frame()
    for part, rank in zip(table["part"], table["effective_rank"]):
        with held_constant(model, part):
            assert rank == pytest.approx(reference.effective_rank(reference.derivative(model, PROMPTS[2], 1)), rel=1e-3)


CHECKS = (jacobians, logits, inner_logits, decoding, steering, operators, parts, freezing)


def row(family):
    model = census.build(family)
    cells = [outcome(check, model) for check in CHECKS]
    return "| " + " | ".join([f"`{family}`", *cells]) + " |"


@pytest.mark.parametrize("family", census.families())
def test_every_family_is_right_or_refused_as_the_manual_says(family):
    found = row(family)
    _, _, jacobian_route, logit_route, *_ = (cell.strip() for cell in found.split("|"))
    assert logit_route != "refused"
    assert jacobian_route != "refused" or family == "hrm_text"  # It has two stacks of blocks, and no one stream.
    manual = (Path(__file__).parents[1] / "docs/models.md").read_text("utf-8").partition("## The census")[2]
    # A family that is newer than the manual need only be right.
    assert re.findall(rf"^\| `{family}` \|.*$", manual, re.MULTILINE) in ([found], [])


if __name__ == "__main__":
    print(*map(row, census.families()), sep="\n")
