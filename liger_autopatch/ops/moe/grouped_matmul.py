"""Grouped matmuls: the rows are sorted into groups, and each group has its own weight.

`ends` holds each group's last row plus one. The CPU never reads it, and the launch grid does not depend on it. Rows
past the last group are left unwritten.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from liger_autopatch.core import _torch
from liger_autopatch.core.arithmetic import bound, load, store
from liger_autopatch.core.runtime import (
    Declined,
    DeviceProperties,
    Kernel,
    Pointer,
    Stride,
    ceil_div,
    describe_device,
    power_of_two,
    require_tensor_cores,
    tl,
)
from liger_autopatch.ops.common.matmul import dot

# On an H100, the benchmark's 128 experts take 5.02 ms forward and backward with torch's kernel and 5.27 ms with ours.
PREFER_TORCH = True


@Kernel
def _rows_by_weight(
    X: Pointer, WEIGHT: Pointer, OUT: Pointer, ENDS: Pointer, weight_group: Stride, weight_inner: Stride,
    weight_column: Stride, GROUPS: tl.constexpr, GROUP_BLOCK: tl.constexpr, INNER: tl.constexpr, COLUMNS: tl.constexpr,
    ROW_BLOCK: tl.constexpr, INNER_BLOCK: tl.constexpr, COLUMN_BLOCK: tl.constexpr, ADDS: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (COLUMNS + COLUMN_BLOCK - 1) // COLUMN_BLOCK
    tile = tl.program_id(0) // ACROSS
    groups = tl.arange(0, GROUP_BLOCK)
    ends = tl.load(ENDS + groups, mask=groups < GROUPS, other=0)
    starts = tl.load(ENDS + groups - 1, mask=(groups > 0) & (groups < GROUPS), other=0)
    tiles = (ends - starts + ROW_BLOCK - 1) // ROW_BLOCK
    tiles_until = tl.cumsum(tiles, axis=0)
    group = tl.sum((tiles_until <= tile).to(tl.int32))
    if group < GROUPS:
        first = tl.sum(tl.where(groups == group, starts + (tile - tiles_until + tiles) * ROW_BLOCK, 0))
        row = first.to(tl.int64) + tl.arange(0, ROW_BLOCK)[:, None]
        live = row < tl.load(ENDS + group)
        column = tl.program_id(0) % ACROSS * COLUMN_BLOCK + tl.arange(0, COLUMN_BLOCK)[None, :]
        weight = WEIGHT + group.to(tl.int64) * weight_group + column * weight_column
        total = tl.zeros((ROW_BLOCK, COLUMN_BLOCK), tl.float32)
        for start in range(0, INNER, INNER_BLOCK):
            k = start + tl.arange(0, INNER_BLOCK)
            x = tl.load(X + row * INNER + k[None, :], mask=live & (k[None, :] < INNER), other=0.0)
            w = tl.load(weight + k[:, None] * weight_inner, mask=(k[:, None] < INNER) & (column < COLUMNS), other=0.0)
            total = dot(x, w, total)
        if ADDS:
            total += load(OUT + row * COLUMNS + column, live & (column < COLUMNS))
        store(OUT + row * COLUMNS + column, total, live & (column < COLUMNS))


@Kernel
def _rows_by_rows(
    LEFT: Pointer, RIGHT: Pointer, OUT: Pointer, ENDS: Pointer, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, ROW_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    group = tl.program_id(1)
    i = tl.program_id(0) // ACROSS * BLOCK + tl.arange(0, BLOCK)[:, None]
    j = tl.program_id(0) % ACROSS * BLOCK + tl.arange(0, BLOCK)[None, :]
    first, end = tl.load(ENDS + group - 1, mask=group > 0, other=0), tl.load(ENDS + group)
    lane = tl.arange(0, ROW_BLOCK).to(tl.int64)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(bound(first), bound(end), ROW_BLOCK):
        row = start + lane
        left = tl.load(LEFT + row[None, :] * HEIGHT + i, mask=(row[None, :] < end) & (i < HEIGHT), other=0.0)
        right = tl.load(RIGHT + row[:, None] * WIDTH + j, mask=(row[:, None] < end) & (j < WIDTH), other=0.0)
        total = dot(left, right, total)
    store(OUT + (group.to(tl.int64) * HEIGHT + i) * WIDTH + j, total, (i < HEIGHT) & (j < WIDTH))


def is_torchs_right(device: DeviceProperties, version: str) -> bool:
    """Whether torch's grouped matmul has passed this package's tests on such a GPU, empty groups included.

    Empty groups are reported to hang in early releases (pytorch#152668) and to give non-zero gradients on Blackwell
    (pytorch#172439). On older GPUs the function is missing, or loops on the CPU.
    """
    return device.is_nvidia and device.major == 9 and TorchVersion(version) >= "2.11"


@functools.cache
def _has_torchs(device: torch.device) -> bool:
    return is_torchs_right(describe_device(device), torch.__version__) and not _torch.lacks(_torch.Feature.GROUPED_GEMM)


def _torch_is_native(a: Tensor, b: Tensor) -> bool:
    aligned = not (a.shape[-1] % 8 or b.shape[-1] % 8 or a.data_ptr() % 16 or b.data_ptr() % 16)
    return PREFER_TORCH and a.dtype == torch.bfloat16 and aligned and _has_torchs(a.device)


def require_suitable(device: torch.device) -> None:
    """Raises unless the grouped matmuls are both fast and correct on this GPU."""
    require_tensor_cores(device)
    if describe_device(device).has_racy_matmuls:
        raise Declined("on compute capability 10 and 11, grouped matmuls need Triton 3.8 or later")


def _tiling(x: Tensor) -> tuple[int, int, int, int]:
    """A tile's side, the inner block, warps and stages. Three stages of 16-bit tiles fit Ampere's shared memory."""
    if x.dtype == torch.float32:
        return 64, 32, 4, 2
    device = describe_device(x.device)
    return 128, 64, 8, 3 if device.is_nvidia and device.major >= 8 else 2


def rows_by_weight(x: Tensor, weight: Tensor, ends: Tensor, onto: Tensor | None = None) -> Tensor:
    """`x[group] @ weight[group]` for contiguous rows and a weight of shape (groups, inner, columns).

    If the contiguous `onto` is given, the result is added to it in place.
    """
    groups, inner, columns = weight.shape
    is_dense = weight.is_contiguous() or weight.mT.is_contiguous()
    if onto is None and _torch_is_native(x, weight) and is_dense and groups < 1024:
        return _torch.grouped_mm(x, weight, offs=ends)
    out = x.new_empty((len(x), columns)) if onto is None else onto
    side, inner_block, warps, stages = _tiling(x)
    _rows_by_weight(
        ((ceil_div(len(x), side) + groups) * ceil_div(columns, side), 1),
        (x, weight, out, ends),
        weight.stride(),
        (),
        (groups, power_of_two(groups), inner, columns, side, inner_block, side, onto is not None),
        warps,
        stages,
    )
    return out


def rows_by_rows(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """`left[group].T @ right[group]` for each group of contiguous rows. An empty group gives zeros."""
    if _torch_is_native(left, right) and len(ends) < 1024:
        return _torch.grouped_mm(left.t(), right, offs=ends)
    height, width = left.shape[1], right.shape[1]
    out = left.new_empty((len(ends), height, width))
    side, row_block, warps, stages = _tiling(left)
    grid = (ceil_div(height, side) * ceil_div(width, side), len(ends))
    _rows_by_rows(grid, (left, right, out, ends), (), (), (height, width, side, row_block), warps, stages)
    return out
