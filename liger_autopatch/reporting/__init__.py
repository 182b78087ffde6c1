"""What ran on a kernel, what did not and why. `announcing.py` decides when the user is told."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

from liger_autopatch.config import KERNELS, Settings

FORMAT_VERSION = 1
VERIFICATION_FAILED = "verification failed"
NOT_VERIFIED = "a call could not be verified"
Json: TypeAlias = dict[str, Any]
_NUMBER = re.compile(r"\b\d[\d.e+-]*\b")
_harmless = {NOT_VERIFIED}


def harmless(reason: str) -> str:
    """Marks a reason for which stock code loses nothing, or not for long. The summary line leaves it out."""
    _harmless.add(reason)
    return reason


def with_cause(reason: str, error: BaseException) -> str:
    """A reason is one line in plain words. The exception goes on a second, which the report keeps apart."""
    return f"{reason}\n{type(error).__name__}: {' '.join(str(error).split())}"


def _with_reason(known: str | None, reason: str) -> str:
    """Every reason is kept, but for one that differs from an earlier one only in its numbers."""
    if known is None:
        return reason
    if f" | {reason} | " in f" | {known} | " or _NUMBER.sub("", reason) in _NUMBER.sub("", known).split(" | "):
        return known
    return f"{known} | {reason}"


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
    tokens: int = 0  # for `unpad`: the positions of all the model's batches, padding included
    skipped_tokens: int = 0  # the padding that was left out, at least in backward
    uncomputed_tokens: int = 0  # the part of it that was left out in forward too
    graphs: int = 0  # for `replay`: those that are held now
    graph_bytes: int = 0  # the memory that they share with all other graphs on their devices
    error: str | None = None  # the latest exception behind a reason

    def as_dict(self) -> Json:
        return asdict(self)

    @property
    def has_fallen_back(self) -> bool:
        return self.reason is not None and not _harmless.issuperset(self.reason.split(" | "))

    def note(self, reason: str) -> None:
        global has_news
        if reason != self.reason:
            words, _, error = reason.partition("\n")
            self.error = error or self.error
            if (reasons := _with_reason(self.reason, words)) != self.reason:
                self.reason, has_news = reasons, True
                debug(f"{self.name} runs stock code for {self.kernel}: {reason}")


def share_skipped(entries: Sequence[Entry]) -> float:
    return sum(entry.skipped_tokens for entry in entries) / max(sum(entry.tokens for entry in entries), 1)


def describe_skipped(entries: Sequence[Entry]) -> str | None:
    skipped = sum(entry.skipped_tokens for entry in entries)
    uncomputed = sum(entry.uncomputed_tokens for entry in entries)
    where = "" if uncomputed == skipped else ", some only in backward" if uncomputed else " in backward"
    return f"{share_skipped(entries):.0%} of tokens skipped as padding{where}" if skipped else None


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
        if reason != self.reason and (reasons := _with_reason(self.reason, reason.partition("\n")[0])) != self.reason:
            self.reason = reasons
            debug(f"{self.name} has no plan: {reason}")


@dataclass(eq=False)
class LogitsEntry:
    """How often one line of the script made a model build its full logits."""

    name: str
    operation: str
    line: str | None
    library_line: str | None
    advice: str
    builds: int = 0

    @property
    def cause(self) -> str:
        places = " from ".join(filter(None, (self.library_line, self.line)))
        return f"{self.operation} at {places}" if places else self.operation


class Report:
    """A view of the records, which keep counting. True if anything was recognised."""

    def __init__(
        self, symbols: Iterable[Entry], selected: Iterable[str], matched: bool | None = None,
        layers: Iterable[LayerEntry] = (), full_logits: Iterable[LogitsEntry] = (),
    ) -> None:  # fmt: skip
        self.symbols, self.layers, self.full_logits = list(symbols), list(layers), list(full_logits)
        self.selected = [kernel for kernel in KERNELS if kernel in set(selected)]
        self._matched = matched

    def __bool__(self) -> bool:
        return any(entry.formula for entry in self.symbols) if self._matched is None else self._matched

    def as_dict(self) -> Json:
        symbols, layers = [entry.as_dict() for entry in self.symbols], [asdict(layer) for layer in self.layers]
        records = {"symbols": symbols, "layers": layers, "full_logits": [asdict(built) for built in self.full_logits]}
        return {"version": FORMAT_VERSION, "selected": self.selected, **records}

    def __str__(self) -> str:
        if not self.symbols:
            return f"Nothing to report yet (selected: {', '.join(self.selected) or 'nothing'})."
        rows = [("symbol", "kernel", "kernel calls", "stock calls", "note")]
        for entry in self.symbols:
            error = None if entry.max_error is None else f"largest error {entry.max_error:.1e}"
            graphs = f"{entry.graphs} graphs in {entry.graph_bytes / 2**20:.0f} MiB" if entry.graphs else None
            note = "; ".join(filter(None, (describe_skipped([entry]), graphs, entry.reason, error)))
            rows.append((entry.name, entry.kernel, str(entry.kernel_calls), str(entry.stock_calls), note))
        name, kernel, ours, stock = (max(len(row[column]) for row in rows) for column in range(4))
        lines = [f"{a:<{name}}  {b:<{kernel}}  {c:>{ours}}  {d:>{stock}}  {e}".rstrip() for a, b, c, d, e in rows]
        for layer in [layer for layer in self.layers if layer.unplanned_calls]:
            calls = f"{layer.unplanned_calls} of {layer.planned_calls + layer.unplanned_calls} calls"
            lines.append(f"{layer.name} had no layer plan in {calls}: {layer.reason}")
        for built in self.full_logits:
            times = f"{built.name} built its full logits {built.builds} time(s)"
            lines.append(f"{times} for {built.cause}. To avoid that, {built.advice}.")
        return "\n".join(lines)

    __repr__ = __str__


settings = Settings()
selected: set[str] = set()  # everything that has been switched on, as `selection` tells it
before_reading: list[Callable[[], None]] = []  # add what is known only by looking
before_summary: list[Callable[[], None]] = []  # those of them that never wait for the GPU
on_reset: list[Callable[[], None]] = []
has_news = True  # for the summary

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


def current() -> Report:
    for complete in before_reading:
        complete()
    layers = [layer for layer in layer_entries() if layer.planned_calls or layer.unplanned_calls]
    symbols = [entry for entry in entries() if entry.kernel_calls or entry.reason]
    return Report(symbols, selected, layers=layers, full_logits=logits_built())


def reset() -> None:
    global has_news
    for record in _entries.values():
        record.kernel_calls = record.stock_calls = record.verified_calls = 0
        record.tokens = record.skipped_tokens = record.uncomputed_tokens = 0
        record.reason = record.max_error = record.error = None
    for layer in _layers.values():
        layer.planned_calls, layer.unplanned_calls, layer.reason = 0, 0, None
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


if hasattr(os, "register_at_fork"):  # a data-loader worker must not write its parent's report
    os.register_at_fork(after_in_child=reset)
