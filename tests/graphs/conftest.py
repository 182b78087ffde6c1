import pytest

from tests.support.graphs import forced_replay


@pytest.fixture(autouse=True)
def device():
    with forced_replay() as device:
        yield device
