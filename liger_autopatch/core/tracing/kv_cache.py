"""Records a layer's write to an empty `DynamicCache`, which returns copies of the keys and values that it is given.

An `EncoderDecoderCache` is a pair of those, for self attention and for cross attention.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from .library import has_base, is_transformers
from .proxies import GuardSource
from .recording import Abort, CacheEntry, CacheWrite
from .sandbox import Sandbox
from .sizes import Size, dim_of
from .traces import trace_of

Answer: TypeAlias = Callable[[Tensor, Tensor], tuple[Tensor, ...]]  # It returns attention's keys and values.
_GROWING_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_NOT_EMPTY = "its KV cache holds earlier tokens, or is of a special kind"
_PARTS, _FLAGS = ("self_attention_cache", "cross_attention_cache"), "is_updated"


class Collector:
    """Takes the place of a cache's `update`. It keeps the keys and values, or else leaves them to `answer`."""

    def __init__(self, answer: Answer | None = None) -> None:
        self.answer, self.stored = answer, list[Tensor]()

    def __call__(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, ...]:
        if self.answer is not None:
            return self.answer(keys, values)
        self.stored += (keys.contiguous(), values.contiguous())
        return tuple(self.stored[-2:])


def _no_tokens(layer_idx: int = 0) -> int:
    return 0


def blank(cache: object, answer: Answer | None = None) -> Any:
    """A cache of the same class that passes the same guards, and whose `update` is a Collector."""
    empty, collector = object.__new__(type(cache)), Collector(answer)
    vars(empty)["update"] = collector
    if is_pair(cache):
        vars(empty)[_FLAGS] = {}
        for name in _PARTS:
            vars(empty)[name] = part = object.__new__(type(vars(cache)[name]))
            vars(part).update(update=collector, get_seq_length=_no_tokens, layers=[None] * len(vars(cache)[name]))
    return empty


def is_cache(value: object) -> bool:
    return has_base(value, "Cache") or type(value).__name__.endswith("Cache")


def refusal(cache: object) -> Abort:
    return Abort(f"it is given a {type(cache).__name__} that it does more with than fill (pass use_cache=False)")


def is_dynamic(cache: object) -> bool:
    return type(cache) is getattr(sys.modules.get("transformers.cache_utils"), "DynamicCache", None)


def is_pair(cache: object) -> bool:
    return type(cache) is getattr(sys.modules.get("transformers.cache_utils"), "EncoderDecoderCache", None)


def part_of(cache: object, entry: CacheEntry) -> Any:
    return cache if entry.part is None else vars(cache)[entry.part]


def _is_vacant(cache: Any, index: int) -> bool:
    state = vars(cache)
    if "update" in state:
        return isinstance(state["update"], Collector)
    layer = state["layers"][index] if index < len(state["layers"]) else state["layer_class_to_replicate"]()
    is_stock = type(layer).__name__ in _GROWING_LAYERS and is_transformers(layer.update.__func__)
    return is_stock and is_transformers(type(cache).update) and layer.keys is None and not state["offloading"]


def _has_stock_length(cache: object, index: int) -> bool:
    is_stock = is_transformers(getattr(type(cache), "get_seq_length", None))
    return is_stock and vars(cache).get("get_seq_length", _no_tokens) is _no_tokens


class _UnknownLength:
    """Any use of this stand-in ends the recording."""

    def _refuse(self, *_: object) -> NoReturn:
        raise Abort(_NOT_EMPTY)

    __bool__ = __eq__ = __ne__ = __hash__ = _refuse  # type: ignore[assignment]


def _entry_at(sandbox: Sandbox, source: GuardSource, given: object, test: Callable[[object, int], bool]) -> CacheEntry:
    """Guards that the entry at this index passes the test."""
    place = given.path if type(given) is Size else given if type(given) is int else None
    if place is None or sandbox.cache_key is None:
        raise refusal(source.value)
    index, guards = dim_of(given), sandbox.guards  # type: ignore[arg-type]
    try:
        passes = test(source.value, index.size)
    except (LookupError, AttributeError, TypeError):
        raise refusal(source.value) from None
    if not guards.require(f"{guards.constant(test)}({source.variable}, {index.formula})", passes):
        raise Abort(_NOT_EMPTY)
    part = source.label.rpartition(".")[2]
    return CacheEntry(part if part in _PARTS else None, place)


def _writes(sandbox: Sandbox) -> CacheWrite:
    recorder = sandbox.recorder
    recorder.has_steps &= bool(recorder.owner)
    recorder.store = recorder.store or CacheWrite([], [], [])
    return recorder.store


def _is_written(sandbox: Sandbox, entry: CacheEntry) -> bool:
    store = sandbox.recorder.store
    return store is not None and any(x.part == entry.part for x in (*store.entries, *store.flags))


def update(sandbox: Sandbox, source: GuardSource, *args: Any, **kwargs: object) -> tuple[object, ...]:
    entry = _entry_at(sandbox, source, args[2] if len(args) > 2 else None, _is_vacant)
    if _is_written(sandbox, entry):
        raise refusal(source.value)
    store, recorder = _writes(sandbox), sandbox.recorder
    with _torch.disable_torch_function():
        copies: list[Any] = [
            recorder.add("clone", Tensor.clone, x.clone(memory_format=torch.contiguous_format), (x,), {})
            for x in args[:2]
        ]
    for copy in copies:
        trace_of(copy).alias_of = "its KV cache"
    store.entries.append(entry)
    store.values.extend(trace_of(x).node for x in copies)
    return tuple(copies)


def _length(sandbox: Sandbox, source: GuardSource, layer_idx: object = None) -> object:
    """Records `get_seq_length` on one of a pair. T5 reads it in cross attention too, and then has no use for it."""
    entry, index, guards = _entry_at(sandbox, source, layer_idx, _has_stock_length), dim_of(layer_idx), sandbox.guards  # type: ignore[arg-type]
    if entry.part is None:
        raise refusal(source.value)
    is_vacant = _is_vacant(source.value, index.size)
    guards.require(f"{guards.constant(_is_vacant)}({source.variable}, {index.formula})", is_vacant)
    return 0 if is_vacant and not _is_written(sandbox, entry) else _UnknownLength()


def truth(sandbox: Sandbox, source: GuardSource) -> bool:
    """Records `if cache:` on one of a pair, which asks whether it has any entries. The layer's write could add one."""
    part = source.label.rpartition(".")[2]
    if part not in _PARTS or _is_written(sandbox, CacheEntry(part, 0)):
        raise refusal(source.value)
    return sandbox.guards.require(source.variable, bool(source.value))


def _is_unset(cache: object, index: int) -> bool:
    return type(flags := vars(cache)[_FLAGS]) is dict and not flags.get(index)


class _Flags:
    """Stands for the dict in which a decoder's layers note that they have stored the encoder's keys and values."""

    def __init__(self, sandbox: Sandbox, source: GuardSource) -> None:
        self._sandbox, self._source = sandbox, source

    def _entry(self, index: object) -> CacheEntry:
        entry = _entry_at(self._sandbox, self._source, index, _is_unset)._replace(part=_FLAGS)
        if _is_written(self._sandbox, entry):
            raise refusal(self._source.value)
        return entry

    def get(self, index: object) -> bool:
        self._entry(index)
        return False

    def __setitem__(self, index: object, value: object) -> None:
        if value is not True:
            raise refusal(self._source.value)
        entry = self._entry(index)
        _writes(self._sandbox).flags.append(entry)


def attribute(sandbox: Sandbox, source: GuardSource, name: str) -> object:
    """The sandbox's own version of a cache's attribute, or None if the usual lookup serves."""
    if is_dynamic(source.value) and name in ("update", "get_seq_length"):
        return functools.partial(update if name == "update" else _length, sandbox, source)
    if is_pair(source.value) and name in (*_PARTS, _FLAGS, "get_seq_length"):
        return _Flags(sandbox, source) if name == _FLAGS else None
    raise refusal(source.value)
