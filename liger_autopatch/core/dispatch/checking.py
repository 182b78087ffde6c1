"""The mode in which this package compares its own results with stock's.

Verification and the proofs of some patterns run the model's code for reference. In this mode patched functions run
their stock code, and the report counts nothing.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

from liger_autopatch.reporting import Entry

Substitutes: TypeAlias = Mapping[object, Callable[[tuple, dict], object]]  # by `PatchedFunction`


class _Mode(threading.local):
    kernels_run: list[Entry] | None = None  # None outside the mode
    substitutes: Substitutes | None = None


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


@contextlib.contextmanager
def substituting(substitutes: Substitutes) -> Iterator[None]:
    """While the mode is on, these run in the place of stock code that cannot serve as a reference."""
    outer = mode.substitutes
    try:
        mode.substitutes = substitutes
        yield
    finally:
        mode.substitutes = outer


def is_on() -> bool:
    return mode.kernels_run is not None
