"""Up to three linear layers on the few rows of a decoding step, with their adapters, in one launch.

`y = x W' + bias + scale * ((x * mask) A') B'`, where `x` is (..., in) and each `y` (..., out). There is no backward.
Each program computes `x A'` for itself. Weights are cast as they are read, so no copy of one can go stale.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from liger_autopatch.core.arithmetic import load, narrowed, store
from liger_autopatch.core.runtime import (
    Count,
    DeviceProperties,
    Kernel,
    Pointer,
    Real,
    Stride,
    Tile,
    as_rows,
    ceil_div,
    describe_device,
    jit,
    matmul_dtype,
    power_of_two,
    tl,
)
from liger_autopatch.ops.common.matmul import dot
from liger_autopatch.ops.common.splitting import COUNTERS, is_last, load_partial
from .operation import Projection, plain_layers, require_fit

MOST_ROWS, MOST_RANK = 128, 64
_LAYERS_A_LAUNCH = 3


class FewRowsTiling(NamedTuple):
    rows: int
    columns: int
    inner: int
    splits: int  # This many programs share the sum over the inner dimension.
    warps: int
    stages: int


class ValueSizes(NamedTuple):
    """The bytes that a program loads for each inner index: for one row, for one column, and for the whole adapter."""

    x: int
    weight: int
    adapter: int


@jit
def _pick(which: Tile, first: Tile, second: Tile, third: Tile) -> Tile:
    found = first
    if which == 1:
        found = second
    if which == 2:
        found = third
    return found


@jit
def _rounded_off(x: Tile, DTYPE: tl.constexpr) -> Tile:
    """What `narrowed` takes from an fp32 value. As a second term, it keeps an fp32 adapter's precision."""
    return narrowed(x - narrowed(x, DTYPE).to(tl.float32), DTYPE)


@Kernel
def _few_rows(
    X: Pointer, PARTIAL: Pointer, COUNTER: Pointer,
    Y0: Pointer, W0: Pointer, BIAS0: Pointer, A0: Pointer, B0: Pointer, MASK0: Pointer,
    Y1: Pointer, W1: Pointer, BIAS1: Pointer, A1: Pointer, B1: Pointer, MASK1: Pointer,
    Y2: Pointer, W2: Pointer, BIAS2: Pointer, A2: Pointer, B2: Pointer, MASK2: Pointer,
    x_row: Stride, rows: Count, width0: Count, width1: Count, width2: Count, scale: Real,
    IN: tl.constexpr, RANK: tl.constexpr, RANK_BLOCK: tl.constexpr, IS_ADAPTER_WIDE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, INNER: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = Y0.dtype.element_ty
    STEPS: tl.constexpr = (IN + INNER * SPLITS - 1) // (INNER * SPLITS)
    tile, split = tl.program_id(0), tl.program_id(1)
    row_tiles = tl.cdiv(rows, ROWS)
    across, second = tile // row_tiles, tl.cdiv(width0, COLUMNS)
    third = second + tl.cdiv(width1, COLUMNS)
    which = (across >= second).to(tl.int32) + (across >= third).to(tl.int32)
    width = _pick(which, width0, width1, width2)
    row = tile % row_tiles * ROWS + tl.arange(0, ROWS)[:, None]
    column = (across - _pick(which, second * 0, second, third)) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rank = tl.arange(0, RANK_BLOCK)
    W = _pick(which, W0, W1, W2) + column.to(tl.int64) * IN
    if A0 is not None:
        A = _pick(which, A0, A1, A2) + rank[None, :] * IN
        b_at = _pick(which, B0, B1, B2) + column * RANK + rank[:, None]
        b = tl.load(b_at, mask=(column < width) & (rank[:, None] < RANK), other=0.0)
    if MASK0 is not None:
        MASK = _pick(which, MASK0, MASK1, MASK2) + row * IN

    total, low = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, RANK_BLOCK), tl.float32)
    rest = tl.zeros_like(low)
    for step in range(STEPS):
        k = (split * STEPS + step) * INNER + tl.arange(0, INNER)
        is_read = (row < rows) & (k[None, :] < IN)
        x = narrowed(tl.load(X + row * x_row + k[None, :], mask=is_read, other=0.0), DTYPE)
        w = tl.load(W + k[:, None], mask=(column < width) & (k[:, None] < IN), other=0.0)
        total = dot(x, narrowed(w, DTYPE), total)
        if A0 is not None:
            if MASK0 is not None:
                x *= tl.load(MASK + k[None, :], mask=is_read, other=0).to(x.dtype)
            a = tl.load(A + k[:, None], mask=(rank[None, :] < RANK) & (k[:, None] < IN), other=0.0)
            low = dot(x, narrowed(a, DTYPE), low)
            if IS_ADAPTER_WIDE:  # This has a sum of its own, so that it need not wait for the matmul before it.
                rest = dot(x, _rounded_off(a, DTYPE), rest)
    low += rest

    is_done = True
    if SPLITS > 1:
        SIZE: tl.constexpr = COLUMNS + RANK_BLOCK
        line = PARTIAL + (tile * SPLITS * ROWS + tl.arange(0, ROWS)[:, None]) * SIZE
        total_at, low_at = line + tl.arange(0, COLUMNS)[None, :], line + COLUMNS + rank[None, :]
        tl.store(total_at + split * ROWS * SIZE, total, mask=row < rows)
        if A0 is not None:
            tl.store(low_at + split * ROWS * SIZE, low, mask=row < rows)
        is_done = is_last(COUNTER + tile, SPLITS)
        if is_done:
            total, low = tl.zeros_like(total), tl.zeros_like(low)
            for part in tl.static_range(SPLITS):
                total += load_partial(total_at + part * ROWS * SIZE, row < rows, 0.0)
                if A0 is not None:
                    low += load_partial(low_at + part * ROWS * SIZE, row < rows, 0.0)
    if is_done:
        if A0 is not None:
            update = tl.zeros_like(total)
            if IS_ADAPTER_WIDE:
                update = dot(_rounded_off(low, DTYPE), narrowed(b, DTYPE), update)
                update = dot(narrowed(low, DTYPE), _rounded_off(b, DTYPE), update)
            total += scale * dot(narrowed(low, DTYPE), narrowed(b, DTYPE), update)
        if BIAS0 is not None:
            total += load(_pick(which, BIAS0, BIAS1, BIAS2) + column, column < width)
        store(_pick(which, Y0, Y1, Y2) + row * width + column, total, (row < rows) & (column < width))


def choose_tiling(rows: int, inner: int, columns: int, sizes: ValueSizes, gpu: DeviceProperties) -> FewRowsTiling:
    """One wave of programs is fastest. A split costs 2 microseconds on an H200, so parts have 1,024 terms or more."""
    row_block = min(max(power_of_two(rows), 16), 32 if gpu.has_racy_matmuls else 64)
    share = ceil_div(columns * ceil_div(rows, row_block), gpu.processors)
    splits = max(min(power_of_two(inner // 1024 + 1) // 2, 64 // power_of_two(share), 4), 1)
    column_block = min(max(power_of_two(share * splits), min(row_block, 32)), 128)
    step_bytes = row_block * sizes.x + column_block * sizes.weight + sizes.adapter
    stages = max(min(gpu.shared_bytes // (128 * step_bytes), 4), 1)
    if stages >= 3:
        return FewRowsTiling(row_block, column_block, 128, splits, 4, stages)
    return FewRowsTiling(row_block, column_block, 32, splits, 4, 3)


def suits(x: Tensor, layers: Sequence[Projection]) -> bool:
    """fp32 matmuls are left to cuBLAS, whose long sums are more accurate than Triton's."""
    if matmul_dtype(x) == torch.float32 or describe_device(x.device).lacks_tensor_cores:
        return False
    tensors = [tensor for layer in layers for tensor in layer.layer if tensor is not None]
    ranks = [len(layer.lora_a) for layer in layers if layer.lora_a is not None]
    is_small = x.shape[:-1].numel() <= MOST_ROWS and max(ranks, default=0) <= MOST_RANK
    return is_small and all(tensor.is_contiguous() for tensor in tensors)


def _kind(layer: Projection) -> Hashable:
    """Layers of one kind can share a launch."""
    return *[None if x is None else x.dtype for x in layer.layer], layer.lora_a is None or (
        len(layer.lora_a),
        layer.scale,
    )


def _launch(x: Tensor, layers: Sequence[Projection], outputs: Sequence[Tensor], counters: Tensor) -> None:
    (x, x_row), first, dtype = as_rows(x), layers[0], outputs[0].dtype
    rows, inner, widths = x.shape[:-1].numel(), x.shape[-1], [y.shape[-1] for y in outputs]
    rank = 0 if first.lora_a is None else len(first.lora_a)
    rank_block = max(power_of_two(rank), 16)
    is_wide = first.lora_a is not None and matmul_dtype(first.lora_a) != dtype
    assert first.weight is not None
    sizes = ValueSizes(x.itemsize + (first.mask is not None), first.weight.itemsize, 6 * rank_block * bool(rank))
    tiling = choose_tiling(rows, inner, sum(widths), sizes, describe_device(x.device))
    tiles = ceil_div(rows, tiling.rows) * sum(ceil_div(width, tiling.columns) for width in widths)
    splits = tiling.splits if tiles <= COUNTERS else 1
    partial = x.new_empty((tiles, splits, tiling.rows, tiling.columns + rank_block), dtype=torch.float32)
    tensors = [
        (y, weight, bias, lora_a, lora_b, None if mask is None else mask.view(torch.uint8))
        for y, (weight, bias, lora_a, lora_b, _, mask, _) in zip(outputs, layers, strict=True)
    ]
    absent = _LAYERS_A_LAUNCH - len(layers)
    _few_rows(
        (tiles, splits),
        (x, partial, counters, *[tensor for layer in tensors + tensors[:1] * absent for tensor in layer]),
        (x_row,),
        (rows, *widths, *[0] * absent, float(first.scale)),
        (inner, rank, rank_block, is_wide, tiling.rows, tiling.columns, tiling.inner, splits),
        tiling.warps,
        tiling.stages,
    )


def run(x: Tensor, layers: Sequence[Projection], counters: Tensor) -> list[Tensor]:
    """The layers must have passed `suits`. `splitting.COUNTERS` describes `counters`."""
    require_fit(layers, x.shape[-1], matmul_dtype(x))
    unpacked = [layer._replace(weight=plain.weight) for layer, plain in zip(layers, plain_layers(layers), strict=True)]
    outputs = [x.new_empty((*x.shape[:-1], layer.shape[0]), dtype=matmul_dtype(x)) for layer in layers]
    groups: dict[Hashable, list[int]] = collections.defaultdict(list)
    for at, layer in enumerate(unpacked):
        groups[_kind(layer)].append(at)
    for group in groups.values():
        for start in range(0, len(group), _LAYERS_A_LAUNCH):
            chosen = group[start : start + _LAYERS_A_LAUNCH]
            _launch(x, [unpacked[at] for at in chosen], [outputs[at] for at in chosen], counters)
    return outputs
