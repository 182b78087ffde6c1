"""The chunked scan's backward kernels, in the order in which they run. They use no atomics.

A residual is what `scan_forward` multiplies by the inverse, or without the delta rule the write itself. Until
`scan_finish`, the gradients of queries and keys are with respect to the scaled ones, and separate for each value head.
"""

from __future__ import annotations

from liger_autopatch.core.arithmetic import bound, load, store
from liger_autopatch.core.runtime import Count, Kernel, Pointer, Real, Stride, tl
from .tiles import (
    BETA,
    FACTOR_ROWS,
    FROM_START,
    KEY_SCALE,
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


@Kernel
def scan_backward(
    Q: Pointer, K: Pointer, D_OUT: Pointer, FACTORS: Pointer, INVERSE: Pointer, SKIP: Pointer, D_FINAL: Pointer,
    D_V: Pointer, D_INITIAL: Pointer, D_STATES: Pointer, D_RESIDUALS: Pointer, q_batch: Stride, q_token: Stride,
    q_head: Stride, k_batch: Stride, k_token: Stride, k_head: Stride, length: Count, HEADS: tl.constexpr,
    GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    CHUNK: tl.constexpr, PRECISE: tl.constexpr,
) -> None:  # fmt: skip
    """Carries the state's gradient backwards along a row. D_STATES gets its value after each chunk."""
    row, column, chunks = tl.program_id(0).to(tl.int64), tl.program_id(1) * VALUES, tl.cdiv(length, CHUNK)
    batch, head, values = row // HEADS, row % HEADS, VALUE - column
    Q += batch * q_batch + head // GROUP * q_head
    K += batch * k_batch + head // GROUP * k_head
    d_state = first_state(D_FINAL, row * (KEY * VALUE) + column, values, KEY, VALUE, KEYS, VALUES, PRECISE)
    for done in range(0, bound(chunks)):
        chunk = chunks - 1 - done
        start, place, tokens = tl.cast(chunk, tl.int64) * CHUNK, row * chunks + chunk, length - chunk * CHUNK
        own, at = FACTORS + place * (FACTOR_ROWS * CHUNK), ((batch * length + start) * HEADS + head) * VALUE + column
        q = load_tile(Q + start * q_token, q_token, tokens, KEY, CHUNK, KEYS)
        k = load_tile(K + start * k_token, k_token, tokens, KEY, CHUNK, KEYS)
        d_out = tl.trans(load_tile(D_OUT + at, HEADS * VALUE, tokens, values, CHUNK, VALUES))
        query_scale, key_scale = factor(own, QUERY_SCALE, CHUNK), factor(own, KEY_SCALE, CHUNK)
        from_start, beta, after = factor(own, FROM_START, CHUNK), factor(own, BETA, CHUNK), d_state.to(tl.float32)
        store_tile(D_STATES + (place * VALUE + column) * KEY, after, KEY, values, KEY)

        scores = matmul(q, tl.trans(k), None, PRECISE) * decays(own, CHUNK, False, PRECISE) * query_scale[:, None]
        d_residual = matmul(after, tl.trans(k), None, PRECISE) * factor(own, TO_END, CHUNK)[None, :]
        d_residual = matmul(d_out, scores, d_residual, PRECISE) * key_scale[None, :]
        update = matmul(d_out.to(tl.float32) * (from_start * query_scale)[None, :], q, None, PRECISE)
        if INVERSE is not None:
            inverse = load_tile(INVERSE + place * (CHUNK * CHUNK), CHUNK, CHUNK, CHUNK, CHUNK, CHUNK)
            d_residual = matmul_3_terms(d_residual, inverse, None, PRECISE)
            update = matmul(d_residual * (-beta * from_start * key_scale)[None, :], k, update, PRECISE)
        store_tile(D_RESIDUALS + at, tl.trans(d_residual), HEADS * VALUE, tokens, values)
        d_v = beta[None, :] * d_residual
        if SKIP is not None:
            d_v += tl.load(SKIP + head).to(tl.float32) * d_out.to(tl.float32)
        store_tile(D_V + at, tl.trans(d_v), HEADS * VALUE, tokens, values)
        d_state = carried(d_state, update, own, CHUNK)
    if D_INITIAL is not None:
        store_tile(D_INITIAL + row * (KEY * VALUE) + column, tl.trans(d_state).to(tl.float32), VALUE, KEY, values)


@Kernel
def scan_through_states(
    Q: Pointer, K: Pointer, D_OUT: Pointer, FACTORS: Pointer, WRITES: Pointer, D_RESIDUALS: Pointer, STATES: Pointer,
    D_STATES: Pointer, D_Q: Pointer, D_K: Pointer, D_LOG_DECAY: Pointer, D_STRENGTH: Pointer, q_batch: Stride,
    q_token: Stride, q_head: Stride, k_batch: Stride, k_token: Stride, k_head: Stride, length: Count,
    HAS_DELTA: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr, PRECISE: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients that come from reading the state before a chunk, and from writing the one after it."""
    place, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(length, CHUNK)
    batch, head, start = place // chunks // HEADS, place // chunks % HEADS, place % chunks * CHUNK
    at, tokens, token = (batch * length + start) * HEADS + head, (length - start).to(tl.int32), tl.arange(0, CHUNK)
    Q += batch * q_batch + start * q_token + head // GROUP * q_head
    K += batch * k_batch + start * k_token + head // GROUP * k_head
    own = FACTORS + place * (FACTOR_ROWS * CHUNK)
    from_start, to_end, beta = factor(own, FROM_START, CHUNK), factor(own, TO_END, CHUNK), factor(own, BETA, CHUNK)
    read, written = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
    erased, passed = tl.zeros((CHUNK,), tl.float32), tl.zeros((KEYS,), tl.float32)
    for key in range(0, KEY, KEYS):
        d_q, d_k = tl.zeros((CHUNK, KEYS), tl.float32), tl.zeros((CHUNK, KEYS), tl.float32)
        d_erased = tl.zeros((CHUNK, KEYS), tl.float32)
        for value in range(0, VALUE, VALUES):
            corner, first, values = (place * VALUE + value) * KEY + key, at * VALUE + value, VALUE - value
            state = load_tile(STATES + corner, KEY, values, KEY - key, VALUES, KEYS)
            d_state = load_tile(D_STATES + corner, KEY, values, KEY - key, VALUES, KEYS)
            passed += tl.sum(state * d_state, 0)
            d_out = load_tile(D_OUT + first, HEADS * VALUE, tokens, values, CHUNK, VALUES)
            d_q = matmul(d_out, state, d_q, PRECISE)
            writes = load_tile(WRITES + first, HEADS * VALUE, tokens, values, CHUNK, VALUES)
            d_k = matmul_3_terms(writes, d_state, d_k, PRECISE, HAS_DELTA)
            if HAS_DELTA:
                d_residual = load_tile(D_RESIDUALS + first, HEADS * VALUE, tokens, values, CHUNK, VALUES)
                d_erased = matmul(d_residual, state, d_erased, PRECISE)
        d_q *= from_start[:, None]
        d_k *= to_end[:, None]
        k = load_tile(K + key, k_token, tokens, KEY - key, CHUNK, KEYS).to(tl.float32)
        read += tl.sum(d_q * load_tile(Q + key, q_token, tokens, KEY - key, CHUNK, KEYS).to(tl.float32), 1)
        written += tl.sum(d_k * k, 1)
        if HAS_DELTA:
            erased += tl.sum(d_erased * k, 1)
            d_k -= (beta * from_start)[:, None] * d_erased
        store_tile(D_Q + at * KEY + key, d_q, HEADS * KEY, tokens, KEY - key)
        store_tile(D_K + at * KEY + key, d_k, HEADS * KEY, tokens, KEY - key)

    # A token's decay scales what it and later tokens read, what earlier ones write, and all that passes through.
    key_scale = factor(own, KEY_SCALE, CHUNK)
    d_beta = -from_start * key_scale * erased
    read = read * factor(own, QUERY_SCALE, CHUNK) + beta * d_beta
    d_decay = tl.sum(tl.where(token[None, :] >= token[:, None], read[None, :], (written * key_scale)[None, :]), 1)
    d_decay += tl.load(own + FROM_START * CHUNK + CHUNK - 1) * tl.sum(passed, 0)
    tl.store(D_LOG_DECAY + at + token * HEADS, d_decay, token < tokens)
    tl.store(D_STRENGTH + at + token * HEADS, d_beta, token < tokens)


@Kernel
def scan_through_pairs(
    Q: Pointer, K: Pointer, V: Pointer, D_OUT: Pointer, FACTORS: Pointer, WRITES: Pointer, D_RESIDUALS: Pointer,
    D_Q: Pointer, D_K: Pointer, D_LOG_DECAY: Pointer, D_STRENGTH: Pointer, D_SKIP: Pointer, q_batch: Stride,
    q_token: Stride, q_head: Stride, k_batch: Stride, k_token: Stride, k_head: Stride, v_batch: Stride,
    v_token: Stride, v_head: Stride, length: Count, HAS_DELTA: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr,
    PRECISE: tl.constexpr,
) -> None:  # fmt: skip
    """Adds the gradients that come from pairs of tokens in one chunk."""
    place, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(length, CHUNK)
    batch, head, start = place // chunks // HEADS, place // chunks % HEADS, place % chunks * CHUNK
    at, tokens, token = (batch * length + start) * HEADS + head, (length - start).to(tl.int32), tl.arange(0, CHUNK)
    Q += batch * q_batch + start * q_token + head // GROUP * q_head
    K += batch * k_batch + start * k_token + head // GROUP * k_head
    V += batch * v_batch + start * v_token + head * v_head
    own, is_earlier = FACTORS + place * (FACTOR_ROWS * CHUNK), token[None, :] < token[:, None]
    d_scores, d_lower = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    d_beta, d_skip = load(D_STRENGTH + at + token * HEADS, token < tokens), tl.zeros((CHUNK,), tl.float32)
    for value in range(0, VALUE, VALUES):
        first, values = at * VALUE + value, VALUE - value
        writes = tl.trans(load_tile(WRITES + first, HEADS * VALUE, tokens, values, CHUNK, VALUES))
        d_out = load_tile(D_OUT + first, HEADS * VALUE, tokens, values, CHUNK, VALUES)
        d_residual = load_tile(D_RESIDUALS + first, HEADS * VALUE, tokens, values, CHUNK, VALUES)
        v = load_tile(V + value, v_token, tokens, values, CHUNK, VALUES).to(tl.float32)
        d_scores = matmul_3_terms(d_out, writes, d_scores, PRECISE, HAS_DELTA)
        d_beta += tl.sum(d_residual * v, 1)
        if HAS_DELTA:
            d_lower = matmul_3_terms(d_residual, writes, d_lower, PRECISE)
        if D_SKIP is not None:
            d_skip += tl.sum(d_out.to(tl.float32) * v, 1)
    if D_SKIP is not None:
        tl.store(D_SKIP + (batch * chunks + place % chunks) * HEADS + head, tl.sum(d_skip, 0))

    left = decays(own, CHUNK, False, PRECISE)
    query_scale, key_scale = factor(own, QUERY_SCALE, CHUNK)[:, None], factor(own, KEY_SCALE, CHUNK)
    d_scores *= left
    d_lower = tl.where(is_earlier, -d_lower * left, 0.0)
    scores, overlaps = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for key in range(0, KEY, KEYS):
        k = load_tile(K + key, k_token, tokens, KEY - key, CHUNK, KEYS)
        scores = matmul(load_tile(Q + key, q_token, tokens, KEY - key, CHUNK, KEYS), tl.trans(k), scores, PRECISE)
        if HAS_DELTA:
            overlaps = matmul(k, tl.trans(k), overlaps, PRECISE)
    by_pair = d_scores * scores * (query_scale * key_scale[None, :])
    if HAS_DELTA:
        beta = factor(own, BETA, CHUNK)[:, None]
        overlaps *= d_lower * (key_scale[:, None] * key_scale[None, :])
        d_beta += tl.sum(overlaps, 1)
        by_pair += beta * overlaps
        d_lower *= beta
        d_lower = (d_lower + tl.trans(d_lower)) * key_scale[None, :]
    # A token's decay lies between each earlier token and each from itself on. Differences of sums would cancel.
    from_here = matmul(tl.where(is_earlier, 0.0, 1.0).to(tl.bfloat16), by_pair, None, PRECISE)
    d_decay = load(D_LOG_DECAY + at + token * HEADS, token < tokens) + tl.sum(tl.where(is_earlier, from_here, 0.0), 1)
    tl.debug_barrier()  # Several threads may read the value that one of them overwrites.
    tl.store(D_LOG_DECAY + at + token * HEADS, d_decay, token < tokens)
    tl.store(D_STRENGTH + at + token * HEADS, d_beta, token < tokens)

    by_key, by_query = d_scores * key_scale[None, :], tl.trans(d_scores * query_scale)
    for key in range(0, KEY, KEYS):
        first, keys = at * KEY + key, KEY - key
        k = load_tile(K + key, k_token, tokens, keys, CHUNK, KEYS)
        d_q = matmul(by_key, k, load_tile(D_Q + first, HEADS * KEY, tokens, keys, CHUNK, KEYS), PRECISE)
        d_k = load_tile(D_K + first, HEADS * KEY, tokens, keys, CHUNK, KEYS)
        d_k = matmul(by_query, load_tile(Q + key, q_token, tokens, keys, CHUNK, KEYS), d_k, PRECISE)
        if HAS_DELTA:
            d_k = matmul(d_lower, k, d_k, PRECISE)
        tl.debug_barrier()
        store_tile(D_Q + first, d_q, HEADS * KEY, tokens, keys)
        store_tile(D_K + first, d_k, HEADS * KEY, tokens, keys)


@Kernel
def scan_finish(
    X: Pointer, PARTS: Pointer, D_X: Pointer, x_batch: Stride, x_token: Stride, x_head: Stride, batches: Count,
    length: Count, scale: Real, eps: Real, NORMALISES: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    KEY: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Sums the gradients over the value heads that share a query or key, and backpropagates through its L2 norm."""
    token, head = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    column = tl.arange(0, KEYS)[None, :]
    mask, row = (token // length < batches) & (column < KEY), token * HEADS + head
    total = tl.zeros((ROWS, KEYS), tl.float32)
    for member in range(GROUP):
        total += load(PARTS + (row * GROUP + member) * KEY + column, mask)
    if NORMALISES:
        x = load(X + (token // length * x_batch + token % length * x_token + head * x_head) + column, mask)
        inverse = inverse_root(tl.sum(x * x, 1, keep_dims=True) + eps)
        x *= inverse
        total = (total - x * tl.sum(x * total, 1, keep_dims=True)) * inverse
    store(D_X + row * KEY + column, total * scale, mask)
