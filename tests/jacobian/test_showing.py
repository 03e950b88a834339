"""What stacks and their relatives say and draw."""

import dataclasses

import pandas as pd
import pytest
import torch

import tl_jacobian as tj
from tests.support import models, reference
from tests.support.models import vector
from tl_jacobian.jacobian.cumulative import END_TO_END
from tl_jacobian.jacobian.groups import Groups

pytestmark = pytest.mark.any_host


def grouped(name="$m$", seed=0):
    means = torch.eye(8) + 0.4 * vector(4, 3, 8, 8, seed=seed)
    return tj.JacobianStack(means.mean(0), tj.Provenance(name, n_prompts=8), groups=Groups(means, torch.full([4], 2)))


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.fixture
def nothing_is_quick(monkeypatch):
    for module in ("stack", "cumulative"):
        monkeypatch.setattr(f"tl_jacobian.jacobian.{module}.QUICK_FLOPS", 0)


def forbid_solvers(patch):
    for solver in ("eigvalsh", "svdvals", "svd"):
        patch.delattr(torch.linalg, solver)


def test_reprs_state_the_rank_with_the_model_and_the_sample():
    stack = grouped()
    rank = f"{reference.effective_rank(torch.linalg.multi_dot(list(stack.matrices.flip(0)))):.1f}"
    with_error = f"{rank} ± {stack.rank_errors()[0]:.1f}"
    for result, answer in {
        stack: f"rank {with_error} of 8",
        stack.cumulative(): f"product of mean layer Jacobians, effective rank {rank} of 8",
        stack.cumulative().spectrum: f"effective rank {rank}",
        tj.compare_stacks({"mine": stack}): f"mine {with_error}",
        tj.schur_surgery(stack, doses=[1], controls=()): f"rank {rank}, and",
    }.items():
        for text in (repr(result), result._repr_html_()):
            assert answer in text
            assert "$m$, 8 prompts" in text


@pytest.mark.usefixtures("nothing_is_quick")
def test_a_large_stack_names_the_call_until_it_has_been_made():
    stack = grouped()
    with pytest.MonkeyPatch.context() as patch:
        forbid_solvers(patch)
        assert "call cumulative_ranks()" in stack._repr_html_()
    assert f"rank {stack.cumulative_ranks()[0]:.1f} of 8" in repr(stack)
    stack._prepare()
    assert "±" in repr(stack)


@pytest.mark.usefixtures("nothing_is_quick")
def test_a_large_product_states_its_rank_without_solving_also_when_merged_or_reopened(tmp_path, monkeypatch):
    matrices, origin = (
        vector(2, 8, 8) * torch.tensor([0.5, 1.0])[:, None, None] ** torch.arange(8),
        grouped().provenance,
    )
    parts = [tj.CumulativeJacobian(matrix, END_TO_END, 0, 1, 1, origin) for matrix in matrices]
    merged = tj.merge(parts)
    merged.save(tmp_path / "merged")
    ranks = [f"rank {reference.effective_rank(matrix):.1f} of 8" for matrix in (matrices[0], matrices.mean(0))]
    assert ranks[0] != ranks[1]
    forbid_solvers(monkeypatch)
    assert ranks[0] in parts[0]._repr_html_()
    assert ranks[1] in repr(tj.load(tmp_path / "merged").to("cpu"))


def test_a_stack_whose_product_is_no_derivative_says_so():
    assert "not a derivative" in repr(dataclasses.replace(grouped(), chains=False))
    bypassed = dataclasses.replace(grouped(), carried=(1,))
    bypassed._prepare()
    assert "cumulative_jacobian" in repr(bypassed)
    assert len(list(bypassed._plots())) == 1


def test_convergence_is_judged_against_at_most_half_the_sample():
    table = pd.DataFrame({"n_prompts": [1, 2, 4, 5], "effective_rank": [1.0, 2.0, 3.0, 3.1]})
    assert "3.1 of 8, against 2.0 on 2 prompts" in repr(tj.Convergence(table, tj.Provenance("m"), grouped()))


def test_two_stacks_share_an_axis_with_one_named_band_and_one_d_model_line():
    first, second = grouped(), grouped("other", seed=1)
    for ax in (
        second.plot(first.plot(label="a"), label="b", c="red"),
        tj.compare_stacks({"a": first, "b": second}).plot(c="red"),
    ):
        assert sorted(legend(ax)) == ["a", "b", "± 1 standard error"]
        assert [list(line.get_ydata()) for line in ax.lines] == [
            [8, 8],
            *(stack.cumulative_ranks().tolist() for stack in (first, second)),
        ]
        assert ax.lines[-1].get_color() == "red"
        top = ax.collections[-1].get_paths()[0].vertices[:, 1].max()
        assert top == pytest.approx((second.cumulative_ranks() + second.rank_errors()).max())
        notes = " ".join(text.get_text() for text in ax.texts)
        assert all(part in notes for part in (r"\$m\$, 8 prompts", "other, 8 prompts", "d_model = 8"))
    assert not tj.JacobianStack(first.matrices).plot().collections


def test_responses_that_share_an_axis_keep_their_own_verdicts_and_colours():
    options = {"doses": [0, 1], "orders": ["descending"]}
    first, second = tj.schur_surgery(grouped(), **options), tj.schur_surgery(grouped(seed=1), controls=(), **options)
    ax = second.plot(first.plot(label="a"), label="b", lw=3)
    expected = [f"{label}: {line}" for label, r in (("a", first), ("b", second)) for line in r.verdict().split(". ")]
    assert ax.get_title().splitlines() == expected
    assert len({line.get_color() for line in ax.lines if line.get_label().endswith("order")}) == 2
    assert legend(ax).count("the model") == 1


def test_spectra_that_share_an_axis_share_a_colour_bar():
    ax = grouped(seed=1).plot_spectra(grouped().plot_spectra(label="a"), label="b", ls="--")
    assert (len(ax.figure.axes), legend(ax), ax.lines[-1].get_linestyle()) == (2, ["a", "b"], "--")


def test_labels_that_read_alike_and_matrices_that_are_not_finite_are_refused():
    with pytest.raises(ValueError, match="Rename"):
        tj.compare_stacks({1: grouped(), "1": grouped()})
    with pytest.raises(ValueError, match="NaN"):
        tj.JacobianStack(torch.full((1, 2, 2), torch.nan, dtype=torch.complex64))


def test_an_answer_says_which_product_it_is_of(model):
    prompts = models.prompts(4, 5)
    whole, last = tj.layer_jacobians(model, prompts), tj.layer_jacobians(model, prompts, start=3, position=0)
    assert "at token" not in repr(whole)
    assert "at token 0" in repr(last)
    assert "product of blocks 0 to 3: a" in repr(tj.compare_stacks({"a": whole, "b": whole}))
    mixed = repr(tj.compare_stacks({"a": dataclasses.replace(whole, chains=False), "b": last}))
    assert "(blocks 0 to 3, not a derivative)" in mixed
    assert "(block 3, at token 0)" in mixed
    assert "block 3" in repr(tj.convergence_curve(model, prompts, start=3))
    assert "block 3" in repr(tj.schur_surgery(last, doses=[0], controls=()))


def test_surgery_refuses_a_twin_that_was_not_frozen_alike(model):
    frozen, plain = (tj.layer_jacobians(model, [1, 2], freeze=kinds) for kinds in ("norms", ()))
    with pytest.raises(ValueError, match="differ in freeze"):
        tj.schur_surgery(frozen, untrained=plain)


def test_a_zero_product_can_be_reported(tmp_path):
    tj.report(tj.JacobianStack(torch.zeros(2, 4, 4)), tmp_path / "zero.html")
    assert "effective rank 0.0" in (tmp_path / "zero.html").read_text("utf-8")
