import pytest

from tests.support.decoding import forced_decoding


@pytest.fixture(autouse=True)
def device():
    with forced_decoding() as device:
        yield device
