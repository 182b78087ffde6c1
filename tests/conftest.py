import warnings

import pytest
import torch

import liger_autopatch as la
from tests.ops.launches import recorded_launches
from tests.support.activation import activate_afresh, ignore_speed_thresholds
from tests.support.interpreter import quicker_interpreter


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def interpreter():
    with quicker_interpreter():
        yield


@pytest.fixture(autouse=True)
def _isolated():
    """Every test starts seeded, with tiny tensors reaching the kernels, and leaves stock code behind."""
    torch.manual_seed(0)
    ignore_speed_thresholds()
    yield
    la.deactivate()
    la.deactivate()  # The first call leaves the patches in place if a checkpoint's backward may still come.


@pytest.fixture
def patched():
    """Every kernel active, with the report's counts at zero."""
    activate_afresh()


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
