"""The Triton kernels of RMSNorm and LayerNorm. `operation.py` has the formula.

A program holds ROWS rows of BLOCK columns. The grid's second axis runs over the groups of a grouped norm and, for a row
wider than a block, over its tiles; each tile then reads the whole row for its statistics.
"""

from __future__ import annotations

from liger_autopatch.core.arithmetic import bound, load, rounded, store
from liger_autopatch.core.runtime import Count, Kernel, Pointer, Real, Stride, Tile, jit, tl
from liger_autopatch.ops.activation.functions import value_and_derivative


@jit
def inverse_root(mean_square: Tile, eps: Real) -> Tile:
    return tl.rsqrt(mean_square + eps)


@jit
def _mean(x: Tile, WIDTH: tl.constexpr) -> Tile:
    return tl.sum(x, axis=1, keep_dims=True) * (1.0 / WIDTH)


@jit
def _gate(GATE: Pointer, mask: Tile, FUNCTION: tl.constexpr) -> Tile:
    return value_and_derivative(load(GATE, mask), FUNCTION, 1.0, GATE.dtype.element_ty == tl.float32)


@jit
def _weight(WEIGHT: Pointer, column: Tile, mask: Tile, OFFSET: tl.constexpr) -> Tile:
    if WEIGHT is None:
        weight = tl.full(column.shape, 1.0, tl.float32)
    else:
        weight = load(WEIGHT + column, mask) + OFFSET
    return weight


@jit
def _copy(SOURCE: Pointer, COPY: Pointer, column: Tile, mask: Tile) -> None:
    if COPY is not None:
        store(COPY + column, load(SOURCE + column, mask), mask)


@jit
def _wide_statistics(
    X: Pointer, first: Tile, live: Tile, eps: Real, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CENTERED: tl.constexpr
) -> Tile:
    """The mean and the inverse standard deviation of rows that span several tiles."""
    lane = tl.arange(0, BLOCK)[None, :]
    mean = tl.zeros(live.shape, tl.float32)
    if CENTERED:
        for start in range(0, WIDTH, BLOCK):
            mean += _mean(load(X + first + start + lane, live & (start + lane < WIDTH)), WIDTH)
    mean_square = tl.zeros(live.shape, tl.float32)
    for start in range(0, WIDTH, BLOCK):
        mask = live & (start + lane < WIDTH)
        x = tl.where(mask, load(X + first + start + lane, mask) - mean, 0.0)
        mean_square += _mean(x * x, WIDTH)
    return mean, inverse_root(mean_square, eps)


@Kernel
def norm_forward(
    X: Pointer, BRANCH: Pointer, GATE: Pointer, WEIGHT: Pointer, BIAS: Pointer, Y: Pointer, SUM: Pointer,
    Y_COPY: Pointer, X_COPY: Pointer, WEIGHT_COPY: Pointer, BIAS_COPY: Pointer,
    x_stride: Stride, branch_stride: Stride, gate_stride: Stride, rows: Count, eps: Real,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, CENTERED: tl.constexpr,
    OFFSET: tl.constexpr, GATE_FUNCTION: tl.constexpr, GATE_FIRST: tl.constexpr, ROUND_FIRST: tl.constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    first = tl.program_id(1) // TILES * WIDTH
    lane = tl.program_id(1) % TILES * BLOCK + tl.arange(0, BLOCK)[None, :]
    column = first + lane
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    mask = (row < rows) & (lane < WIDTH)
    at = row * (WIDTH * GROUPS) + column

    x = load(X + row * x_stride + column, mask)
    weight = _weight(WEIGHT, column, lane < WIDTH, OFFSET)
    if BRANCH is not None:
        x = rounded(x + load(BRANCH + row * branch_stride + column, mask), SUM.dtype.element_ty)
        store(SUM + at, x, mask)
    if X_COPY is not None:
        store(X_COPY + at, x, mask)
    if GATE is not None:
        gate, _ = _gate(GATE + row * gate_stride + column, mask, GATE_FUNCTION)
        if GATE_FIRST:
            x *= gate
    if TILES > 1:
        mean, scale = _wide_statistics(X, row * x_stride + first, row < rows, eps, WIDTH, BLOCK, CENTERED)
        x -= mean
    else:
        if CENTERED:
            x = tl.where(mask, x - _mean(x, WIDTH), 0.0)
        scale = inverse_root(_mean(x * x, WIDTH), eps)

    y = x * scale
    if ROUND_FIRST:
        if BRANCH is not None:
            y = rounded(y, SUM.dtype.element_ty)
        else:
            y = rounded(y, X.dtype.element_ty)
    y *= weight
    if BIAS is not None:
        y += load(BIAS + column, lane < WIDTH)
    if GATE is not None and not GATE_FIRST:
        y *= gate
    store(Y + at, y, mask)
    if Y_COPY is not None:
        store(Y_COPY + at, rounded(y, Y.dtype.element_ty), mask)
    if WEIGHT_COPY is not None or BIAS_COPY is not None:  # noqa: SIM102  (The outer test runs at compile time.)
        if tl.program_id(0) == 0:
            _copy(WEIGHT, WEIGHT_COPY, column, lane < WIDTH)
            _copy(BIAS, BIAS_COPY, column, lane < WIDTH)


@Kernel
def norm_backward(
    X: Pointer, GATE: Pointer, WEIGHT: Pointer, GRAD_Y: Pointer, GRAD_SUM: Pointer, GRAD_X: Pointer,
    GRAD_X_COPY: Pointer, GRAD_GATE: Pointer, PARTIAL_WEIGHT: Pointer, PARTIAL_BIAS: Pointer,
    x_stride: Stride, gate_stride: Stride, grad_y_stride: Stride, grad_sum_stride: Stride, rows: Count, eps: Real,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, CENTERED: tl.constexpr,
    OFFSET: tl.constexpr, GATE_FUNCTION: tl.constexpr, GATE_FIRST: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Each program loops over rows, and keeps its partial sum of the weight's gradient in registers."""
    TILES: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    first = tl.program_id(1) // TILES * WIDTH
    lane = tl.program_id(1) % TILES * BLOCK + tl.arange(0, BLOCK)[None, :]
    column = first + lane
    weight = _weight(WEIGHT, column, lane < WIDTH, OFFSET)
    grad_weight = tl.zeros((ROWS, BLOCK), tl.float32)
    grad_bias = tl.zeros((ROWS, BLOCK), tl.float32)

    for start in tl.range(
        bound(tl.program_id(0) * ROWS), bound(rows), bound(tl.num_programs(0) * ROWS), num_stages=STAGES
    ):
        row = start + tl.arange(0, ROWS)[:, None].to(tl.int64)
        mask = (row < rows) & (lane < WIDTH)
        at = row * (WIDTH * GROUPS) + column
        given = load(X + row * x_stride + column, mask)
        grad_y = load(GRAD_Y + row * grad_y_stride + column, mask)
        if GRAD_SUM is not None:
            grad_sum = load(GRAD_SUM + row * grad_sum_stride + column, mask)
        x, grad = given, grad_y
        if GATE is not None:
            gate, gate_derivative = _gate(GATE + row * gate_stride + column, mask, GATE_FUNCTION)
            if GATE_FIRST:
                x *= gate
            else:
                grad *= gate
        weighted = grad * weight

        if TILES > 1:
            mean, scale = _wide_statistics(X, row * x_stride + first, row < rows, eps, WIDTH, BLOCK, CENTERED)
            x -= mean
            along, level = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, 1), tl.float32)
            for tile in range(0, WIDTH, BLOCK):
                other = tile + tl.arange(0, BLOCK)[None, :]
                inside = (row < rows) & (other < WIDTH)
                part = load(GRAD_Y + row * grad_y_stride + first + other, inside)
                part *= _weight(WEIGHT, first + other, other < WIDTH, OFFSET)
                along += _mean(part * (load(X + row * x_stride + first + other, inside) - mean), WIDTH)
                level += _mean(part, WIDTH)
        else:
            if CENTERED:
                x = tl.where(lane < WIDTH, x - _mean(x, WIDTH), 0.0)
                level = _mean(weighted, WIDTH)
            # Joining the two sums makes them one reduction, so the threads synchronise once.
            mean_square, along = tl.split(_mean(tl.join(x * x, weighted * x), WIDTH))
            scale = inverse_root(mean_square, eps)
        scale = tl.where(row < rows, scale, 0.0)  # With eps = 0 it is infinite past the last row.

        normal = x * scale
        grad_x = weighted - normal * (along * scale)
        if CENTERED:
            grad_x -= level
        grad_x *= scale
        grad_weight += grad * normal
        grad_bias += grad
        if GATE is not None:
            if GATE_FIRST:
                store(GRAD_GATE + at, grad_x * given * gate_derivative, mask)
                grad_x *= gate
            else:
                store(GRAD_GATE + at, grad_y * normal * weight * gate_derivative, mask)
        if GRAD_SUM is not None:
            grad_x += grad_sum
        store(GRAD_X + at, grad_x, mask)
        if GRAD_X_COPY is not None:
            store(GRAD_X_COPY + at, grad_x, mask)

    share = tl.program_id(0).to(tl.int64) * (WIDTH * GROUPS) + column
    if PARTIAL_WEIGHT is not None:
        tl.store(PARTIAL_WEIGHT + share, tl.sum(grad_weight, axis=0, keep_dims=True), mask=lane < WIDTH)
    if PARTIAL_BIAS is not None:
        tl.store(PARTIAL_BIAS + share, tl.sum(grad_bias, axis=0, keep_dims=True), mask=lane < WIDTH)
