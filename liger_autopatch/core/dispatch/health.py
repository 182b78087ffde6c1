"""Whether a kernel is still tried in a patched function, and how often it has been verified there."""

from __future__ import annotations

from liger_autopatch import reporting
from liger_autopatch.core.selection import selection
from liger_autopatch.reporting import Entry
from . import checking


class Health:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.reset()

    def reset(self) -> None:
        self.failure: str | None = None  # Once this reason is set, the kernel is no longer tried.
        self.verified = self.verified_with_gradients = 0

    def count_kernel(self) -> None:
        """A kernel that runs inside one that is being verified shares its verdict, and is not counted."""
        if (kernels_run := checking.mode.kernels_run) is not None:
            kernels_run.append(self.entry)
            return
        if not self.entry.kernel_calls:
            reporting.has_news = True
        self.entry.kernel_calls += 1

    def count_stock(self, reason: str) -> None:
        if not checking.is_on():
            self.entry.stock_calls += 1
            self.entry.note(reason)

    def count_full_logits(self, reader: str, line: str | None, library_line: str | None, advice: str) -> None:
        if not checking.is_on():
            reporting.count_built(self.entry.name, reader, line, library_line, advice)


_known: dict[Entry, Health] = {}


def health_of(module: str, name: str, kernel: str) -> Health:
    entry = reporting.entry(module, name, kernel)
    return _known.get(entry) or _known.setdefault(entry, Health(entry))


def _reset_all() -> None:
    for health in _known.values():
        health.reset()
    selection.invalidate()


reporting.on_reset.append(_reset_all)
