"""The last kernels of the chunked scan's backward. Given the states and their gradients, chunks are independent.

They use no atomics. Without the delta rule a write is `beta * v`, so the matmuls read `v` and beta is applied after.
"""

from __future__ import annotations

import functools

from liger_autopatch.core.arithmetic import load, store
from liger_autopatch.core.runtime import Count, Kernel, Pointer, Real, Stride, Tile, jit, tl
from .tiles import (
    BETA,
    ERASE,
    FACTOR_ROWS,
    FROM_START,
    HIGH,
    KEY_SCALE,
    LOW,
    QUERY_SCALE,
    READ,
    WRITE,
    decays,
    factor,
    identity,
    inverse_norm,
    load_terms,
    load_tile,
    matmul,
    split,
    store_tile,
    transposed,
)


@jit
def _through_norm(d_x: Tile, x: Tile, inverse: Tile) -> Tile:
    """Turns a gradient that treats the L2 norm of `x` as a constant into the whole one."""
    wide = x.to(tl.float32)
    return d_x - wide * (tl.sum(wide * d_x, 1) * inverse * inverse)[:, None]


@jit
def _joined(terms: Tile, PRECISE: tl.constexpr) -> Tile:
    """The terms' sum. A plain addition would make Triton drop their swizzle, which the other matmuls need."""
    if PRECISE:
        total = terms[0]
    else:
        total = matmul(identity(terms[0].shape[0]), terms)
    return total


@jit
def _sum_over_values(
    V: Pointer, D_OUT: Pointer, STATES: Pointer, D_STATES: Pointer, WRITES: Pointer, D_RESIDUALS: Pointer, place: Tile,
    key: Tile, tokens: Tile, v_token: Stride, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr, PRECISE: tl.constexpr,
) -> Tile:  # fmt: skip
    """Every matmul that sums over a head's values, for one tile of keys. No decay or scale is applied yet.

    `passed` is the state times its gradient, and `d_lower` is minus the gradient of `beta * overlaps`. Triton chooses
    the warp layout of all the matmuls to suit the last one, so a wide one comes last.
    """
    d_q, d_k = tl.zeros((CHUNK, KEYS), tl.float32), tl.zeros((CHUNK, KEYS), tl.float32)
    d_erased, passed = tl.zeros((CHUNK, KEYS), tl.float32), tl.zeros((VALUES, KEYS), tl.float32)
    d_scores, d_lower = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    by_value = tl.zeros((CHUNK, CHUNK), tl.float32)  # Its diagonal is each token's `sum(d_residual * v)`.
    for value in range(0, VALUE, VALUES):
        state = load_terms(STATES, place, value, key, VALUE, KEY, VALUES, KEYS)
        d_state = load_terms(D_STATES, place, value, key, VALUE, KEY, VALUES, KEYS)
        d_out = split(load_tile(D_OUT + value, HEADS * VALUE, tokens, VALUE - value, CHUNK, VALUES), PRECISE)
        v = split(load_tile(V + value, v_token, tokens, VALUE - value, CHUNK, VALUES), PRECISE)
        passed += _joined(state, PRECISE) * _joined(d_state, PRECISE)
        if WRITES is None:
            d_scores, d_k = matmul(d_out, transposed(v), d_scores), matmul(v, d_state, d_k)
        else:
            writes = load_terms(WRITES, place, 0, value, CHUNK, VALUE, CHUNK, VALUES)
            d_residual = load_terms(D_RESIDUALS, place, 0, value, CHUNK, VALUE, CHUNK, VALUES)
            by_token = transposed(writes)
            d_scores, d_lower = matmul(d_out, by_token, d_scores), matmul(d_residual, by_token, d_lower)
            by_value = matmul(d_residual, transposed(v), by_value)
            d_k, d_erased = matmul(writes, d_state, d_k), matmul(d_residual, state, d_erased)
        d_q = matmul(d_out, state, d_q)
    return d_q, d_k, d_erased, passed, d_scores, d_lower, by_value


@jit
def _add_to(X: Pointer, x: Tile, stride: Tile, rows: Tile, columns: Tile, is_first: Tile, ADDS: tl.constexpr) -> None:
    if ADDS:
        tl.debug_barrier()  # Another thread may have stored what this one loads, and may load what it then overwrites.
        x += load_tile(X, stride, tl.where(is_first, 0, rows), columns, x.shape[0], x.shape[1])
        tl.debug_barrier()
    store_tile(X, x, stride, rows, columns)


@functools.partial(jit, noinline=True)
def _head_gradients(
    member: Tile, Q: Pointer, K: Pointer, V: Pointer, D_OUT: Pointer, LOG_DECAY: Pointer, FACTORS: Pointer,
    SCORES: Pointer, OVERLAPS: Pointer, STATES: Pointer, D_STATES: Pointer, WRITES: Pointer, D_RESIDUALS: Pointer,
    D_Q: Pointer, D_K: Pointer, D_LOG_DECAY: Pointer, D_STRENGTH: Pointer, D_SKIP: Pointer, q_batch: Stride,
    q_token: Stride, q_head: Stride, k_batch: Stride, k_token: Stride, k_head: Stride, v_batch: Stride, v_token: Stride,
    v_head: Stride, length: Count, scale: Real, NORMALISES: tl.constexpr, SHARE: tl.constexpr, HEADS: tl.constexpr,
    GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    CHUNK: tl.constexpr, PRECISE: tl.constexpr,
) -> None:  # fmt: skip
    """Stores one chunk's gradients for one head, which is the `member`-th of the program's SHARE heads.

    If this were inlined, the compiler would hoist its addresses out of the caller's loop and then spill them.
    """
    HAS_DELTA: tl.constexpr = WRITES is not None
    chunks, token = tl.cdiv(length, CHUNK), tl.arange(0, CHUNK)
    row, chunk = (tl.program_id(0) // chunks).to(tl.int64) * SHARE, (tl.program_id(0) % chunks).to(tl.int64)
    batch, start, tokens = row // HEADS, chunk * CHUNK, (length - chunk * CHUNK).to(tl.int32)
    Q += batch * q_batch + start * q_token
    K += batch * k_batch + start * k_token
    V += batch * v_batch + start * v_token
    is_earlier, is_same = token[None, :] < token[:, None], token[None, :] == token[:, None]
    head, place = row % HEADS + member, (row + member) * chunks + chunk
    at, partial = (batch * length + start) * HEADS + head, (batch * chunks + chunk) * HEADS + head
    own, pairs = FACTORS + place * (FACTOR_ROWS * CHUNK), place * (CHUNK * CHUNK)
    d_decay, d_beta = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
    for key in range(0, KEY, KEYS):
        d_q, d_k, d_erased, passed, d_scores, d_lower, by_value = _sum_over_values(
            V + head * v_head, D_OUT + at * VALUE, STATES, D_STATES, WRITES, D_RESIDUALS, place, key, tokens,
            v_token, HEADS, KEY, VALUE, KEYS, VALUES, CHUNK, PRECISE,
        )  # fmt: skip

        # These come from pairs of tokens in the chunk. Scores and overlaps are already summed over all the keys, so
        # only the first tile of keys adds their share.
        beta, once = factor(own, BETA, CHUNK), tl.where(key == 0, 1.0, 0.0)
        query_scale, key_scale = factor(own, QUERY_SCALE, CHUNK), factor(own, KEY_SCALE, CHUNK)
        left = decays(factor(own, HIGH, CHUNK), factor(own, LOW, CHUNK), PRECISE) * key_scale[None, :]
        by_pair = once * d_scores * load_tile(SCORES + pairs, CHUNK, CHUNK, CHUNK, CHUNK, CHUNK)
        if HAS_DELTA:
            by_overlap = -once * d_lower * load_tile(OVERLAPS + pairs, CHUNK, CHUNK, CHUNK, CHUNK, CHUNK)
            d_beta += tl.sum(tl.where(is_same, once * by_value, by_overlap), 1)
            by_pair += beta[:, None] * by_overlap
            d_lower = tl.where(is_earlier, -d_lower * left * (beta * key_scale)[:, None], 0.0)
        else:
            if D_SKIP is not None:
                tl.store(D_SKIP + partial, tl.sum(tl.sum(tl.where(is_same, d_scores, 0.0), 1), 0))
            d_beta += tl.sum(by_pair, 0)
            by_pair *= beta[None, :]
            d_scores *= beta[None, :]
        d_scores *= left * (query_scale * scale)[:, None]
        # At [t, s], this is the sum over the pairs of token s with token t or a later one.
        between = matmul(split(tl.where(is_earlier, 0.0, 1.0), PRECISE, 1), split(by_pair, PRECISE, 3))

        # These come from reading the state before the chunk, and from writing the one after it.
        q = load_tile(Q + head // GROUP * q_head + key, q_token, tokens, KEY - key, CHUNK, KEYS)
        k = load_tile(K + head // GROUP * k_head + key, k_token, tokens, KEY - key, CHUNK, KEYS)
        d_q *= factor(own, READ, CHUNK)[:, None]
        d_k *= factor(own, WRITE, CHUNK)[:, None]
        read, written = tl.sum(d_q * q.to(tl.float32), 1), tl.sum(d_k * k.to(tl.float32), 1)
        if HAS_DELTA:
            d_erased *= -factor(own, ERASE, CHUNK)[:, None]
            erased = tl.sum(d_erased * k.to(tl.float32), 1)
            d_beta += erased
            read += beta * erased
            d_k += beta[:, None] * d_erased
        else:
            d_beta += written
            written *= beta
            d_k *= beta[:, None]

        # A token's decay scales what it and later tokens read, what earlier ones write, each pair that it lies
        # between, and the state that outlasts the chunk. These are added directly: differences of sums would cancel.
        d_decay += tl.sum(tl.where(is_earlier, between + written[None, :], read[None, :]), 1)
        d_decay += tl.load(own + FROM_START * CHUNK + CHUNK - 1) * tl.sum(tl.sum(passed, 1), 0)

        by_score, keys = split(d_scores, PRECISE), split(k, PRECISE)
        d_q, d_k = matmul(by_score, keys, d_q), matmul(transposed(by_score), split(q, PRECISE), d_k)
        if HAS_DELTA:
            d_k = matmul(split(d_lower + tl.trans(d_lower), PRECISE), keys, d_k)
        if NORMALISES:
            d_q, d_k = _through_norm(d_q, q, query_scale), _through_norm(d_k, k, key_scale)
        first = at // SHARE * KEY + key
        _add_to(D_Q + first, d_q, HEADS // SHARE * KEY, tokens, KEY - key, member == 0, SHARE > 1)
        _add_to(D_K + first, d_k, HEADS // SHARE * KEY, tokens, KEY - key, member == 0, SHARE > 1)
    if HAS_DELTA:
        tl.store(D_LOG_DECAY + at + token * HEADS, d_decay, token < tokens)
    else:
        tl.store(D_LOG_DECAY + partial, tl.sum(d_decay * factor(own, BETA, CHUNK), 0))
        d_beta += d_decay * tl.load(LOG_DECAY + head).to(tl.float32)
    tl.store(D_STRENGTH + at + token * HEADS, d_beta, token < tokens)


@Kernel
def scan_gradients(
    Q: Pointer, K: Pointer, V: Pointer, D_OUT: Pointer, LOG_DECAY: Pointer, FACTORS: Pointer, SCORES: Pointer,
    OVERLAPS: Pointer, STATES: Pointer, D_STATES: Pointer, WRITES: Pointer, D_RESIDUALS: Pointer, D_Q: Pointer,
    D_K: Pointer, D_LOG_DECAY: Pointer, D_STRENGTH: Pointer, D_SKIP: Pointer, q_batch: Stride, q_token: Stride,
    q_head: Stride, k_batch: Stride, k_token: Stride, k_head: Stride, v_batch: Stride, v_token: Stride, v_head: Stride,
    length: Count, scale: Real, NORMALISES: tl.constexpr, SHARE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr,
    PRECISE: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one chunk of SHARE heads that have the same queries and keys, and adds up their D_Q and D_K.

    The gradient of a parameter that belongs to a head gets a row of partial sums for each chunk.
    """
    for member in range(SHARE):
        _head_gradients(
            member, Q, K, V, D_OUT, LOG_DECAY, FACTORS, SCORES, OVERLAPS, STATES, D_STATES, WRITES, D_RESIDUALS, D_Q,
            D_K, D_LOG_DECAY, D_STRENGTH, D_SKIP, q_batch, q_token, q_head, k_batch, k_token, k_head, v_batch, v_token,
            v_head, length, scale, NORMALISES, SHARE, HEADS, GROUP, KEY, VALUE, KEYS, VALUES, CHUNK, PRECISE,
        )  # fmt: skip


@Kernel
def scan_finish(
    X: Pointer, PARTS: Pointer, D_X: Pointer, x_batch: Stride, x_token: Stride, x_head: Stride, batches: Count,
    length: Count, eps: Real, NORMALISES: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr,
    KEYS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Sums the gradients over the GROUP parts that share a query or key, and backpropagates through its L2 norm."""
    token, head = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1).to(tl.int64)
    column = tl.arange(0, KEYS)[None, :]
    mask, row = (token // length < batches) & (column < KEY), token * HEADS + head
    total = tl.zeros((ROWS, KEYS), tl.float32)
    for member in tl.range(GROUP, loop_unroll_factor=4):
        total += load(PARTS + (row * GROUP + member) * KEY + column, mask)
    if NORMALISES:
        x = load(X + (token // length * x_batch + token % length * x_token + head * x_head) + column, mask)
        total = _through_norm(total, x, inverse_norm(x, eps, True))
    store(D_X + row * KEY + column, total, mask)
