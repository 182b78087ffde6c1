"""This process's settings, counts and log. `records.py` defines the report, and `announcing.py` tells the user."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from liger_autopatch.config import Settings
from . import records
from .records import NOT_VERIFIED, VERIFICATION_FAILED, Entry, LayerEntry, LogitsEntry, Report, harmless, with_cause

__all__ = ["NOT_VERIFIED", "VERIFICATION_FAILED", "Entry", "Report", "harmless", "with_cause"]

settings = Settings()
selected: set[str] = set()  # `core/selection.py` adds each kernel that is switched on.
before_reading: list[Callable[[], None]] = []  # These add the facts that no call reports, such as replaced code.
before_summary: list[Callable[[], None]] = []  # These do the same, but never synchronise the GPU.
on_reset: list[Callable[[], None]] = []
has_news = True  # A kernel, a reason or a saving has appeared since a model last returned.

_built: dict[tuple, LogitsEntry] = {}
_layers: dict[tuple[str, str], LayerEntry] = {}
_entries: dict[tuple[str, str, str], Entry] = {}
_warnings: set[str] = set()


def entry(module: str, name: str, kernel: str) -> Entry:
    key = (module, name, kernel)
    return _entries.get(key) or _entries.setdefault(key, Entry(*key))


def layer_entry(module: str, name: str) -> LayerEntry:
    return _layers.setdefault((module, name), LayerEntry(module, name))


def entries() -> list[Entry]:
    return list(_entries.values())


def layer_entries() -> list[LayerEntry]:
    return list(_layers.values())


def logits_built() -> list[LogitsEntry]:
    return list(_built.values())


def current(may_synchronise: bool = True) -> Report:
    for complete in before_reading if may_synchronise else before_summary:
        complete()
    layers = [layer for layer in layer_entries() if layer.planned_calls or layer.unplanned_calls]
    symbols = [entry for entry in entries() if entry.kernel_calls or entry.reason]
    return Report(symbols, selected, layers=layers, full_logits=logits_built())


def reset() -> None:
    global has_news
    for record in _entries.values():
        record.kernel_calls = record.stock_calls = record.verified_calls = 0
        record.tokens = record.skipped_tokens = record.uncomputed_tokens = record.shared_tokens = 0
        record.max_error = None
        record.forget_reasons()
    for layer in _layers.values():
        layer.planned_calls = layer.unplanned_calls = 0
        layer.forget_reasons()
    for forget in on_reset:
        forget()
    _warnings.clear()
    _built.clear()
    has_news = True


def say(message: str) -> None:
    print(f"liger-autopatch: {message}", file=sys.stderr, flush=True)


def debug(message: str) -> None:
    if settings.log == "debug":
        say(message)


def warn_once(topic: str, message: str) -> None:
    if topic not in _warnings and settings.log != "quiet":
        say("warning: " + message.replace("\n", ": ", 1))
    _warnings.add(topic)


def has_warned() -> bool:
    return bool(_warnings)


def count_built(name: str, operation: str, line: str | None, library_line: str | None, advice: str) -> None:
    global has_news
    has_news, key = has_news or not _built, (name, operation, line, library_line)
    _built.setdefault(key, LogitsEntry(*key, advice)).builds += 1


def _log_reason(record: Entry | LayerEntry, reason: str) -> None:
    global has_news
    if isinstance(record, Entry):
        has_news = True
        debug(f"{record.name} runs stock code for {record.kernel}: {reason}")
    else:
        debug(f"{record.name} has no plan: {reason}")


records.on_new_reason.append(_log_reason)
if hasattr(os, "register_at_fork"):  # A data-loader worker must not write its parent's report.
    os.register_at_fork(after_in_child=reset)
