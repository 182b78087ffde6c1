"""The KV cache that a training call returns by default, and that hardly any script reads."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor

Cache: TypeAlias = Any  # transformers' own, which this package does not import
_NO_WINDOW = 2**40
_WITHHELD = "_liger_autopatch_withheld"


def new(config: object) -> Cache:
    """As a body makes it."""
    return sys.modules["transformers.cache_utils"].DynamicCache(config=config)


def is_cache(value: object) -> bool:
    return any(base.__name__ == "Cache" for base in type(value).__mro__)


def lift_windows(cache: Cache) -> list[int | None]:
    """Keep each layer from dropping the keys that have left its window. Returns the windows."""
    windows = [vars(layer).get("sliding_window") for layer in cache.layers]
    for layer, window in zip(cache.layers, windows, strict=True):
        if window is not None:
            layer.sliding_window = _NO_WINDOW
    return windows


def refill(cache: Cache, windows: list[int | None], change: Callable[[Tensor], Tensor]) -> None:
    """Store changed keys and values, which are (rows, heads, length, size), as if they were each layer's first."""
    for layer, window in itertools.zip_longest(cache.layers, windows):
        if window is not None:
            layer.sliding_window, layer.cumulative_length = window, 0
        if getattr(layer, "keys", None) is not None and layer.keys.numel():
            keys, values = change(layer.keys), change(layer.values)
            layer.keys, layer.values = keys[:, :, :0], values[:, :, :0]
            layer.update(keys, values)


def _release(cache: Cache) -> None:
    cls, state, on_use = cache.__dict__.pop(_WITHHELD)
    cache.__class__ = cls
    cache.__dict__.update(state | cache.__dict__)
    on_use(cache)


@functools.cache
def _withheld_class(cls: type) -> type:
    def attribute(cache: Cache, name: str) -> object:
        if name not in cache.__dict__[_WITHHELD][1]:  # accelerate asks whatever a model returns for a `dtype`
            raise AttributeError(name)
        _release(cache)
        return getattr(cache, name)

    def reduce(cache: Cache, protocol: int) -> object:
        _release(cache)
        return cache.__reduce_ex__(protocol)

    return type(cls.__name__, (cls,), {"__getattr__": attribute, "__reduce_ex__": reduce})


@functools.cache
def _watched_class(cls: type) -> type:
    def attribute(layer: object, name: str) -> object:
        if name not in ("keys", "values", "__dict__", "__reduce_ex__"):
            return object.__getattribute__(layer, name)
        layer.__class__ = cls
        vars(layer).pop(_WITHHELD)()
        return getattr(layer, name)

    return type(cls.__name__, (cls,), {"__getattribute__": attribute})


def on_first_read(cache: Cache, index: int, on_read: Callable[[], None]) -> None:
    """Call `on_read` when one layer's keys or values are first read."""
    layer: object = cache.layers[index]
    vars(layer)[_WITHHELD] = on_read
    layer.__class__ = _watched_class(type(layer))  # type: ignore[arg-type]


def on_first_use(cache: Cache, on_use: Callable[[Cache], None]) -> None:
    """Call `on_use` before anything in the cache is read. From then on it is an ordinary cache again."""
    cls, state = type(cache), dict(cache.__dict__)
    cache.__dict__.clear()
    cache.__dict__[_WITHHELD] = cls, state, on_use
    cache.__class__ = _withheld_class(cls)  # type: ignore[arg-type]
