"""The kernels of `masked.py`. A matmul serves up to three adapters, and the pointers of absent ones are None.

A tile is (warps, rows, 32). Each warp has the columns of one word of a bit mask, and its own matmul, so no two warps
mask the same element. `BITS` holds the 32 powers of two, or is None if the masks have a byte an element. Triton masks a
matmul's operand in its registers only if every term is loaded. With computed powers, the operand would go through
shared memory again.
"""

from __future__ import annotations

from liger_autopatch.core.arithmetic import bound, load, narrowed, store
from liger_autopatch.core.runtime import Count, Kernel, Pointer, Real, Stride, Tile, jit, tl
from liger_autopatch.ops.common.matmul import dot


@jit
def _columns(start: Tile, WARPS: tl.constexpr) -> Tile:
    """Each warp's first column, and all of its columns."""
    first = start + tl.arange(0, WARPS)[:, None, None] * 32
    return first, first + tl.arange(0, 32)[None, None, :]


@jit
def _load_mask(MASK: Pointer, row: Tile, first: Tile, rows: Count, WIDTH: tl.constexpr) -> Tile:
    if MASK.dtype.element_ty == tl.int32:
        mask = tl.load(MASK + row * tl.cdiv(WIDTH, 32) + first // 32, mask=(row < rows) & (first < WIDTH), other=0)
    else:
        column = first + tl.arange(0, 32)[None, None, :]
        mask = tl.load(MASK + row * WIDTH + column, mask=(row < rows) & (column < WIDTH), other=0)
    return mask


@jit
def _masked(x: Tile, MASK: Pointer, BITS: Pointer, row: Tile, first: Tile, rows: Count, WIDTH: tl.constexpr) -> Tile:
    """`x * mask`. It multiplies and does not select, so a dropped NaN spreads as in stock."""
    mask = _load_mask(MASK, row, first, rows, WIDTH)
    if BITS is not None:
        mask = mask & tl.load(BITS + tl.arange(0, 32)[None, None, :])
    return narrowed(x, x.dtype) * narrowed(tl.where(mask != 0, 1.0, 0.0), x.dtype)


@jit
def _for_each_warp(tile: Tile, WARPS: tl.constexpr) -> Tile:
    return tl.broadcast_to(tile, (WARPS, tile.shape[1], tile.shape[2]))


@Kernel
def masked_input(
    X: Pointer, MASK: Pointer, OUT: Pointer, x_row: Stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """`x * mask` for a bit mask, where cuBLAS does the matmuls."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    word = tl.load(MASK + row * tl.cdiv(WIDTH, 32) + column // 32, mask=column < WIDTH, other=0)
    x = load(X + row * x_row + column, column < WIDTH)
    store(OUT + row * WIDTH + column, x * tl.where(word >> column % 32 & 1 != 0, 1.0, 0.0), column < WIDTH)


@Kernel
def masked_low_rank_by_bytes(
    X: Pointer, MASK: Pointer, A: Pointer, OUT: Pointer, x_row: Stride, out_row: Stride, rows: Count, scale: Real,
    WIDTH: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """This serves one adapter, and its tiles are (rows, columns)."""
    row, rank = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, RANKS)[None, :]
    total = tl.zeros((ROWS, RANKS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        inner = start + tl.arange(0, COLUMNS)
        a = tl.load(A + rank * WIDTH + inner[:, None], mask=(rank < RANK) & (inner[:, None] < WIDTH), other=0.0)
        column = inner[None, :]
        inside = (row < rows) & (column < WIDTH)
        x = tl.load(X + row * x_row + column, mask=inside, other=0.0)
        total = dot((x.to(tl.float32) * load(MASK + row * WIDTH + column, inside)).to(x.dtype), a, total)
    store(OUT + row * out_row + rank, total * scale, (row < rows) & (rank < RANK))


@Kernel
def masked_low_rank(
    X: Pointer, MASK0: Pointer, MASK1: Pointer, MASK2: Pointer, BITS: Pointer, A: Pointer, OUT: Pointer, x_row: Stride,
    out_row: Stride, rows: Count, scale: Real, WIDTH: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr,
    ROWS: tl.constexpr, WARPS: tl.constexpr,
) -> None:  # fmt: skip
    own = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row, rank = own[None, :, None], tl.arange(0, RANKS)[None, None, :]
    total0 = tl.zeros((WARPS, ROWS, RANKS), tl.float32)
    total1, total2 = total0, total0
    for start in range(0, WIDTH, WARPS * 32):
        first, column = _columns(start, WARPS)
        x = tl.load(X + row * x_row + column, mask=(row < rows) & (column < WIDTH), other=0.0)
        inner = first + tl.arange(0, 32)[None, :, None]
        a_at, inside = A + rank * WIDTH + inner, (rank < RANK) & (inner < WIDTH)
        total0 = dot(_masked(x, MASK0, BITS, row, first, rows, WIDTH), tl.load(a_at, mask=inside, other=0.0), total0)
        if MASK1 is not None:
            a = tl.load(a_at + RANK * WIDTH, mask=inside, other=0.0)
            total1 = dot(_masked(x, MASK1, BITS, row, first, rows, WIDTH), a, total1)
        if MASK2 is not None:
            a = tl.load(a_at + 2 * RANK * WIDTH, mask=inside, other=0.0)
            total2 = dot(_masked(x, MASK2, BITS, row, first, rows, WIDTH), a, total2)
    ranks = tl.arange(0, RANKS)[None, :]
    out_at, is_real = OUT + own[:, None] * out_row + ranks, (own[:, None] < rows) & (ranks < RANK)
    store(out_at, tl.sum(total0, 0) * scale, is_real)
    if MASK1 is not None:
        store(out_at + RANK, tl.sum(total1, 0) * scale, is_real)
    if MASK2 is not None:
        store(out_at + 2 * RANK, tl.sum(total2, 0) * scale, is_real)


@Kernel
def masked_gradient_of_a(
    X: Pointer, MASK0: Pointer, MASK1: Pointer, MASK2: Pointer, BITS: Pointer, GRAD: Pointer, PARTIAL: Pointer,
    x_row: Stride, grad_row: Stride, part_size: Stride, rows: Count, WIDTH: tl.constexpr, RANK: tl.constexpr,
    RANKS: tl.constexpr, ROWS: tl.constexpr, WARPS: tl.constexpr,
) -> None:  # fmt: skip
    DOWN: tl.constexpr = (RANK + RANKS - 1) // RANKS
    first, column = _columns(tl.program_id(0) // DOWN * (WARPS * 32), WARPS)
    part, rank = tl.program_id(1), tl.program_id(0) % DOWN * RANKS + tl.arange(0, RANKS)[None, :, None]
    total0 = tl.zeros((WARPS, RANKS, 32), tl.float32)
    total1, total2 = total0, total0
    for start in range(bound(part * ROWS), bound(rows), bound(tl.num_programs(1) * ROWS)):
        own = start + tl.arange(0, ROWS).to(tl.int64)
        row, inner = own[None, :, None], own[None, None, :]
        x = tl.load(X + row * x_row + column, mask=(row < rows) & (column < WIDTH), other=0.0)
        grad_at, inside = GRAD + inner * grad_row + rank, (inner < rows) & (rank < RANK)
        grad = _for_each_warp(tl.load(grad_at, mask=inside, other=0.0), WARPS)
        total0 = dot(grad, _masked(x, MASK0, BITS, row, first, rows, WIDTH), total0)
        if MASK1 is not None:
            grad = _for_each_warp(tl.load(grad_at + RANK, mask=inside, other=0.0), WARPS)
            total1 = dot(grad, _masked(x, MASK1, BITS, row, first, rows, WIDTH), total1)
        if MASK2 is not None:
            grad = _for_each_warp(tl.load(grad_at + 2 * RANK, mask=inside, other=0.0), WARPS)
            total2 = dot(grad, _masked(x, MASK2, BITS, row, first, rows, WIDTH), total2)
    out_at, is_real = PARTIAL + part * part_size + rank * WIDTH + column, (rank < RANK) & (column < WIDTH)
    store(out_at, total0, is_real)
    if MASK1 is not None:
        store(out_at + RANK * WIDTH, total1, is_real)
    if MASK2 is not None:
        store(out_at + 2 * RANK * WIDTH, total2, is_real)


@jit
def _term(
    GRAD: Pointer, a: Tile, MASK: Pointer, in_grad: Tile, row: Tile, first: Tile, rows: Count, WIDTH: tl.constexpr
) -> Tile:
    grad = _for_each_warp(tl.load(GRAD, mask=in_grad, other=0.0), a.shape[0])
    term = dot(grad, a, tl.zeros((a.shape[0], row.shape[1], 32), tl.float32))
    mask = _load_mask(MASK, row, first, rows, WIDTH)
    if MASK.dtype.element_ty == tl.int32:
        mask = mask & 1 << tl.arange(0, 32)[None, None, :]
    return term * tl.where(mask != 0, 1.0, 0.0)


@Kernel
def masked_gradient_of_x(
    GRAD: Pointer, A0: Pointer, A1: Pointer, A2: Pointer, MASK0: Pointer, MASK1: Pointer, MASK2: Pointer,
    EARLIER: Pointer, OUT: Pointer, grad_row: Stride, rows: Count, WIDTH: tl.constexpr, RANK: tl.constexpr,
    RANKS: tl.constexpr, ROWS: tl.constexpr, WARPS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    first, column = _columns(tl.program_id(0) * (WARPS * 32), WARPS)
    rank, inner = tl.arange(0, RANKS)[None, None, :], tl.arange(0, RANKS)[None, :, None]
    in_a, at_a = (inner < RANK) & (column < WIDTH), inner * WIDTH + column
    a0 = tl.load(A0 + at_a, mask=in_a, other=0.0)
    if MASK1 is not None:
        a1 = tl.load(A1 + at_a, mask=in_a, other=0.0)
    if MASK2 is not None:
        a2 = tl.load(A2 + at_a, mask=in_a, other=0.0)
    # Unless the loop names its stages, Triton prefetches only a matmul's operands, and not the masks.
    step = tl.num_programs(1) * ROWS
    for start in tl.range(bound(tl.program_id(1) * ROWS), bound(rows), bound(step), num_stages=STAGES):
        row = start + tl.arange(0, ROWS).to(tl.int64)[None, :, None]
        grad_at, in_grad = GRAD + row * grad_row + rank, (row < rows) & (rank < RANK)
        total = _term(grad_at, a0, MASK0, in_grad, row, first, rows, WIDTH)
        if MASK1 is not None:
            total += _term(grad_at + RANK, a1, MASK1, in_grad, row, first, rows, WIDTH)
        if MASK2 is not None:
            total += _term(grad_at + 2 * RANK, a2, MASK2, in_grad, row, first, rows, WIDTH)
        at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
        if EARLIER is not None:
            total += load(EARLIER + at, inside)
        store(OUT + at, total, inside)
