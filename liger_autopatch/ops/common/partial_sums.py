"""Adds up the fp32 partial sums that a kernel's programs leave for a weight's gradient, in a fixed order."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from liger_autopatch.core.arithmetic import bound, load, store
from liger_autopatch.core.runtime import Count, Kernel, Pointer, ceil_div, describe_device, power_of_two, tl

TILE = 4096


@Kernel
def _add_up(
    PARTIAL: Pointer, TOTAL: Pointer, parts: Count, WIDTH: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((PARTS, BLOCK), tl.float32)
    for start in range(0, bound(parts), PARTS):
        part = start + tl.arange(0, PARTS)[:, None].to(tl.int64)
        total += load(PARTIAL + part * WIDTH + column, (part < parts) & (column < WIDTH))
    store(TOTAL + column, tl.sum(total, axis=0, keep_dims=True), column < WIDTH)


@functools.cache
def _tiling(device: torch.device) -> tuple[int, int]:
    at_once = min(power_of_two(2 * describe_device(device).processors), 512)
    return at_once, TILE // at_once


def add_up(partial: Tensor | None, dtype: torch.dtype | None) -> Tensor | None:
    """`partial.sum(0)` in `dtype`, in one launch."""
    if partial is None or dtype is None:
        return None
    parts, width = partial.shape
    total = partial.new_empty(width, dtype=dtype)
    at_once, block = _tiling(partial.device)
    _add_up((ceil_div(width, block), 1), (partial, total), (), (parts,), (width, at_once, block), 4)
    return total
