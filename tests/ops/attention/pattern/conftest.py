import pytest

from tests.support.activation import activate_afresh


@pytest.fixture(autouse=True)
def _attention_alone(_isolated):
    activate_afresh("attention")
