"""The chunked scan's forward kernels. `operation.py` has the formula.

In a chunk that starts from the state S, the tokens write U = beta V, or with the delta rule U = T beta (V - e K S).
Here e is each token's decay since the chunk's start, and T undoes what its earlier tokens have written to the same key.
"""

from __future__ import annotations

from liger_autopatch.core.arithmetic import bound, exp, load
from liger_autopatch.core.runtime import Count, Kernel, Pointer, Real, Stride, Tile, jit, tl
from .tiles import (
    BETA,
    FACTOR_ROWS,
    FROM_START,
    HIGH,
    KEY_SCALE,
    LOW,
    QUERY_SCALE,
    TO_END,
    carried,
    decays,
    factor,
    first_state,
    inverse_root,
    load_tile,
    matmul,
    matmul_3_terms,
    store_tile,
)

RESET = tl.constexpr(-1e4)  # This log decay erases the state, as at a document's start.


@jit
def _inverse(lower: Tile, CHUNK: tl.constexpr, PRECISE: tl.constexpr) -> Tile:
    """Inverts the identity plus a strictly lower triangular matrix. Each round merges the diagonal blocks in pairs.

    A power series would take as many matmuls, but its terms cancel badly when keys repeat.
    """
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where((row ^ column) == 1, -lower, 0.0))
    for level in range(1, CHUNK.bit_length() - 1):
        joins = tl.where((row ^ column) >> level == 1, lower, 0.0)
        inverse -= matmul_3_terms(matmul_3_terms(inverse, joins, None, PRECISE), inverse, None, PRECISE)
    return inverse


@Kernel
def scan_prepare(
    Q: Pointer, K: Pointer, LOG_DECAY: Pointer, STRENGTH: Pointer, DOCUMENTS: Pointer, FACTORS: Pointer,
    INVERSE: Pointer, q_batch: Stride, q_token: Stride, q_head: Stride, k_batch: Stride, k_token: Stride,
    k_head: Stride, length: Count, scale: Real, eps: Real, NORMALISES: tl.constexpr, HEADS: tl.constexpr,
    GROUP: tl.constexpr, KEY: tl.constexpr, KEYS: tl.constexpr, CHUNK: tl.constexpr, PRECISE: tl.constexpr,
) -> None:  # fmt: skip
    """Computes everything that a chunk needs and that does not depend on the state."""
    place, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(length, CHUNK)
    batch, head, start = place // chunks // HEADS, place // chunks % HEADS, place % chunks * CHUNK
    token = tl.arange(0, CHUNK)
    is_real, at = token < length - start, batch * length + start + token
    steps = load(LOG_DECAY + at * HEADS + head, is_real)
    is_reset = steps < RESET
    if DOCUMENTS is not None:
        has_previous = is_real & (start + token > 0)
        is_reset |= tl.load(DOCUMENTS + at, has_previous, 0) != tl.load(DOCUMENTS + at - 1, has_previous, 0)
    steps = tl.where(is_reset, RESET, steps).to(tl.float64)
    total = tl.cumsum(steps, 0)
    high, beta = total.to(tl.float32), load(STRENGTH + at * HEADS + head, is_real)
    low = (total - high.to(tl.float64)).to(tl.float32)

    query_scale, key_scale = tl.full((CHUNK,), 1.0, tl.float32) * scale, tl.full((CHUNK,), 1.0, tl.float32)
    Q += batch * q_batch + start * q_token + head // GROUP * q_head
    K += batch * k_batch + start * k_token + head // GROUP * k_head
    if NORMALISES:
        wide = load_tile(Q, q_token, length - start, KEY, CHUNK, KEYS).to(tl.float32)
        query_scale *= inverse_root(tl.sum(wide * wide, 1) + eps)
        wide = load_tile(K, k_token, length - start, KEY, CHUNK, KEYS).to(tl.float32)
        key_scale = inverse_root(tl.sum(wide * wide, 1) + eps)
    FACTORS += place * (FACTOR_ROWS * CHUNK) + token
    tl.store(FACTORS + HIGH * CHUNK, high)
    tl.store(FACTORS + LOW * CHUNK, low)
    tl.store(FACTORS + FROM_START * CHUNK, exp(high, PRECISE))
    tl.store(FACTORS + TO_END * CHUNK, exp((tl.sum(steps, 0) - total).to(tl.float32), PRECISE))
    tl.store(FACTORS + BETA * CHUNK, beta)
    tl.store(FACTORS + QUERY_SCALE * CHUNK, query_scale)
    tl.store(FACTORS + KEY_SCALE * CHUNK, key_scale)
    if INVERSE is not None:
        k = load_tile(K, k_token, length - start, KEY, CHUNK, KEYS)
        gap = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
        left = exp(tl.where(token[:, None] > token[None, :], gap, float("-inf")), PRECISE)
        lower = matmul(k, tl.trans(k), None, PRECISE) * left * ((beta * key_scale)[:, None] * key_scale[None, :])
        store_tile(INVERSE + place * (CHUNK * CHUNK), _inverse(lower, CHUNK, PRECISE), CHUNK, CHUNK, CHUNK)


@Kernel
def scan_forward(
    Q: Pointer, K: Pointer, V: Pointer, FACTORS: Pointer, INVERSE: Pointer, SKIP: Pointer, INITIAL: Pointer,
    OUT: Pointer, FINAL: Pointer, STATES: Pointer, WRITES: Pointer, q_batch: Stride, q_token: Stride, q_head: Stride,
    k_batch: Stride, k_token: Stride, k_head: Stride, v_batch: Stride, v_token: Stride, v_head: Stride, length: Count,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, CHUNK: tl.constexpr, PRECISE: tl.constexpr,
) -> None:  # fmt: skip
    """A program carries some value columns of one head's state along a row. For backward, it stores STATES and WRITES.

    Tiles are transposed, so that the state is always a matmul's left operand and stays in registers.
    """
    row, column, chunks = tl.program_id(0).to(tl.int64), tl.program_id(1) * VALUES, tl.cdiv(length, CHUNK)
    batch, head, values = row // HEADS, row % HEADS, VALUE - column
    Q += batch * q_batch + head // GROUP * q_head
    K += batch * k_batch + head // GROUP * k_head
    V += batch * v_batch + head * v_head + column
    state = first_state(INITIAL, row * (KEY * VALUE) + column, values, KEY, VALUE, KEYS, VALUES, PRECISE)
    for chunk in range(0, bound(chunks)):
        start, place, tokens = tl.cast(chunk, tl.int64) * CHUNK, row * chunks + chunk, length - chunk * CHUNK
        own, at = FACTORS + place * (FACTOR_ROWS * CHUNK), ((batch * length + start) * HEADS + head) * VALUE + column
        k = load_tile(K + start * k_token, k_token, tokens, KEY, CHUNK, KEYS)
        v = tl.trans(load_tile(V + start * v_token, v_token, tokens, values, CHUNK, VALUES)).to(tl.float32)
        from_start, key_scale = factor(own, FROM_START, CHUNK)[None, :], factor(own, KEY_SCALE, CHUNK)
        before, beta = state.to(tl.float32), factor(own, BETA, CHUNK)[None, :]
        if INVERSE is None:
            writes = beta * v
        else:
            residual = beta * (v - from_start * key_scale[None, :] * matmul(before, tl.trans(k), None, PRECISE))
            inverse = load_tile(INVERSE + place * (CHUNK * CHUNK), CHUNK, CHUNK, CHUNK, CHUNK, CHUNK)
            writes = matmul(residual, tl.trans(inverse), None, PRECISE)
        if OUT is None:
            store_tile(STATES + (place * VALUE + column) * KEY, before, KEY, values, KEY)
            store_tile(WRITES + at, tl.trans(writes), HEADS * VALUE, tokens, values)
        else:
            q = tl.trans(load_tile(Q + start * q_token, q_token, tokens, KEY, CHUNK, KEYS))
            scores = matmul(k, q, None, PRECISE) * decays(own, CHUNK, True, PRECISE) * key_scale[:, None]
            out = matmul(writes, scores, matmul(before, q, None, PRECISE) * from_start, PRECISE)
            out *= factor(own, QUERY_SCALE, CHUNK)[None, :]
            if SKIP is not None:
                out += tl.load(SKIP + head).to(tl.float32) * v
            store_tile(OUT + at, tl.trans(out), HEADS * VALUE, tokens, values)
        lasting = writes * (factor(own, TO_END, CHUNK) * key_scale)[None, :]
        state = carried(state, matmul(lasting, k, None, PRECISE), own, CHUNK)
    if FINAL is not None:
        store_tile(FINAL + row * (KEY * VALUE) + column, tl.trans(state).to(tl.float32), VALUE, KEY, values)
