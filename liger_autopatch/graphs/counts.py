"""Keeps the report's counts right: a capture's own runs are not counted, and a replay counts what it contains."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from liger_autopatch import reporting
from liger_autopatch.reporting import Entry
from liger_autopatch.reporting.records import Tally


class CallCounts:
    def __init__(self) -> None:
        self.calls: list[tuple[Entry, int, int]] = []  # an entry, its kernel calls and its stock calls
        self.reasons: list[tuple[Tally, int]] = []

    def count(self) -> None:
        for entry, ours, stock in self.calls:
            entry.kernel_calls += ours
            entry.stock_calls += stock
        for tally, calls in self.reasons:
            tally.calls += calls

    def ran_only_on(self, kernel: str) -> bool:
        found = [(ours, stock) for entry, ours, stock in self.calls if entry.kernel == kernel]
        return bool(found) and not any(stock for _, stock in found)


def _entries() -> list[Entry]:
    """`decode` never runs inside a capture, so what it counts meanwhile is another thread's generation."""
    return [entry for entry in reporting.entries() if entry.kernel != "decode"]


def _reason_counts() -> dict[Tally, int]:
    tables = [entry.by_reason for entry in _entries()] + [x.by_reason for x in reporting.layer_entries()]
    return {tally: tally.calls for table in tables for tally in table}


@contextlib.contextmanager
def uncounted() -> Iterator[CallCounts]:
    """Keeps the block's calls out of the report, and collects them in the object that it yields."""
    counts, before = CallCounts(), {entry: (entry.kernel_calls, entry.stock_calls) for entry in _entries()}
    layers = [(layer, layer.planned_calls, layer.unplanned_calls) for layer in reporting.layer_entries()]
    reasons = _reason_counts()
    try:
        yield counts
    finally:
        for entry in _entries():
            ours, stock = before.get(entry, (0, 0))
            if (entry.kernel_calls, entry.stock_calls) != (ours, stock):
                counts.calls.append((entry, entry.kernel_calls - ours, entry.stock_calls - stock))
                entry.kernel_calls, entry.stock_calls = ours, stock
        for tally, calls in _reason_counts().items():
            tally.calls = reasons.get(tally, 0)
            if calls != tally.calls:
                counts.reasons.append((tally, calls - tally.calls))
        for layer, planned, unplanned in layers:
            layer.planned_calls, layer.unplanned_calls = planned, unplanned
