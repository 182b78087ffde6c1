"""transformers' KV cache: which entry is a layer's, and whether the script reads what a training call has put there."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from torch import nn

# These are transformers' classes, which this package does not import. An entry is one layer's part of a cache.
Cache: TypeAlias = Any
Entry: TypeAlias = Any
_WITHHELD = "_liger_autopatch_withheld"


def index_of(layer: nn.Module) -> int | None:
    """The layer's probable place in a cache. Its recording shows whether it uses any other."""
    found = [vars(module).get("layer_idx") for module in layer.modules()]
    return next((index for index in reversed(found) if type(index) is int), None)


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
