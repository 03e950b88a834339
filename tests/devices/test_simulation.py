"""The pretend devices accept the host's own work, and notice each kind of fault."""

import ast
from pathlib import Path

import pytest
import torch
from torch.utils._device import _device_constructors

import tl_jacobian as tj
from tests.support import models
from tests.support.fake_devices import FakeDevices

FAULTS = {
    "mixes": lambda: torch.ones(2, device="cuda:0") + torch.ones(2, device="cuda:1"),
    "no torch.float64": lambda: torch.ones(2, device="mps").double(),
    "casts before it copies": lambda: torch.ones(2, device="mps").to("cpu", torch.float64),
    "no linalg_eigvalsh": lambda: torch.linalg.eigvalsh(torch.eye(2, device="mps")),
    "generator": lambda: torch.randn(2, generator=torch.Generator()),
    "numpy": lambda: torch.ones(2).numpy(),
}


@pytest.mark.any_host
@pytest.mark.parametrize("problem", FAULTS)
def test_a_misplaced_tensor_is_noticed(problem):
    with FakeDevices(default="cuda") as devices:
        FAULTS[problem]()
    assert [problem in found for _, found in devices.faults] == [True]


def test_the_hosts_own_pass_is_clean(placement):
    tokens = torch.tensor(models.prompts(5, 5), device=placement.device)
    assert placement.model()(tokens).device.type == torch.device(placement.device).type


@pytest.mark.any_host
@pytest.mark.parametrize("package", sorted(p.name for p in Path(tj.__file__).parent.glob("[a-z]*") if p.is_dir()))
def test_every_new_tensor_names_its_device(package):
    """Otherwise it would follow `torch.set_default_device`."""
    makers = {f"torch.{maker.__name__}" for maker in _device_constructors()}
    unplaced = [
        f"{path.name}:{node.lineno}"
        for path in (Path(tj.__file__).parent / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in makers
        if not any(keyword.arg in ("device", None) for keyword in node.keywords)
    ]
    assert not unplaced, " ".join(unplaced)
