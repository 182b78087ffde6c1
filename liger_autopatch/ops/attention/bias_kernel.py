"""The gradient of attention's bias: the scores' gradient, summed over the rows of the batch that share the bias.

A program owns one tile of that gradient, and loops over the rows in order. So it is deterministic, uses no atomics,
and needs no memory for each row's scores.
"""

from __future__ import annotations

from liger_autopatch.core.arithmetic import store
from liger_autopatch.core.runtime import Count, Kernel, Pointer, Real, Stride, tl
from .tiles import SEE_NOTHING, biased, in_base, is_kept, locate, masked, matmul, power, scores_of, tile_between


@Kernel
def attention_backward_bias(
    Q: Pointer, K: Pointer, V: Pointer, FIRST: Pointer, END: Pointer, SEED: Pointer, GRAD: Pointer, SHIFT: Pointer,
    DELTA: Pointer, GRAD_BIAS: Pointer, BIAS: Pointer, ORIGINS: Pointer, ROW_ENDS: Pointer, q_batch: Stride,
    q_head: Stride, q_token: Stride, k_batch: Stride, k_head: Stride, k_token: Stride, v_batch: Stride, v_head: Stride,
    v_token: Stride, grad_batch: Stride, grad_token: Stride, grad_head: Stride, batches: Count, queries: Count,
    keys: Count, threshold: Count, inner_scale: Real, outer_scale: Real, kept_scale: Real, bias_batch: Count,
    bias_head: Count, bias_query: Count, bias_queries: Count, bias_keys: Count, sharing: Count, padded: Count,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, VALUE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr, IS_CAPPED: tl.constexpr, EMPTY: tl.constexpr, PRECISION: tl.constexpr,
    ALIGN: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """GRAD_BIAS is contiguous, (batches // sharing, HEADS, bias_queries, bias_keys). SHIFT's rows are `padded` long."""
    owner, head, top = locate(bias_queries, HEADS, QUERIES, False)
    left = tl.program_id(1) * KEYS
    place, column = top + tl.arange(0, QUERIES), left + tl.arange(0, KEYS)[None, :]
    is_inside = (place[:, None] < bias_queries) & (column < bias_keys)
    corner = owner * bias_batch + head * bias_head
    bias = tl.load(BIAS + corner + (place[:, None] * bias_query + column), mask=is_inside, other=0.0)

    total = tl.zeros((QUERIES, KEYS), tl.float32)
    # `start` and `stop` bound the tokens of one row in a flat row. Otherwise `start` counts the batch's rows.
    start = tl.zeros((), tl.int32)
    stop = start + sharing if ORIGINS is None else tl.load(ROW_ENDS)
    while start < stop:
        if ORIGINS is None:
            batch, origin, low, high, key_high = owner * sharing + start, 0, 0, queries, keys
        else:
            batch, origin, low, high, key_high = owner, tl.load(ORIGINS + start), start, stop, stop
        query, key = origin + place, origin + column
        is_live = (query >= low) & (query < high)
        first = tl.load(FIRST + batch * queries + query, mask=is_live, other=0)
        end = tl.load(END + batch * queries + query, mask=is_live, other=0)
        if tl.max(((first < origin + left + KEYS) & (end > origin + left)).to(tl.int32)) > 0:
            at, key_at = origin + top, origin + left
            q_offset, grad_offset = batch * q_batch + head * q_head, batch * grad_batch + head * grad_head
            k_offset, v_offset = batch * k_batch + head // GROUP * k_head, batch * v_batch + head // GROUP * v_head
            q = tile_between(Q, q_offset, q_token, at, low, high, QUERIES, SIZE, SIZE_BLOCK, ALIGN)
            grad = tile_between(GRAD, grad_offset, grad_token, at, low, high, QUERIES, VALUE, VALUE_BLOCK, ALIGN)
            k = tile_between(K, k_offset, k_token, key_at, low, key_high, KEYS, SIZE, SIZE_BLOCK, ALIGN)
            v = tile_between(V, v_offset, v_token, key_at, low, key_high, KEYS, VALUE, VALUE_BLOCK, ALIGN)
            row = (head * batches + batch) * padded + query
            lse, delta = tl.load(SHIFT + row, mask=is_live, other=0.0), tl.load(DELTA + row, mask=is_live, other=0.0)
            scores = biased(scores_of(q, k, inner_scale, IS_CAPPED, PRECISION), outer_scale, bias)
            scores = masked(scores, key, first[:, None], end[:, None], None, SEE_NOTHING)
            grad_weights = matmul(grad, tl.trans(v), None, PRECISION)
            if SEED is not None:
                kept = is_kept(SEED, batch * HEADS + head, query[:, None], key, threshold)
                grad_weights = tl.where(kept, grad_weights * kept_scale, 0.0)
            total += power(scores * in_base(1.0, PRECISION) - lse[:, None], PRECISION) * (grad_weights - delta[:, None])
        if ORIGINS is None:
            start += 1
        else:  # Bucket padding repeats the last row's end, which ends the loop too.
            start, stop = stop, tl.load(ROW_ENDS + stop, mask=stop < queries, other=0)
    rows = (owner * HEADS + head) * bias_queries + place[:, None]
    store(GRAD_BIAS + rows * bias_keys + column, total, is_inside)
