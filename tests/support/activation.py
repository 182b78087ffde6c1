"""Turning the kernels on for a test."""

import contextlib
import importlib

import liger_autopatch as la


def ignore_speed_thresholds():
    """On a GPU, tiny tensors would otherwise take the stock path because it is faster for them."""
    with contextlib.suppress(ImportError):
        importlib.import_module("liger_autopatch.kernels.runtime").THRESHOLDS = False


def activate_afresh(kernels="all"):
    ignore_speed_thresholds()
    la.activate(kernels)
    importlib.import_module("liger_autopatch.report").reset()
