"""transformers' KV cache: which entry is a layer's, how a replay fills it, and whether the script then reads it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import Tensor, nn

# These are transformers' classes, which this package does not import. An entry is one layer's part of a cache.
Cache: TypeAlias = Any
Entry: TypeAlias = Any
_WITHHELD = "_liger_autopatch_withheld"


def index_of(layer: nn.Module) -> int | None:
    """The layer's probable place in a cache. Its recording shows whether it uses any other."""
    found = [vars(module).get("layer_idx") for module in layer.modules()]
    return next((index for index in reversed(found) if type(index) is int), None)


def fill(cache: Cache, index: int, keys: Tensor, values: Tensor) -> Sequence[Tensor]:
    """Does what `update` does to a vacant entry. The tensors must be new, since the entry may not copy them."""
    entry = cache.layers[index] if "update" not in vars(cache) and index < len(cache.layers) else None
    is_like_a_copy = keys.is_contiguous() and values.is_contiguous() and keys.dtype == values.dtype
    if entry is None or type(entry).__name__ != "DynamicLayer" or not is_like_a_copy:
        return cache.update(keys, values, index)
    count = entry.lazy_initialization.__code__.co_argcount - 1  # Before version 5, transformers takes only the keys.
    entry.lazy_initialization(*(keys, values)[:count])
    entry.keys, entry.values = keys, values
    return keys, values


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
