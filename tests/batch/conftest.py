import pytest

from liger_autopatch.core import runtime
from liger_autopatch.ops.attention import operation as attention


@pytest.fixture
def quick_attention(monkeypatch):
    """Triton's interpreter would spend nearly all of these tests' time on attention, which has tests of its own."""
    if runtime.INTERPRETED:
        monkeypatch.setattr(attention, "run", attention.reference)
