"""Triton helpers that the chunked scan's kernels share. A tile is one chunk of one head, or a part of a state.

A matmul's operand is a tuple of terms that add up to it. bf16 has too few bits for a state, so any other dtype is split
into two or three bf16 terms. Kernels hand such tiles to each other as terms too, so that each is split once.

A `place` is a chunk's flat index in (batch, heads, chunks).
"""

# The helpers grow tuples in static loops, and cannot annotate them, because Triton would evaluate the annotation.
# mypy: disable-error-code="assignment"

from __future__ import annotations

from liger_autopatch.core.arithmetic import exp, narrowed, store
from liger_autopatch.core.runtime import Pointer, Tile, jit, tl

# These index the rows of a chunk's factors, which have one number for each token.
HIGH, LOW = tl.constexpr(0), tl.constexpr(1)  # HIGH + LOW is the log of the decay since the chunk's start.
FROM_START, BETA = tl.constexpr(2), tl.constexpr(3)
QUERY_SCALE, KEY_SCALE = tl.constexpr(4), tl.constexpr(5)  # one over the L2 norm, or one
READ = tl.constexpr(6)  # FROM_START times QUERY_SCALE and the call's scale
ERASE = tl.constexpr(7)  # FROM_START times KEY_SCALE
WRITE = tl.constexpr(8)  # the decay until the chunk's end, times KEY_SCALE
FACTOR_ROWS = tl.constexpr(9)
INVERSE_TERMS = tl.constexpr(3)  # When keys repeat, the decay's gradient comes from sums that nearly cancel.


@jit
def _operand(terms: Tile) -> Tile:
    """Ends the terms with a scalar, which marks where one operand stops and the next begins.

    Triton 3.6 and older flatten tuples to tell a function's variants apart. Without the mark, a matmul of one term by
    two would silently run the code for two by one.
    """
    return terms + (tl.full((), 0, tl.int32),)  # noqa: RUF005


@jit
def split(x: Tile, PRECISE: tl.constexpr, TERMS: tl.constexpr = 2) -> Tile:
    """The terms of `x`. With PRECISE there is one, in fp32."""
    terms = ()
    if PRECISE:
        terms += (x.to(tl.float32),)
    elif x.dtype == tl.bfloat16:
        terms += (narrowed(x, tl.bfloat16),)
    else:
        rest = x.to(tl.float32)
        for _ in tl.static_range(TERMS - 1):
            # This rounds to bf16 in integer arithmetic. A cast there and back is scalar, at a quarter of the rate.
            term = ((rest.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
            terms += (narrowed(term, tl.bfloat16),)
            rest -= term
        terms += (narrowed(rest, tl.bfloat16),)
    return _operand(terms)


@jit
def transposed(terms: Tile) -> Tile:
    result = ()
    for index in tl.static_range(len(terms) - 1):
        result += (tl.trans(terms[index]),)
    return _operand(result)


@jit
def matmul(a: Tile, b: Tile, total: Tile = None) -> Tile:
    """`total + a @ b`, without the products that are smaller than fp32's rounding."""
    for i in tl.static_range(len(a) - 1):
        for j in tl.static_range(len(b) - 1):
            if i + j < 3:
                total = tl.dot(a[i], b[j], total, input_precision="ieee")
    return total


@jit
def identity(SIZE: tl.constexpr) -> Tile:
    """A matmul by this gives a loaded tile the layout of a matmul's result, with no trip through shared memory."""
    lane = tl.arange(0, SIZE)
    return split(tl.where(lane[:, None] == lane[None, :], 1.0, 0.0), False, 1)


@jit
def load_tile(
    X: Pointer, stride: Tile, rows: Tile, columns: Tile, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    SHIFT: tl.constexpr = 0,
) -> Tile:  # fmt: skip
    """Loads a tile in its own dtype, with zeros past `rows` and `columns`.

    The tile starts at `X + SHIFT`. Tiles that differ only in that constant share the registers of their addresses.
    """
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return tl.load(X + (row * stride + column) + SHIFT, mask=(row < rows) & (column < columns), other=0.0)


@jit
def store_tile(X: Pointer, x: Tile, stride: Tile, rows: Tile, columns: Tile, SHIFT: tl.constexpr = 0) -> None:
    row, column = tl.arange(0, x.shape[0])[:, None], tl.arange(0, x.shape[1])[None, :]
    store(X + (row * stride + column) + SHIFT, x, (row < rows) & (column < columns))


@jit
def load_terms(
    X: Pointer, place: Tile, top: Tile, left: Tile, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, TERMS: tl.constexpr = 2,
) -> Tile:  # fmt: skip
    """Loads a tile's terms from X, which is (places, TERMS, HEIGHT, WIDTH). An fp32 X has one term."""
    STORED: tl.constexpr = 1 if X.dtype.element_ty == tl.float32 else TERMS
    X += (place * (STORED * HEIGHT) + top) * WIDTH + left
    terms = ()
    for index in tl.static_range(STORED):
        term = load_tile(X, WIDTH, HEIGHT - top, WIDTH - left, ROWS, COLUMNS, index * HEIGHT * WIDTH)
        terms += (narrowed(term, term.dtype),)
    return _operand(terms)


@jit
def store_terms(
    X: Pointer, terms: Tile, place: Tile, top: Tile, left: Tile, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> None:  # fmt: skip
    X += (place * ((len(terms) - 1) * HEIGHT) + top) * WIDTH + left
    for index in tl.static_range(len(terms) - 1):
        store_tile(X, terms[index], WIDTH, HEIGHT - top, WIDTH - left, index * HEIGHT * WIDTH)


@jit
def factor(FACTORS: Pointer, ROW: tl.constexpr, CHUNK: tl.constexpr) -> Tile:
    return tl.load(FACTORS + ROW * CHUNK + tl.arange(0, CHUNK))


@jit
def decays(high: Tile, low: Tile, PRECISE: tl.constexpr) -> Tile:
    """The decay from each column's token to each row's token, or zero where the row's is the earlier one."""
    token = tl.arange(0, high.shape[0])
    gap = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    return exp(tl.where(token[:, None] >= token[None, :], gap, float("-inf")), PRECISE)


@jit
def inverse_norm(x: Tile, eps: Tile, PRECISE: tl.constexpr) -> Tile:
    """One over the L2 norm of each row."""
    wide = x.to(tl.float32)
    square = tl.sum(wide * wide, 1) + eps
    if PRECISE:
        result = tl.div_rn(tl.full(square.shape, 1.0, tl.float32), tl.sqrt_rn(square))
    else:
        result = tl.rsqrt(square)
    return result
