import functools
import gc
import importlib

import matplotlib.pyplot
import pytest
import torch

import tl_jacobian as tj
from tests.support import models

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


@pytest.fixture(scope="session")
def pretrained():
    return functools.cache(lambda name: tj.load_model(name, device="cpu"))


@pytest.fixture
def gpt2(pretrained):
    return pretrained("gpt2")
