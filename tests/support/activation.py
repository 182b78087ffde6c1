"""Turning the kernels on for a test."""

import contextlib

import torch

import liger_autopatch as la
from liger_autopatch import reporting
from liger_autopatch.core import runtime


def ignore_speed_thresholds():
    """On a GPU, tiny tensors would otherwise take the stock path because it is faster for them."""
    runtime.THRESHOLDS = False


def activate_afresh(kernels="all"):
    ignore_speed_thresholds()
    la.activate(kernels)
    reporting.reset()


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
