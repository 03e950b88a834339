import pytest

from tests.support.logits import shared_model


@pytest.fixture
def model():
    return shared_model("gpt2")
