"""Adds up the fp32 partial sums that a kernel's programs leave for a weight's gradient, in a fixed order."""

from __future__ import annotations

from torch import Tensor

from .arithmetic import load, store
from .runtime import Count, Kernel, Pointer, ceil_div, describe_device, power_of_two, tl

TILE = 4096


@Kernel
def _add_up(
    PARTIAL: Pointer, TOTAL: Pointer, parts: Count, WIDTH: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((PARTS, BLOCK), tl.float32)
    start = 0
    while start < parts:
        part = start + tl.arange(0, PARTS)[:, None].to(tl.int64)
        total += load(PARTIAL + part * WIDTH + column, (part < parts) & (column < WIDTH))
        start += PARTS
    store(TOTAL + column, tl.sum(total, axis=0, keep_dims=True), column < WIDTH)


def add_up(partial: Tensor | None, like: Tensor | None) -> Tensor | None:
    """`partial.sum(0)` with the shape and dtype of `like`, in one launch."""
    if partial is None or like is None:
        return None
    parts, width = partial.shape
    total = like.new_empty(like.shape)
    at_once = min(power_of_two(2 * describe_device(partial.device).processors), 512)
    block = TILE // at_once
    _add_up((ceil_div(width, block), 1), (partial, total), (), (parts,), (width, at_once, block), 4)
    return total
