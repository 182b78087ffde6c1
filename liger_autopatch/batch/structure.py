"""Finds each query's range of keys from a mask's terms (`terms.py`), in linear time and with at most one GPU sync."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .layout import Band, Documents, FlatRows, KeyRanges
from .padding import Padding
from .terms import (
    Chunks,
    NeedsEvaluation,
    PackedDocuments,
    Reach,
    Repositioned,
    Span,
    Spans,
    Term,
    factors,
    has_blocks,
    tighter,
)

_SCANNED_AT_ONCE = 2**24  # A mask whose terms are unknown is evaluated this many entries at a time.


class Unstructured(Exception):
    """The mask is not known to be one interval of keys for each query. The message says why."""


class MaskRequest(NamedTuple):
    """A mask that is about to be built."""

    term: Term | None  # It is None if the mask's function is not made of known terms.
    evaluate: Callable[[int, int], Tensor]  # stock's mask for a range of queries: (batch, 1, queries, keys), bool
    padding: Tensor | None  # (batch, positions), bool, true for the real keys
    batch: int
    queries: Tensor  # (queries,), int64, their positions
    first_query: int | None  # It is None if only the GPU has the value.
    keys: int
    first_key: int

    def hides(self, padding: Padding) -> bool:
        """Whether the mask is for that batch's own queries and keys, and hides its padding."""
        if self.padding is None or self.first_key or not len(self.queries) == self.keys == padding.length:
            return False
        return self.padding.device == padding.real.device and torch.equal(self.padding, padding.real)


class Structure(NamedTuple):
    ranges: KeyRanges
    has_empty_rows: bool  # It is False only if every query is known to see a key.
    is_same_for_all_rows: bool
    reach: Reach | None = None  # It is set if only these distances and the padding limit a query.
    padding: Padding | None = None  # It is set if layers may skip the padding, all of which this mask hides.
    is_unpadded: bool = False  # It is True in a layer that does skip the padding, and in a decoder after it.
    in_rows: Structure | None = None  # A flat row's mask keeps the batch's own mask here.
    attends_in_rows: bool = False  # If True, attention must put a flat row back into the batch's rows.
    places: Tensor | None = None  # A flat row has each token's index in the flattened batch here, (1, tokens).

    def allowed(self) -> Tensor:
        """The dense mask: (batch or 1, 1, queries, keys), bool."""
        rows = slice(1 if self.is_same_for_all_rows else None)
        first, end = self.ranges.first[rows, None, :, None], self.ranges.end[rows, None, :, None]
        keys = torch.arange(self.ranges.of_slots.keys, dtype=first.dtype, device=first.device)
        allowed = (keys >= first).logical_and_(keys < end)
        if (copies := self.ranges.copies) is None:
            return allowed
        counts = allowed.new_zeros((*allowed.shape[:3], self.ranges.keys), dtype=torch.uint8)
        return counts.index_add_(3, copies.sources.flatten(), allowed.to(torch.uint8)).bool()

    def to(self, device: torch.device) -> Structure:
        ranges, band = self.ranges, self.ranges.band
        if band is not None:
            band = band._replace(documents=Documents(band.documents.starts.to(device), band.documents.longest))
        first, end, copies = ranges.first.to(device), ranges.end.to(device), ranges.copies and ranges.copies.to(device)
        rows = ranges.rows and FlatRows(*(x.to(device) for x in ranges.rows))
        places = None if self.places is None else self.places.to(device)
        return self._replace(ranges=KeyRanges(first, end, ranges.keys, band, copies, rows), places=places)

    def for_needed_tokens(self, padding: Padding | None = None, has_bias: bool = False) -> Structure:
        """The same mask for the flat row. Each query still sees only the keys of its own row."""
        padding = padding or self.padding
        assert padding is not None
        ranges = padding.flat_ranges(self.ranges, self.reach)
        ranges = padding.with_rows(ranges) if has_bias else ranges
        has_empty_rows = padding.has_empty_rows and (padding.attends_in_rows or not padding.widens_empty_rows)
        flat = Structure(ranges, has_empty_rows, True, is_unpadded=True, places=padding.places)
        return flat._replace(in_rows=self._replace(padding=padding), attends_in_rows=padding.attends_in_rows)


def whole_rows(batch: int, length: int, device: torch.device) -> Documents:
    return Documents(torch.arange(0, (batch + 1) * length, length, dtype=torch.int32, device=device), length)


def without_mask(batch: int, queries: int, keys: int, device: torch.device, is_causal: bool) -> KeyRanges:
    """A causal call must have as many keys as queries."""
    first = torch.zeros((batch, queries), dtype=torch.int32, device=device)
    end = first + (torch.arange(1, keys + 1, dtype=torch.int32, device=device) if is_causal else keys)
    band = Band(whole_rows(batch, keys, device), None, 0 if is_causal else None) if queries == keys else None
    ranges = KeyRanges(first, end, keys, band)
    ranges.remake = lambda: without_mask(batch, queries, keys, device, is_causal)
    return ranges


def _true_run(allowed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where each row's first run of true values starts, how many it has in all, and whether no row has a second."""
    first, count = allowed.to(torch.uint8).argmax(-1), allowed.sum(-1)
    runs = (allowed[..., 1:] > allowed[..., :-1]).sum(-1) + allowed[..., 0]
    return first, count, (runs <= 1).all()


class _Learning:
    """Builds a mask as the intersection of a window (`reach`), documents or chunks (`enclosure`), and the `rest`."""

    def __init__(self, request: MaskRequest) -> None:
        self.request = request
        self.spans = Spans(request.queries[None], request.first_key + request.keys)
        self.reach, self.enclosure = Reach(None, None), Span()
        self.rest: Span | None = None

    def add_terms(self, term: Term) -> None:
        parts = factors(term)
        packing = next((part for part in parts if isinstance(part, PackedDocuments)), None)
        for part in parts:
            plain = part.term if isinstance(part, Repositioned) else part
            if isinstance(plain, Reach):
                if isinstance(part, Repositioned):
                    self.spans.require_consecutive(part, packing)
                self.reach = Reach(*(tighter(min, a, b) for a, b in zip(self.reach, plain, strict=True)))
            elif isinstance(plain, (PackedDocuments, Chunks)):
                self.enclosure = self.enclosure.within(self.spans.of(part, packing))
            else:
                self.rest = self.spans.of(part, packing).within(self.rest or Span())

    def scan(self) -> None:
        """Evaluates the mask for a few queries at a time. This takes as long as stock, but much less memory."""
        request, firsts, counts = self.request, [], []
        step = max(1, _SCANNED_AT_ONCE // (request.batch * request.keys))
        for start in range(0, len(request.queries), step):
            first, count, is_one_run = _true_run(request.evaluate(start, min(start + step, len(request.queries)))[:, 0])
            firsts.append(first)
            counts.append(count)
            self.spans.conditions.append(is_one_run)
        first = torch.cat(firsts, 1) + request.first_key
        self.rest = Span(first, first + torch.cat(counts, 1))

    def finish(self, known: Padding | None) -> Structure:
        request, queries, conditions = self.request, self.spans.queries, self.spans.conditions
        span = self.spans.of(self.reach).within(self.enclosure).within(self.rest or Span())
        asked: dict[str, Tensor] = {}
        if known is not None:  # The CPU has already found where each row's real tokens are.
            span = span.within(known.real_span)
        elif request.padding is not None:
            real = request.padding[:, request.first_key : request.first_key + request.keys]
            start, count, is_one_run = _true_run(real)
            start = start[:, None] + request.first_key
            span = span.within(Span(start, start + count[:, None]))
            conditions.append(is_one_run)
            asked["is_padded"] = (count < request.keys).any()
        first, end = self._among_keys(span)
        is_same_for_all_rows = len(first) == len(end) == 1
        end = end.maximum(first)

        is_square = len(request.queries) == request.keys and request.first_query in (None, request.first_key)
        sees_itself = all(limit is None or limit >= 0 for limit in self.reach)
        could_be_band = is_square and sees_itself and self.rest is None
        is_only_reach = could_be_band and request.first_query is not None and self.enclosure.first is None
        could_be_band &= known is None
        if could_be_band and request.first_query is None:
            asked["is_shifted"] = (queries.diff(prepend=queries.new_full((1, 1), request.first_key - 1)) != 1).any()
        counted, documents = None, None
        if could_be_band and self.enclosure.first is not None:
            low, high = self._among_keys(self.enclosure)
            counted = (low == queries - request.first_key).expand(request.batch, -1).flatten().cumsum(0)
            asked.update(documents=counted[-1], longest=(high - low).max())

        has_empty_rows = not (could_be_band or (sees_itself and self._is_among_its_keys()))
        if known is not None and not conditions:
            has_empty_rows = bool((first == end).any())  # This syncs once.
        elif conditions or asked:
            asked["has_empty_rows"] = (first == end).any()
            if first.is_cuda and torch.cuda.is_current_stream_capturing():
                if conditions:
                    raise Unstructured("its mask's structure cannot be checked while a CUDA graph is being captured")
                could_be_band, has_empty_rows = False, "is_shifted" in asked
            else:
                asked["is_right"] = torch.stack(conditions).all() if conditions else first.new_ones(())
                facts = dict(zip(asked, torch.stack(list(asked.values())).tolist(), strict=True))  # This syncs once.
                if not facts["is_right"]:
                    raise Unstructured("its mask has holes: some query's keys are not adjacent")
                has_empty_rows = bool(facts["has_empty_rows"])
                could_be_band &= not (facts.get("is_padded") or facts.get("is_shifted"))
                if could_be_band and counted is not None:
                    numbers = torch.arange(1, facts["documents"] + 2, device=counted.device)
                    documents = Documents(torch.searchsorted(counted, numbers, out_int32=True), facts["longest"])

        band = None
        if could_be_band:
            band = Band(documents or whole_rows(request.batch, request.keys, first.device), *self.reach)
        first, end = (x.expand(request.batch, len(request.queries)).contiguous() for x in (first, end))
        ranges = KeyRanges(first, end, request.keys, band)
        if known is not None:
            known.note_ranges(ranges, has_empty_rows, sees_itself=is_only_reach)
        return Structure(ranges, has_empty_rows, is_same_for_all_rows, self.reach if is_only_reach else None, known)

    def _is_among_its_keys(self) -> bool:
        """Whether only the reach limits a query, and each is one of the keys too, as after a KV cache."""
        request = self.request
        if request.first_query is None or self.rest is not None or self.enclosure.first is not None:
            return False
        return 0 <= request.first_query - request.first_key <= request.keys - len(request.queries)

    def _among_keys(self, span: Span) -> tuple[Tensor, Tensor]:
        first, end = self.spans.bounded(span)
        if offset := self.request.first_key:
            first, end = first - offset, end - offset
        return first.clamp(0, self.request.keys).int(), end.clamp(0, self.request.keys).int()


def learn(request: MaskRequest, padding: Padding | None = None) -> Structure:
    """The mask's structure, which keeps `padding` if it hides that. Raises Unstructured if it has none."""
    if request.padding is not None and request.padding.shape[1] <= request.first_key:
        raise Unstructured("its padding mask ends before its keys begin")
    known = padding if padding is not None and request.hides(padding) else None
    try:
        if request.term is not None:
            learning = _Learning(request)
            learning.add_terms(request.term)
            return learning.finish(known)
    except NeedsEvaluation:
        pass
    except Unstructured:
        # A tokenizer may give the padding the id of a prompt's block, whose real keys are still adjacent.
        if request.padding is None or request.term is None or not has_blocks(request.term):
            raise
    learning = _Learning(request._replace(padding=None))  # `evaluate` applies the padding itself
    learning.scan()
    return learning.finish(known)
