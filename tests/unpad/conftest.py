import pytest

from liger_autopatch.kernels import runtime
from liger_autopatch.ops import attention


@pytest.fixture
def quick_attention(monkeypatch):
    """Triton's interpreter would spend nearly all of these tests' time on attention, which has tests of its own."""
    if runtime.INTERPRETED:
        monkeypatch.setattr(attention, "run", attention.reference)
