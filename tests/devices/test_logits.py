"""The logit analyses give the CPU's numbers wherever the model is, and keep the vocabulary on its device."""

import functools

import pytest
import torch

import tl_jacobian as tj
from tests.support import models
from tests.support.fake_devices import FakeDevices
from tests.support.logits import shared_model
from tests.support.reference import error

HISTORIES, FUTURES = models.prompts(3, 3), [[], [7, 2]]
SITES = ["blocks.0.hook_resid_post", "blocks.3.hook_resid_post"]


def analyse(model, device):
    """With histories and columns on `device`."""
    histories, ids = torch.tensor(HISTORIES, device=device), torch.tensor([4, 9], device=device)
    generator = tj.fit_linear_generator(model, [5, 6], histories, FUTURES)
    return {
        "matrix": tj.logit_matrix(model, histories, FUTURES, columns=ids, at=SITES)[SITES[0]],
        "generator": generator,
        "trace": generator.trace(model, 2),
    }


@functools.cache
def on_cpu():
    with torch.device("cpu"):
        return analyse(shared_model("llama", torch.float32), "cpu")


def test_a_transformer_gives_the_cpus_numbers(placement):
    expected, found = on_cpu(), analyse(placement.model(), placement.device)
    assert error(found["matrix"].values, expected["matrix"].values) < 1e-4
    assert error(found["matrix"].spectrum.values, expected["matrix"].spectrum.values) < 1e-4
    assert found["matrix"].device.type == ("cpu" if placement.layout == "mps" else "cuda")
    assert error(found["generator"].coefficients, expected["generator"].coefficients) < 1e-3
    assert found["trace"].tokens.tolist() == expected["trace"].tokens.tolist()
    assert found["trace"].table["kl"].tolist() == pytest.approx(expected["trace"].table["kl"].tolist(), abs=1e-4)
    assert found["matrix"].provenance.route == expected["matrix"].provenance.route


def test_a_softcapped_models_whole_vocabulary_gives_the_cpus_spectrum(placement):
    def spectrum(model):
        return tj.logit_matrix(model, HISTORIES, [[7]], columns="all").spectrum.values

    with torch.device("cpu"):
        expected = spectrum(shared_model("gemma2", torch.float32))
    assert error(spectrum(placement.model("gemma2")), expected) < 1e-4


def black_box(vocabulary=20):
    with torch.device("cpu"):
        return torch.nn.Embedding.from_pretrained(models.vector(vocabulary, vocabulary).float())


@pytest.mark.any_host
def test_a_black_box_and_every_result_method_are_clean(placement):
    def measure(model, device):
        histories = tj.sample_nonsense(model, torch.arange(20, device=device)[:, None])
        matrix = tj.logit_matrix(model, histories, [[]], columns=16, choose="largest")
        generator = tj.fit_linear_generator(model, [3], histories[:3], [[1]], columns=4)
        moved = matrix.to(device)
        tables = [moved.kl_curve([2]), moved.persistence([0.5]), moved.history_angles(matrix, 2, draws=2)[["chance"]]]
        numbers = [number for table in tables for number in table.to_numpy().flatten()]
        numbers += [moved.centred().exponent(1, 4).error, *tj.merge([moved, matrix]).spectrum.values[:3].tolist()]
        numbers += [*generator.to(device).next_logits(model, [2]).tolist(), *tj.sample_from_model(model, 2, 2)[0]]
        return numbers, (moved, generator, generator.trace(model, 2))

    found, results = measure(black_box().to(placement.device), placement.device)
    assert found == pytest.approx(measure(black_box(), "cpu")[0], abs=1e-3)
    if placement.layout != "split":  # For a black box that is one card.
        for result in results:
            placement.use(result)
    assert tj.logit_matrix(tj.LowRankToy(), [[1]], [[2]]).values.shape == (1, 1, 29)


@pytest.mark.any_host
def test_no_step_copies_a_row_of_the_vocabulary_to_the_cpu(monkeypatch):
    monkeypatch.setattr("tl_jacobian.host.model.weights_checksum", lambda host: "")  # It copies weights, once.
    size = 5000
    model = models.build("gpt2", torch.float32, **{"vocab_size" if models.BRIDGE else "d_vocab": size})
    generator = tj.fit_linear_generator(model, [5, 6], HISTORIES, [[]])
    calls = {
        "sample": lambda: tj.sample_from_model(model, 2, 2),
        "trace": lambda: generator.trace(model, 2),
        "choose": lambda: tj.logit_matrix(model, HISTORIES[:1], FUTURES, columns=3, choose="largest"),
        "next_logits": lambda: generator.next_logits(model),
    }
    copied = {}
    with FakeDevices() as devices:
        model.to("mps", print_details=False)  # Here float64 work would leave the device too.
        for name, call in calls.items():
            devices.copied_to_cpu = 0
            call()
            copied[name] = devices.copied_to_cpu
    assert not devices.faults
    assert [name for name in calls if copied[name] >= size] == ["next_logits"], copied  # Its result is such a row.
