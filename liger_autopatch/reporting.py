"""What ran on a kernel, what did not and why: the counts, the log lines and the JSON written at exit."""

from __future__ import annotations

import atexit
import json
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

from .config import KERNELS, Settings, rank

FORMAT_VERSION = 1
Json: TypeAlias = dict[str, Any]


def _with_reason(known: str | None, reason: str) -> str:
    """Each distinct reason is kept, up to a few."""
    reasons = known.split(" | ") if known else []
    return " | ".join(reasons if reason in reasons or len(reasons) >= 3 else [*reasons, reason])


@dataclass(eq=False)
class Entry:
    """One kernel's record for one class or function."""

    module: str
    name: str
    kernel: str
    kernel_calls: int = 0
    stock_calls: int = 0
    reason: str | None = None
    formula: str | None = None
    max_error: float | None = None
    verified_calls: int = 0
    tokens: int = 0  # for `unpad`: the positions, padding included, of the batches that ran on one row
    skipped_tokens: int = 0
    graphs: int = 0  # for `replay`: those that are held now
    graph_bytes: int = 0  # the memory that they share with all other graphs on their devices

    def as_dict(self) -> Json:
        return asdict(self)

    def note(self, reason: str) -> None:
        if reason != self.reason and (reasons := _with_reason(self.reason, reason)) != self.reason:
            self.reason = reasons
            debug(f"{self.name} runs stock code for {self.kernel}: {reason}")


def _skipped(entries: Iterable[Entry]) -> str | None:
    counts = [(entry.skipped_tokens, entry.tokens) for entry in entries if entry.tokens]
    if not counts:
        return None
    skipped, tokens = map(sum, zip(*counts, strict=True))
    return f"{skipped / tokens:.0%} of tokens skipped as padding, and skipped positions hold zeros"


@dataclass(eq=False)
class LayerEntry:
    """How often the layers of one class had a guarded plan."""

    module: str
    name: str
    planned_calls: int = 0
    unplanned_calls: int = 0
    reason: str | None = None

    def count_unplanned(self, reason: str) -> None:
        self.unplanned_calls += 1
        if reason != self.reason and (reasons := _with_reason(self.reason, reason)) != self.reason:
            self.reason = reasons
            debug(f"{self.name} has no plan: {reason}")


class Report:
    """A view of the records, which keep counting. True if anything was recognised."""

    def __init__(
        self, symbols: Iterable[Entry], selected: Iterable[str], matched: bool | None = None,
        layers: Iterable[LayerEntry] = (),
    ) -> None:  # fmt: skip
        self.symbols, self.layers = list(symbols), list(layers)
        self.selected = [kernel for kernel in KERNELS if kernel in set(selected)]
        self._matched = matched

    def __bool__(self) -> bool:
        return any(entry.formula for entry in self.symbols) if self._matched is None else self._matched

    def as_dict(self) -> Json:
        symbols, layers = [entry.as_dict() for entry in self.symbols], [asdict(layer) for layer in self.layers]
        return {"version": FORMAT_VERSION, "selected": self.selected, "symbols": symbols, "layers": layers}

    def __str__(self) -> str:
        if not self.symbols:
            return f"Nothing to report yet (selected: {', '.join(self.selected) or 'nothing'})."
        rows = [("symbol", "kernel", "kernel calls", "stock calls", "note")]
        for entry in self.symbols:
            error = None if entry.max_error is None else f"largest error {entry.max_error:.1e}"
            graphs = f"{entry.graphs} graphs in {entry.graph_bytes / 2**20:.0f} MiB" if entry.graphs else None
            note = "; ".join(filter(None, (_skipped([entry]), graphs, entry.reason, error)))
            rows.append((entry.name, entry.kernel, str(entry.kernel_calls), str(entry.stock_calls), note))
        name, kernel, ours, stock = (max(len(row[column]) for row in rows) for column in range(4))
        lines = [f"{a:<{name}}  {b:<{kernel}}  {c:>{ours}}  {d:>{stock}}  {e}".rstrip() for a, b, c, d, e in rows]
        for layer in [layer for layer in self.layers if layer.unplanned_calls]:
            calls = f"{layer.unplanned_calls} of {layer.planned_calls + layer.unplanned_calls} calls"
            lines.append(f"{layer.name} had no layer plan in {calls}: {layer.reason}")
        return "\n".join(lines)

    __repr__ = __str__


settings = Settings()
selected: set[str] = set()  # everything that has been switched on, as `selection` tells it
before_reading: list[Callable[[], None]] = []  # add what is known only by looking
on_reset: list[Callable[[], None]] = []
summary_is_due = True

_layers: dict[tuple[str, str], LayerEntry] = {}
_entries: dict[tuple[str, str, str], Entry] = {}
_warnings: set[str] = set()
_rank: int | None = None  # known once a model has run; by exit the process group may be gone


def entry(module: str, name: str, kernel: str) -> Entry:
    key = (module, name, kernel)
    return _entries.get(key) or _entries.setdefault(key, Entry(*key))


def layer_entry(module: str, name: str) -> LayerEntry:
    return _layers.setdefault((module, name), LayerEntry(module, name))


def entries() -> list[Entry]:
    return list(_entries.values())


def layer_entries() -> list[LayerEntry]:
    return list(_layers.values())


def calls_of(kernel: str) -> tuple[int, int]:
    """How many calls have run the kernel, and how many have run stock code in its place."""
    found = [entry for entry in entries() if entry.kernel == kernel]
    return sum(entry.kernel_calls for entry in found), sum(entry.stock_calls for entry in found)


def current() -> Report:
    for complete in before_reading:
        complete()
    layers = [layer for layer in layer_entries() if layer.planned_calls or layer.unplanned_calls]
    symbols = [entry for entry in entries() if entry.kernel_calls or entry.reason]
    return Report(symbols, selected, layers=layers)


def reset() -> None:
    global summary_is_due, _rank
    for record in _entries.values():
        record.kernel_calls = record.stock_calls = record.verified_calls = 0
        record.tokens = record.skipped_tokens = 0
        record.reason = record.max_error = None
    for layer in _layers.values():
        layer.planned_calls, layer.unplanned_calls, layer.reason = 0, 0, None
    for forget in on_reset:
        forget()
    _warnings.clear()
    summary_is_due, _rank = True, None


def _say(message: str) -> None:
    print(f"liger-autopatch: {message}", file=sys.stderr, flush=True)


def debug(message: str) -> None:
    if settings.log == "debug":
        _say(message)


def warn_once(topic: str, message: str) -> None:
    if topic not in _warnings and settings.log != "quiet":
        _say(f"warning: {message}")
    _warnings.add(topic)


def count_skipped(record: Entry, skipped: int, tokens: int) -> None:
    """Padding is first skipped some steps after the summary, so the summary is given again."""
    global summary_is_due
    summary_is_due = summary_is_due or not record.tokens
    record.skipped_tokens += skipped
    record.tokens += tokens


def model_ran() -> None:
    """Called as the outermost patched code returns, until the summary has been printed."""
    global summary_is_due, _rank
    _rank = rank() if _rank is None else _rank
    ran = {entry.kernel for entry in entries() if entry.kernel_calls}
    if ran:
        summary_is_due = False
        if settings.log != "quiet" and _rank == 0:
            running = f"running {', '.join(kernel for kernel in KERNELS if kernel in ran)}"
            _say("; ".join(filter(None, (running, _skipped(entries())))))


def _write(report: Report, path: str) -> None:
    if _rank:
        stem, extension = os.path.splitext(path)
        path = f"{stem}.rank{_rank}{extension}"
    text = json.dumps(report.as_dict(), indent=2) + "\n"
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        _say(f"cannot write the report to {path!r} ({error.strerror}), so here it is:\n{text}")


@atexit.register
def _finish() -> None:
    if _rank is None:
        return
    report = current()
    if settings.report_path:
        _write(report, settings.report_path)
    if _rank == 0 and not _warnings and not any(entry.kernel_calls for entry in report.symbols):
        reasons = [entry.reason for entry in report.symbols if entry.reason]
        why = max(reasons, key=reasons.count) if reasons else "nothing in it matches the selected kernels"
        warn_once("idle", f"a model ran, but no kernel did: {why}")


if hasattr(os, "register_at_fork"):  # a data-loader worker must not write its parent's report
    os.register_at_fork(after_in_child=reset)
