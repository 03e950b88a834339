"""Stacks and what is measured on them, wherever the user keeps the model or the matrices."""

import contextlib
import dataclasses

import pandas as pd
import pytest
import torch

import tl_jacobian as tj
from tests.support import models
from tests.support.reference import error
from tests.support.results import read_raw, same
from tl_jacobian.core.devices import precise_device

MATRICES = (torch.eye(6) + 0.3 * models.vector(2, 6, 6)).float()
JORDAN = (torch.eye(6) + torch.ones(5).diag(1))[None]
SURGERY = {"doses": [0, 1], "draws": 1, "orders": ["descending"], "progress": False}


def measures(stack):
    """The random control is run but left out: a real device picks other phases for the Schur basis."""
    product, surgery = stack.cumulative(), tj.schur_surgery(stack, **SURGERY).table
    return {
        "profile": stack.profile(progress=False).to_numpy(),
        "eigenvalues": dataclasses.replace(stack).eigenvalues.abs().sort().values,
        "spectra": stack.cumulative_spectra[0].values,
        "product": product.spectrum.values,
        "truncated": stack.cumulative(truncate=2).matrix,
        "channel": [product.input_subspace(2).overlap(product.output_subspace(2))],
        "operated": torch.view_as_real(stack.operated(0.5).matrices),
        "surgery": surgery["effective_rank"][surgery["variant"] != "random"].to_numpy(),
    }


@pytest.fixture(scope="module")
def expected():
    return measures(tj.JacobianStack(MATRICES))


@contextlib.contextmanager
def solving_on_the_device(placement):
    """Every solver inside runs on the accelerator, or on the CPU for MPS. Real devices do not say where they ran."""
    before = placement.devices and placement.devices.solved_on.copy()
    yield
    if placement.devices:
        assert set(placement.devices.solved_on - before) == {precise_device(placement.device).type}


@pytest.mark.any_host
@pytest.mark.parametrize("moved", [False, True], ids=["resting on the CPU", "moved"])
def test_a_stack_is_solved_on_its_device_with_the_cpus_results(expected, placement, moved):
    device = placement.device
    stack = tj.JacobianStack(MATRICES).to(device) if moved else tj.JacobianStack(MATRICES, device=device)
    assert stack.matrices.device.type == (torch.device(device).type if moved else "cpu")
    with solving_on_the_device(placement):
        measured = measures(stack)
    for name, value in measured.items():
        found, wanted = (torch.as_tensor(x, device="cpu") for x in (value, expected[name]))
        assert error(found, wanted) < 1e-4, name


@pytest.mark.any_host
def test_a_defective_layer_falls_back_to_scipy_from_any_device(placement):
    with torch.device("cpu"):
        turn = torch.linalg.qr(models.vector(6, 6)).Q
    stack = tj.JacobianStack((turn @ JORDAN.double() @ turn.T).float()).to(placement.device)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tl_jacobian.jacobian.schur.MAX_RESIDUAL", -1)
        assert tj.schur_surgery(stack, **SURGERY).normal_ranks["descending"] == pytest.approx(6, rel=0.05)


def test_a_models_stack_uses_its_accelerator_and_files_and_merges_do_not_depend_on_it(placement, tmp_path):
    model, prompts = placement.model(), [[1, 2], [3, 4], [5, 6], [7, 8]]
    stack = tj.layer_jacobians(model, prompts, start=3, groups=2)
    with solving_on_the_device(placement):
        errors, _ = stack.rank_errors(), stack.cumulative().effective_rank()
    assert stack.matrices.is_cpu

    for name, copy in {"rested": stack, "moved": stack.to(placement.device)}.items():
        copy.save(tmp_path / name)
    assert same(read_raw(tmp_path / "rested"), read_raw(tmp_path / "moved"))
    reopened = tj.load(tmp_path / "moved")
    assert reopened.device == stack.to("cpu").device == torch.device("cpu")
    pd.testing.assert_series_equal(reopened.rank_errors(), errors, rtol=1e-2)
    for parts in ([stack.to(placement.device), reopened], [reopened, stack.to(placement.device)]):
        merged = tj.merge(parts)
        assert error(merged.matrices.cpu(), stack.matrices) < 1e-6
        assert merged.device == parts[0].device
        assert merged.stability(2) == pytest.approx(stack.stability(2), rel=1e-3)


@pytest.mark.any_host
def test_results_print_plot_move_and_save(placement):
    stack = placement.use(tj.JacobianStack(MATRICES).to(placement.device))
    product = placement.use(stack.cumulative())
    channel = placement.use(product.input_subspace(2))
    placement.use(tj.compare_stacks({"a": stack, "b": stack.to("cpu")}))
    stack.plot_spectra(), stack.plot_eigenvalues(), product.spectrum.plot(fit=True, rank=2)
    for device in ("cpu", placement.device):
        vectors = MATRICES[0].to(device)
        inside = tj.Subspace(vectors[:2].T).project(vectors)
        assert error(inside[:2].cpu(), MATRICES[0, :2]) < 1e-5
        assert channel.project(vectors).device == vectors.device
        assert channel.overlap(tj.Subspace(vectors)) == pytest.approx(1, rel=1e-5)
        assert tj.Subspace(vectors[:, [0, 0, 1]]).random_like(torch.Generator()).basis.device == vectors.device
        assert tj.Spectrum(vectors[0].abs()).power_law().exponent > 0


def test_a_convergence_curve_and_a_top_k_derivative(placement):
    model, prompts = placement.model(), [[1, 2], [3, 4]]
    curve = tj.convergence_curve(model, prompts, start=3)
    top = tj.cumulative_jacobian(model, prompts, start=3, rank=2)
    assert curve.to("cpu").stack.device == torch.device("cpu")
    whole = curve.stack.cumulative()
    assert error(top.spectrum.values, whole.spectrum.values[:2]) < 1e-3
    assert top.to(placement.device).output_subspace(1).overlap(whole.output_subspace(1)) > 0.99
