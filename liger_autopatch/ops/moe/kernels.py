"""Sorts token copies by expert, and gathers rows into and out of that order. `operation.py` has the formula."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from liger_autopatch.core.arithmetic import load, store
from liger_autopatch.core.runtime import Count, Kernel, Pointer, Stride, as_rows, ceil_div, power_of_two, tl
from liger_autopatch.ops.activation.kernels import ActivationVariant, GatePacking


class ExpertsVariant(NamedTuple):
    activation: ActivationVariant = ActivationVariant("silu", GatePacking.GATE_FIRST)
    transposed: bool = False  # If true, weights are (experts, in, out) rather than (experts, out, in).


@Kernel
def _sum_rows(
    X: Pointer, SOURCE: Pointer, END: Pointer, OUT: Pointer, x_stride: Stride, rows: Count, WIDTH: tl.constexpr,
    TERMS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // TILES).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % TILES * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < WIDTH)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for term in tl.static_range(TERMS):
        source = tl.load(SOURCE + row * TERMS + term, mask=row < rows, other=0)
        inside = mask
        if END is not None:
            inside &= source < tl.load(END)
        total += load(X + source * x_stride + column, inside)
    store(OUT + row * WIDTH + column, total, mask)


def gather(x: Tensor, source: Tensor, dtype: torch.dtype, ends: Tensor | None = None) -> Tensor:
    """`x[source].sum(1)`, leaving out rows past the last group."""
    (rows, terms), width = source.shape, x.shape[1]
    out = x.new_empty((rows, width), dtype=dtype)
    x, stride = as_rows(x)
    block = min(power_of_two(width), 512)
    grid = (ceil_div(rows, 2048 // block) * ceil_div(width, block), 1)
    pointers = (x, source, None if ends is None else ends[-1:], out)
    _sum_rows(grid, pointers, (stride,), (rows,), (width, terms, 2048 // block, block), 4)
    return out


class Order(NamedTuple):
    experts: Tensor  # each sorted row's expert
    token: Tensor  # each sorted row's token, (rows, 1)
    place: Tensor  # the sorted row of each token and slot, (tokens, k)
    ends: Tensor  # each expert's last sorted row plus one
    routing: Tensor  # each sorted row's routing weight


def sort(index: Tensor, routing: Tensor, count: int) -> Order:
    flat = index.flatten()
    keys = torch.where(flat < 0, count, flat.clamp(max=count)).to(torch.int16 if count < 2**15 else torch.int32)
    experts, slots = keys.sort(stable=True)  # Short keys halve the radix sort's passes.
    ends = torch.searchsorted(
        experts, torch.arange(count, device=index.device, dtype=keys.dtype), right=True, out_int32=True
    )
    place = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=index.device))
    return Order(experts, (slots // index.shape[1])[:, None], place.view(index.shape), ends, routing.flatten()[slots])
