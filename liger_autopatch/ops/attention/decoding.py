"""Attention for one new token a row, which also appends that token's key and value to the cache.

`q` is (batch, heads, 1, size), `k` and `v` are (batch, key heads, 1, size), and the result is (batch, 1, heads, size).
The kernel reads where the cache and the mask lie, and how many keys there are, from a table on the GPU. So one CUDA
graph serves every length and every cache, and keeps no cache alive. There is no backward.

It can also be given all the keys and values, with spare positions after the new token's. It then appends nothing.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from liger_autopatch.core.arithmetic import bound, divide, exp, load, narrowed, store, tanh
from liger_autopatch.core.runtime import (
    DeviceProperties,
    Kernel,
    Pointer,
    Real,
    Stride,
    Tile,
    Unsupported,
    ceil_div,
    describe_device,
    jit,
    matmul_dtype,
    power_of_two,
    tl,
)
from liger_autopatch.ops.common.matmul import dot
from liger_autopatch.ops.common.splitting import COUNTERS, is_last, load_partial
from .operation import Options

WIDEST_HEAD = 512
# fp32's lowest value is no higher than any additive mask's, and is finite, so that no row computes inf - inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)


class TableRow(NamedTuple):
    """What one launch reads from the table, as int64."""

    keys: int  # the address of (batch, key heads, capacity, size), which is contiguous
    values: int
    capacity: int
    length: int  # This many keys are there. The new one goes after them.
    mask: int = 0  # the address of (batch, heads, length + 1), whose last stride is 1
    mask_batch: int = 0  # the mask's strides
    mask_head: int = 0


class Table(NamedTuple):
    """A tensor that holds a `TableRow` when the kernel runs, and what the compiler must know about that row."""

    row: Tensor
    cache_dtypes: tuple[torch.dtype, torch.dtype] | None  # It is None if the call is given all keys and values.
    mask_dtype: torch.dtype | None  # A mask is boolean, or is added to the scores.
    has_head_masks: bool = False


class DecodingTiling(NamedTuple):
    queries: int  # A program takes this many of the heads that share a key head.
    keys: int
    splits: int  # At most this many programs share a head's keys.
    warps: int
    stages: int


@jit
def _address(ENTRY: Pointer, LIKE: Pointer, ALIGN: tl.constexpr) -> Tile:
    """A pointer from the table, which is a multiple of ALIGN bytes. Only so does the compiler use wide loads."""
    return tl.multiple_of(tl.load(ENTRY).to(tl.pointer_type(LIKE.dtype.element_ty)), ALIGN)


@jit
def _matmul(a: Tile, b: Tile, total: Tile, DTYPE: tl.constexpr) -> Tile:
    """`total + a @ b`. In fp32, `tl.dot` would add term by term, with over twice the error of stock's sums."""
    if tl.float32 == DTYPE:
        total += tl.sum(a[:, :, None] * b[None, :, :], 1)
    else:
        total = dot(narrowed(a, DTYPE), narrowed(b, DTYPE), total)
    return total


@jit
def _finished(scores: Tile, scale: Tile, cap: Tile, IS_CAPPED: tl.constexpr, PRECISE: tl.constexpr) -> Tile:
    scores *= scale
    if IS_CAPPED:
        scores = cap * tanh(scores / cap, PRECISE)
    return scores


@jit
def _masked(scores: Tile, MASK: Pointer, is_inside: Tile) -> Tile:
    mask = tl.load(MASK, mask=is_inside, other=0)
    if MASK.dtype.element_ty == tl.uint8:
        scores = tl.where(mask != 0, scores, float("-inf"))
    else:
        scores += mask.to(tl.float32)
    return scores


@Kernel
def _decoding_attention(
    Q: Pointer, K: Pointer, V: Pointer, SINKS: Pointer, OUT: Pointer, PARTIAL: Pointer, COUNTER: Pointer,
    TABLE: Pointer, ALL_K: Pointer, ALL_V: Pointer, MASK_TYPE: Pointer,
    q_batch: Stride, q_head: Stride, k_batch: Stride, k_head: Stride, v_batch: Stride, v_head: Stride,
    scale: Real, cap: Real,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, VALUE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr, IS_CAPPED: tl.constexpr, HAS_HEAD_MASKS: tl.constexpr, ALIGN: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = OUT.dtype.element_ty
    PRECISE: tl.constexpr = tl.float32 == DTYPE
    TILES: tl.constexpr = (GROUP + QUERIES - 1) // QUERIES
    tile, split = tl.program_id(0), tl.program_id(1)
    length = tl.load(TABLE + 3).to(tl.int32)
    if K is None:
        length += 1
    else:  # These two were given only for their dtypes.
        ALL_K, ALL_V = _address(TABLE, ALL_K, ALIGN), _address(TABLE + 1, ALL_V, ALIGN)
    share = tl.cdiv(tl.maximum(length, 1), SPLITS * KEYS) * KEYS
    parts = tl.cdiv(tl.maximum(length, 1), share)
    if split < parts:
        batch, key_head = (tile // TILES // KEY_HEADS).to(tl.int64), tile // TILES % KEY_HEADS
        member = tile % TILES * QUERIES + tl.arange(0, QUERIES)[:, None]
        head, is_head = key_head * GROUP + member, member < GROUP
        dim, value_dim = tl.arange(0, SIZE_BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
        first = (batch * KEY_HEADS + key_head) * tl.load(TABLE + 2)
        CACHED_K, CACHED_V = ALL_K + first * SIZE, ALL_V + first * VALUE
        if MASK_TYPE is not None:
            MASK = _address(TABLE + 4, MASK_TYPE, 1) + batch * tl.load(TABLE + 5)
            if HAS_HEAD_MASKS:
                MASK += tl.minimum(head, KEY_HEADS * GROUP - 1) * tl.load(TABLE + 6)
        q = narrowed(tl.load(Q + batch * q_batch + head * q_head + dim, mask=is_head & (dim < SIZE), other=0.0), DTYPE)

        peak, total = tl.full((QUERIES, 1), LOWEST, tl.float32), tl.zeros((QUERIES, 1), tl.float32)
        out = tl.zeros((QUERIES, VALUE_BLOCK), tl.float32)
        if SINKS is not None:
            sink = tl.where(split == 0, load(SINKS + head, is_head), float("-inf"))
            peak = tl.maximum(peak, sink)
            total = exp(sink - peak, PRECISE)
        if K is not None:  # noqa: SIM102  (The compiler must drop this branch.)
            if split == 0:  # The new token is read from the arguments, so no program waits for it to be stored.
                new_k = load(K + batch * k_batch + key_head * k_head + dim, dim < SIZE)
                new_v = load(V + batch * v_batch + key_head * v_head + value_dim, value_dim < VALUE)
                if tile % TILES == 0:
                    store(CACHED_K + length * SIZE + dim, new_k, dim < SIZE)
                    store(CACHED_V + length * VALUE + value_dim, new_v, value_dim < VALUE)
                own = tl.sum(q.to(tl.float32) * narrowed(new_k, DTYPE).to(tl.float32), 1)[:, None]
                own = _finished(own, scale, cap, IS_CAPPED, PRECISE)
                if MASK_TYPE is not None:
                    own = _masked(own, MASK + length + tl.zeros_like(member), is_head)
                higher = tl.maximum(peak, own)
                weight = exp(own - higher, PRECISE)
                peak, total = higher, total * exp(peak - higher, PRECISE) + weight
                out = weight * narrowed(new_v, DTYPE).to(tl.float32)

        end = tl.minimum((split + 1) * share, length)
        for start in range(bound(split * share), bound(end), KEYS):
            key = start + tl.arange(0, KEYS)
            is_key, is_seen = key[:, None] < end, key[None, :] < end
            k = tl.load(CACHED_K + key[:, None] * SIZE + dim, mask=is_key & (dim < SIZE), other=0.0)
            v = tl.load(CACHED_V + key[:, None] * VALUE + value_dim, mask=is_key & (value_dim < VALUE), other=0.0)
            scores = _matmul(q, tl.trans(k), tl.zeros((QUERIES, KEYS), tl.float32), DTYPE)
            scores = _finished(scores, scale, cap, IS_CAPPED, PRECISE)
            if MASK_TYPE is not None:
                scores = _masked(scores, MASK + key[None, :], is_seen)
            scores = tl.where(is_seen, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1)[:, None])
            weights, decay = exp(scores - new_peak, PRECISE), exp(peak - new_peak, PRECISE)
            peak, total = new_peak, total * decay + tl.sum(weights, 1)[:, None]
            out = _matmul(weights, v, out * decay, DTYPE)

        is_done = parts == 1
        if SPLITS > 1:  # noqa: SIM102  (The compiler must drop this branch.)
            if parts > 1:
                LINE: tl.constexpr = VALUE_BLOCK + 16  # The peak and the total follow the values.
                line = PARTIAL + (tile * SPLITS * QUERIES + tl.arange(0, QUERIES)[:, None]) * LINE
                at = line + split * QUERIES * LINE
                tl.store(at + value_dim, out, mask=is_head)
                tl.store(at + VALUE_BLOCK, peak, mask=is_head)
                tl.store(at + VALUE_BLOCK + 1, total, mask=is_head)
                is_done = is_last(COUNTER + tile, parts)
                if is_done:
                    part = tl.arange(0, SPLITS)[None, :]
                    every, is_part = line + part * QUERIES * LINE + VALUE_BLOCK, is_head & (part < parts)
                    peaks = load_partial(every, is_part, LOWEST)
                    peak = tl.max(peaks, 1)[:, None]
                    total = tl.sum(load_partial(every + 1, is_part, 0.0) * exp(peaks - peak, PRECISE), 1)[:, None]
                    out = tl.zeros_like(out)
                    for other in tl.static_range(SPLITS):
                        at, is_used = line + other * QUERIES * LINE, member < tl.where(other < parts, GROUP, 0)
                        decay = exp(load_partial(at + VALUE_BLOCK, is_used, LOWEST) - peak, PRECISE)
                        out += load_partial(at + value_dim, is_used, 0.0) * decay
        if is_done:
            out *= divide(tl.full((QUERIES, 1), 1.0, tl.float32), tl.where(total == 0, 1.0, total), PRECISE)
            store(OUT + (batch * KEY_HEADS * GROUP + head) * VALUE + value_dim, out, is_head & (value_dim < VALUE))


def choose_tiling(key_heads: int, group: int, key_bytes: int, is_fp32: bool, gpu: DeviceProperties) -> DecodingTiling:
    """`key_heads` counts those of all rows. `key_bytes` is the size of one key and its value."""
    queries = min(power_of_two(group), 2) if is_fp32 else 16
    tiles = key_heads * ceil_div(group, queries)
    # On an H200, a few programs are fastest with long tiles of keys, and many with short ones.
    most_keys, stages = (32, 3) if tiles > 2 * gpu.processors else (128, 2)
    tile_bytes, stages = (2**15, 1) if is_fp32 else (gpu.shared_bytes // 3, stages)
    keys = min(max(power_of_two(tile_bytes // key_bytes + 1) // 2, 16), most_keys)
    splits = min(max(power_of_two(2 * gpu.processors // tiles + 1) // 2, 1), 16)
    return DecodingTiling(queries, keys, splits, 4, stages if keys * key_bytes <= tile_bytes else 1)


def run(
    options: Options, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, table: Table, counters: Tensor
) -> Tensor:
    """`splitting.COUNTERS` describes `counters`."""
    (batch, heads, _, size), (_, key_heads, _, value_size) = q.shape, v.shape
    if max(size, value_size) > WIDEST_HEAD:
        raise Unsupported(f"its heads have {max(size, value_size)} values, and the kernel takes at most {WIDEST_HEAD}")
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    group, (size_block, value_block) = heads // key_heads, (max(power_of_two(x), 16) for x in (size, value_size))
    new: list[Tensor | None]
    if table.cache_dtypes is None:
        new, cached = [None, None], [k.contiguous(), v.contiguous()]
    else:
        new, cached = [k, v], [q.new_empty(1, dtype=dtype) for dtype in table.cache_dtypes]
    key_bytes = size_block * cached[0].itemsize + value_block * cached[1].itemsize
    out = q.new_empty((batch, 1, heads, value_size), dtype=matmul_dtype(v))
    tiling = choose_tiling(batch * key_heads, group, key_bytes, out.dtype == torch.float32, describe_device(q.device))
    tiles = batch * key_heads * ceil_div(group, tiling.queries)
    splits = tiling.splits if tiles <= COUNTERS else 1
    partial = q.new_empty((tiles, splits, tiling.queries, value_block + 16) if splits > 1 else 1, dtype=torch.float32)
    mask_dtype = torch.uint8 if table.mask_dtype == torch.bool else table.mask_dtype
    mask = None if mask_dtype is None else q.new_empty(1, dtype=mask_dtype)
    align = math.gcd(16, size * cached[0].itemsize, value_size * cached[1].itemsize)
    sizes = key_heads, group, size, size_block, value_size, value_block
    _decoding_attention(
        (tiles, splits),
        (q, *new, sinks, out, partial, counters, table.row, *cached, mask),
        (*q.stride()[:2], *k.stride()[:2], *v.stride()[:2]),
        (float(options.scale), float(options.softcap or 1)),
        (*sizes, options.softcap is not None, table.has_head_masks, align, tiling.queries, tiling.keys, splits),
        tiling.warps,
        tiling.stages,
    )
    return out
