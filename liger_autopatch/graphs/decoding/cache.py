"""Keeps transformers' dynamic cache as stock would, while graphs append to it.

An entry's keys and values become views of a slab: a longer buffer, with room for the next tokens. Only those views keep
a slab alive, and a graph writes no position that has become visible. If the script crops, reorders or replaces an
entry's tensors, they are copied to a new slab. Unlike stock's tensors, the views are not contiguous, and those of
successive tokens share their memory.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.tracing import kv_cache
from liger_autopatch.core.tracing.library import is_transformers
from liger_autopatch.integrations.caches import Cache, Entry
from liger_autopatch.reporting import harmless
from . import forms
from .forms import TensorForm

LEAST_ROOM, ROOM_SHARE = 128, 8  # A new slab has room for this many tokens, or for an eighth of those that it holds.
EMPTY = harmless("its cache is empty")
_WITH_KEYS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_WITH_STATE = (
    "LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer",
    "DummyLayer",
)  # fmt: skip
_GROWING = frozenset({"keys", "values", "cumulative_length", "_sliding_window_tensor"})


class KeysForm(NamedTuple):
    rows_and_heads: tuple[int, ...]
    key_size: int
    value_size: int
    key_dtype: torch.dtype
    value_dtype: torch.dtype


class EntryForm(NamedTuple):
    """All that a graph may depend on in one layer's part of the cache."""

    kind: type
    keys: KeysForm | None
    attributes: Hashable  # the form of the recurrent state and its flags, or None for an entry that has only keys


def require_dynamic(cache: Cache) -> None:
    if not kv_cache.is_dynamic(cache):
        raise Declined(f"its cache is a {type(cache).__name__}, and only a DynamicCache is served")
    if cache.offloading:
        raise Declined("its cache is offloaded")


def has_stock_code(cache: Cache, index: int | None) -> bool:
    """Whether `update` is still transformers' own. Some libraries that compress a cache replace it."""
    owners = [cache] if index is None else [cache, cache.layers[index]]
    methods = [getattr(owner, "update", None) for owner in owners]
    return all([method is None or is_transformers(getattr(method, "__func__", method)) for method in methods])


def describe(entry: Entry, device: torch.device) -> tuple[EntryForm, list[Tensor]]:
    """The entry's form, and the tensors of its recurrent state."""
    kind, own, states = type(entry), vars(entry), list[Tensor]()
    if kind.__name__ not in _WITH_KEYS + _WITH_STATE or not is_transformers(kind):
        raise Declined(f"its part of the cache is a {kind.__name__}")
    if own.get("record_past") or own.get("sliding_window") == 1:
        raise Declined("its cache keeps earlier states for assisted generation, or has a window of one token")

    def describe_other(value: object) -> Hashable:
        if type(value) is not Tensor or value.device != device:
            return ...
        states.append(value)
        return TensorForm(len(states) - 1, tuple(value.shape), value.dtype)

    keys, values, attributes = own.get("keys"), own.get("values"), None
    if kind.__name__ in _WITH_STATE:
        attributes = forms.describe({name: x for name, x in own.items() if name not in _GROWING}, describe_other)
    if keys is None and attributes is not None:
        return EntryForm(kind, None, attributes), states
    if keys is None or not keys.numel():
        raise Declined(EMPTY)
    is_plain = all([type(x) is Tensor and x.ndim == 4 and x.device == device for x in (keys, values)])
    if not is_plain or values is None or keys.shape[:3] != values.shape[:3]:
        raise Declined("its cached keys and values are not plain tensors of one length beside the hidden states")
    found = KeysForm(tuple(keys.shape[:2]), keys.shape[3], values.shape[3], keys.dtype, values.dtype)
    return EntryForm(kind, found, attributes), states


def stand_in(form: EntryForm, states: Sequence[Tensor]) -> Entry:
    """An entry with this recurrent state, and without keys."""
    entry: object = object.__new__(form.kind)
    vars(entry).update(cast(dict, forms.build(form.attributes, states) or {}))
    return entry


def with_copy_of_entry(cache: Cache, index: int, form: EntryForm, tensors: Sequence[Tensor]) -> Cache:
    """A cache that stock code may update. `tensors` are the entry's recurrent state, and then any keys and values."""
    other, entry = copy.copy(cache), copy.copy(cache.layers[index])
    other.layers = [*cache.layers[:index], entry, *cache.layers[index + 1 :]]
    vars(entry).update(vars(stand_in(form, tensors)))
    if form.keys is not None:
        entry.keys, entry.values = tensors[-2:]
    return other


class Slab:
    """Says where an entry's keys and values lie. It keeps neither alive."""

    __slots__ = ("capacity", "form", "key_address", "keys", "length", "room", "value_address", "values")

    def __init__(self, entry: Entry, form: EntryForm) -> None:
        self.form, self.length = form, entry.keys.shape[2]
        self.room = max(LEAST_ROOM, self.length // ROOM_SHARE)
        self.capacity = self.length + self.room
        self._show(entry, *[self._with_room(x) for x in (entry.keys, entry.values)])

    def _with_room(self, x: Tensor) -> Tensor:
        """A copy of `x` in a longer buffer. The rest is zeroed, since `torch.save` writes a view's whole buffer."""
        with torch.inference_mode(False):  # Later tokens may come outside inference mode.
            buffer = x.new_zeros((*x.shape[:2], self.capacity, x.shape[3]))
        return buffer.narrow(2, 0, self.length).copy_(x)

    def _show(self, entry: Entry, keys: Tensor, values: Tensor) -> None:
        entry.keys, entry.values = keys, values
        self.keys, self.values = weakref.ref(keys), weakref.ref(values)
        self.key_address, self.value_address = keys.data_ptr(), values.data_ptr()

    def is_current(self, entry: Entry) -> bool:
        keys, values = self.keys(), self.values()
        if keys is None or values is None or keys is not entry.keys or values is not entry.values:
            return False
        # The script may have set their `.data`.
        is_in_place = keys.data_ptr() == self.key_address and values.data_ptr() == self.value_address
        return is_in_place and keys.shape[2] == self.length

    def newest(self, entry: Entry) -> list[Tensor]:
        """The key and the value that a graph has just written."""
        return [_moved(x, self.length, 1) for x in (entry.keys, entry.values)]

    def advance(self, entry: Entry) -> None:
        """Makes the newest key and value visible, as the entry's `update` would."""
        length = self.length + 1
        if getattr(entry, "is_sliding", False):
            entry.cumulative_length += 1
            length = min(length, entry.sliding_window - 1)
        start, self.length, self.room = self.length + 1 - length, length, self.room - 1
        self._show(entry, _moved(entry.keys, start, length), _moved(entry.values, start, length))


def _moved(x: Tensor, start: int, length: int) -> Tensor:
    """Like `narrow` along the tokens, but it may reach past the view's end."""
    rows, heads, _, size = x.shape
    return x.as_strided((rows, heads, length, size), x.stride(), x.storage_offset() + start * size)


_slabs: weakref.WeakKeyDictionary[Entry, Slab] = weakref.WeakKeyDictionary()


def slab_with_room(entry: Entry, form: EntryForm, device: torch.device) -> Slab | None:
    """The entry's slab, which is made anew if it is full or stale. Returns None if the entry has another form."""
    slab = _slabs.get(entry)
    has_form = slab is not None and (slab.form is form or slab.form == form)
    if slab and has_form and slab.room and slab.is_current(entry) and not getattr(entry, "record_past", False):
        return slab
    if describe(entry, device)[0] != form:
        return None
    _slabs[entry] = slab = Slab(entry, form)
    return slab
