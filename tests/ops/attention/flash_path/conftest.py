import pytest

from tests.batch.conftest import quick_attention  # noqa: F401
from tests.support.flash import flash_attn  # noqa: F401


@pytest.fixture(autouse=True)
def _with_flash_attn(flash_attn):  # noqa: F811
    pass
