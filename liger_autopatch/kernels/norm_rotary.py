"""The kernel for per-head RMSNorm followed by rotation, forward and backward. See `ops/norm_rotary.py`."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from . import norms, rotary
from .arithmetic import bound, rounded
from .norm_kernels import inverse_root
from .partial_sums import add_up
from .rotary import load_pairs, store_pairs
from .runtime import Count, Kernel, Pointer, Real, Stride, Tile, ceil_div, describe_device, jit, power_of_two, tl

WARPS, RESIDENT = 4, 4  # backward is 1.11 x the memory floor on an H100


class Side(NamedTuple):
    """The queries' or the keys' part of a launch."""

    x: Tensor
    weight: Tensor
    dtype: torch.dtype  # of the result
    grad: Tensor | None = None  # if given, the result is the gradient of x
    weight_dtype: torch.dtype | None = None  # if given, the weight gets a gradient too


class Result(NamedTuple):
    out: Tensor
    grad_weight: Tensor | None


@jit
def _walk_tokens(
    X: Pointer, WEIGHT: Pointer, OUT: Pointer, GRAD: Pointer, PARTIAL: Pointer, COS: Pointer, SIN: Pointer,
    x_strides: Stride, out_strides: Stride, grad_strides: Stride, table_strides: Stride, tokens: Count, length: Count,
    eps: Real, HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, TOKENS: tl.constexpr, PAIRS: tl.constexpr,
    BLOCK: tl.constexpr, OFFSET: tl.constexpr, ROUND_FIRST: tl.constexpr,
) -> None:  # fmt: skip
    """OUT is the result, or the input's gradient if GRAD is given."""
    origin = tl.zeros((1, 1, 1), tl.int32)
    weight_a, weight_b = load_pairs(WEIGHT + origin, origin == 0, PAIRS, BLOCK, False)
    weight_a, weight_b = weight_a + OFFSET, weight_b + OFFSET
    total_a = tl.zeros((TOKENS, HEAD_BLOCK, BLOCK), tl.float32)
    total_b = tl.zeros((TOKENS, HEAD_BLOCK, BLOCK), tl.float32)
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
            scale = inverse_root(tl.sum(a * a + b * b, axis=2, keep_dims=True) / (2 * PAIRS), eps)
            scale = tl.where(mask, scale, 0.0)
            a, b = a * scale, b * scale
            if GRAD is None:
                if ROUND_FIRST:
                    a, b = rounded(a, X.dtype.element_ty), rounded(b, X.dtype.element_ty)
                a, b = a * weight_a, b * weight_b
                a, b = a * cos_a - b * sin_a, b * cos_b + a * sin_b
            else:
                grad_a, grad_b = grad_a * cos_a + grad_b * sin_b, grad_b * cos_b - grad_a * sin_a
                total_a += grad_a * a
                total_b += grad_b * b
                grad_a, grad_b = grad_a * weight_a, grad_b * weight_b
                along = tl.sum(grad_a * a + grad_b * b, axis=2, keep_dims=True) / (2 * PAIRS)
                a, b = (grad_a - a * along) * scale, (grad_b - b * along) * scale
            out = OUT + batch * out_strides[0] + head * out_strides[1] + step * out_strides[2]
            store_pairs(out, a, b, mask, PAIRS, BLOCK, False)
    if PARTIAL is not None:
        share = PARTIAL + tl.program_id(0) * 2 * PAIRS + origin
        store_pairs(share, _over_rows(total_a), _over_rows(total_b), origin == 0, PAIRS, BLOCK, False)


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
    PAIRS: tl.constexpr, BLOCK: tl.constexpr, OFFSET: tl.constexpr, ROUND_FIRST: tl.constexpr,
) -> None:  # fmt: skip
    if tl.program_id(1) == 0:
        _walk_tokens(
            Q, Q_WEIGHT, Q_OUT, Q_GRAD, Q_PARTIAL, COS, SIN, (q0, q1, q2), (q_out0, q_out1, q_out2),
            (q_grad0, q_grad1, q_grad2), (table0, table1), tokens, length, eps, Q_HEADS, Q_BLOCK, Q_TOKENS, PAIRS,
            BLOCK, OFFSET, ROUND_FIRST,
        )  # fmt: skip
    else:
        _walk_tokens(
            K, K_WEIGHT, K_OUT, K_GRAD, K_PARTIAL, COS, SIN, (k0, k1, k2), (k_out0, k_out1, k_out2),
            (k_grad0, k_grad1, k_grad2), (table0, table1), tokens, length, eps, K_HEADS, K_BLOCK, K_TOKENS, PAIRS,
            BLOCK, OFFSET, ROUND_FIRST,
        )  # fmt: skip


def launch(
    norm: norms.Norm, layout: rotary.Layout, q: Side, k: Side, cos: Tensor, sin: Tensor
) -> tuple[Result, Result]:
    pairs, tokens = q.x.shape[-1] // 2, layout.batch * layout.length
    block = power_of_two(pairs)
    q_tiling, k_tiling = (rotary.head_blocks(layout.heads(side.x), 0, block) for side in (q, k))
    programs = ceil_div(tokens, q_tiling[-1])
    if q.grad is not None:
        programs = min(programs, describe_device(cos.device).processors * RESIDENT)
    q_out, k_out = rotary.empty_result(q.x, q.dtype), rotary.empty_result(k.x, k.dtype)
    q_sums, k_sums = (
        cos.new_empty((programs, 2 * pairs), dtype=torch.float32) if side.weight_dtype else None for side in (q, k)
    )
    tensors, strides = layout.operands((q.x, q_out, q.grad, k.x, k_out, k.grad), cos)
    tilings = (*q_tiling[:2], q_tiling[-1], *k_tiling[:2], k_tiling[-1])
    _norm_rope(
        (programs, 2),
        (*tensors, q.weight.contiguous(), k.weight.contiguous(), q_sums, k_sums, cos, sin),
        strides,
        (tokens, layout.length, norm.eps),
        (*tilings, pairs, block, norm.variant.weight_offset, norm.variant.round_first),
        WARPS,
    )
    return Result(q_out, add_up(q_sums, q.weight_dtype)), Result(k_out, add_up(k_sums, k.weight_dtype))
