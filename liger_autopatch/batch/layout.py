"""Describes what attention needs to know about a batch, in memory that is linear in the number of tokens."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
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


class KeyCopies(NamedTuple):
    """Lists a flat row's keys in slots, with a shared prefix repeated for each row that continues it.

    Every tensor is int32, and has the tokens in its second dimension, so that it can be padded to a length bucket.
    """

    sources: Tensor  # (1, tokens, slots for each token), the token in each slot; no query sees the spare slots
    order: Tensor  # of the same shape, the slots sorted by their tokens
    first: Tensor  # (1, tokens), where each token's slots begin in `order`
    end: Tensor

    @classmethod
    def of(cls, sources: NDArray, tokens: int, device: torch.device) -> KeyCopies:
        # Each number of slots for a token needs CUDA graphs of its own, so it is rounded up to a power of two.
        spare = np.zeros((tokens << ((len(sources) - 1) // tokens).bit_length()) - len(sources), int)
        counts = np.bincount(sources, minlength=tokens)
        parts = sources, spare, sources.argsort(kind="stable"), spare, counts.cumsum() - counts, counts.cumsum()
        uploaded = torch.from_numpy(np.concatenate(parts, dtype=np.int32)).to(device, non_blocking=True)
        slots, bounds = uploaded[: -2 * tokens].view(2, 1, tokens, -1), uploaded[-2 * tokens :].view(2, 1, tokens)
        # Each is copied, because the kernels are compiled again for an address that is not aligned.
        return cls(*(x.clone() for x in (*slots, *bounds)))

    def to(self, device: torch.device) -> KeyCopies:
        return KeyCopies(*(x.to(device) for x in self))


class FlatRows(NamedTuple):
    """Tells attention with a bias where a flat row's tokens were in the batch. Both are int32, (1, tokens)."""

    origins: Tensor  # a token's place in the flat row, less its column in the batch
    ends: Tensor  # where its row ends in the flat row


class KeyRanges:
    """A mask in which each query sees the keys `first <= key < end`, and none if that is empty. It never changes."""

    def __init__(
        self, first: Tensor, end: Tensor, keys: int, band: Band | None = None, copies: KeyCopies | None = None,
        rows: FlatRows | None = None,
    ) -> None:  # fmt: skip
        self.first, self.end = first.int().contiguous(), end.int().contiguous()  # (batch, queries), within [0, keys]
        self.keys = keys
        self.band = band  # the same mask, if it has the form that flash attention takes
        self.copies = copies  # If it is set, the ranges count its slots and not the keys.
        self.rows = rows  # If it is set, a bias has the batch's own shape, and not the flat row's.
        # Ranges that a layer makes itself have this. In a CUDA graph they are overwritten before backward.
        self.remake: Callable[[], KeyRanges] | None = None
        self.derived: dict[Hashable, tuple[Tensor, ...]] = {}  # Kernels cache tables here for all the layers.
        self._of_slots = None if copies is None else KeyRanges(first, end, copies.sources.numel())

    @property
    def of_slots(self) -> KeyRanges:
        """The ranges for keys that have been gathered into their slots."""
        return self._of_slots or self

    def tensors(self) -> tuple[Tensor, ...]:
        return self.first, self.end, *(self.copies or self.rows or ())

    def with_tensors(self, tensors: Sequence[Tensor], keys: int) -> KeyRanges:
        """Ranges of the same form, with these in place of `tensors()`."""
        first, end, *others = tensors
        return KeyRanges(first, end, keys, None, self.copies and KeyCopies(*others), self.rows and FlatRows(*others))
