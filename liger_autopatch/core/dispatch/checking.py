"""The mode in which this package compares its own results with stock's.

Verification and the proofs of some patterns run the model's code for reference. In this mode patched functions run
their stock code, and the report counts nothing.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from liger_autopatch.reporting import Entry


class _Mode(threading.local):
    kernels_run: list[Entry] | None = None  # None outside the mode


mode = _Mode()


@contextlib.contextmanager
def against_stock() -> Iterator[list[Entry]]:
    """Enters the mode in this thread. The list collects the report's entries for the kernels that are run directly."""
    outer, kernels_run = mode.kernels_run, list[Entry]()
    try:
        mode.kernels_run = kernels_run
        yield kernels_run
    finally:
        mode.kernels_run = outer


def is_on() -> bool:
    return mode.kernels_run is not None
