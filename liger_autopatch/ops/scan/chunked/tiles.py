"""Triton helpers that the chunked scan's kernels share. A tile is one chunk of one head, or a part of a state."""

from __future__ import annotations

from liger_autopatch.core.arithmetic import IN_INTERPRETER, exp, rounded, store
from liger_autopatch.core.runtime import Pointer, Tile, jit, tl

# These index the rows of a chunk's factors. HIGH + LOW is the log of the decay since the chunk's start.
HIGH, LOW, FROM_START, TO_END = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
BETA, QUERY_SCALE, KEY_SCALE = tl.constexpr(4), tl.constexpr(5), tl.constexpr(6)
FACTOR_ROWS = tl.constexpr(7)


@jit
def _in_bf16(a: Tile, b: Tile, total: Tile) -> Tile:
    if IN_INTERPRETER:
        result = tl.dot(rounded(a.to(tl.float32), tl.bfloat16), rounded(b.to(tl.float32), tl.bfloat16), total)
    else:
        result = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), total)
    return result


@jit
def _remainder(x: Tile) -> Tile:
    return x.to(tl.float32) - rounded(x.to(tl.float32), tl.bfloat16)


@jit
def matmul(a: Tile, b: Tile, total: Tile, PRECISE: tl.constexpr) -> Tile:
    """`total + a @ b`. A wider operand is split into two bf16 terms, because one is less accurate than eager."""
    if PRECISE:
        result = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        result = _in_bf16(a, b, total)
        if a.dtype != tl.bfloat16:
            result = _in_bf16(_remainder(a), b, result)
        if b.dtype != tl.bfloat16:
            result = _in_bf16(a, _remainder(b), result)
    return result


@jit
def matmul_3_terms(a: Tile, b: Tile, total: Tile, PRECISE: tl.constexpr, IS_NEEDED: tl.constexpr = True) -> Tile:
    """Uses three bf16 terms, because the decay's gradient comes from sums that nearly cancel when keys repeat."""
    if IS_NEEDED and not PRECISE:
        if a.dtype != tl.bfloat16:
            total = _in_bf16(_remainder(_remainder(a)), b, total)
        if b.dtype != tl.bfloat16:
            total = _in_bf16(a, _remainder(_remainder(b)), total)
        if a.dtype != tl.bfloat16 and b.dtype != tl.bfloat16:
            total = _in_bf16(_remainder(a), _remainder(b), total)
    return matmul(a, b, total, PRECISE)


@jit
def load_tile(
    X: Pointer, stride: Tile, rows: Tile, columns: Tile, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> Tile:  # fmt: skip
    """Loads a tile in its own dtype, with zeros past `rows` and `columns`."""
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return tl.load(X + (row * stride + column), mask=(row < rows) & (column < columns), other=0.0)


@jit
def store_tile(X: Pointer, x: Tile, stride: Tile, rows: Tile, columns: Tile) -> None:
    row, column = tl.arange(0, x.shape[0])[:, None], tl.arange(0, x.shape[1])[None, :]
    store(X + (row * stride + column), x, (row < rows) & (column < columns))


@jit
def factor(FACTORS: Pointer, ROW: tl.constexpr, CHUNK: tl.constexpr) -> Tile:
    return tl.load(FACTORS + ROW * CHUNK + tl.arange(0, CHUNK))


@jit
def decays(FACTORS: Pointer, CHUNK: tl.constexpr, IS_TRANSPOSED: tl.constexpr, PRECISE: tl.constexpr) -> Tile:
    """The decay from each column's token to each row's token."""
    high, low, token = factor(FACTORS, HIGH, CHUNK), factor(FACTORS, LOW, CHUNK), tl.arange(0, CHUNK)
    gap = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    if IS_TRANSPOSED:
        gap = tl.where(token[:, None] <= token[None, :], -gap, float("-inf"))
    else:
        gap = tl.where(token[:, None] >= token[None, :], gap, float("-inf"))
    return exp(gap, PRECISE)


@jit
def carried(state: Tile, update: Tile, FACTORS: Pointer, CHUNK: tl.constexpr) -> Tile:
    """Decays a state over one chunk and adds `update`. An fp32 scan has many short chunks, so its state is fp64."""
    if state.dtype == tl.float64:
        high, low = tl.load(FACTORS + HIGH * CHUNK + CHUNK - 1), tl.load(FACTORS + LOW * CHUNK + CHUNK - 1)
        result = state * tl.exp(high.to(tl.float64) + low.to(tl.float64)) + update.to(tl.float64)
    else:
        result = state * tl.load(FACTORS + FROM_START * CHUNK + CHUNK - 1) + update
    return result


@jit
def first_state(
    STATE: Pointer, offset: Tile, values: Tile, KEY: tl.constexpr, VALUE: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, PRECISE: tl.constexpr,
) -> Tile:  # fmt: skip
    state = tl.zeros((VALUES, KEYS), tl.float32)
    if STATE is not None:
        state = tl.trans(load_tile(STATE + offset, VALUE, KEY, values, KEYS, VALUES)).to(tl.float32)
    if PRECISE:
        state = state.to(tl.float64)
    return state


@jit
def inverse_root(x: Tile) -> Tile:
    return tl.div_rn(tl.full(x.shape, 1.0, tl.float32), tl.sqrt_rn(x))
