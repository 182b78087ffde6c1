"""Tensors with a second length, such as an encoder's states or attention's bias, in a larger static buffer.

The value fills the buffer's corner. Attention's ranges never reach the rest, so that only has to be finite.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from liger_autopatch.core import _torch


class Axes(NamedTuple):
    """The dimensions that count the layer's own tokens, and those that count the second length."""

    own: Sequence[int] = ()
    other: Sequence[int] = ()

    def shape(self, like: Tensor, own: int, other: int) -> list[int]:
        return [own if dim in self.own else other if dim in self.other else size for dim, size in enumerate(like.shape)]


def _corner(buffer: Tensor, shape: Sequence[int]) -> Tensor:
    return buffer.as_strided(shape, buffer.stride())


def load(buffer: Tensor, value: Tensor) -> None:
    """The rest of the buffer repeats the first token, since zeros could make NaNs."""
    if buffer.shape != value.shape:
        buffer.copy_(_corner(value, [a if a == b else 1 for a, b in zip(value.shape, buffer.shape, strict=True)]))
        buffer = _corner(buffer, value.shape)
    buffer.copy_(value)


class Loaded:
    """The values that some buffers hold. A stack's layers all get the same ones, so one copy can serve them all.

    An edit through `.data` leaves no trace, so only neighbours with no code of the script's between them share a copy.
    """

    def __init__(self, buffers: Sequence[Tensor], values: Sequence[Tensor], is_in_stack: bool) -> None:
        self.is_in_stack = is_in_stack  # A model's own code has called the layer, which has no hooks.
        self.result: weakref.ref[Tensor] | None = None  # the hidden states of the latest layer that was served
        self._buffers, self._values, self._versions = buffers, [*map(weakref.ref, values)], _torch.versions_of(values)
        self._copies: dict[tuple[int, int], weakref.ref[Tensor]] = {}

    def serves(self, hidden: Tensor, buffers: Sequence[Tensor], values: Sequence[Tensor]) -> bool:
        """Whether this is the next layer's call, with the same values. Inference tensors have no version to show it."""
        return (
            self.result is not None
            and self.result() is hidden
            and len(self._versions) == len(self._values) == len(values)
            and all(map(operator.is_, self._buffers, buffers))
            and all([old() is new for old, new in zip(self._values, values, strict=True)])
            and self._versions == _torch.versions_of(values)
        )

    def copy_of(self, memory: Tensor) -> Tensor:
        """A copy of a part of the buffers, to be saved for backward. The layers share it too."""
        key = memory.data_ptr(), memory.nbytes
        if key not in self._copies or (copy := self._copies[key]()) is None:
            self._copies[key] = weakref.ref(copy := memory.clone())
        return copy


def copy_out(buffer: Tensor, shape: Sequence[int]) -> Tensor:
    return _corner(buffer, shape).clone(memory_format=torch.contiguous_format)
