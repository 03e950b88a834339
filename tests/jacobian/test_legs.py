"""Surgery's verdict on each leg of the paper's claim."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import tl_jacobian as tj
from tests.support import models
from tests.support.models import vector

pytestmark = pytest.mark.any_host

QUIET = {"progress": False}


def funnel(strength=30.0):
    """One eigenvalue stands out, and N feeds its direction alone. A random N spreads the same norm over all."""
    layer = torch.diag(torch.linspace(1, 1.01, 40)).double()
    layer[0, 0], layer[0, 1] = 10, strength
    return tj.JacobianStack(torch.stack([layer, torch.eye(40).double()]))


def generic(seed):
    return tj.JacobianStack(torch.eye(40) + 0.08 * vector(4, 40, 40, seed=seed))


def with_ranks(normal, rank, random, spread, twin):
    """A response with given ranks in each order, where each argument has a value for each order."""
    orders, rows = ("descending", "ascending"), []
    for order, mean, (without, whole) in zip(orders, random, twin):
        rows += [("random", order, 1.0, mean, spread)]
        rows += [("untrained", order, 0.0, without, 0.0), ("untrained", order, 1.0, whole, 0.0)]
    table = pd.DataFrame(rows, columns=["variant", "order", "dose", "effective_rank", "spread"])
    return tj.DoseResponse(table, tj.Provenance("m", options={"draws": 3}), rank, dict(zip(orders, normal)))


def test_a_planted_funnel_passes_all_three_legs_and_a_generic_stack_only_the_first():
    planted = tj.schur_surgery(funnel(), untrained=funnel(0.1), doses=[2], orders="unsorted", **QUIET)
    assert planted.verdicts == {"removal": "holds", "random": "holds", "untrained": "holds"}
    assert "one order" in repr(planted)
    plain = tj.schur_surgery(generic(0), untrained=generic(1), doses=[2], controls=["random"], draws=6, **QUIET)
    assert plain.verdicts == {"removal": "holds", "random": "fails", "untrained": "fails"}
    assert set(plain.table["dose"]) == {2}
    for text in (plain.summary(), plain.verdict(), plain.plot().get_title()):
        assert "widens it further: fails" in text
        assert "flat: fails" in text


def test_the_untrained_rows_are_the_twins_own_surgery_and_change_no_others():
    both, twin, alone = (
        tj.schur_surgery(stack, untrained=other, doses=[0, 1, 2], **QUIET).table.set_index("variant")
        for stack, other in ((generic(0), generic(1)), (generic(1), None), (generic(0), None))
    )
    assert both.loc["untrained"].to_numpy().tolist() == twin.loc["trained"].to_numpy().tolist()
    assert both.drop("untrained").equals(alone)


def test_a_leg_without_its_control_is_not_run_and_one_draw_settles_nothing():
    bare = tj.schur_surgery(funnel(), doses=[0], controls=(), **QUIET)
    for text in (bare.summary(), repr(bare), bare.plot().get_title()):
        assert text.count("not run") == 2
    assert "untrained=" in bare.summary()
    assert tj.schur_surgery(funnel(), doses=[0], draws=1, **QUIET).verdicts["random"] == "unclear"


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        (((45, 45), 7, (90, 90), 1, [(300, 290)] * 2), ("holds", "holds", "holds")),
        (((209, 209), 126, (136, 136), 1, [(263, 163)] * 2), ("holds", "fails", "fails")),
        (((45, 45), 7, (47, 90), 1, [(300, 290), (300, 100)]), ("holds", "unclear", "varies by order")),
        # A twin is not flat just because the model's curve is steeper, nor if it is as steep as a shallow one.
        (((4, 99), 46, (30, 120), 1, [(226, 129)] * 2), ("orders DISAGREE", "varies by order", "fails")),
        (((110, 110), 100, (100, 100), 1, [(110, 100)] * 2), ("holds", "fails", "fails")),
    ],
)
def test_verdicts_follow_the_ranks(ranks, expected):
    assert tuple(with_ranks(*ranks).verdicts.values()) == expected


def test_the_random_leg_is_seldom_called_when_there_is_nothing_to_call():
    stack, options = tj.JacobianStack(generic(0).matrices[:2, :8, :8]), {"doses": [1], "orders": "unsorted", **QUIET}
    options["controls"] = "random"
    truth = tj.schur_surgery(stack, draws=1000, seed=1000, **options).table.iloc[-1]
    runs = [tj.schur_surgery(stack, seed=seed, **options) for seed in range(60)]
    assert np.std([run.table["effective_rank"].iloc[-1] for run in runs]) == pytest.approx(
        truth["spread"] / 3**0.5, rel=0.3
    )
    tied = [dataclasses.replace(run, rank=1.0, normal_ranks={"unsorted": truth["effective_rank"]}) for run in runs]
    assert sum(run.legs()["verdict"][1] != "unclear" for run in tied) <= 8  # Three are expected.


def test_a_twin_that_was_measured_differently_is_refused(model):
    prompts = models.prompts(3, 4)
    stack = tj.layer_jacobians(model, prompts, stop=2)
    for name, options in {
        "shape": {"stop": 3},
        "first block": {"start": 2},
        "context": {"stop": 2, "context": "isolated"},
        "position": {"stop": 2, "position": 1},
    }.items():
        with pytest.raises(ValueError, match=f"differ in {name}"):
            tj.schur_surgery(stack, untrained=tj.layer_jacobians(model, prompts, **options))
    with pytest.raises(ValueError, match="number of prompts"):
        tj.schur_surgery(stack, untrained=tj.layer_jacobians(model, prompts[:1], stop=2))
    with pytest.raises(TypeError, match="untrained_twin"):
        tj.schur_surgery(stack, untrained=model)


def test_numpy_options_work_and_save_and_huge_sizes_are_refused(tmp_path):
    options = {"doses": np.arange(2), "orders": np.array(["descending"]), "controls": np.array(["random"])}
    found = tj.schur_surgery(funnel(), untrained=funnel(1), draws=np.int64(2), seed=np.int64(1), **options)
    found.save(tmp_path / "a")
    assert tj.load(tmp_path / "a").summary() == found.summary()
    with pytest.raises(ValueError, match="draws="):
        tj.schur_surgery(funnel(), draws=10**12)


def test_a_file_without_anchors_is_judged_from_its_table():
    old = tj.load(Path(__file__).parents[1] / "core" / "format_1" / "surgery.safetensors")
    assert old.verdicts["random"] != "not run" == old.verdicts["untrained"]
