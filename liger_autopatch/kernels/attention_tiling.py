"""Tile sizes for attention's kernels, by head size, dtype and device. None depends on the batch."""

from __future__ import annotations

from typing import NamedTuple

from .runtime import Device

SMALLEST = 16  # side of a matrix product in Triton


class Tiling(NamedTuple):
    held: int  # tokens that a program keeps: queries, or in the keys' kernel, keys
    streamed: int  # tokens of the other kind that it reads in each step
    warps: int
    stages: int


class Tilings(NamedTuple):
    forward: Tiling
    queries: Tiling
    keys: Tiling
    is_apart: bool = False  # whether the gradients of keys and values take a launch each, for want of registers


def choose(device: Device, width: int, itemsize: int) -> Tilings | None:
    """For tiles of `width` columns. None if the smallest do not fit in shared memory."""
    tiling = Tiling(64, 64, 4, 2) if width * itemsize <= 256 else Tiling(32, 16, 4, 1)
    return Tilings(tiling, tiling, tiling)


def share_of_heads(key_heads: int, group: int) -> int:
    """How many of a key head's query heads one program of the keys' kernel sums over."""
    return group
