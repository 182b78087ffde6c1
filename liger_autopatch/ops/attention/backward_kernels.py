"""Attention's backward kernels. One program writes each gradient tile, so they are deterministic and use no atomics.

With weights `p`, the scores' gradient is `p * (grad @ v.T - delta)`, where `delta = sum(grad * out)` for each query.

The keys' kernel reads four numbers for every query. With masks, those loads took a third of its instructions. So it
reads them in whole aligned tiles, from tables whose rows are padded to a multiple of PAD.
"""

from __future__ import annotations

from liger_autopatch.core.arithmetic import bound
from liger_autopatch.core.runtime import Count, Kernel, Pointer, Real, Stride, tl
from .tiles import (
    FAR,
    SEE_NOTHING,
    biased,
    in_base,
    is_kept,
    key_span,
    load_bias,
    load_origins,
    load_ranges,
    load_tile,
    locate,
    masked,
    matmul,
    power,
    scores_of,
    store_tile,
    stream_tile,
)


@Kernel
def attention_query_spans(
    FIRST: Pointer, END: Pointer, SPANS: Pointer, queries: Count, keys: Count, EMPTY: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """For each tile of keys, writes the span of queries that see any of it, and a span of queries that see it all."""
    batch, _, start = locate(keys, 1, KEYS, False)
    stop = tl.minimum(start + KEYS, keys)
    low, high = tl.full((QUERIES,), FAR, tl.int32), tl.zeros((QUERIES,), tl.int32)
    inner_low, inner_high, inner_count = low, high, high
    for at in range(0, bound(queries), QUERIES):
        query = at + tl.arange(0, QUERIES)
        first, end, is_empty = load_ranges(FIRST + batch * queries, END + batch * queries, query, queries, keys, EMPTY)
        sees_any = (first < end) & (first < stop) & (end > start)
        sees_all = ~is_empty & (first <= start) & (end >= stop)
        low, high = tl.where(sees_any, tl.minimum(low, query), low), tl.where(sees_any, query + 1, high)
        inner_low = tl.where(sees_all, tl.minimum(inner_low, query), inner_low)
        inner_high = tl.where(sees_all, query + 1, inner_high)
        inner_count += sees_all.to(tl.int32)
    span = SPANS + tl.program_id(0).to(tl.int64) * 4
    tl.store(span, tl.min(low))
    tl.store(span + 1, tl.max(high))
    tl.store(span + 2, tl.min(inner_low))
    has_no_gap = tl.max(inner_high) - tl.min(inner_low) == tl.sum(inner_count)
    tl.store(span + 3, tl.where(has_no_gap, tl.max(inner_high), 0))


@Kernel
def attention_backward_queries(
    Q: Pointer, K: Pointer, V: Pointer, FIRST: Pointer, END: Pointer, SEED: Pointer, GRAD: Pointer, SHIFT: Pointer,
    DELTA: Pointer, LSE: Pointer, OUT: Pointer, GRAD_Q: Pointer, BIAS: Pointer, ORIGINS: Pointer,
    q_batch: Stride, q_head: Stride, q_token: Stride,
    k_batch: Stride, k_head: Stride, k_token: Stride, v_batch: Stride, v_head: Stride, v_token: Stride,
    grad_batch: Stride, grad_token: Stride, grad_head: Stride, batches: Count, queries: Count, keys: Count,
    threshold: Count, inner_scale: Real, outer_scale: Real, kept_scale: Real,
    bias_batch: Count, bias_head: Count, bias_query: Count, bias_queries: Count, bias_keys: Count,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, VALUE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr, IS_CAPPED: tl.constexpr, EMPTY: tl.constexpr, PRECISION: tl.constexpr,
    ALIGN: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, TMA: tl.constexpr, BALANCES: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the queries' gradient. For the keys' kernel it writes DELTA, and SHIFT, the logsumexp in `power`'s base.

    Without sinks, the gradients of a query's scores sum to zero. BALANCES adds the rounding error of that sum to DELTA,
    because in fp32 a key bias would otherwise get twice stock's error.
    """
    batch, head, start = locate(queries, HEADS, QUERIES, True)
    query = start + tl.arange(0, QUERIES)
    q = load_tile(Q, batch * q_batch + head * q_head, q_token, start, queries, QUERIES, SIZE, SIZE_BLOCK, ALIGN)
    grad_offset, out_offset = batch * grad_batch + head * grad_head, (batch * queries * HEADS + head) * VALUE
    grad = load_tile(GRAD, grad_offset, grad_token, start, queries, QUERIES, VALUE, VALUE_BLOCK, ALIGN)
    out = load_tile(OUT, out_offset, HEADS * VALUE, start, queries, QUERIES, VALUE, VALUE_BLOCK, 16)
    delta = tl.sum(grad.to(tl.float32) * out.to(tl.float32), 1)
    lse = in_base(tl.load(LSE + (head * batches + batch) * queries + query, mask=query < queries, other=0.0), PRECISION)
    row = (head * batches + batch) * (tl.cdiv(queries, QUERIES) * QUERIES) + query
    tl.store(SHIFT + row, lse)
    first, end, is_empty = load_ranges(FIRST + batch * queries, END + batch * queries, query, queries, keys, EMPTY)
    low, high, inner_low, inner_high = key_span(first, end, is_empty, query < queries)
    key_head = head // GROUP
    k_offset, v_offset = batch * k_batch + key_head * k_head, batch * v_batch + key_head * v_head
    factor = in_base(outer_scale if BIAS is None else 1.0, PRECISION)
    if BIAS is not None:
        biases, origin = BIAS + batch * bias_batch + head * bias_head, load_origins(ORIGINS, query, queries)[:, None]

    grad_q, excess = tl.zeros((QUERIES, SIZE_BLOCK), tl.float32), tl.zeros((QUERIES,), tl.float32)
    for at in range(bound(low), bound(high), KEYS):
        key = at + tl.arange(0, KEYS)[None, :]
        k = stream_tile(K, batch, key_head, k_offset, k_token, at, high, KEYS, SIZE, SIZE_BLOCK, ALIGN, TMA)
        v = stream_tile(V, batch, key_head, v_offset, v_token, at, high, KEYS, VALUE, VALUE_BLOCK, ALIGN, TMA)
        unmasked = scores_of(q, k, inner_scale, IS_CAPPED, PRECISION)
        grad_weights = matmul(grad, tl.trans(v), None, PRECISION)
        scores = unmasked
        if BIAS is not None:
            bias = load_bias(biases, query[:, None] - origin, key - origin, bias_query, bias_queries, bias_keys)
            scores = biased(scores, outer_scale, bias)
        if (at < inner_low) | (at + KEYS > inner_high):
            scores = masked(scores, key, first[:, None], end[:, None], is_empty[:, None], EMPTY)
        if SEED is not None:
            kept = is_kept(SEED, batch * HEADS + head, query[:, None], key, threshold)
            grad_weights = tl.where(kept, grad_weights * kept_scale, 0.0)
        grad_scores = power(scores * factor - lse[:, None], PRECISION) * (grad_weights - delta[:, None])
        if BALANCES:
            excess += tl.sum(grad_scores, 1)
        if IS_CAPPED:
            grad_scores *= 1.0 - unmasked * unmasked
        grad_q = matmul(grad_scores, k, grad_q, PRECISION)
    tl.store(DELTA + row, delta + excess if BALANCES else delta)
    store_tile(GRAD_Q, grad_q * (inner_scale * outer_scale), batch, head, start, queries, HEADS, SIZE)


@Kernel
def attention_backward_keys(
    Q: Pointer, K: Pointer, V: Pointer, FIRST: Pointer, END: Pointer, SEED: Pointer, GRAD: Pointer, SHIFT: Pointer,
    DELTA: Pointer, SPANS: Pointer, GRAD_K: Pointer, GRAD_V: Pointer, BIAS: Pointer, ORIGINS: Pointer,
    q_batch: Stride, q_head: Stride, q_token: Stride,
    k_batch: Stride, k_head: Stride, k_token: Stride, v_batch: Stride, v_head: Stride, v_token: Stride,
    grad_batch: Stride, grad_token: Stride, grad_head: Stride, batches: Count, queries: Count, keys: Count,
    threshold: Count, inner_scale: Real, outer_scale: Real, kept_scale: Real,
    bias_batch: Count, bias_head: Count, bias_query: Count, bias_queries: Count, bias_keys: Count,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, VALUE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr, IS_CAPPED: tl.constexpr, EMPTY: tl.constexpr, PRECISION: tl.constexpr,
    ALIGN: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, TMA: tl.constexpr, PAD: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the gradients of keys, values or both. A program sums over SHARE of a key head's GROUP query heads."""
    batch, part, start = locate(keys, HEADS // SHARE, KEYS, False)
    key_head, key = part * SHARE // GROUP, start + tl.arange(0, KEYS)[:, None]
    k = load_tile(K, batch * k_batch + key_head * k_head, k_token, start, keys, KEYS, SIZE, SIZE_BLOCK, ALIGN)
    if GRAD_K is not None:
        v = load_tile(V, batch * v_batch + key_head * v_head, v_token, start, keys, KEYS, VALUE, VALUE_BLOCK, ALIGN)
        grad_k = tl.zeros((KEYS, SIZE_BLOCK), tl.float32)
    if GRAD_V is not None:
        grad_v = tl.zeros((KEYS, VALUE_BLOCK), tl.float32)
    span = SPANS + (tl.program_id(0) // (HEADS // SHARE)).to(tl.int64) * 4
    low, high, inner_low, inner_high = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    factor = in_base(outer_scale if BIAS is None else 1.0, PRECISION)
    padded = tl.cdiv(queries, PAD) * PAD

    # The tiles of queries and the heads share one loop, so that its pipeline fills once.
    for step in range(bound(tl.minimum(low, high) // QUERIES * SHARE), bound(tl.cdiv(high, QUERIES) * SHARE)):
        head, at = part * SHARE + step % SHARE, step // SHARE * QUERIES
        query = at + tl.arange(0, QUERIES)
        row = (head * batches + batch) * padded + at
        q_offset, grad_offset = batch * q_batch + head * q_head, batch * grad_batch + head * grad_head
        q = stream_tile(Q, batch, head, q_offset, q_token, at, high, QUERIES, SIZE, SIZE_BLOCK, ALIGN, TMA)
        grad = stream_tile(
            GRAD, batch, head, grad_offset, grad_token, at, high, QUERIES, VALUE, VALUE_BLOCK, ALIGN, TMA
        )
        lse = tl.load(SHIFT + row + tl.arange(0, QUERIES))
        unmasked = scores_of(k, q, inner_scale, IS_CAPPED, PRECISION)
        if GRAD_K is not None:
            delta = tl.load(DELTA + row + tl.arange(0, QUERIES))
            grad_weights = matmul(v, tl.trans(grad), None, PRECISION)
        scores = unmasked
        if BIAS is not None:
            biases, origin = (
                BIAS + batch * bias_batch + head * bias_head,
                load_origins(ORIGINS, query, queries)[None, :],
            )
            bias = load_bias(biases, query[None, :] - origin, key - origin, bias_query, bias_queries, bias_keys)
            scores = biased(scores, outer_scale, bias)
        if (at < inner_low) | (at + QUERIES > inner_high):
            first, end = tl.load(FIRST + batch * padded + query), tl.load(END + batch * padded + query)
            is_empty = first >= end
            if EMPTY != SEE_NOTHING:
                first, end = tl.where(is_empty, 0, first), tl.where(is_empty, keys, end)
            scores = masked(scores, key, first[None, :], end[None, :], is_empty[None, :], EMPTY)
        weights = power(scores * factor - lse[None, :], PRECISION)
        if SEED is not None:
            kept = is_kept(SEED, batch * HEADS + head, query[None, :], key, threshold)
        if GRAD_V is not None:
            grad_v = matmul(weights if SEED is None else tl.where(kept, weights, 0.0), grad, grad_v, PRECISION)
        if GRAD_K is not None:
            if SEED is not None:
                grad_weights = tl.where(kept, grad_weights * kept_scale, 0.0)
            grad_scores = weights * (grad_weights - delta[None, :])
            if IS_CAPPED:
                grad_scores *= 1.0 - unmasked * unmasked
            grad_k = matmul(grad_scores, q, grad_k, PRECISION)
    if GRAD_K is not None:
        store_tile(GRAD_K, grad_k * (inner_scale * outer_scale), batch, part, start, keys, HEADS // SHARE, SIZE)
    if GRAD_V is not None:
        store_tile(GRAD_V, grad_v * kept_scale, batch, part, start, keys, HEADS // SHARE, VALUE)
