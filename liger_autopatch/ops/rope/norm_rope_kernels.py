"""The forward and backward kernel for per-head RMSNorm followed by rotation. `norm_rope.py` has the formula."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from liger_autopatch.core.arithmetic import bound, load, rounded, store
from liger_autopatch.core.runtime import (
    Count,
    Kernel,
    Pointer,
    Real,
    Stride,
    Tile,
    ceil_div,
    describe_device,
    jit,
    power_of_two,
    tl,
)
from liger_autopatch.ops.common.partial_sums import add_up
from liger_autopatch.ops.norm.kernels import inverse_root
from liger_autopatch.ops.norm.launchers import Norm
from .kernels import RopeLayout, empty_result, head_blocks, load_pairs, store_pairs

WARPS, RESIDENT = 4, 4  # RESIDENT programs share an SM. On an H100, backward takes 1.11 x the memory-bound time.


class Side(NamedTuple):
    """The queries' or the keys' part of a launch."""

    x: Tensor
    weight: Tensor
    dtype: torch.dtype  # the output's dtype
    grad: Tensor | None = None  # If this is given, the output is the gradient of x.
    weight_dtype: torch.dtype | None = None  # If this is given, the weight gets a gradient too.


class SideResult(NamedTuple):
    out: Tensor
    grad_weight: Tensor | None


@jit
def _process_tokens(
    X: Pointer, WEIGHT: Pointer, OUT: Pointer, GRAD: Pointer, PARTIAL: Pointer, COS: Pointer, SIN: Pointer,
    x_strides: Stride, out_strides: Stride, grad_strides: Stride, table_strides: Stride, tokens: Count, length: Count,
    eps: Real, HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, TOKENS: tl.constexpr, PAIRS: tl.constexpr,
    BLOCK: tl.constexpr, KEPT: tl.constexpr, KEPT_BLOCK: tl.constexpr, OFFSET: tl.constexpr, ROUND_FIRST: tl.constexpr,
) -> None:  # fmt: skip
    """OUT is the result, or the input's gradient if GRAD is given. A head's last KEPT values, `c`, are not rotated."""
    SIZE: tl.constexpr = 2 * PAIRS + KEPT
    origin = tl.zeros((1, 1, 1), tl.int32)
    weight_a, weight_b = load_pairs(WEIGHT + origin, origin == 0, PAIRS, BLOCK, False)
    weight_a, weight_b = weight_a + OFFSET, weight_b + OFFSET
    total_a = tl.zeros((TOKENS, HEAD_BLOCK, BLOCK), tl.float32)
    total_b = tl.zeros((TOKENS, HEAD_BLOCK, BLOCK), tl.float32)
    if KEPT > 0:
        kept = 2 * PAIRS + tl.arange(0, KEPT_BLOCK)[None, None, :]
        weight_c = load(WEIGHT + kept, kept < SIZE) + OFFSET
        total_c = tl.zeros((TOKENS, HEAD_BLOCK, KEPT_BLOCK), tl.float32)
    for start in range(bound(tl.program_id(0) * TOKENS), bound(tokens), bound(tl.num_programs(0) * TOKENS)):
        token = start + tl.arange(0, TOKENS)[:, None, None]
        batch, step = (token // length).to(tl.int64), (token % length).to(tl.int64)
        entry = batch * table_strides[0] + step * table_strides[1]
        cos_a, cos_b = load_pairs(COS + entry, token < tokens, PAIRS, BLOCK, False)
        sin_a, sin_b = load_pairs(SIN + entry, token < tokens, PAIRS, BLOCK, False)
        for first in range(0, HEADS, HEAD_BLOCK):
            head = first + tl.arange(0, HEAD_BLOCK)[None, :, None].to(tl.int64)
            mask = (token < tokens) & (head < HEADS)
            x = X + batch * x_strides[0] + head * x_strides[1] + step * x_strides[2]
            a, b = load_pairs(x, mask, PAIRS, BLOCK, False)
            if GRAD is not None:
                grad = GRAD + batch * grad_strides[0] + head * grad_strides[1] + step * grad_strides[2]
                grad_a, grad_b = load_pairs(grad, mask, PAIRS, BLOCK, False)
            squares = tl.sum(a * a + b * b, axis=2, keep_dims=True)
            if KEPT > 0:
                c = load(x + kept, mask & (kept < SIZE))
                squares += tl.sum(c * c, axis=2, keep_dims=True)
            scale = tl.where(mask, inverse_root(squares / SIZE, eps), 0.0)
            a, b = a * scale, b * scale
            if GRAD is None:
                if ROUND_FIRST:
                    a, b = rounded(a, X.dtype.element_ty), rounded(b, X.dtype.element_ty)
                a, b = a * weight_a, b * weight_b
                a, b = a * cos_a - b * sin_a, b * cos_b + a * sin_b
                if KEPT > 0:
                    c = (rounded(c * scale, X.dtype.element_ty) if ROUND_FIRST else c * scale) * weight_c
            else:
                grad_a, grad_b = grad_a * cos_a + grad_b * sin_b, grad_b * cos_b - grad_a * sin_a
                total_a += grad_a * a
                total_b += grad_b * b
                grad_a, grad_b = grad_a * weight_a, grad_b * weight_b
                along = tl.sum(grad_a * a + grad_b * b, axis=2, keep_dims=True) / SIZE
                if KEPT > 0:
                    c, grad_c = c * scale, load(grad + kept, mask & (kept < SIZE))
                    total_c += grad_c * c
                    along += tl.sum(grad_c * weight_c * c, axis=2, keep_dims=True) / SIZE
                    c = (grad_c * weight_c - c * along) * scale
                a, b = (grad_a - a * along) * scale, (grad_b - b * along) * scale
            out = OUT + batch * out_strides[0] + head * out_strides[1] + step * out_strides[2]
            store_pairs(out, a, b, mask, PAIRS, BLOCK, False)
            if KEPT > 0:
                store(out + kept, c, mask & (kept < SIZE))
    if PARTIAL is not None:
        share = PARTIAL + tl.program_id(0) * SIZE + origin
        store_pairs(share, _over_rows(total_a), _over_rows(total_b), origin == 0, PAIRS, BLOCK, False)
        if KEPT > 0:
            store(share + kept, _over_rows(total_c), kept < SIZE)


@jit
def _over_rows(x: Tile) -> Tile:
    return tl.sum(tl.sum(x, axis=0, keep_dims=True), axis=1, keep_dims=True)


@Kernel
def _norm_rope(
    Q: Pointer, Q_OUT: Pointer, Q_GRAD: Pointer, K: Pointer, K_OUT: Pointer, K_GRAD: Pointer, Q_WEIGHT: Pointer,
    K_WEIGHT: Pointer, Q_PARTIAL: Pointer, K_PARTIAL: Pointer, COS: Pointer, SIN: Pointer,
    q0: Stride, q1: Stride, q2: Stride, q_out0: Stride, q_out1: Stride, q_out2: Stride,
    q_grad0: Stride, q_grad1: Stride, q_grad2: Stride, k0: Stride, k1: Stride, k2: Stride,
    k_out0: Stride, k_out1: Stride, k_out2: Stride, k_grad0: Stride, k_grad1: Stride, k_grad2: Stride,
    table0: Stride, table1: Stride, tokens: Count, length: Count, eps: Real,
    Q_HEADS: tl.constexpr, Q_BLOCK: tl.constexpr, Q_TOKENS: tl.constexpr,
    K_HEADS: tl.constexpr, K_BLOCK: tl.constexpr, K_TOKENS: tl.constexpr,
    PAIRS: tl.constexpr, BLOCK: tl.constexpr, KEPT: tl.constexpr, KEPT_BLOCK: tl.constexpr, OFFSET: tl.constexpr,
    ROUND_FIRST: tl.constexpr,
) -> None:  # fmt: skip
    if tl.program_id(1) == 0:
        _process_tokens(
            Q, Q_WEIGHT, Q_OUT, Q_GRAD, Q_PARTIAL, COS, SIN, (q0, q1, q2), (q_out0, q_out1, q_out2),
            (q_grad0, q_grad1, q_grad2), (table0, table1), tokens, length, eps, Q_HEADS, Q_BLOCK, Q_TOKENS, PAIRS,
            BLOCK, KEPT, KEPT_BLOCK, OFFSET, ROUND_FIRST,
        )  # fmt: skip
    elif K is not None:
        _process_tokens(
            K, K_WEIGHT, K_OUT, K_GRAD, K_PARTIAL, COS, SIN, (k0, k1, k2), (k_out0, k_out1, k_out2),
            (k_grad0, k_grad1, k_grad2), (table0, table1), tokens, length, eps, K_HEADS, K_BLOCK, K_TOKENS, PAIRS,
            BLOCK, KEPT, KEPT_BLOCK, OFFSET, ROUND_FIRST,
        )  # fmt: skip


def launch(
    norm: Norm, layout: RopeLayout, sides: Sequence[Side], cos: Tensor, sin: Tensor, contiguous: bool = False
) -> list[SideResult]:
    """`sides` holds the queries and the keys, or only one of the two."""
    size, pairs, tokens = sides[0].x.shape[-1], cos.shape[-1] // 2, layout.batch * layout.length
    kept, half_a_head = size - 2 * pairs, power_of_two(size // 2)
    q_tiling, k_tiling = (head_blocks(layout.heads(side.x), 0, half_a_head) for side in (sides[0], sides[-1]))
    programs = ceil_div(tokens, q_tiling[-1])
    if sides[0].grad is not None:
        programs = min(programs, describe_device(cos.device).processors * RESIDENT)
    outs = [empty_result(side.x, side.dtype, contiguous) for side in sides]
    sums = [cos.new_empty((programs, size), dtype=torch.float32) if side.weight_dtype else None for side in sides]
    absent = [None] * (2 - len(sides))
    given = [x for side, out in zip(sides, outs, strict=True) for x in (side.x, out, side.grad)]
    tensors, strides = layout.operands([*given, *absent * 3], cos)
    tilings = (*q_tiling[:2], q_tiling[-1], *k_tiling[:2], k_tiling[-1])
    widths = (pairs, power_of_two(pairs), kept, power_of_two(kept))
    _norm_rope(
        (programs, len(sides)),
        (*tensors, *[side.weight.contiguous() for side in sides], *absent, *sums, *absent, cos, sin),
        strides,
        (tokens, layout.length, norm.eps),
        (*tilings, *widths, norm.variant.weight_offset, norm.variant.round_first),
        WARPS,
    )
    totals = add_up(*zip(sums, [side.weight_dtype for side in sides], strict=True))
    return list(map(SideResult, outs, totals))
