"""The memory that all graphs on one device share: their scratch, and the buffers by which tensors go in and out."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .cuda import Device


class Buffer(NamedTuple):
    role: Hashable  # buffers with one role share their memory
    tensor: Tensor
    token_dim: int | None  # None if a batch always fills it

    def real(self, length: int) -> Tensor:
        return self.tensor if self.token_dim is None else self.tensor.narrow(self.token_dim, 0, length)

    def copy_out(self, length: int) -> Tensor:
        return self.real(length).clone(memory_format=torch.contiguous_format)

    def copy_in_with_zeros(self, value: Tensor, length: int) -> None:
        self.real(length).copy_(value)
        if self.token_dim is not None and (rest := self.tensor.shape[self.token_dim] - length):
            self.tensor.narrow(self.token_dim, length, rest).zero_()


class Pool:
    """It lives for as long as a capture uses it."""

    def __init__(self, device: Device, stream: int) -> None:
        self.device, self.stream, self.scratch = device, stream, device.new_scratch()
        self.lock = threading.RLock()  # held from the first copy in until the last copy out
        self.buffer_bytes = 0
        self.may_allocate = True  # not during a capture, where new memory would be some other graph's scratch
        self._memory: dict[Hashable, Tensor] = {}
        self._views: dict[Hashable, Tensor] = {}
        self._loaded: dict[Hashable, tuple[weakref.ref[Tensor], Tensor]] = {}  # from what, and to which view
        self._places: tuple[tuple[int, int], Tensor] | None = None

    @property
    def bytes(self) -> int:
        return self.buffer_bytes + self.scratch.bytes

    def buffer(self, role: Hashable, shape: Sequence[int], dtype: torch.dtype, token_dim: int | None = None) -> Buffer:
        key, needed = (role, tuple(shape), dtype), math.prod(shape) * dtype.itemsize
        if key not in self._views:
            if not self.may_allocate:
                raise RuntimeError(f"its {role} changed between the trial run and the capture")
            memory = self._memory.get(role)
            if memory is None or len(memory) < needed:  # older graphs keep the old memory, so it grows in big steps
                count = max(needed, 0 if memory is None else 2 * len(memory))
                memory = self._memory[role] = torch.zeros(count, dtype=torch.uint8, device=self.device.device)
                self.buffer_bytes += count
            self._views[key] = memory[:needed].view(dtype).view(tuple(shape))
        return Buffer(role, self._views[key], token_dim)

    def load(self, buffer: Buffer, value: Tensor, is_constant: bool) -> None:
        """Copy `value` in, with its last token repeated as filler.

        A constant is copied once for all the layers. No tensor that the script can reach is one, since an edit through
        `.data` leaves no trace.
        """
        role, target, dim = buffer
        last = self._loaded.pop(role, None)
        if last is None or last[0]() is not value or last[1] is not target:
            if dim is None or value.shape[dim] == target.shape[dim]:
                target.copy_(value)
            else:
                torch.index_select(value, dim, self._places_in(value.shape[dim], target.shape[dim]), out=target)
        if is_constant:
            self._loaded[role] = weakref.ref(value), target

    def _places_in(self, length: int, size: int) -> Tensor:
        if self._places is None or self._places[0] != (length, size):
            self._places = (length, size), torch.arange(size, device=self.device.device).clamp_(max=length - 1)
        return self._places[1]


pools: weakref.WeakValueDictionary[torch.device, Pool] = weakref.WeakValueDictionary()


def scratch_bytes(device: torch.device) -> int:
    """What `torch.cuda.max_memory_allocated` does not see."""
    pool = pools.get(device)
    return 0 if pool is None else pool.scratch.bytes
