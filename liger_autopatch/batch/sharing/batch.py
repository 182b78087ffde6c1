"""A batch whose flat row holds each shared token once."""

from __future__ import annotations

import weakref

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from liger_autopatch.batch.layout import KeyCopies, KeyRanges
from liger_autopatch.batch.structure import Structure
from liger_autopatch.batch.terms import Reach
from liger_autopatch.batch.unpadding.batch import PaddedBatch
from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch.health import Health


class SharedBatch(PaddedBatch):
    """Its `needed` positions leave out the copies. `merge` hands each copy its source's values, and sums gradients."""

    def __init__(
        self, real: Tensor, sources: NDArray, device: torch.device, health: Health, unshared: PaddedBatch | None
    ) -> None:
        """`unshared` is the same batch without sharing. If it is None, no padding is skipped."""
        wanted = torch.ones_like(real) if unshared is None else unshared.needed_on_cpu
        super().__init__(real, wanted, device, health, unshared is not None)
        self._unshared = unshared and weakref.ref(unshared)  # A strong one would make a cycle.
        is_wanted, places = wanted.numpy().ravel(), np.arange(len(sources))
        is_needed = is_wanted & (sources == places)
        needed, copies = np.flatnonzero(is_needed), np.flatnonzero(sources != places)
        in_flat_row = (is_needed.cumsum() - 1)[sources]

        # Attention gets all the keys of each row that has queries of its own, so a query still sees one range.
        has_queries = is_needed.reshape(real.shape).any(1)
        slots = np.flatnonzero(is_wanted & has_queries.repeat(self.length))
        first_real = real.numpy().argmax(1)
        shifts = slots.searchsorted(np.arange(self.rows) * self.length + first_real) - first_real
        self._copies = KeyCopies.of(in_flat_row[slots], len(needed), device) if len(slots) > len(needed) else None

        users, counts = np.flatnonzero(is_wanted), np.bincount(in_flat_row[is_wanted])
        parts = (
            needed,
            shifts[needed // self.length],
            np.stack([copies, sources[copies]]).ravel(),
            np.where(is_wanted, in_flat_row, 0),
            users[in_flat_row[users].argsort(kind="stable")],
            counts.cumsum() - counts,
        )
        uploaded = torch.from_numpy(np.concatenate(parts)).to(device, non_blocking=True).split([*map(len, parts)])
        self.needed, self._shifts, pairs, self._in_flat_row, self._users, self._first_user = uploaded
        self.pairs = pairs.view(2, -1)  # the copies' places, then their sources' places
        self.is_shifted = bool(((copies - sources[copies]) % self.length).any())  # Some copy is in another column.

    @property
    def unshared(self) -> PaddedBatch | None:
        return self._unshared() if self._unshared else None

    def fits(self, structure: Structure) -> bool:
        if self._unshared is not None:
            return structure.padding is not None and structure.padding is self.unshared
        ranges = structure.ranges
        return (*ranges.first.shape, ranges.keys) == (self.rows, self.length, self.length)

    def flat_ranges(self, ranges: KeyRanges, reach: Reach | None) -> KeyRanges:
        if ranges not in self._flat_ranges:
            device, tokens = ranges.first.device, len(self.needed)
            copies = self._copies and self._copies.to(device)
            first, end = self._shifted(ranges, tokens if copies is None else copies.sources.numel())
            self._flat_ranges[ranges] = KeyRanges(first, end, tokens, copies=copies)
        return self._flat_ranges[ranges]

    def spread(self, needed: Tensor, skipped: Tensor | None) -> Tensor:
        batch = needed.new_empty((self.rows, self.length, *needed.shape[2:]))
        torch.index_select(needed[0], 0, self._in_flat_row.to(needed.device), out=batch.flatten(0, 1))
        if skipped is not None:
            batch.flatten(0, 1).index_copy_(0, self.skipped.to(needed.device), skipped[0])
        return batch

    def collect(self, grad: Tensor) -> Tensor:
        rows, users = grad.reshape(self.rows * self.length, -1), self._users.to(grad.device)
        if torch.is_grad_enabled() or type(grad) is not Tensor or not _torch.has_storage(grad):
            # `embedding_bag` has no second derivative, and takes no batched gradients.
            given = rows.index_select(0, users).to(torch.promote_types(grad.dtype, torch.float32))
            zeros = given.new_zeros((len(self.needed), given.shape[1]))
            sums = zeros.index_add(0, self._in_flat_row.to(grad.device)[users], given).to(grad.dtype)
        else:  # This adds in a fixed order, and in fp32.
            sums = F.embedding_bag(users, rows.detach().contiguous(), self._first_user.to(grad.device), mode="sum")
        return sums.view(1, -1, *grad.shape[2:])

    def count_skipped(self, in_forward: bool) -> None:
        if (unshared := self.unshared) is not None:
            unshared.count_skipped(in_forward)

    def count_differentiated(self) -> None:
        if (unshared := self.unshared) is not None:
            unshared.count_differentiated()
