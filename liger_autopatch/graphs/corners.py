"""Tensors with a second length, such as an encoder's states or attention's bias, in a larger static buffer.

The value fills the buffer's corner. Attention's ranges never reach the rest, so that only has to be finite.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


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


def copy_out(buffer: Tensor, shape: Sequence[int]) -> Tensor:
    return _corner(buffer, shape).clone(memory_format=torch.contiguous_format)
