"""The comparison's own parts: it must notice one bit, one count, and a step that no longer runs."""

import pytest
import torch

from tests.release import recording
from tests.release.differences import differences
from tests.release.record import digest, record_type
from tests.support.interpreter import quicker_interpreter


@pytest.fixture
def interpreter():
    """Triton's own, in place of the quicker one."""


def record(tensor="a", calls=(5, 0)):
    return {"fp32": {"tensors": {"loss": tensor}, "calls": {"Norm on rms_norm": list(calls)}}}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_digest_shows_one_bit_and_ignores_the_layout(dtype):
    x = torch.randn(8, 8).to(dtype)
    assert digest(x) == digest(x.t().contiguous().t())
    other = x.clone()
    other.view(torch.uint8)[0, 0] ^= 1
    assert digest(other) != digest(x)


def test_each_kind_of_difference_is_named():
    assert differences(record(), record()) == []
    assert "  loss: a -> b" in differences(record(), record(tensor="b"))
    assert "  Norm on rms_norm: [5, 0] -> [4, 1]" in differences(record(), record(calls=(4, 1)))
    assert differences(record(), {"fp32": {"error": "KeyError"}}) == ["fp32: ran -> KeyError"]


def test_a_recording_of_another_commit_is_refused(tmp_path):
    recording.claim(tmp_path, "one")
    with pytest.raises(ValueError, match="holds a recording of one, not of another"):
        recording.claim(tmp_path, "another")


def test_the_quicker_interpreter_changes_no_bit():
    plain = record_type("mistral")
    assert any(kernel_calls for kernel_calls, _ in plain["fp32"]["calls"].values())
    with quicker_interpreter():
        assert record_type("mistral") == plain
