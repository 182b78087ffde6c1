"""Attention's forward kernel. A program holds a tile of queries, and loops over the keys that they see."""

from __future__ import annotations

from liger_autopatch.core.arithmetic import LOG2_E, bound, divide
from liger_autopatch.core.runtime import Count, Kernel, Pointer, Real, Stride, tl
from .tiles import (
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

LOWEST = tl.constexpr(-1e38)  # It is finite, so that a query that has seen no key yet does not compute inf - inf.


@Kernel
def attention_forward(
    Q: Pointer, K: Pointer, V: Pointer, FIRST: Pointer, END: Pointer, SEED: Pointer, SINKS: Pointer, OUT: Pointer,
    LSE: Pointer, BIAS: Pointer, ORIGINS: Pointer,
    q_batch: Stride, q_head: Stride, q_token: Stride, k_batch: Stride, k_head: Stride, k_token: Stride,
    v_batch: Stride, v_head: Stride, v_token: Stride, batches: Count, queries: Count, keys: Count, threshold: Count,
    inner_scale: Real, outer_scale: Real, kept_scale: Real,
    bias_batch: Count, bias_head: Count, bias_query: Count, bias_queries: Count, bias_keys: Count,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, VALUE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr, IS_CAPPED: tl.constexpr, EMPTY: tl.constexpr, PRECISION: tl.constexpr,
    ALIGN: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, TMA: tl.constexpr,
) -> None:  # fmt: skip
    batch, head, start = locate(queries, HEADS, QUERIES, True)
    query = start + tl.arange(0, QUERIES)
    q = load_tile(Q, batch * q_batch + head * q_head, q_token, start, queries, QUERIES, SIZE, SIZE_BLOCK, ALIGN)
    first, end, is_empty = load_ranges(FIRST + batch * queries, END + batch * queries, query, queries, keys, EMPTY)
    low, high, inner_low, inner_high = key_span(first, end, is_empty, query < queries)
    key_head = head // GROUP
    k_offset, v_offset = batch * k_batch + key_head * k_head, batch * v_batch + key_head * v_head
    factor = in_base(outer_scale if BIAS is None else 1.0, PRECISION)
    if BIAS is not None:
        biases, origin = BIAS + batch * bias_batch + head * bias_head, load_origins(ORIGINS, query, queries)[:, None]

    peak = tl.full((QUERIES,), LOWEST, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    if SINKS is not None:
        sink = in_base(tl.load(SINKS + head).to(tl.float32), PRECISION)
        peak = tl.maximum(peak, sink)
        total = power(sink - peak, PRECISION)
    out = tl.zeros((QUERIES, VALUE_BLOCK), tl.float32)
    # One loop branches on the mask. A loop for each edge would triple the code and refill the pipeline per document.
    for at in range(bound(low), bound(high), KEYS):
        key = at + tl.arange(0, KEYS)[None, :]
        k = stream_tile(K, batch, key_head, k_offset, k_token, at, high, KEYS, SIZE, SIZE_BLOCK, ALIGN, TMA)
        scores = scores_of(q, k, inner_scale, IS_CAPPED, PRECISION)
        if BIAS is not None:
            bias = load_bias(biases, query[:, None] - origin, key - origin, bias_query, bias_queries, bias_keys)
            scores = biased(scores, outer_scale, bias)
        if (at < inner_low) | (at + KEYS > inner_high):
            scores = masked(scores, key, first[:, None], end[:, None], is_empty[:, None], EMPTY)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
        weights = power(scores * factor - new_peak[:, None], PRECISION)
        decay = power(peak - new_peak, PRECISION)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        if SEED is not None:
            weights = tl.where(is_kept(SEED, batch * HEADS + head, query[:, None], key, threshold), weights, 0.0)
        v = stream_tile(V, batch, key_head, v_offset, v_token, at, high, KEYS, VALUE, VALUE_BLOCK, ALIGN, TMA)
        out = matmul(weights, v, out * decay[:, None], PRECISION)

    total = tl.where(total == 0, 1.0, total)
    out *= divide(tl.full((QUERIES,), 1.0, tl.float32) * kept_scale, total, PRECISION == "ieee")[:, None]
    store_tile(OUT, out, batch, head, start, queries, HEADS, VALUE)
    lse = peak + tl.log(total) if PRECISION == "ieee" else (peak + tl.log2(total)) * (1 / LOG2_E)
    tl.store(LSE + (head * batches + batch) * queries + query, lse, mask=query < queries)
