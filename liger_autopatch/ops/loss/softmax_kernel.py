"""One Triton kernel over rows of logits `z = scale * x`, or `z = cap * tanh(scale * x)`.

A first pass finds each row's statistics by an online softmax. If their gradients are given, a second pass writes the
gradient of `x`, over `x` itself if asked. Every fused loss is built from these.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from torch import Tensor

from liger_autopatch.core.arithmetic import divide, exp, load, store, tanh
from liger_autopatch.core.runtime import Count, Kernel, Pointer, Real, Stride, Tile, ceil_div, jit, power_of_two, tl

VECTOR = tl.constexpr(8)  # A thread loads this many 16-bit values at once, from an aligned address.


class Transform(NamedTuple):
    scale: float = 1.0
    cap: float | None = None


class Statistics(NamedTuple):
    """One fp32 number a row in each field. `peak` counts as a constant; `peak + log_sum` is the logsumexp."""

    peak: Tensor
    log_sum: Tensor  # log(sum(exp(z - peak)))
    picked: Tensor  # z at the row's target
    total: Tensor  # sum(z)
    expected: Tensor  # sum(softmax(z) * (z - peak))


class StatisticsGradients(NamedTuple):
    log_sum: Tensor | None = None
    picked: Tensor | None = None
    total: Tensor | None = None
    expected: Tensor | None = None


@jit
def transformed(x: Tile, scale: Real, cap: Real, CAPPED: tl.constexpr, PRECISE: tl.constexpr) -> Tile:
    """z and its derivative."""
    if CAPPED:
        squashed = tanh(x * scale, PRECISE)
        z, slope = cap * squashed, (cap * scale) * (1.0 - squashed * squashed)
    else:
        z, slope = x * scale, scale
    return z, slope


@jit
def _read_tile(
    X: Pointer, column: Tile, mask: Tile, state: Tile, target: Tile, scale: Real, cap: Real, CAPPED: tl.constexpr,
    MOMENTS: tl.constexpr, RANKED: tl.constexpr, PRECISE: tl.constexpr,
) -> Tile:  # fmt: skip
    peak, mass, total, moment, others, earlier = state
    x = tl.load(X + column, mask=mask, other=0.0, eviction_policy="evict_last").to(tl.float32)
    z, _ = transformed(x, scale, cap, CAPPED, PRECISE)
    masked = tl.where(mask, z, -float("inf"))

    higher = tl.maximum(peak, tl.max(masked, axis=1, keep_dims=True))
    weight, decay = exp(masked - higher, PRECISE), exp(peak - higher, PRECISE)
    if MOMENTS:
        total += tl.sum(z, axis=1, keep_dims=True)
        moment = decay * (moment + mass * (peak - higher))
        moment += tl.sum(tl.where(mask, weight * (z - higher), 0.0), axis=1, keep_dims=True)
    if RANKED:  # These are the mass without the target's, and the largest logit before the target.
        others = others * decay + tl.sum(tl.where(column == target, 0.0, weight), axis=1, keep_dims=True)
        earlier = tl.maximum(earlier, tl.max(tl.where(column < target, masked, -float("inf")), axis=1, keep_dims=True))
    return higher, mass * decay + tl.sum(weight, axis=1, keep_dims=True), total, moment, others, earlier


@jit
def _log1p(x: Tile) -> Tile:
    """The quotient undoes the rounding of `1 + x`."""
    rounded = 1.0 + x
    return tl.where(rounded == 1.0, x, tl.log(rounded) * divide(x, tl.where(rounded == 1.0, 1.0, rounded - 1.0), True))


@jit
def _gradient(
    x: Tile, row: Tile, grad_picked: Tile, scale: Real, cap: Real, CAPPED: tl.constexpr, EXPECTED: tl.constexpr,
    PRECISE: tl.constexpr,
) -> Tile:  # fmt: skip
    peak, expected, factor, grad_total, grad_expected = row
    z, slope = transformed(x, scale, cap, CAPPED, PRECISE)
    if EXPECTED:
        factor = factor + grad_expected * (1.0 + (z - peak) - expected)
    return (exp(z - peak, PRECISE) * factor + (grad_total + grad_picked)) * slope


@jit
def _write_tile(
    X: Pointer, GRAD: Pointer, column: Tile, mask: Tile, row: Tile, scale: Real, cap: Real, CAPPED: tl.constexpr,
    EXPECTED: tl.constexpr, PRECISE: tl.constexpr,
) -> None:  # fmt: skip
    x = tl.load(X + column, mask=mask, other=0.0, eviction_policy="evict_first").to(tl.float32)
    store(GRAD + column, _gradient(x, row, 0.0, scale, cap, CAPPED, EXPECTED, PRECISE), mask)


@jit
def _per_row(VALUES: Pointer, row: Tile, live: Tile) -> Tile:
    if VALUES is None:
        values = tl.zeros(row.shape, tl.float32)
    else:
        values = load(VALUES + row, live)
    return values


@jit
def _aligned(offset: Tile) -> Tile:
    return (offset + (VECTOR - 1)) // VECTOR * VECTOR


@Kernel
def _softmax_rows(
    X: Pointer, GRAD: Pointer, SOURCE_ROW: Pointer, TARGET: Pointer, STATISTICS: Pointer, GRAD_LOG_SUM: Pointer,
    GRAD_PICKED: Pointer, GRAD_TOTAL: Pointer, GRAD_EXPECTED: Pointer, IS_TOP: Pointer, x_stride: Stride,
    grad_stride: Stride, rows: Count, scale: Real, cap: Real, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, BODY: tl.constexpr, TAIL: tl.constexpr, REALIGNS: tl.constexpr, CAPPED: tl.constexpr,
    MOMENTS: tl.constexpr,
) -> None:  # fmt: skip
    """A row's body is BODY columns, which are read as vectors: whole blocks, and then one tile of TAIL columns.

    The few other columns are its edges. With REALIGNS, the body starts at the row's first aligned address, so some
    edges come before it. The rest follow it.
    """
    PRECISE: tl.constexpr = X.dtype.element_ty == tl.float32
    RANKED: tl.constexpr = IS_TOP is not None
    WHOLE: tl.constexpr = BODY // BLOCK * BLOCK
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    if ROWS == 1:
        live = tl.full((1, 1), True, tl.int1)
    else:
        live = row < rows
    source = row
    if SOURCE_ROW is not None:
        source = tl.load(SOURCE_ROW + row, mask=live, other=0)
    x, lead = X + source * x_stride, 0
    body = x
    if REALIGNS:
        body, lead = X + _aligned(source * x_stride), (_aligned(source * x_stride) - source * x_stride).to(tl.int32)
    lane, tail = tl.arange(0, BLOCK)[None, :], WHOLE + tl.arange(0, TAIL)[None, :]
    edge = tl.arange(0, 2 * VECTOR)[None, :]
    edge += tl.where(edge < lead, 0, BODY)
    in_tail, in_edge = live & (tail < BODY), live & (edge < WIDTH)
    target = tl.load(TARGET + row, mask=live, other=0).to(tl.int32)
    at_target = load(x + target, live)
    picked, _ = transformed(at_target, scale, cap, CAPPED, PRECISE)

    zero = tl.zeros((ROWS, 1), tl.float32)
    lowest = zero - 3.4028234663852886e38  # A peak of -inf would make a masked tile NaN.
    state = (lowest, zero, zero, zero, zero, lowest)
    for start in range(0, WHOLE, BLOCK):
        state = _read_tile(body, start + lane, live, state, target - lead, scale, cap, CAPPED, MOMENTS, RANKED, PRECISE)
    if WHOLE < BODY:
        state = _read_tile(body, tail, in_tail, state, target - lead, scale, cap, CAPPED, MOMENTS, RANKED, PRECISE)
    if BODY < WIDTH:
        state = _read_tile(x, edge, in_edge, state, target, scale, cap, CAPPED, MOMENTS, RANKED, PRECISE)
    peak, mass, total, moment, others, earlier = state
    inverse_mass = divide(zero + 1.0, mass, PRECISE)
    expected = moment * inverse_mass
    log_sum = tl.log(mass)
    if RANKED:
        log_sum = tl.where(picked >= peak, _log1p(others), log_sum)
        tl.store(IS_TOP + row, ((picked >= peak) & (picked > earlier)).to(tl.float32), mask=live)
    if STATISTICS is not None:
        tl.store(STATISTICS + row * 5, tl.where(mass == 0, -float("inf"), peak), mask=live)
        tl.store(STATISTICS + row * 5 + 1, log_sum, mask=live)
        tl.store(STATISTICS + row * 5 + 2, picked, mask=live)
        tl.store(STATISTICS + row * 5 + 3, total, mask=live)
        tl.store(STATISTICS + row * 5 + 4, expected, mask=live)

    if GRAD is not None:
        tl.debug_barrier()  # The picked logit must be read before any thread overwrites it.
        known = (
            peak, expected, _per_row(GRAD_LOG_SUM, row, live) * inverse_mass, _per_row(GRAD_TOTAL, row, live),
            _per_row(GRAD_EXPECTED, row, live) * inverse_mass,
        )  # fmt: skip
        grad = GRAD + source * grad_stride
        grad_body = GRAD + _aligned(source * grad_stride) if REALIGNS else grad
        EXPECTED: tl.constexpr = GRAD_EXPECTED is not None
        # This runs backwards, because what was read last is the likeliest to be cached.
        if BODY < WIDTH:
            _write_tile(x, grad, edge, in_edge, known, scale, cap, CAPPED, EXPECTED, PRECISE)
        if WHOLE < BODY:
            _write_tile(body, grad_body, tail, in_tail, known, scale, cap, CAPPED, EXPECTED, PRECISE)
        for done in range(0, WHOLE, BLOCK):
            column = WHOLE - BLOCK - done + lane
            _write_tile(body, grad_body, column, live, known, scale, cap, CAPPED, EXPECTED, PRECISE)
        tl.debug_barrier()  # The target's entry is written again, which spares a comparison for each column.
        grad_picked = _per_row(GRAD_PICKED, row, live)
        own = _gradient(at_target, known, grad_picked, scale, cap, CAPPED, EXPECTED, PRECISE)
        if RANKED:  # A top target's probability enters as 1 minus the others', which does not cancel as it nears 1.
            grad_log_sum = _per_row(GRAD_LOG_SUM, row, live)
            grad_picked = (grad_picked + grad_log_sum) - grad_log_sum * others * inverse_mass
            known = (peak, expected, zero, known[3], known[4])
            on_top = _gradient(at_target, known, grad_picked, scale, cap, CAPPED, EXPECTED, PRECISE)
            own = tl.where(picked >= peak, on_top, own)
        store(grad + target, own, live)


@functools.cache
def tiling(width: int, is_capped: bool) -> tuple[int, int, int]:
    """A program's rows, columns and warps. On Hopper these take 1.5 x the memory-bound time; tanh wants small tiles."""
    block = min(power_of_two(width), 4096 if is_capped else 16384)
    rows = max(4096 // block, 1)
    return rows, block, max(rows * block // 1024, 8 if is_capped else 4)


def launch(
    x: Tensor, transform: Transform, targets: Tensor, statistics: Tensor | None, moments: bool,
    grad: Tensor | None = None, factors: StatisticsGradients | None = None, source_rows: Tensor | None = None,
    is_top: Tensor | None = None,
) -> None:  # fmt: skip
    """Fills `statistics` (rows x 5; `total` and `expected` only with `moments`) and `grad`, whichever are given.

    `x` and `grad` are (rows, vocabulary). Targets are known to be within the row. `is_top` (rows,) is set to 1 where
    the target is the argmax. With it, `log_sum` and the target's gradient stay precise as its probability nears 1.
    """
    rows, width, factors = targets.shape[0], x.shape[1], factors or StatisticsGradients()
    is_capped = transform.cap is not None
    tile_rows, block, warps = tiling(width, is_capped)
    # Triton takes a stride to be aligned only if 16 divides it. Rows of x and of its gradient must be equally far off.
    vector, strides = VECTOR.value, (x.stride(0), x.stride(0) if grad is None else grad.stride(0))
    is_long = tile_rows == 1
    realigns = is_long and strides[0] % 16 != 0 and (strides[0] - strides[1]) % vector == 0
    body = (width - realigns * (vector - 1)) // vector * vector if is_long else width
    tail = max(power_of_two(body % block), min(block, 32 * warps))
    _softmax_rows(
        (ceil_div(rows, tile_rows), 1),
        (x, grad, source_rows, targets, statistics, *factors, is_top),
        strides,
        (rows, float(transform.scale), float(transform.cap or 0.0)),
        (width, tile_rows, block, body, tail, realigns, is_capped, moments or factors.expected is not None),
        warps,
    )
