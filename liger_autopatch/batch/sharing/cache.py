"""Lets a layer on a flat row fill the script's KV cache with every row's own keys and values."""

from __future__ import annotations

from torch import Tensor

from liger_autopatch.core.tracing import kv_cache
from liger_autopatch.integrations.caches import Cache
from .batch import SharedBatch


class _Writer:
    def __init__(self, cache: Cache, batch: SharedBatch) -> None:
        self.cache, self.batch, self.index = cache, batch, 0

    def __call__(self, keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        self.cache.update(self.batch.fill(keys, 2), self.batch.fill(values, 2), self.index)
        return keys.contiguous(), values.contiguous()


class FlatCache:
    """Layers get its `stand_in`, whose `update` writes to the `stock` cache and returns the flat keys and values."""

    def __init__(self, stock: Cache, batch: SharedBatch) -> None:
        self.stock, self._writer = stock, _Writer(stock, batch)
        self.stand_in = kv_cache.blank(stock, self._writer)
        vars(self.stand_in)["layers"] = stock.layers  # Replay watches these for a read.

    def write_next_to(self, index: int) -> None:
        self._writer.index = index
