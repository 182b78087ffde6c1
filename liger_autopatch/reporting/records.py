"""The report and its records: what ran on a kernel, what did not, and why."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeAlias

from liger_autopatch.config import KERNELS
from .remedies import NOT_NEEDED, remedy_for

FORMAT_VERSION = 1
VERIFICATION_FAILED = "verification failed"
NOT_VERIFIED = "a call could not be verified"
Json: TypeAlias = dict[str, Any]
_NUMBER = re.compile(r"\b\d[\d.e+-]*\b")
_harmless = {NOT_VERIFIED}
on_new_reason: list[Callable[[Entry | LayerEntry, str], None]] = []


def harmless(reason: str) -> str:
    """Marks a fallback reason that costs no speed, or only briefly, so that the summary leaves it out."""
    _harmless.add(reason)
    return reason


def with_cause(reason: str, error: BaseException) -> str:
    """Appends the exception as a second line, which the report stores as `error` and not as part of `reason`."""
    return f"{reason}\n{type(error).__name__}: {' '.join(str(error).split())}"


@dataclass(eq=False)
class Tally:
    """One reason, and the number of calls in which it held."""

    reason: str
    calls: int = 0

    @property
    def is_harmless(self) -> bool:
        return self.reason in _harmless

    @property
    def remedy(self) -> str:
        return NOT_NEEDED if self.is_harmless else remedy_for(self.reason)


@functools.lru_cache(maxsize=1024)
def _without_numbers(reason: str) -> str:
    return _NUMBER.sub("", reason.partition("\n")[0])


class Tallies:
    """A record's reasons, in the order in which they came. Those that differ only in their numbers share a tally."""

    def __init__(self) -> None:
        self._tallies: dict[str, Tally] = {}

    def __iter__(self) -> Iterator[Tally]:
        return iter(list(self._tallies.values()))  # Another thread may add one meanwhile.

    def add(self, record: Entry | LayerEntry, reason: str, calls: int) -> None:
        key = _without_numbers(reason)
        if (tally := self._tallies.get(key)) is None:
            tally = self._tallies.setdefault(key, Tally(reason.partition("\n")[0]))
            record.reason = " | ".join(known.reason for known in self)
            for notify in on_new_reason:
                notify(record, reason)
        tally.calls += calls

    def as_json(self) -> list[Json]:
        return [{"reason": tally.reason, "calls": tally.calls, "remedy": tally.remedy} for tally in self]

    def lines(self) -> Iterator[str]:
        for tally in sorted(self, key=lambda tally: -tally.calls):
            start = f"    {tally.calls} x {tally.reason}" if tally.calls else f"    {tally.reason}"
            yield f"{start} (needs no remedy)" if tally.is_harmless else f"{start}\n      remedy: {tally.remedy}"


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
    by_reason: Tallies = field(default_factory=Tallies, repr=False)

    @property
    def reasons(self) -> list[str]:
        return [] if self.reason is None else self.reason.split(" | ")

    @property
    def has_fallen_back(self) -> bool:
        return not _harmless.issuperset(self.reasons)

    def note(self, reason: str, calls: int = 1) -> None:
        """Counts a reason. Pass `calls=0` for a fact about the code, which no call has shown."""
        if "\n" in reason:
            self.error = reason.partition("\n")[2]
        self.by_reason.add(self, reason, calls)

    def forget_reasons(self) -> None:
        self.reason, self.error, self.by_reason = None, None, Tallies()


def kernels_of(entries: Iterable[Entry]) -> list[str]:
    kernels = {entry.kernel for entry in entries}
    return [kernel for kernel in KERNELS if kernel in kernels]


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
    by_reason: Tallies = field(default_factory=Tallies, repr=False)

    def count_unplanned(self, reason: str) -> None:
        self.unplanned_calls += 1
        self.by_reason.add(self, reason, 1)

    def forget_reasons(self) -> None:
        self.reason, self.by_reason = None, Tallies()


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


def _as_json(record: Entry | LayerEntry) -> Json:
    return {x.name: getattr(record, x.name) for x in fields(record)} | {"by_reason": record.by_reason.as_json()}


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
        return {
            "version": FORMAT_VERSION,
            "selected": self.selected,
            "symbols": [_as_json(entry) for entry in self.symbols],
            "layers": [_as_json(layer) for layer in self.layers],
            "full_logits": [asdict(built) for built in self.full_logits],
        }

    def __str__(self) -> str:
        if not self.symbols:
            return f"Nothing to report yet (selected: {', '.join(self.selected) or 'nothing'})."
        rows = [("name", "kernel", "kernel calls", "stock calls", "note")]
        for entry in self.symbols:
            error = None if entry.max_error is None else f"largest error {entry.max_error:.1e}"
            graphs = f"{entry.graphs} graphs in {entry.graph_bytes / 2**20:.0f} MiB" if entry.graphs else None
            saved = describe_skipped([entry]) or describe_shared([entry])
            note = "; ".join(filter(None, (saved, graphs, error)))
            rows.append((entry.name, entry.kernel, str(entry.kernel_calls), str(entry.stock_calls), note))
        name, kernel, ours, stock = (max(len(row[column]) for row in rows) for column in range(4))
        table = [f"{a:<{name}}  {b:<{kernel}}  {c:>{ours}}  {d:>{stock}}  {e}".rstrip() for a, b, c, d, e in rows]
        lines = table[:1]
        for row, entry in zip(table[1:], self.symbols, strict=True):
            lines += [row, *entry.by_reason.lines()]
        for layer in [layer for layer in self.layers if layer.unplanned_calls]:
            calls = f"{layer.unplanned_calls} of {layer.planned_calls + layer.unplanned_calls} calls"
            lines += [f"{layer.name} had no layer plan in {calls}:", *layer.by_reason.lines()]
        for built in self.full_logits:
            times = f"{built.name} built its full logits {built.builds} time(s)"
            lines.append(f"{times} for {built.cause}. To avoid that, {built.advice}.")
        return "\n".join(lines)

    __repr__ = __str__
