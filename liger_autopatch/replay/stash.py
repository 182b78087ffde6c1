"""Without checkpointing, what forward saves must outlast other graphs' replays. It is gathered into one buffer."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.runtime import PLAIN_TYPES, Declined, ceil_div
from .pool import Buffer, Pool

_ALIGNMENT = 256  # bytes; kernels are chosen by the alignment of their pointers


def _span(x: Tensor) -> tuple[int, int]:
    """The bytes of its storage that it reaches."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    start, width = int(x.storage_offset()), x.element_size()
    return start * width // _ALIGNMENT * _ALIGNMENT, (start + last + 1) * width


def _view(memory: Tensor, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    empty = torch.empty(0, dtype=dtype, device=memory.device)
    return empty.set_(memory.untyped_storage(), offset, tuple(shape), tuple(strides))


class Stash(torch.autograd.graph.saved_tensors_hooks):
    """Active during forward. After `gather`, backward reads all but the weights from the buffer."""

    def __init__(self, device: torch.device, weights: Sequence[Tensor]) -> None:
        super().__init__(self._pack, lambda holder: holder[0])
        self.device, self.weights = device, weights
        self.read_weights: set[int] = set()  # the places of those that backward reads
        self.live_weights: set[int] = set()  # saved as themselves, so backward follows `weight.data = ...`
        self._holders: dict[int, list[list[Tensor]]] = {}  # by the address of their storage

    def _pack(self, x: Tensor) -> list[Tensor]:
        if type(x) not in PLAIN_TYPES or x.layout is not torch.strided or x.is_conj():
            raise Declined(f"it saves a {type(x).__name__} that is not plain memory")
        holder, address = [x.detach()], x.untyped_storage().data_ptr()
        places = [at for at, weight in enumerate(self.weights) if weight.untyped_storage().data_ptr() == address]
        if len(places) > 1:  # an optimizer may keep all weights in one flat tensor
            places = [at for at in places if _overlap(x, self.weights[at])]
        self.read_weights.update(places)
        self.live_weights.update(at for at in places if self.weights[at] is x)
        if not places and x.numel() and x.device == self.device:
            self._holders.setdefault(address, []).append(holder)
        return holder

    def gather(self, pool: Pool) -> Buffer:
        groups, total = [], 0
        for holders in self._holders.values():
            starts, ends = zip(*[_span(holder[0]) for holder in holders], strict=True)
            groups.append((holders, min(starts), max(ends) - min(starts), total))
            total += ceil_div(max(ends) - min(starts), _ALIGNMENT) * _ALIGNMENT
        buffer = pool.buffer("saved", (total,), torch.uint8)
        for holders, start, count, place in groups:
            buffer.tensor[place : place + count].copy_(_view(holders[0][0], torch.uint8, start, (count,), (1,)))
            for holder in holders:
                x = holder[0]
                offset = int(x.storage_offset()) + (place - start) // x.element_size()
                holder[0] = _view(buffer.tensor, x.dtype, offset, x.shape, x.stride())
        self._holders.clear()
        self.weights = ()  # the hooks refer back to this object, which so waits for the collector
        return buffer


def _overlap(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() < b.untyped_storage().data_ptr() + _span(b)[1] and (
        b.data_ptr() < a.untyped_storage().data_ptr() + _span(a)[1]
    )
