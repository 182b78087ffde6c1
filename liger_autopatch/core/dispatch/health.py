"""Whether a kernel is still tried at a symbol, and how far it has been verified. The report only describes this."""

from __future__ import annotations

from liger_autopatch import reporting
from liger_autopatch.core.selection import selection
from liger_autopatch.reporting import Entry
from .scope import running


class Health:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.reset()

    def reset(self) -> None:
        self.failure: str | None = None  # why the kernel is no longer tried
        self.verified = self.verified_with_gradients = 0

    def count_kernel(self) -> None:
        """A kernel that runs inside one that is being verified shares its verdict, and is not counted."""
        if running.verifying is None:
            if not self.entry.kernel_calls:
                reporting.has_news = True
            self.entry.kernel_calls += 1
        else:
            running.verifying.append(self)

    def count_stock(self, reason: str) -> None:
        if running.verifying is None:
            self.entry.stock_calls += 1
            self.entry.note(reason)


_known: dict[Entry, Health] = {}


def health_of(module: str, name: str, kernel: str) -> Health:
    entry = reporting.entry(module, name, kernel)
    return _known.get(entry) or _known.setdefault(entry, Health(entry))


def _reset_all() -> None:
    for health in _known.values():
        health.reset()
    selection.invalidate()


reporting.on_reset.append(_reset_all)
