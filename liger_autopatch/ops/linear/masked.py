"""Adapters' three matmuls under dropout: `(x * mask) A'`, and the gradients of `x` and of `A`.

`x` is (rows, width), and each `A` is (rank, width). A mask has a boolean for each element of `x`, or a bit, as in
`bit_masks.py`. The kernels apply it as they read or write, so the masked tensors are never materialized. Adapters that
`can_share` make one pass over `x` or its gradient, with their ranks side by side, except in a forward pass with
booleans. Other dtypes and ranks go through cuBLAS, one adapter at a time.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from liger_autopatch.core.runtime import as_rows, ceil_div, describe_device, power_of_two
from liger_autopatch.ops.common.matmul import low_rank_gemm
from . import masked_kernels as kernels
from .bit_masks import WORD

MOST_RANK = 64
MOST_SHARED_RANK = 32
MOST_ADAPTERS = 3
Masks: TypeAlias = Sequence[Tensor | None]  # There are several only if `can_share` allows it.


class Tiling(NamedTuple):
    rows: int  # With more than 32, a matmul could use instructions that race. See `DeviceProperties.has_racy_matmuls`.
    warps: int  # Each has 32 columns.
    stages: int
    programs: int = 1  # A gradient's kernel launches this many on each multiprocessor.


# These are microseconds on an H200 for 4,000 rows of bf16 at rank 16, first with bit masks and then with booleans:
#
#                    width 2048     three adapters     width 6144
#   x A'             10.7, 9.8      17.1, 27.0         22.3, 21.5
#   gradient of A    11.4, 13.5     15.9, 22.5         22.3, 28.0
#   gradient of x    7.2, 9.9       12.2, 18.7         17.9, 22.7
#
# With 8 warps, `x A'` takes up to 1.3 x as long.
_FORWARD, _OF_A, _OF_X = Tiling(32, 4, 4), Tiling(32, 4, 3, 2), Tiling(32, 4, 3, 4)


def _forward_tiling(ranks: int, adapters: int, device: torch.device) -> Tiling:
    """Each stage holds a tile of `x`, of the matrices and of the bit masks in shared memory."""
    rows, warps, stages, _ = _FORWARD
    stage_bytes = warps * (2 * WORD * rows + adapters * (2 * WORD * ranks + 4 * rows))
    return Tiling(rows, warps, max(min(describe_device(device).shared_bytes // stage_bytes, stages), 1))


def _has_kernel(wide: Tensor, narrow: Tensor, rank: int) -> bool:
    is_half = wide.dtype == narrow.dtype != torch.float32
    return is_half and rank <= MOST_RANK and not describe_device(wide.device).lacks_tensor_cores


def can_share(masks: Masks, ranks: Sequence[int], wide: Tensor, narrow: Tensor) -> bool:
    """Whether one call can serve these adapters. `wide` and `narrow` have the dtypes of the matmul's operands."""
    kinds = {(None if mask is None else mask.dtype, rank) for mask, rank in zip(masks, ranks, strict=True)}
    is_alike = len(kinds) == 1 and masks[0] is not None and len(masks) <= MOST_ADAPTERS
    return is_alike and ranks[0] <= MOST_SHARED_RANK and _has_kernel(wide, narrow, ranks[0])


@functools.cache
def _powers_of_two(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return 1 << torch.arange(WORD, dtype=torch.int32, device=device)


def _three(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if x is None else x.contiguous() for x in tensors] + [None] * (MOST_ADAPTERS - len(tensors))


def _mask_pointers(masks: Masks) -> list[Tensor | None]:
    return [mask.view(torch.uint8) if mask is not None and mask.dtype is torch.bool else mask for mask in _three(masks)]


def _bits_pointer(mask: Tensor) -> Tensor | None:
    return None if mask.dtype is torch.bool else _powers_of_two(mask.device)


def _ranks(rank: int) -> int:
    return max(power_of_two(rank), 16)


def _parts(tiling: Tiling, tiles: int, most: int, device: torch.device) -> int:
    """There are too few tiles of columns to fill the GPU, so the rows are split among programs too."""
    return max(min(tiling.programs * describe_device(device).processors // tiles, most), 1)


def apply(x: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return x
    if mask.dtype is torch.bool:
        # This is one kernel that reads the booleans directly, whereas `x * mask` would convert each of them.
        return torch.ops.aten.native_dropout_backward(x, mask.reshape(x.shape), 1.0)
    (rows, width), (x, x_row), out = x.shape, as_rows(x), x.new_empty(x.shape)
    kernels.masked_input((rows, ceil_div(width, 1024)), (x, mask.contiguous(), out), (x_row,), (), (width, 1024), 4)
    return out


def low_rank(out: Tensor, x: Tensor, masks: Masks, a: Tensor, scale: float) -> None:
    """`out = scale * (x * mask) A'`, where `a` stacks the matrices. `out` may be some columns of a wider matrix."""
    (rows, width), rank = x.shape, len(a) // len(masks)
    if masks[0] is None or not _has_kernel(x, a, rank):
        low_rank_gemm(out, apply(x, masks[0]), a.t(), scale)
        return
    (x, x_row), a, ranks = as_rows(x), a.contiguous(), _ranks(rank)
    strides, scalars = (x_row, out.stride(0)), (rows, float(scale))
    if masks[0].dtype is torch.bool:
        parts = [(a, out)] if len(masks) == 1 else zip(a.split(rank), out.split(rank, 1), strict=True)
        for mask, part in zip(_mask_pointers(masks), parts, strict=False):
            grid, tiles = (ceil_div(rows, 16), 1), (width, rank, ranks, 16, 4096 // ranks)
            kernels.masked_low_rank_by_bytes(grid, (x, mask, *part), strides, scalars, tiles, 2, 4)
        return
    tiling = _forward_tiling(ranks, len(masks), x.device)
    kernels.masked_low_rank(
        (ceil_div(rows, tiling.rows), 1), (x, *_mask_pointers(masks), _bits_pointer(masks[0]), a, out), strides,
        scalars, (width, rank, ranks, tiling.rows, tiling.warps), tiling.warps, tiling.stages,
    )  # fmt: skip


def gradient_of_a(x: Tensor, masks: Masks, grad: Tensor) -> Tensor | None:
    """`grad' (x * mask)` in fp32, or None if there is no kernel for it. `grad` is (rows, sum of the ranks)."""
    (rows, width), rank = x.shape, grad.shape[1] // len(masks)
    if masks[0] is None or not _has_kernel(x, grad, rank):
        return None
    (x, x_row), ranks = as_rows(x), min(_ranks(rank), 32)
    tiling = _OF_A
    tiles = ceil_div(width, WORD * tiling.warps) * ceil_div(rank, ranks)
    parts = _parts(tiling, tiles, rows // 128, x.device)
    partial = x.new_empty((parts, grad.shape[1], width), dtype=torch.float32)
    kernels.masked_gradient_of_a(
        (tiles, parts), (x, *_mask_pointers(masks), _bits_pointer(masks[0]), grad, partial),
        (x_row, grad.stride(0), partial.stride(0)), (rows,), (width, rank, ranks, tiling.rows, tiling.warps),
        tiling.warps, tiling.stages,
    )  # fmt: skip
    return partial.sum(0)


def add_gradient_of_x(total: Tensor | None, grad: Tensor, matrices: Sequence[Tensor], masks: Masks) -> Tensor:
    """The sum of `(grad A) * mask` over the adapters, added in place to a contiguous `total` if there is one."""
    rows, (rank, width) = len(grad), matrices[0].shape
    if masks[0] is None or not _has_kernel(grad, matrices[0], rank):
        term = apply(torch.mm(grad, matrices[0]), masks[0])
        return term if total is None else total.add_(term)
    out, tiling = grad.new_empty((rows, width)) if total is None else total, _OF_X
    tiles = ceil_div(width, WORD * tiling.warps)
    kernels.masked_gradient_of_x(
        (tiles, _parts(tiling, tiles, ceil_div(rows, tiling.rows), out.device)),
        (grad, *_three(matrices), *_mask_pointers(masks), total, out), (grad.stride(0),), (rows,),
        (width, rank, _ranks(rank), tiling.rows, tiling.warps, tiling.stages), tiling.warps, tiling.stages,
    )  # fmt: skip
    return out
