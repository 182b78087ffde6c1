"""Each query's range of keys under flash attention, from a padding mask or from the starts of packed documents."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from liger_autopatch.core import _torch
from liger_autopatch.core.runtime import PLAIN_TYPES, Declined
from .layout import Band, Documents, KeyRanges
from .padding import Padding, has_holes
from .structure import Structure, whole_rows
from .terms import Reach

CAUSAL, EVERYTHING = Reach(None, 0), Reach(None, None)
_IRREGULAR = "its cu_seq_lens or position_ids do not cut each row into whole documents"
_narrowed: weakref.WeakKeyDictionary[KeyRanges, dict[int, KeyRanges]] = weakref.WeakKeyDictionary()


def _within_reach(first: Tensor, end: Tensor, reach: Reach, queries: int, keys: int) -> tuple[Tensor, Tensor, Tensor]:
    """The narrowed bounds, and the queries' places among the keys. The last query lines up with the last key."""
    places = torch.arange(keys - queries, keys, dtype=torch.int32, device=first.device)
    first = first if reach.before is None else first.maximum(places - reach.before)
    end = end if reach.after is None else end.minimum(places + (reach.after + 1))
    return first, end.maximum(first), places


def under_padding(real: Tensor, queries: int, reach: Reach, padding: Padding | None = None) -> Structure:
    """`real` is (rows, keys), and `padding` the batch that it may describe. This waits for the GPU once.

    A padded query sees no key, except in cross attention, where the mask says nothing about the queries.
    """
    rows, keys = real.shape
    on_cpu = real.cpu()
    if padding is not None and queries == keys and real.device == padding.real.device:
        padding = padding if torch.equal(on_cpu, padding.real_on_cpu) else None
    else:
        padding = None
    if padding is not None:
        start, stop = padding.real_span
    elif has_holes(on_cpu):
        raise Declined("its mask has holes: some query's keys are not adjacent")
    else:
        start = real.to(torch.uint8).argmax(1, keepdim=True)
        stop = start + real.sum(1, keepdim=True)
    assert start is not None and stop is not None
    first, end, places = _within_reach(start, stop, reach, queries, keys)
    if queries == keys or reach.after == 0:
        end = torch.where((places >= start) & (places < stop), end, first)
    ranges = KeyRanges(first.expand(rows, queries), end.expand(rows, queries), keys)
    if padding is not None:
        padding.note_ranges(ranges, has_empty_rows=True, sees_itself=True)
    return Structure(ranges, True, False, reach, padding)


def unmasked(rows: int, queries: int, keys: int, reach: Reach, device: torch.device) -> KeyRanges:
    first = torch.zeros((rows, queries), dtype=torch.int32, device=device)
    first, end, _ = _within_reach(first, first + keys, reach, queries, keys)
    ranges = KeyRanges(first, end, keys, Band(whole_rows(rows, keys, device), *reach) if queries == keys else None)
    ranges.remake = functools.partial(unmasked, rows, queries, keys, reach, device)
    return ranges


def with_window(causal: KeyRanges, before: int, is_in_graph: bool) -> KeyRanges:
    """Narrows causal ranges, each of which ends with its own query. Outside a graph the layers share the result."""
    known = {} if is_in_graph else _narrowed.setdefault(causal, {})
    if before not in known:
        first, band = (
            causal.first.maximum(causal.end - (before + 1)),
            causal.band and causal.band._replace(before=before),
        )
        known[before] = KeyRanges(first, causal.end, causal.keys, band, causal.copies)
        known[before].remake = functools.partial(with_window, causal, before, True) if is_in_graph else None
    return known[before]


class Packing:
    """Where each token's document begins and ends in its row. Both tensors are int32, (rows, length)."""

    def __init__(self, first: Tensor, end: Tensor, documents: Documents | None = None) -> None:
        """A CUDA graph's own tensors come without `documents`."""
        self.first, self.end, self.documents = first, end, documents
        self._ranges: dict[Reach, KeyRanges] = {}

    @classmethod
    def of(cls, starts: NDArray, rows: int, length: int, device: torch.device) -> Packing:
        """`starts` count the tokens of all rows, and end with their number."""
        sizes = np.diff(starts)
        is_in_rows = np.isin(np.arange(rows + 1) * length, starts).all()
        if not is_in_rows or (starts[0], starts[-1]) != (0, rows * length) or (sizes < 0).any():
            raise Declined(_IRREGULAR)
        first = starts[:-1].repeat(sizes) % length
        parts = first, first + sizes.repeat(sizes), np.unique(starts)
        uploaded = torch.from_numpy(np.concatenate(parts, dtype=np.int32)).to(device, non_blocking=True)
        # Each is copied, because the kernels are compiled again for an address that is not aligned.
        begins, ends, distinct = (x.clone() for x in uploaded.split([*map(len, parts)]))
        return cls(begins.view(rows, length), ends.view(rows, length), Documents(distinct, int(sizes.max())))

    def ranges(self, reach: Reach) -> KeyRanges:
        if reach in self._ranges:
            return self._ranges[reach]
        length = self.first.shape[1]
        first, end, _ = _within_reach(self.first, self.end, reach, length, length)
        ranges = KeyRanges(first, end, length, self.documents and Band(self.documents, *reach))
        if self.documents is None:
            ranges.remake = functools.partial(self.ranges, reach)
        else:
            self._ranges[reach] = ranges
        return ranges


class PackingArguments(NamedTuple):
    """What a call with no mask says about its documents. `starts` and `key_starts` are None unless flash uses them."""

    positions: Tensor | None = None
    starts: Tensor | None = None
    key_starts: Tensor | None = None

    def source(self, rows: int) -> Tensor | None:
        """The tensor that decides the documents. Flash looks at the positions only if there is one row."""
        return self.starts if self.starts is not None else self.positions if rows == 1 else None


class _Found(threading.local):
    def __init__(self) -> None:
        self.by_source = WeakTensorKeyDictionary()  # Each value is the state of the arguments, and their Packing.


_found = _Found()
_in_graphs = WeakTensorKeyDictionary()  # A checkpoint's recomputation may read this in another thread.


def forget() -> None:
    """Call this once in each model call, since an edit through `.data` leaves no trace in a tensor's version."""
    _found.by_source.clear()


def _state(given: PackingArguments, rows: int, length: int) -> Hashable:
    return rows, length, *[x is None or (id(x), x.is_inference() or _torch.version_of(x)) for x in given]


def _read(given: PackingArguments, rows: int, length: int, device: torch.device) -> Packing | None:
    positions, starts, key_starts = given
    if starts is not None:
        values = starts.cpu().numpy()
        is_same = key_starts is starts or (key_starts is not None and np.array_equal(key_starts.cpu().numpy(), values))
        if starts.dtype != torch.int32 or starts.ndim != 1 or not is_same:
            raise Declined(_IRREGULAR)
        return Packing.of(values, rows, length, device)
    if positions is None or positions.shape != (1, length) or positions.is_floating_point():
        raise Declined(_IRREGULAR)
    values = positions.cpu().numpy()[0]
    if (np.diff(values) == 1).all():
        return None
    return Packing.of(np.append(np.flatnonzero(values == values.min()), length), rows, length, device)


def packing_of(given: PackingArguments, rows: int, length: int, device: torch.device) -> Packing | None:
    """None if each row is one document. Only the first layer waits for the GPU, where stock may wait in each."""
    if (source := given.source(rows)) is None:
        return None
    if type(source) not in PLAIN_TYPES:
        raise Declined(_IRREGULAR)
    state, known = _state(given, rows, length), _found.by_source.get(source)
    if known is None or known[0] != state:
        if source.is_cuda and torch.cuda.is_current_stream_capturing():
            raise Declined("its documents cannot be read while a CUDA graph is being captured")
        known = _found.by_source[source] = state, _read(given, rows, length, device)
    return known[1]


def stand_in(like: Tensor, packing: Packing | None) -> Tensor:
    """An alias that a replayed layer passes to its attention, which then finds the graph's own documents by it."""
    alias = like.view_as(like)
    _in_graphs[alias] = packing
    return alias


def packing_in_graph(given: PackingArguments, rows: int) -> Packing | None:
    if (source := given.source(rows)) is None:
        return None
    if source not in _in_graphs:
        raise Declined("it finds its documents inside the layer, which waits for the GPU")
    return _in_graphs[source]
