"""The memory that all graphs on one device share: scratch for what they compute, and static buffers for their inputs.

Graphs read a `Buffer`'s tensor in place. It aliases every other buffer with its role, so it is loaded for each replay.
"""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from .corners import Loaded
from .cuda import CudaDevice


class Buffer(NamedTuple):
    role: Hashable  # Buffers with the same role share their memory.
    tensor: Tensor
    token_dim: int | None  # It is None if the buffer never has bucket padding.


class BucketPadding:
    """Marks where the real tokens end in the graphs of one size. The graphs read this, and pad their own inputs."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._positions = torch.arange(size, device=device)
        self.places, self.is_padding = self._positions.clone(), self._positions < 0
        self._length = size
        self._real_parts: dict[int, Tensor] = {}  # The key is the id of a buffer's tensor.

    def move_to(self, length: int) -> None:
        if length != self._length:
            self._length = -1  # An interrupt must not leave a stale length.
            self._real_parts.clear()
            torch.clamp(self._positions, max=length - 1, out=self.places)
            torch.ge(self._positions, length, out=self.is_padding)
            self._length = length

    def real(self, buffer: Buffer) -> Tensor:
        _, whole, dim = buffer
        if id(whole) not in self._real_parts:
            self._real_parts[id(whole)] = whole if dim is None else whole.narrow(dim, 0, self._length)
        return self._real_parts[id(whole)]

    def padded(self, buffer: Buffer) -> Tensor:
        """The buffer's values, with the last real token repeated as padding."""
        _, whole, dim = buffer
        return whole.detach() if dim is None else whole.index_select(dim, self.places)

    def pad_into(self, target: Tensor, buffer: Buffer) -> None:
        """Writes to `target` what `padded` returns."""
        if buffer.token_dim is not None:
            torch.index_select(buffer.tensor, buffer.token_dim, self.places, out=target)

    def zeroed(self, buffer: Buffer) -> Tensor:
        _, whole, dim = buffer
        return whole if dim is None else whole.masked_fill(self.is_padding.view(-1, *[1] * (whole.ndim - dim - 1)), 0)


class SavedMemory:
    """What one replay has saved for backward: `copies` of the graph's `memory`, and what is still `held` there."""

    def __init__(self, memory: list[Tensor], held: list[Tensor]) -> None:
        self.memory, self.copies, self.held = memory, copies_of(memory), held

    def add(self, memory: list[Tensor], copies: list[Tensor]) -> None:
        self.memory, self.copies = self.memory + memory, self.copies + copies

    def move_out(self) -> None:
        with torch.inference_mode(False):
            self.add(self.held, copies_of(self.held))
        self.held = []


def copies_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies all the tensors with one kernel launch."""
    return list(_torch.multiply_each(tensors, 1)) if tensors else []


class Pool:
    """One device's shared memory. It lives for as long as a capture uses it.

    While a graph is captured, the activations that earlier captures hold are allocated, so it cannot touch those. But
    later captures may hold theirs in its scratch memory. So a replay first moves out the pending activations of all
    later captures. A training step has none, since its backward passes come in the reverse order of the captures.
    """

    def __init__(self, device: CudaDevice, stream: int) -> None:
        self.device, self.stream, self.scratch = device, stream, device.new_scratch()
        self.lock = threading.RLock()  # A replay holds it from its first copy in until its last copy out.
        self.buffer_bytes = 0
        self.may_allocate = True  # It is False in a capture, where new memory would be other graphs' scratch.
        self.checked: set[Hashable] = set()  # each `LayerCall.work` whose first replay has matched eager
        self.orders = itertools.count()  # Each capture takes the next number.
        self.pending: list[tuple[int, weakref.ref[SavedMemory]]] = []  # the held activations, by their capture's order
        self.corners: Loaded | None = None  # It is set only from one forward replay until any other is loaded.
        self._memory: dict[Hashable, Tensor] = {}
        self._views: dict[Hashable, Tensor] = {}
        self._loaded: dict[Hashable, tuple[weakref.ref[Tensor], Tensor]] = {}  # each role's last source and target
        self._paddings: dict[int, BucketPadding] = {}
        _all.add(self)

    @property
    def bytes(self) -> int:
        return self.buffer_bytes + self.scratch.bytes

    def capture(
        self, work: Callable[[], object], will_hold: bool = False, lets_others_draw: bool = False
    ) -> torch.cuda.CUDAGraph:
        """Captures `work` in the scratch memory, and allows no new buffer meanwhile."""
        try:
            self.may_allocate = False
            return self.scratch.capture(work, will_hold, lets_others_draw)
        finally:
            self.may_allocate = True

    def vacate(self, order: int) -> None:
        """Moves out the activations that a graph of this order could overwrite."""
        while self.pending and self.pending[-1][0] >= order:
            if (saved := self.pending[-1][1]()) is not None:
                saved.move_out()
            self.pending.pop()

    def is_buffer(self, x: Tensor) -> bool:
        address = x.untyped_storage().data_ptr()
        return any(view.untyped_storage().data_ptr() == address for view in self._views.values())

    def padding(self, size: int) -> BucketPadding:
        if size not in self._paddings:
            self._paddings[size] = BucketPadding(size, self.device.device)
        return self._paddings[size]

    def buffer(self, role: Hashable, shape: Sequence[int], dtype: torch.dtype, token_dim: int | None = None) -> Buffer:
        key, needed = (role, tuple(shape), dtype, token_dim), math.prod(shape) * dtype.itemsize
        if key not in self._views:
            if not self.may_allocate:
                raise RuntimeError(f"its {role} changed between the warm-up and the capture")
            memory = self._memory.get(role)
            if memory is None or len(memory) < needed:  # Older graphs keep the old memory, so grow in big steps.
                count = max(needed, 0 if memory is None else 2 * len(memory))
                memory = self._memory[role] = torch.zeros(count, dtype=torch.uint8, device=self.device.device)
                self.buffer_bytes += count
            self._views[key] = memory[:needed].view(dtype).view(tuple(shape))
        return Buffer(role, self._views[key], token_dim)

    def load_constant(self, buffer: Buffer, value: Tensor, padding: BucketPadding) -> None:
        """Copies `value` in with its bucket padding, once for all the layers.

        No tensor that the script can reach is a constant, since an edit through `.data` leaves no trace.
        """
        role, target, dim = buffer
        last = self._loaded.pop(role, None)
        if last is None or last[0]() is not value or last[1] is not target:
            last = weakref.ref(value), target
            if dim is None:
                target.copy_(value)
            else:
                torch.index_select(value, dim, padding.places, out=target)
        self._loaded[role] = last


_all: weakref.WeakSet[Pool] = weakref.WeakSet()
pools: weakref.WeakValueDictionary[torch.device, Pool] = weakref.WeakValueDictionary()  # those of `replay`


def scratch_bytes(device: torch.device) -> int:
    """The graphs' memory that `torch.cuda.max_memory_allocated` does not count."""
    return sum(pool.scratch.bytes - pool.scratch.held_bytes for pool in list(_all) if pool.device.device == device)
