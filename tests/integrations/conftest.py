import sys

import pytest
import torch
from huggingface_hub import constants


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """TRL would otherwise send the Hub a usage report."""
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
        monkeypatch.setattr(constants, name, True)


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    """accelerate keeps one Trainer's precision and device for the whole process."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture(autouse=True)
def _exact_fp32():
    """accelerate turns TF32 on for the whole process when it compiles a model on a GPU."""
    yield
    torch.backends.cuda.matmul.allow_tf32 = False
