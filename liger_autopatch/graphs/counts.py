"""Keeps the report's counts right: a capture's own runs are not counted, and a replay counts what it contains."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from liger_autopatch import reporting
from liger_autopatch.reporting import Entry


class CallCounts:
    def __init__(self) -> None:
        self.calls: list[tuple[Entry, int, int]] = []  # an entry, its kernel calls and its stock calls

    def count(self) -> None:
        for entry, ours, stock in self.calls:
            entry.kernel_calls += ours
            entry.stock_calls += stock

    def ran_only_on(self, kernel: str) -> bool:
        found = [(ours, stock) for entry, ours, stock in self.calls if entry.kernel == kernel]
        return bool(found) and not any(stock for _, stock in found)


@contextlib.contextmanager
def uncounted() -> Iterator[CallCounts]:
    """Keeps the block's calls out of the report, and collects them in the object that it yields."""
    counts, before = CallCounts(), {entry: (entry.kernel_calls, entry.stock_calls) for entry in reporting.entries()}
    layers = [(layer, layer.planned_calls, layer.unplanned_calls) for layer in reporting.layer_entries()]
    try:
        yield counts
    finally:
        for entry in reporting.entries():
            ours, stock = before.get(entry, (0, 0))
            if (entry.kernel_calls, entry.stock_calls) != (ours, stock):
                counts.calls.append((entry, entry.kernel_calls - ours, entry.stock_calls - stock))
                entry.kernel_calls, entry.stock_calls = ours, stock
        for layer, planned, unplanned in layers:
            layer.planned_calls, layer.unplanned_calls = planned, unplanned
