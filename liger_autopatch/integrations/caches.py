"""Detects a read of the KV cache that a training call returns by default, which hardly any script reads."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

Cache: TypeAlias = Any  # This is transformers' class, which this package does not import.
_WITHHELD = "_liger_autopatch_withheld"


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
    """Calls `on_read` when one layer's keys or values are first read."""
    layer: object = cache.layers[index]
    vars(layer)[_WITHHELD] = on_read
    layer.__class__ = _watched_class(type(layer))  # type: ignore[arg-type]
