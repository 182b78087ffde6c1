"""Matmuls that write into a given buffer, which may have a wider dtype than the operands or hold a running sum."""

from __future__ import annotations

import torch
from torch import Tensor

from liger_autopatch.core.arithmetic import IN_INTERPRETER, bound, load, store
from liger_autopatch.core.runtime import (
    Count,
    Kernel,
    Pointer,
    Real,
    Stride,
    Tile,
    ceil_div,
    describe_device,
    jit,
    power_of_two,
    tl,
)


def gemm(out: Tensor, a: Tensor, b: Tensor, accumulate: bool = False, scale: float = 1.0) -> Tensor:
    """`out = scale * a @ b`, added to `out` if `accumulate`, with one rounding. Operands have one dtype."""
    if a.shape[1] == 0:
        return out if accumulate else out.zero_()
    if out.dtype == a.dtype:
        if not accumulate and scale == 1:
            return torch.mm(a, b, out=out)
        return torch.addmm(out, a, b, beta=int(accumulate), alpha=scale, out=out)
    device = describe_device(out.device)
    if out.dtype == torch.float32 and device.is_nvidia and device.major >= 8:
        return torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(accumulate), alpha=scale, out=out)
    # Only cuBLAS can write a wider dtype. Elsewhere each term is rounded, as in stock, but the sum stays wide.
    term = gemm(a.new_empty(out.shape), a, b, scale=scale)
    return out.add_(term) if accumulate else out.copy_(term)


def new_gemm(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.mm(a, b) if a.dtype == dtype else gemm(a.new_empty((a.shape[0], b.shape[1]), dtype=dtype), a, b)


@jit
def dot(a: Tile, b: Tile, total: Tile) -> Tile:
    """`total + a @ b`; fp32 operands keep their precision."""
    if IN_INTERPRETER:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@Kernel
def _low_rank_gemm(
    BIG: Pointer, NARROW: Pointer, PARTIAL: Pointer, big_row: Stride, big_inner: Stride, narrow_inner: Stride,
    narrow_column: Stride, rows: Count, inner: Count, scale: Real,
    COLUMNS: tl.constexpr, ROW_BLOCK: tl.constexpr, INNER_BLOCK: tl.constexpr, COLUMN_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (COLUMNS + COLUMN_BLOCK - 1) // COLUMN_BLOCK
    row = (tl.program_id(0) // ACROSS).to(tl.int64) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)[:, None]
    column = tl.program_id(0) % ACROSS * COLUMN_BLOCK + tl.arange(0, COLUMN_BLOCK)[None, :]
    part = tl.program_id(1)
    total = tl.zeros((ROW_BLOCK, COLUMN_BLOCK), tl.float32)
    compensation = tl.zeros((ROW_BLOCK, COLUMN_BLOCK), tl.float32)
    step = tl.num_programs(1) * INNER_BLOCK
    for start in range(bound(part * INNER_BLOCK), bound(inner), bound(step)):
        k = start + tl.arange(0, INNER_BLOCK).to(tl.int64)
        big = load(BIG + row * big_row + k[None, :] * big_inner, (row < rows) & (k[None, :] < inner))
        inside = (k[:, None] < inner) & (column < COLUMNS)
        narrow = load(NARROW + k[:, None] * narrow_inner + column * narrow_column, inside)
        # This is a Kahan sum of short matmuls. One long accumulation, or tf32x3, has 2 to 10 x the error of cuBLAS.
        term = tl.dot(big, narrow, input_precision="ieee") - compensation
        grown = total + term
        compensation = tl.where(tl.abs(grown) < float("inf"), (grown - total) - term, 0.0)
        total = grown
    at = (part.to(tl.int64) * rows + row) * COLUMNS + column
    store(PARTIAL + at, total * scale, (row < rows) & (column < COLUMNS))


def low_rank_gemm(out: Tensor, big: Tensor, narrow: Tensor, scale: float = 1.0) -> Tensor:
    """`out = scale * big @ narrow` for a `narrow` with few columns, in its precision and without upcasting `big`."""
    if big.dtype == narrow.dtype:
        return gemm(out, big, narrow, scale=scale)
    (rows, inner), columns = big.shape, narrow.shape[1]
    column_block = min(max(power_of_two(columns), 16), 64)
    gpu = describe_device(out.device)
    row_block = 32 if gpu.has_racy_matmuls else 64
    tiles = ceil_div(rows, row_block) * ceil_div(columns, column_block)
    # The output has too few tiles to fill the GPU, so the inner dimension is split among programs too (split-K).
    parts = max(min(8 * gpu.processors // max(tiles, 1), inner // 256), 1)
    partial = out.new_empty((parts, rows, columns))
    _low_rank_gemm(
        (tiles, parts),
        (big, narrow, partial),
        (*big.stride(), *narrow.stride()),
        (rows, inner, float(scale)),
        (columns, row_block, 32, column_block),
        4,
        3,
    )
    return torch.sum(partial, 0, out=out)


@Kernel
def _rescale(X: Pointer, FACTOR: Pointer, width: Stride, rows: Count, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    factor = tl.load(FACTOR)
    if factor != 1.0:
        row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        for start in range(0, bound(width), BLOCK):
            column = start + tl.arange(0, BLOCK)[None, :]
            mask = (row < rows) & (column < width)
            store(X + row * width + column, load(X + row * width + column, mask) * factor, mask)


def rescale(x: Tensor, factor: Tensor) -> Tensor:
    """`x *= factor` for a contiguous `x`. The usual factor, 1, costs no pass over memory and no synchronisation."""
    width = x.shape[-1]
    rows, block = x.numel() // width, min(power_of_two(width), 512)
    _rescale((ceil_div(rows, 8192 // block), 1), (x, factor), (width,), (rows,), (8192 // block, block), 8)
    return x
