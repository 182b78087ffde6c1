"""An adapter's three matmuls under dropout: `(x * mask) A'`, and the gradients of `x` and of `A`.

`x` and `mask` are (rows, width), and `A` is (rank, width). The kernels apply the mask as they read or write, so the
masked tensors are never materialized. Other dtypes and ranks go through cuBLAS. At rank 16 on an H100, the kernels take
0.4 to 0.7 x the time of a masking kernel and cuBLAS.
"""

from __future__ import annotations

import torch
from torch import Tensor

from liger_autopatch.core.arithmetic import bound, load, store
from liger_autopatch.core.runtime import (
    Count,
    Kernel,
    Pointer,
    Real,
    Stride,
    Tile,
    as_rows,
    ceil_div,
    describe_device,
    jit,
    power_of_two,
    tl,
)
from liger_autopatch.ops.common.matmul import dot, low_rank_gemm

MOST_RANK = 64
_ROWS = 32  # Taller tiles would use instructions that race. See `DeviceProperties.has_racy_matmuls`.


@jit
def _masked(
    X: Pointer, MASK: Pointer, x_row: Stride, row: Tile, column: Tile, rows: Count, WIDTH: tl.constexpr
) -> Tile:
    """Loads a tile of `x * mask`. It multiplies and does not select, so a dropped NaN spreads as in stock."""
    inside = (row < rows) & (column < WIDTH)
    x = tl.load(X + row * x_row + column, mask=inside, other=0.0)
    return (x.to(tl.float32) * load(MASK + row * WIDTH + column, inside)).to(x.dtype)


@Kernel
def _masked_low_rank(
    X: Pointer, MASK: Pointer, A: Pointer, OUT: Pointer, x_row: Stride, out_row: Stride, rows: Count, scale: Real,
    WIDTH: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    row, rank = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, RANKS)[None, :]
    total = tl.zeros((ROWS, RANKS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        a = tl.load(A + rank * WIDTH + column[:, None], mask=(rank < RANK) & (column[:, None] < WIDTH), other=0.0)
        total = dot(_masked(X, MASK, x_row, row, column[None, :], rows, WIDTH), a, total)
    store(OUT + row * out_row + rank, total * scale, (row < rows) & (rank < RANK))


@Kernel
def _masked_gradient_of_a(
    X: Pointer, MASK: Pointer, GRAD: Pointer, PARTIAL: Pointer, x_row: Stride, grad_row: Stride, rows: Count,
    WIDTH: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    column, part = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.program_id(1) // tl.cdiv(RANK, RANKS)
    rank = tl.program_id(1) % tl.cdiv(RANK, RANKS) * RANKS + tl.arange(0, RANKS)[:, None]
    total, step = tl.zeros((RANKS, COLUMNS), tl.float32), tl.num_programs(1) // tl.cdiv(RANK, RANKS) * ROWS
    for start in range(bound(part * ROWS), bound(rows), bound(step)):
        row = start + tl.arange(0, ROWS).to(tl.int64)
        grad = tl.load(GRAD + row[None, :] * grad_row + rank, mask=(row[None, :] < rows) & (rank < RANK), other=0.0)
        total = dot(grad, _masked(X, MASK, x_row, row[:, None], column, rows, WIDTH), total)
    store(PARTIAL + (part * RANK + rank) * WIDTH + column, total, (rank < RANK) & (column < WIDTH))


@Kernel
def _masked_gradient_of_x(
    GRAD: Pointer, A: Pointer, MASK: Pointer, EARLIER: Pointer, OUT: Pointer, grad_row: Stride, rows: Count,
    WIDTH: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column, rank = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, RANKS)
    grad = tl.load(GRAD + row * grad_row + rank[None, :], mask=(row < rows) & (rank[None, :] < RANK), other=0.0)
    a = tl.load(A + rank[:, None] * WIDTH + column, mask=(rank[:, None] < RANK) & (column < WIDTH), other=0.0)
    at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    total = dot(grad, a, tl.zeros((ROWS, COLUMNS), tl.float32)) * load(MASK + at, inside)
    if EARLIER is not None:
        total += load(EARLIER + at, inside)
    store(OUT + at, total, inside)


def _has_kernel(wide: Tensor, narrow: Tensor, rank: int) -> bool:
    is_half = wide.dtype == narrow.dtype != torch.float32
    return is_half and rank <= MOST_RANK and not describe_device(wide.device).lacks_tensor_cores


def _as_bytes(mask: Tensor) -> Tensor:
    return mask.contiguous().view(torch.uint8)


def _ranks(rank: int) -> int:
    return max(power_of_two(rank), 16)


def apply(x: Tensor, mask: Tensor | None) -> Tensor:
    # This is one kernel that reads the booleans directly, whereas `x * mask` would convert each of them.
    return x if mask is None else torch.ops.aten.native_dropout_backward(x, mask.reshape(x.shape), 1.0)


def low_rank(out: Tensor, x: Tensor, mask: Tensor | None, a: Tensor, scale: float) -> None:
    """`out = scale * (x * mask) A'`. `out` may be a slice of a wider matrix's columns."""
    (rows, width), rank = x.shape, len(a)
    if mask is None or not _has_kernel(x, a, rank):
        low_rank_gemm(out, apply(x, mask), a.t(), scale)
        return
    x, x_row = as_rows(x)
    pointers, tiles = (x, _as_bytes(mask), a.contiguous(), out), (width, rank, 16, 4096 // _ranks(rank), _ranks(rank))
    _masked_low_rank((ceil_div(rows, 16), 1), pointers, (x_row, out.stride(0)), (rows, float(scale)), tiles, 2, 4)


def gradient_of_a(x: Tensor, mask: Tensor | None, grad: Tensor) -> Tensor | None:
    """`grad' (x * mask)` in fp32, or None if there is no kernel for it. `grad` is (rows, rank)."""
    (rows, width), rank = x.shape, grad.shape[1]
    if mask is None or not _has_kernel(x, grad, rank):
        return None
    (x, x_row), ranks = as_rows(x), min(_ranks(rank), _ROWS)
    across, down = ceil_div(width, 128), ceil_div(rank, ranks)
    # The result has too few tiles to fill the GPU, so the rows are split among programs too.
    parts = max(min(2 * describe_device(x.device).processors // (across * down), rows // 128), 1)
    partial = x.new_empty((parts, rank, width), dtype=torch.float32)
    pointers, tiles = (x, _as_bytes(mask), grad, partial), (width, rank, 64, 128, ranks)
    _masked_gradient_of_a((across, parts * down), pointers, (x_row, grad.stride(0)), (rows,), tiles, 4, 3)
    return partial.sum(0)


def add_gradient_of_x(total: Tensor | None, grad: Tensor, a: Tensor, mask: Tensor | None) -> Tensor:
    """`(grad A) * mask`, added in place to a contiguous `total` if there is one."""
    (rows, rank), width = grad.shape, a.shape[1]
    if mask is None or not _has_kernel(grad, a, rank):
        term = apply(torch.mm(grad, a), mask)
        return term if total is None else total.add_(term)
    out = grad.new_empty((rows, width)) if total is None else total
    pointers, tiles = (grad, a.contiguous(), _as_bytes(mask), total, out), (width, rank, _ROWS, 128, _ranks(rank))
    grid = ceil_div(rows, _ROWS) * ceil_div(width, 128), 1
    _masked_gradient_of_x(grid, pointers, (grad.stride(0),), (rows,), tiles, 4)
    return out
