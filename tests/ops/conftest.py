import warnings

import pytest

from tests.ops.launches import recorded_launches


@pytest.fixture(autouse=True)
def _no_fallback_in_backward():
    """A backward kernel that fails only warns and uses PyTorch, which would pass every comparison."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="liger-autopatch")
        yield


@pytest.fixture
def launches():
    with recorded_launches() as names:
        yield names
