"""Holding a part constant, against a hook that detaches it."""

import pytest
import torch

import tl_jacobian as tj
from tests.support import models, reference

RAGGED = models.prompts(5, 3, 4, 1, 4, 5)


def detaching(layer, part):
    if not part.startswith("L"):
        return [(f"blocks.{layer}.hook_{'attn' if part == 'attention' else 'mlp'}_out", lambda x, hook: x.detach())]
    head = int(part.partition("H")[2])
    return [
        (
            f"blocks.{layer}.attn.hook_z",
            lambda z, hook: torch.cat([z[:, :, :head], z[:, :, head, None].detach(), z[:, :, head + 1 :]], 2),
        )
    ]


def assert_matches_hooks(model, found, parts):
    def rank():
        third, fourth = (sum(reference.jacobian(model, prompt, n, n + 1) for prompt in RAGGED) for n in (2, 3))
        return reference.effective_rank(fourth @ third)

    table = found.to_frame().set_index(["layer", "part"])
    assert found.rank == pytest.approx(rank(), rel=1e-5)
    for layer, part in parts:
        with model.hooks(fwd_hooks=detaching(layer, part)):
            expected = rank()
        assert table["effective_rank"][layer, part] == pytest.approx(expected, rel=1e-5)
        assert table["change"][layer, part] == pytest.approx(expected - found.rank, abs=1e-4)


def test_every_family_matches_detaching_hooks(family):
    model = models.build(family)
    found = tj.attribute_rank(model, RAGGED, heads=True, start=2)
    has_mlp = family != "toy_attention_only"
    assert found.to_frame().query("layer == 2")["part"].tolist() == [
        "attention",
        *["mlp"] * has_mlp,
        "L2H0",
        "L2H1",
        "L2H2",
        "L2H3",
    ]
    assert found.provenance.route == "closed_form"
    assert_matches_hooks(model, found, [(2, "attention"), (2, "L2H2"), *[(3, "mlp")] * has_mlp])


@pytest.mark.parametrize(
    "hooks",
    [tj.ablate(models.vector(), at="blocks.3.hook_resid_pre"), [("blocks.2.hook_mlp_out", lambda x, hook: x.tanh())]],
)
def test_hooks_are_honoured_and_left_in_place(model, hooks):
    with model.hooks(fwd_hooks=hooks):
        before = models.state(model)
        found = tj.attribute_rank(model, RAGGED, heads=True, start=2)
        assert models.state(model) == before
        assert_matches_hooks(model, found, [(2, "mlp"), (2, "L2H1"), (3, "attention")])
