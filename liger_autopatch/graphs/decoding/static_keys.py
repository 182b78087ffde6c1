"""Static buffers for a layer that computes attention's keys and values from all the cached ones, at every token.

That work has the buffers' length built into it, so such a layer has a graph for each length bucket. Its entry in the
cache is copied in for each replay, and is then updated by stock code.
"""

from __future__ import annotations

from torch import Tensor

from liger_autopatch.integrations.caches import Entry
from liger_autopatch.ops.attention.decoding import TableRow
from ..policy import bucket
from ..pool import Pool
from .cache import KeysForm

SMALLEST_STEP, BUCKETS_PER_DOUBLING = 128, 4
_LENGTH = TableRow._fields.index("length")


def capacity_for(entry: Entry) -> int:
    return bucket(entry.keys.shape[2] + 1, SMALLEST_STEP, BUCKETS_PER_DOUBLING)


class StaticKeys:
    def __init__(self, pool: Pool, form: KeysForm, capacity: int) -> None:
        self.capacity, shape = capacity, (*form.rows_and_heads, capacity)
        self._buffers = (
            pool.buffer("keys", (*shape, form.key_size), form.key_dtype).tensor,
            pool.buffer("values", (*shape, form.value_size), form.value_dtype).tensor,
        )

    def load(self, entry: Entry) -> None:
        for buffer, x in zip(self._buffers, (entry.keys, entry.values), strict=True):
            buffer.narrow(2, 0, x.shape[2]).copy_(x)

    def with_new(self, keys: Tensor, values: Tensor, table_row: Tensor) -> list[Tensor]:
        """Runs in the graph, in the place of the cache's `update`."""
        at = table_row[_LENGTH : _LENGTH + 1]
        return [
            buffer.index_copy_(2, at, x.to(buffer)) for buffer, x in zip(self._buffers, (keys, values), strict=True)
        ]

    def newest(self, entry: Entry) -> list[Tensor]:
        """The key and the value that a graph has just written."""
        return [buffer.narrow(2, entry.keys.shape[2], 1) for buffer in self._buffers]
