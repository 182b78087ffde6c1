"""Finds the memory that a graph's saved activations lie in, to hold it until backward or else to copy it."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import torch
from torch import Tensor

from liger_autopatch.core.runtime import PLAIN_TYPES, Declined, ceil_div

_ALIGNMENT = 256  # A copy is faster from an address that is aligned to this many bytes.


def _span(x: Tensor) -> tuple[int, int]:
    """The range of bytes that `x` covers in its storage."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    start, width = int(x.storage_offset()), x.element_size()
    return start * width // _ALIGNMENT * _ALIGNMENT, (start + last + 1) * width


def _memory(tensors: list[Tensor]) -> Tensor:
    """An alias of all that these views of one storage cover. It is int32 where that fits, which is copied faster."""
    starts, ends = zip(*map(_span, tensors), strict=True)
    storage, start, end = tensors[0].untyped_storage(), min(starts), max(ends)
    dtype = torch.int32 if ceil_div(end, 4) * 4 <= storage.nbytes() else torch.uint8
    count = ceil_div(end - start, dtype.itemsize)
    return tensors[0].new_empty(0, dtype=dtype).set_(storage, start // dtype.itemsize, (count,), (1,))


class SavedActivations(torch.autograd.graph.saved_tensors_hooks):
    """Collects the tensors that forward saves. `constants` are loaded again for backward, and so need no copy."""

    def __init__(self, device: torch.device, weights: Sequence[Tensor], constants: Sequence[Tensor]) -> None:
        super().__init__(self._pack, lambda x: x)
        self.device, self.weights = device, weights
        self.read_weights: set[int] = set()  # the indices of the weights that backward reads
        self.live_weights: set[int] = set()  # Autograd saved these directly, so it sees `weight.data = ...`.
        self._constants = {x.untyped_storage().data_ptr() for x in constants}
        self._places: dict[int, list[int]] = collections.defaultdict(list)  # Both keys are a storage's address.
        self._saved: dict[int, list[Tensor]] = collections.defaultdict(list)
        for at, weight in enumerate(weights):
            self._places[weight.untyped_storage().data_ptr()].append(at)

    def _pack(self, x: Tensor) -> Tensor:
        if type(x) not in PLAIN_TYPES or x.layout is not torch.strided or x.is_conj():
            raise Declined(f"it saves a {type(x).__name__} that is not plain memory")
        alias, address = x.detach(), x.untyped_storage().data_ptr()
        places = self._places[address]
        if len(places) > 1:  # An optimizer may keep all weights in one flat tensor.
            places = [at for at in places if _overlap(x, self.weights[at])]
        self.read_weights.update(places)
        self.live_weights.update(at for at in places if self.weights[at] is x)
        if not places and x.numel() and x.device == self.device and address not in self._constants:
            self._saved[address].append(alias)
        return alias

    def finish(self) -> list[Tensor]:
        """Aliases of the memory that backward reads, except for the weights."""
        found = [_memory(tensors) for tensors in self._saved.values()]
        self._saved.clear()
        self.weights = ()  # The hooks form a cycle with this object, which must not keep the weights alive.
        return found


def _overlap(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() < b.untyped_storage().data_ptr() + _span(b)[1] and (
        b.data_ptr() < a.untyped_storage().data_ptr() + _span(a)[1]
    )
