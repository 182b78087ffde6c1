import pytest

from tests.support.graphs import forced_replay
from tests.support.interpreter import quicker_interpreter


@pytest.fixture(autouse=True)
def device():
    with quicker_interpreter(), forced_replay() as device:
        yield device
