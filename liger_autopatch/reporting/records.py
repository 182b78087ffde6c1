"""The report and its records: what ran on a kernel, what did not, and why."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

from liger_autopatch.config import KERNELS

FORMAT_VERSION = 1
VERIFICATION_FAILED = "verification failed"
NOT_VERIFIED = "a call could not be verified"
Json: TypeAlias = dict[str, Any]
_NUMBER = re.compile(r"\b\d[\d.e+-]*\b")
_harmless = {NOT_VERIFIED}
on_new_reason: list[Callable[[Entry | LayerEntry, str], None]] = []


def harmless(reason: str) -> str:
    """Marks a fallback reason that costs no speed, or only briefly, so that the summary line leaves it out."""
    _harmless.add(reason)
    return reason


def with_cause(reason: str, error: BaseException) -> str:
    """Appends the exception as a second line, which the report stores as `error` and not as part of `reason`."""
    return f"{reason}\n{type(error).__name__}: {' '.join(str(error).split())}"


def _add_reason(record: Entry | LayerEntry, reason: str) -> None:
    """Appends the reason's first line, unless an earlier reason differs from it only in its numbers."""
    known, words = record.reason, reason.partition("\n")[0]
    if known is not None and (
        f" | {words} | " in f" | {known} | " or _NUMBER.sub("", words) in _NUMBER.sub("", known).split(" | ")
    ):
        return
    record.reason = words if known is None else f"{known} | {words}"
    for notify in on_new_reason:
        notify(record, reason)


@dataclass(eq=False)
class Entry:
    """One kernel's record for one patched class or function. The field names are the report's JSON keys."""

    module: str
    name: str
    kernel: str
    kernel_calls: int = 0
    stock_calls: int = 0
    reason: str | None = None
    formula: str | None = None
    max_error: float | None = None
    verified_calls: int = 0
    tokens: int = 0  # `unpad` and `shared_prefix` count the positions of all the model's batches, padding included.
    skipped_tokens: int = 0  # This much padding was skipped, at least in backward.
    uncomputed_tokens: int = 0  # This much of it was skipped in forward too.
    graphs: int = 0  # `replay` holds this many CUDA graphs now.
    graph_bytes: int = 0  # They share this memory with all other graphs on their devices.
    error: str | None = None  # the latest exception behind a reason
    shared_tokens: int = 0  # `shared_prefix` took this many tokens' results from another row.

    @property
    def reasons(self) -> list[str]:
        return [] if self.reason is None else self.reason.split(" | ")

    @property
    def has_fallen_back(self) -> bool:
        return not _harmless.issuperset(self.reasons)

    def note(self, reason: str) -> None:
        if reason != self.reason:
            self.error = reason.partition("\n")[2] or self.error
            _add_reason(self, reason)


def share_skipped(entries: Sequence[Entry]) -> float:
    return sum(entry.skipped_tokens for entry in entries) / _tokens_seen(entries, "unpad")


def _tokens_seen(entries: Sequence[Entry], kernel: str) -> int:
    return max(sum(entry.tokens for entry in entries if entry.kernel == kernel), 1)


def describe_shared(entries: Sequence[Entry]) -> str | None:
    shared = sum(entry.shared_tokens for entry in entries)
    return f"{shared / _tokens_seen(entries, 'shared_prefix'):.0%} of tokens shared between rows" if shared else None


def describe_skipped(entries: Sequence[Entry]) -> str | None:
    skipped = sum(entry.skipped_tokens for entry in entries)
    uncomputed = sum(entry.uncomputed_tokens for entry in entries)
    where = "" if uncomputed == skipped else ", some only in backward" if uncomputed else " in backward"
    return f"{share_skipped(entries):.0%} of tokens skipped as padding{where}" if skipped else None


@dataclass(eq=False)
class LayerEntry:
    """How often the layers of one class had a layer plan."""

    module: str
    name: str
    planned_calls: int = 0
    unplanned_calls: int = 0
    reason: str | None = None

    def count_unplanned(self, reason: str) -> None:
        self.unplanned_calls += 1
        if reason != self.reason:
            _add_reason(self, reason)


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
    """A live view of the records, which keep counting. It is true if anything was recognised."""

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
        tables = {name: [asdict(x) for x in getattr(self, name)] for name in ("symbols", "layers", "full_logits")}
        return {"version": FORMAT_VERSION, "selected": self.selected, **tables}

    def __str__(self) -> str:
        if not self.symbols:
            return f"Nothing to report yet (selected: {', '.join(self.selected) or 'nothing'})."
        rows = [("name", "kernel", "kernel calls", "stock calls", "note")]
        for entry in self.symbols:
            error = None if entry.max_error is None else f"largest error {entry.max_error:.1e}"
            graphs = f"{entry.graphs} graphs in {entry.graph_bytes / 2**20:.0f} MiB" if entry.graphs else None
            saved = describe_skipped([entry]) or describe_shared([entry])
            note = "; ".join(filter(None, (saved, graphs, entry.reason, error)))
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
