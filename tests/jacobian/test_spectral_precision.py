"""Single precision against double, its checks, the memory budget, and layers side by side."""

import json
import threading

import pandas as pd
import pytest
import scipy.linalg
import torch

import tl_jacobian as tj
from tests.support import reference
from tests.support.models import vector
from tests.support.reference import error
from tl_jacobian.core.threads import in_rounds
from tl_jacobian.jacobian import dosing, profile, schur, single

pytestmark = pytest.mark.any_host

D = 32
FEW = {"doses": [0, 1, 2], "draws": 2, "progress": False}
LEFT, RIGHT = torch.linalg.qr(vector(2, D, D, seed=7)).Q


def generic(d=D, layers=3):
    return (torch.eye(d) + 0.5 * vector(layers, d, d) / d**0.5).float()


def cancelling():
    """The first layer stretches a few directions a millionfold, and the second shrinks them back."""
    gains = torch.where(torch.arange(D) < 4, 1e6, 1.0).double()
    return torch.stack([LEFT * gains @ RIGHT.T, RIGHT / gains @ LEFT.T]).float()


def surgery(matrices, **options):
    return tj.schur_surgery(tj.JacobianStack(matrices), **FEW | options).table["effective_rank"].tolist()


def profiled(matrices):
    return tj.JacobianStack(matrices).profile(progress=False)


def spy(monkeypatch, owner, name):
    """The first argument of each call."""
    seen, real = [], getattr(owner, name)
    monkeypatch.setattr(
        owner, name, lambda first, *rest, **options: seen.append(first) or real(first, *rest, **options)
    )
    return seen


@pytest.mark.parametrize("order", schur.ORDERS)
@pytest.mark.parametrize("kind", ["real", "complex", "repeated pairs"])
def test_each_form_is_a_schur_form_with_scipys_departure(order, kind, monkeypatch):
    matrix = {
        "real": vector(D, D),
        "complex": torch.complex(*vector(2, D, D)),
        "repeated pairs": LEFT @ torch.block_diag(*[torch.tensor([[1.0, -2.0], [0.5, 1.0]]).double()] * 16) @ LEFT.T,
    }[kind]
    by_scipy = spy(monkeypatch, schur, "_by_lapack")
    form = schur.decompose(matrix, [order])[order]
    triangle = form.basis.mH @ matrix.cdouble() @ form.basis
    assert error(form.basis.mH @ form.basis, torch.eye(D).cdouble()) < 1e-12
    assert error(triangle.tril(), form.eigenvalues.diag()) < 1e-10
    assert form.departure == pytest.approx(float(torch.tensor(scipy.linalg.schur(matrix, "complex")[0]).triu(1).norm()))
    assert kind == "repeated pairs" or not by_scipy


def test_a_float32_stack_is_worked_in_single_precision_and_a_float64_one_in_double(monkeypatch):
    factors, in_double = spy(monkeypatch, single, "multiply"), spy(monkeypatch, torch.linalg, "eigvals")
    whole_svds = spy(monkeypatch, profile, "_singular_in_double")
    ranks, table = surgery(generic()), profiled(generic())
    assert {factor.dtype for factor in factors} == {torch.float32, torch.complex64}
    assert not in_double + whole_svds
    factors.clear()
    assert ranks == pytest.approx(surgery(generic().double()), rel=1e-5)
    pd.testing.assert_frame_equal(table, profiled(generic().double()), rtol=2e-5)
    assert {factor.dtype for factor in factors} == {torch.float64, torch.complex128}
    assert len(in_double) == len(whole_svds) == 3


@pytest.mark.parametrize(
    "matrices", [cancelling(), (torch.eye(D) + 1e-6 * vector(3, D, D)).float()], ids=["cancelling", "nearly I"]
)
def test_an_ill_conditioned_product_is_made_again_in_double_precision(matrices, monkeypatch):
    exact = surgery(matrices.double())
    assert surgery(matrices) == pytest.approx(exact, rel=2e-5)
    monkeypatch.setattr(dosing.Dosing, "_agree", lambda *_: True)
    assert surgery(matrices) != pytest.approx(exact, rel=2e-4)


def test_a_rank_that_rounding_would_inflate_is_measured_in_double_precision(monkeypatch):
    matrix = torch.outer(*vector(2, 512)).float()[None]
    exact = reference.effective_rank(matrix[0].double())
    assert tj.JacobianStack(matrix).cumulative_ranks()[0] == pytest.approx(exact, rel=1e-9)
    monkeypatch.setattr(single, "TOLERANCE", 1.0)
    assert tj.JacobianStack(matrix).cumulative_ranks()[0] > exact * (1 + 2e-5)


HARD_LAYERS = {
    "defective": LEFT @ (0.5 * torch.eye(D) + torch.ones(D - 1).diag(1)).double() @ LEFT.T,
    "normal": LEFT * torch.linspace(1, 2, D) @ LEFT.T,
    "graded": LEFT * torch.logspace(0, -7, D) @ RIGHT.T,
    "singular": torch.cat([vector(D - 1, D), torch.zeros(1, D)]).triu(),
    "one huge gain": cancelling()[0],
    "huge": 1e30 * vector(D, D),
    "tiny": 1e-30 * vector(D, D),
    "zero": torch.zeros(D, D),
}


@pytest.mark.parametrize("name", HARD_LAYERS)
def test_the_profile_of_an_ill_conditioned_layer_is_that_of_double_precision(name):
    matrices = HARD_LAYERS[name].float()[None]
    pd.testing.assert_frame_equal(profiled(matrices), profiled(matrices.double()), rtol=1e-4, atol=0)


def test_single_precision_alone_would_miss_on_those_layers():
    defective, graded = HARD_LAYERS["defective"].float(), HARD_LAYERS["graded"].float()
    radii = [torch.linalg.eigvals(matrix).abs().max() for matrix in (defective, defective.double())]
    assert abs(radii[0] / radii[1] - 1) > 1e-3
    assert abs(torch.linalg.cond(graded) / torch.linalg.cond(graded.double()) - 1) > 1e-3


def test_the_users_autocast_changes_nothing():
    ranks, table = surgery(generic()), profiled(generic())
    with torch.autocast("cpu"):
        assert surgery(generic()) == ranks
        assert profiled(generic()).equals(table)


def peak_bytes(call, folder):
    """The call's result, and the most memory that torch held for it, with the solvers' workspaces."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        result = call()
    profiler.export_chrome_trace(str(folder / "trace.json"))
    events = [
        event for event in json.loads((folder / "trace.json").read_text())["traceEvents"] if event["name"] == "[memory]"
    ]
    changes = [event["args"]["Bytes"] for event in sorted(events, key=lambda event: event["ts"])]
    return result, int(torch.tensor(changes).cumsum(0).max())


@pytest.mark.parametrize(("dtype", "memory"), [(torch.float32, 0.0036), (torch.complex128, 0.0044)])
def test_surgery_stays_within_its_memory_and_gives_the_same_ranks(dtype, memory, tmp_path):
    matrices, options = generic(128, layers=2).to(dtype), {"doses": [0, 1], "draws": 2}
    free, unbounded = peak_bytes(lambda: surgery(matrices, **options), tmp_path)
    bound, peak = peak_bytes(lambda: surgery(matrices, memory=memory, **options), tmp_path)
    assert peak <= 1e9 * memory < unbounded
    assert bound == pytest.approx(free, rel=1e-9)


def test_the_default_surgery_at_width_4096_is_planned_within_8_gigabytes():
    for dtype in (torch.complex64, torch.complex128):
        plan = dosing.plan_passes(4096, dtype, 122, torch.device("cpu"), 8 * 10**9)
        assert dosing.needed_bytes(4096, dtype, plan) <= 8e9
        assert plan.n_products > 10


def test_too_little_memory_is_refused_with_an_amount_that_works():
    with pytest.raises(ValueError, match=r"Pass memory=\S+ or more") as refusal:
        surgery(generic(), memory=1e-9)
    least = float(str(refusal.value).split("memory=")[-1].split()[0])
    assert surgery(generic(), memory=least) == pytest.approx(surgery(generic()), rel=1e-9)
    for bad, kind in ((-1, ValueError), (float("nan"), ValueError), ("8", TypeError)):
        with pytest.raises(kind, match="memory"):
            surgery(generic(), memory=bad)


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def test_layers_side_by_side_give_the_same_results(request):
    ranks, table = surgery(generic()), profiled(generic())
    request.getfixturevalue("two_threads")
    assert surgery(generic()) == pytest.approx(ranks, rel=1e-5)
    pd.testing.assert_frame_equal(profiled(generic()), table, rtol=2e-5)
    assert torch.get_num_threads() == 2


def test_a_round_runs_at_once_and_the_next_is_not_made_early(two_threads):
    made, meeting = [], threading.Barrier(2, timeout=30)

    def solve(matrix):
        meeting.wait()
        return int(matrix), torch.get_num_threads()

    results = in_rounds(solve, (made.append(n) or torch.tensor(n) for n in range(4)), 2)
    assert (next(results), made) == ((0, 1), [0, 1])
    assert list(results) == [(1, 1), (2, 1), (3, 1)]
