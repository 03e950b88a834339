"""Precision, memory limits, and the weights and hosts that are refused."""

import threading

import psutil
import pytest
import torch

import tl_jacobian as tj
from tests.support import models
from tl_jacobian.core import limits
from tl_jacobian.core.precision import full_precision

PROMPTS = models.prompts(3, 4)
HAS_SWITCHES = hasattr(torch.backends, "fp32_precision")
CALLS = [tj.layer_jacobians, lambda model, prompts: tj.logit_matrix(model, prompts, [[1]])]


def precisions():
    if HAS_SWITCHES:
        kinds = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul
        return [kind.fp32_precision for kind in kinds]
    return [torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32]


FULL = ["ieee"] * 3 if HAS_SWITCHES else ["highest", False]
REDUCTIONS = {
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
}
if HAS_SWITCHES:
    REDUCTIONS["fp32_precision"] = lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")


@pytest.mark.any_host
@pytest.mark.parametrize("way", REDUCTIONS)
def test_tf32_is_off_while_measuring_and_restored_even_after_an_error(model, way):
    seen = []
    try:
        REDUCTIONS[way]()
        before = precisions()
        with model.hooks(fwd_hooks=[("hook_embed", lambda x, hook: seen.append(precisions()))]):
            for call in CALLS:
                call(model, PROMPTS)
        with pytest.raises(ZeroDivisionError), model.hooks(fwd_hooks=[("hook_embed", lambda x, hook: 1 / 0)]):
            tj.layer_jacobians(model, PROMPTS)
        assert precisions() == before != FULL
        assert way not in ("high", "medium") or torch.get_float32_matmul_precision() == way
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen
    assert all(found == FULL for found in seen)


@pytest.mark.any_host
def test_precision_stays_full_until_the_last_thread_is_done():
    before, inside, done = precisions(), threading.Event(), threading.Event()

    def measure():
        with full_precision():
            inside.set()
            done.wait()

    other = threading.Thread(target=measure)
    other.start()
    inside.wait()
    with full_precision():
        done.set()
        other.join()
        assert precisions() == FULL
    assert precisions() == before != FULL


GROUPS = {
    "docker": ("0::/", {"memory.max": 900, "memory.current": 500, "memory.stat": "anon 400\ninactive_file 100"}),
    "slurm, limited above the task": (
        "0::/job/step/task",
        {"job/memory.max": 800, "job/memory.current": 300, "job/step/task/memory.max": "max"},
    ),
    "version 1": (
        "5:cpu,cpuacct:/other\n4:memory:/job",
        {
            "memory/memory.limit_in_bytes": 2**63,
            "memory/memory.usage_in_bytes": 9000,
            "memory/job/memory.limit_in_bytes": 1000,
            "memory/job/memory.usage_in_bytes": 700,
            "memory/job/memory.stat": "total_inactive_file 150\ntotal_active_file 50",
        },
    ),
}


@pytest.mark.any_host
@pytest.mark.parametrize("layout", GROUPS)
def test_free_memory_is_what_the_control_group_leaves(model, layout, tmp_path, monkeypatch):
    membership, files = GROUPS[layout]
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    assert limits.free_memory() == 500
    with pytest.raises(ValueError, match="is free"):
        tj.layer_jacobians(model, PROMPTS)


@pytest.mark.any_host
@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces it")
def test_free_memory_respects_a_limit_on_the_address_space():
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 10**8, before[1]))
    try:
        free = limits.free_memory()
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)
    assert free == pytest.approx(10**8, rel=0.2)


def offload(model):
    model.blocks[2].to("meta")


def pack_into_bytes(model):
    weight = next(p for p in model.blocks[2].parameters() if p.ndim > 1)
    weight.requires_grad_(False).data = weight.data.to(torch.int8)


def quantise_with_torch(model):
    model.blocks[2].add_module("extra", torch.ao.nn.quantized.dynamic.Linear(4, 4))


@pytest.mark.parametrize(
    ("change", "cause"), [(offload, "offloaded"), (pack_into_bytes, "quantised"), (quantise_with_torch, "quantised")]
)
def test_weights_that_cannot_be_read_are_refused_before_any_pass(model, change, cause):
    change(model)
    for call in [*CALLS, lambda model, _: tj.sample_from_model(model, 2, 2), lambda model, _: tj.untrained_twin(model)]:
        with pytest.raises(ValueError, match=cause):
            call(model, PROMPTS)


@pytest.mark.skipif(not models.BRIDGE, reason="it is about the bridge")
@pytest.mark.parametrize("version", ["3.9.0", "4.0.0", "4.3.0rc1"])
def test_an_older_bridge_is_refused(model, version, monkeypatch):
    monkeypatch.setattr("tl_jacobian.host.versions.host_version", lambda: version)
    for call in CALLS:
        with pytest.raises(TypeError, match=r"Upgrade .*4\.5"):
            call(model, PROMPTS)
