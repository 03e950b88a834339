import pytest

from tests.support import models


@pytest.fixture(scope="module")
def model():
    """Shared, so a test that changes its model builds its own."""
    return models.build("gpt2")
