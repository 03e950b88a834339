import functools
import gc
import importlib

import matplotlib.pyplot
import pytest
import torch

import tl_jacobian as tj
from tests.support import models
from tests.support.placement import LAYOUTS, placed

matplotlib.use("Agg")
torch.set_num_threads(1)  # Tiny tensors are fastest on one thread, and the tests run in several processes.


def pytest_collection_finish():
    """Spare the garbage collector the libraries' millions of objects."""
    importlib.import_module("transformer_lens")
    gc.freeze()


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    matplotlib.pyplot.close("all")


@pytest.fixture(params=models.NAMES)
def family(request):
    return request.param


@pytest.fixture
def model():
    return models.build("gpt2")


@pytest.fixture(params=LAYOUTS)
def placement(request):
    """On a pretend device, the test fails at its end if any tensor was misplaced."""
    with placed(*request.param) as found:
        yield found


@pytest.fixture(scope="session")
def pretrained():
    """Each real model is loaded once."""
    return functools.cache(functools.partial(tj.load_model, device="cpu"))


@pytest.fixture
def shared_models(pretrained, monkeypatch):
    """For code that we do not control, such as examples and demos, `tj.load_model(name)` gives the loaded model."""
    load = tj.load_model
    monkeypatch.setattr(
        tj, "load_model", lambda name, **options: load(name, **options) if options else pretrained(name)
    )


@pytest.fixture
def gpt2(pretrained):
    return pretrained("gpt2")
