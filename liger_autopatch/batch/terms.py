"""The terms that masks are made of, and the interval of keys that each leaves to a query."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

Limit = TypeVar("Limit")


class Reach(NamedTuple):
    """The keys within these distances of the query. None is no limit."""

    before: int | None
    after: int | None


class Chunks(NamedTuple):
    """The keys in the query's chunk."""

    size: int
    origin: Tensor  # (batch,), where the first chunk starts


class PackedDocuments(NamedTuple):
    """The keys with the query's id."""

    ids: Tensor  # (batch, positions)
    is_by_positions: bool = False  # If True, an id counts the places so far where positions do not rise by one.


class Blocks(NamedTuple):
    """The keys with the query's id, and none if that is negative."""

    ids: Tensor  # (batch, positions)


class Repositioned(NamedTuple):
    """A term that is given these positions in the place of the indices."""

    term: Term
    positions: Tensor  # (batch, positions)


class Both(NamedTuple):
    terms: tuple[Term, ...]


class Either(NamedTuple):
    terms: tuple[Term, ...]


Term: TypeAlias = Reach | Chunks | PackedDocuments | Blocks | Repositioned | Both | Either


class Span(NamedTuple):
    """The keys `first <= key < end` of each query. Both broadcast to (batch, queries). None is no limit."""

    first: Tensor | None = None
    end: Tensor | None = None

    def within(self, other: Span) -> Span:
        return Span(tighter(torch.maximum, self.first, other.first), tighter(torch.minimum, self.end, other.end))


class NeedsEvaluation(Exception):
    """The terms are combined in such a way that the mask has to be evaluated."""


def tighter(choose: Callable[[Limit, Limit], Limit], a: Limit | None, b: Limit | None) -> Limit | None:
    return b if a is None else a if b is None else choose(a, b)


def factors(term: Term) -> list[Term]:
    """Terms that all have to hold, with none of them a conjunction itself."""
    if isinstance(term, Both):
        return [factor for part in term.terms for factor in factors(part)]
    if isinstance(term, Repositioned):
        return [Repositioned(factor, term.positions) for factor in factors(term.term)]
    return [term]


def has_blocks(term: Term) -> bool:
    return any(map(has_blocks, term.terms)) if isinstance(term, (Both, Either)) else isinstance(term, Blocks)


class Spans:
    """Finds the spans of terms without a GPU sync. They are right if every one of `conditions` is true."""

    def __init__(self, queries: Tensor, end_of_keys: int) -> None:
        self.queries, self.end_of_keys = queries, end_of_keys  # (1, queries), their indices among the keys
        self.conditions: list[Tensor] = []

    def of(self, term: Term, packing: PackedDocuments | None = None) -> Span:
        """`packing` confines the query already, so the span need only be right inside its document."""
        if isinstance(term, Reach):
            before, after = term
            return Span(
                None if before is None else self.queries - before, None if after is None else self.queries + (after + 1)
            )
        if isinstance(term, Chunks):
            return self.chunk(term, self.queries)
        if isinstance(term, (PackedDocuments, Blocks)):
            return self._run(term)
        if isinstance(term, Either):
            return self._union([self.of(part, packing) for part in term.terms])
        if isinstance(term, Repositioned) and not isinstance(term.term, Both):
            return self._repositioned(term, packing)
        parts, span = factors(term), Span()
        packing = next((part for part in parts if isinstance(part, PackedDocuments)), packing)
        for part in parts:
            span = span.within(self.of(part, packing))
        return span

    def chunk(self, term: Chunks, positions: Tensor) -> Span:
        first = self.queries - (positions - term.origin[:, None]) % term.size
        return Span(first, first + term.size)

    def _at_queries(self, table: Tensor) -> Tensor:
        return table.index_select(1, self.queries[0])

    def require_consecutive(self, term: Repositioned, packing: PackedDocuments | None) -> None:
        """Inside a document whose positions rise by one, a distance in positions is the same in indices."""
        if packing is None or packing.ids.shape != term.positions.shape:
            raise NeedsEvaluation
        if not packing.is_by_positions:
            self.conditions.append(((term.positions.diff() == 1) | (packing.ids.diff() != 0)).all())

    def _repositioned(self, term: Repositioned, packing: PackedDocuments | None) -> Span:
        self.require_consecutive(term, packing)
        if isinstance(term.term, Chunks):
            return self.chunk(term.term, self._at_queries(term.positions))
        if not isinstance(term.term, Reach):
            raise NeedsEvaluation
        return self.of(term.term)

    def _run(self, term: PackedDocuments | Blocks) -> Span:
        """The run of equal ids around the query. If the runs' ids rise, it holds all the keys with that id."""
        ids = runs = term.ids.contiguous()
        if ids.shape[1] < self.end_of_keys:
            raise NeedsEvaluation
        if isinstance(term, Blocks):
            is_start = ids.diff(prepend=ids[:, :1]) != 0
            is_new = (ids[:, 1:] > ids.cummax(1).values[:, :-1]) | (ids[:, 1:] < 0)
            self.conditions.append((is_new | ~is_start[:, 1:]).all())
            runs = is_start.cumsum(1)
        elif not term.is_by_positions:
            self.conditions.append((ids.diff() >= 0).all())
        own = self._at_queries(runs)
        first, end = torch.searchsorted(runs, own), torch.searchsorted(runs, own, right=True)
        return Span(first, torch.where(self._at_queries(ids) < 0, first, end) if isinstance(term, Blocks) else end)

    def _union(self, spans: list[Span]) -> Span:
        if not spans:
            raise NeedsEvaluation
        (first, end), *others = [self.bounded(span) for span in spans]
        for other_first, other_end in others:
            is_empty, adds_nothing = first >= end, other_first >= other_end
            self.conditions.append((is_empty | adds_nothing | ((other_first <= end) & (first <= other_end))).all())
            first = torch.where(adds_nothing, first, torch.where(is_empty, other_first, first.minimum(other_first)))
            end = torch.where(adds_nothing, end, torch.where(is_empty, other_end, end.maximum(other_end)))
        return Span(first, end)

    def bounded(self, span: Span) -> tuple[Tensor, Tensor]:
        first = torch.zeros_like(self.queries) if span.first is None else span.first
        return first, torch.full_like(self.queries, self.end_of_keys) if span.end is None else span.end
