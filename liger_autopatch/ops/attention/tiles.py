"""Triton helpers that attention's kernels share. A tile is some consecutive tokens of one head."""

from __future__ import annotations

from liger_autopatch.core.arithmetic import IN_INTERPRETER, LOG2_E, exp, rounded, store, tanh
from liger_autopatch.core.runtime import Pointer, Tile, jit, tl

FAR = tl.constexpr(2**31 - 1)
SEE_NOTHING, AVERAGE = tl.constexpr(0), tl.constexpr(1)  # These are the values of `EmptyRows.ZERO` and `.MEAN`.

# A bias below ABSORBING is a mask, to which adding a score changes nothing. Such scores become HIDDEN, which is small
# enough that a logsumexp can still tell how many of them a query sees.
ABSORBING, HIDDEN = tl.constexpr(-1e30), tl.constexpr(-8192.0)


@jit
def locate(tokens: Tile, heads: Tile, BLOCK: tl.constexpr, IS_REVERSED: tl.constexpr) -> Tile:
    """This program's batch row, head and first token. Under a causal mask, the longest programs then start first."""
    blocks = tl.cdiv(tokens, BLOCK)
    rest = tl.program_id(0) // heads
    block = blocks - 1 - rest % blocks if IS_REVERSED else rest % blocks
    return (rest // blocks).to(tl.int64), (tl.program_id(0) % heads).to(tl.int64), block * BLOCK


@jit
def load_tile(
    X: Pointer, offset: Tile, stride: Tile, start: Tile, stop: Tile, ROWS: tl.constexpr, SIZE: tl.constexpr,
    BLOCK: tl.constexpr, ALIGN: tl.constexpr,
) -> Tile:  # fmt: skip
    """Loads tokens from `start`, with zeros from `stop`. `offset` and `stride` count sixteenths of ALIGN elements."""
    if ALIGN < 16:
        offset, stride = offset // 16 * ALIGN, stride // 16 * ALIGN
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    mask = row < stop - start
    if SIZE < BLOCK:
        mask = mask & (column < SIZE)
    return tl.load(X + (offset + tl.cast(start, tl.int64) * stride) + (row * stride + column), mask=mask, other=0.0)


@jit
def stream_tile(
    X: Pointer, batch: Tile, head: Tile, offset: Tile, stride: Tile, start: Tile, stop: Tile, ROWS: tl.constexpr,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, TMA: tl.constexpr,
) -> Tile:  # fmt: skip
    """Like `load_tile`. With TMA, X is a descriptor of (batch, heads, tokens, SIZE), which ignores `stop`."""
    if TMA:
        tile = X.load([batch.to(tl.int32), head.to(tl.int32), start, 0]).reshape(ROWS, BLOCK)
    else:
        tile = load_tile(X, offset, stride, start, stop, ROWS, SIZE, BLOCK, ALIGN)
    return tile


@jit
def tile_between(
    X: Pointer, offset: Tile, stride: Tile, start: Tile, low: Tile, high: Tile, ROWS: tl.constexpr, SIZE: tl.constexpr,
    BLOCK: tl.constexpr, ALIGN: tl.constexpr,
) -> Tile:  # fmt: skip
    """Like `load_tile`, with zeros before `low` too."""
    if ALIGN < 16:
        offset, stride = offset // 16 * ALIGN, stride // 16 * ALIGN
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    mask = (row >= low - start) & (row < high - start)
    if SIZE < BLOCK:
        mask = mask & (column < SIZE)
    return tl.load(X + (offset + tl.cast(start, tl.int64) * stride) + (row * stride + column), mask=mask, other=0.0)


@jit
def store_tile(
    X: Pointer, x: Tile, batch: Tile, head: Tile, start: Tile, tokens: Tile, HEADS: tl.constexpr, SIZE: tl.constexpr
) -> None:
    """Stores into a contiguous (batch, tokens, HEADS, SIZE) tensor."""
    row, column = tl.arange(0, x.shape[0])[:, None], tl.arange(0, x.shape[1])[None, :]
    corner = X + ((batch * tokens + start) * HEADS + head) * SIZE
    store(corner + (row * (HEADS * SIZE) + column), x, (row < tokens - start) & (column < SIZE))


@jit
def load_ranges(FIRST: Pointer, END: Pointer, query: Tile, stop: Tile, keys: Tile, EMPTY: tl.constexpr) -> Tile:
    """Each query's range of keys, and whether it is empty. Depending on EMPTY, an empty range becomes all the keys."""
    first, end = tl.load(FIRST + query, mask=query < stop, other=0), tl.load(END + query, mask=query < stop, other=0)
    is_empty = first >= end
    if EMPTY != SEE_NOTHING:
        first, end = tl.where(is_empty, 0, first), tl.where(is_empty & (query < stop), keys, end)
    return first, end, is_empty


@jit
def key_span(first: Tile, end: Tile, is_empty: Tile, is_live: Tile) -> Tile:
    """The keys that some query of a tile sees, and those that all of them see, which need no mask."""
    sees = first < end
    high = tl.max(tl.where(sees, end, 0))
    low = tl.minimum(tl.min(tl.where(sees, first, FAR)), high)
    return low, high, tl.max(first), tl.min(tl.where(is_live, tl.where(is_empty, 0, end), FAR))


@jit
def masked(scores: Tile, key: Tile, first: Tile, end: Tile, is_empty: Tile, EMPTY: tl.constexpr) -> Tile:
    if EMPTY == AVERAGE:
        scores = tl.where(is_empty, 0.0, scores)
    return tl.where((key >= first) & (key < end), scores, float("-inf"))


@jit
def _nearest_tf32(x: Tile) -> Tile:
    """Tensor cores would truncate instead, which has twice the error of cuBLAS and biases every matmul to zero."""
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@jit
def matmul(a: Tile, b: Tile, total: Tile, PRECISION: tl.constexpr) -> Tile:
    """`total + a @ b`, with `a` rounded to the dtype of `b`. `total` may be None."""
    if IN_INTERPRETER:
        a, b = rounded(a.to(tl.float32), b.dtype), b.to(tl.float32)
    if PRECISION == "tf32":
        result = tl.dot(_nearest_tf32(a), _nearest_tf32(b), total, input_precision="tf32")
    elif PRECISION == "ieee":
        result = tl.dot(a, b, total, input_precision="ieee")
    else:
        result = tl.dot(a.to(b.dtype), b, total)
    return result


# Exponents are in base 2, which the hardware has, unless PRECISION is "ieee": converting them costs fp32's last bits.


@jit
def in_base(x: Tile, PRECISION: tl.constexpr) -> Tile:
    return x if PRECISION == "ieee" else x * LOG2_E


@jit
def power(x: Tile, PRECISION: tl.constexpr) -> Tile:
    return exp(x, True) if PRECISION == "ieee" else tl.exp2(x)


@jit
def scores_of(a: Tile, b: Tile, inner_scale: Tile, IS_CAPPED: tl.constexpr, PRECISION: tl.constexpr) -> Tile:
    """The scores divided by `outer_scale`. It is applied later, in one instruction with the softmax's shift."""
    if IN_INTERPRETER and PRECISION == "ieee":
        # Backward swaps `a` and `b`, and must match forward bit for bit. A GPU sums in the same order; BLAS may not.
        scores = tl.sum(a[:, None, :] * b[None, :, :], 2)
    else:
        scores = matmul(a, tl.trans(b), None, PRECISION)
    if IS_CAPPED:
        scores = tanh(scores * inner_scale, PRECISION == "ieee")
    return scores


@jit
def load_origins(ORIGINS: Pointer, query: Tile, queries: Tile) -> Tile:
    """Where column 0 of each query's row would lie in the flat row."""
    if ORIGINS is None:
        origin = tl.zeros_like(query)
    else:
        origin = tl.load(ORIGINS + query, mask=query < queries, other=0)
    return origin


@jit
def load_bias(BIAS: Pointer, query: Tile, key: Tile, stride: Tile, queries: Tile, keys: Tile) -> Tile:
    """`query` and `key` count from the start of their row. Outside the bias, as for bucket padding, it gives zeros."""
    is_inside = (query >= 0) & (query < queries) & (key >= 0) & (key < keys)
    return tl.load(BIAS + (query * stride + key), mask=is_inside, other=0.0)


@jit
def biased(scores: Tile, outer_scale: Tile, bias: Tile) -> Tile:
    """The whole scores, with `outer_scale` applied."""
    bias = bias.to(tl.float32)
    return tl.where((bias < ABSORBING) & (bias > float("-inf")), HIDDEN, scores * outer_scale + bias)


@jit
def _scrambled(x: Tile) -> Tile:
    """MurmurHash3's finalizer, on uint32."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@jit
def is_kept(SEED: Pointer, batch_head: Tile, query: Tile, key: Tile, threshold: Tile) -> Tile:
    """The dropout mask. It hashes the position, so it is the same in every tiling and in `operation.kept`."""
    of_head = _scrambled(tl.load(SEED).to(tl.uint32) + batch_head.to(tl.uint32))
    of_query = _scrambled(of_head + query.to(tl.uint32))
    of_key = _scrambled(tl.load(SEED + 1).to(tl.uint32) + key.to(tl.uint32))
    return (_scrambled(of_query ^ of_key) >> 8).to(tl.int32) >= threshold
