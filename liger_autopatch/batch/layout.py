"""Describes what attention needs to know about a batch, in memory that is linear in the number of tokens."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import Tensor

# Where padding is skipped, layers pass this keyword on to tell scans and convolutions each token's row.
DOCUMENTS = "liger_documents"


class Documents(NamedTuple):
    """Runs of tokens that do not see each other. They cover the batch's rows, laid end to end."""

    starts: Tensor  # (documents + 1,), int32, on the batch's device; the last is the number of tokens
    longest: int  # an upper bound on a document's length


class Band(NamedTuple):
    """Each query sees the keys of its own document, as far as these distances allow. None is no limit."""

    documents: Documents
    before: int | None
    after: int | None  # It is 0 in a causal mask.


class KeyRanges:
    """A mask in which each query sees the keys `first <= key < end`, and none if that is empty. It never changes."""

    def __init__(self, first: Tensor, end: Tensor, keys: int, band: Band | None = None) -> None:
        self.first, self.end = first.int().contiguous(), end.int().contiguous()  # (batch, queries), within [0, keys]
        self.keys = keys
        self.band = band  # the same mask, if it has the form that flash attention takes
        # Ranges that a layer makes itself have this. In a CUDA graph they are overwritten before backward.
        self.remake: Callable[[], KeyRanges] | None = None
        self.derived: dict[Hashable, tuple[Tensor, ...]] = {}  # Kernels cache tables here for all the layers.
