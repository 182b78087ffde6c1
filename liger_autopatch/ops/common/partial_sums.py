"""Adds up the fp32 partial sums that a kernel's programs leave for a weight's gradient, in a fixed order."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from liger_autopatch.core.arithmetic import bound, load, store
from liger_autopatch.core.runtime import Count, Kernel, Pointer, ceil_div, describe_device, jit, power_of_two, tl

TILE = 4096


@jit
def _sum_columns(
    PARTIAL: Pointer, TOTAL: Pointer, parts: Count, WIDTH: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    if PARTIAL is not None:  # noqa: SIM102  (The outer test runs at compile time.)
        if tl.program_id(0) * BLOCK < WIDTH:
            column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
            total = tl.zeros((PARTS, BLOCK), tl.float32)
            for start in range(0, bound(parts), PARTS):
                part = start + tl.arange(0, PARTS)[:, None].to(tl.int64)
                total += load(PARTIAL + part * WIDTH + column, (part < parts) & (column < WIDTH))
            store(TOTAL + column, tl.sum(total, axis=0, keep_dims=True), column < WIDTH)


@Kernel
def _add_up(
    PARTIAL: Pointer, TOTAL: Pointer, OTHER: Pointer, OTHER_TOTAL: Pointer, parts: Count, WIDTH: tl.constexpr,
    OTHER_WIDTH: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    if tl.program_id(1) == 0:
        _sum_columns(PARTIAL, TOTAL, parts, WIDTH, PARTS, BLOCK)
    else:
        _sum_columns(OTHER, OTHER_TOTAL, parts, OTHER_WIDTH, PARTS, BLOCK)


@functools.cache
def _tiling(device: torch.device, width: int) -> tuple[int, int]:
    """The rows and columns of a tile. It is only as narrow as it must be for the programs to fill the GPU."""
    block = min(max(power_of_two(width // (4 * describe_device(device).processors)), 8), 128)
    return TILE // block, block


def add_up(*sums: tuple[Tensor | None, torch.dtype | None]) -> list[Tensor | None]:
    """`partial.sum(0)` for one or two (partial, dtype) pairs with the same number of rows, in one launch."""
    totals = [None if x is None or dtype is None else x.new_empty(x.shape[1], dtype=dtype) for x, dtype in sums]
    if given := [(x, total) for (x, _), total in zip(sums, totals, strict=True) if x is not None and total is not None]:
        first, other = given[0], given[1] if len(given) > 1 else (None, None)
        (parts, width), other_width = first[0].shape, len(given[-1][1])
        at_once, block = _tiling(first[0].device, max(width, other_width))
        grid = ceil_div(max(width, other_width), block), len(given)
        _add_up(grid, (*first, *other), (), (parts,), (width, other_width, at_once, block), 4)
    return totals
