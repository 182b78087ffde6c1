"""Per-head RMSNorm of queries and keys followed by Llama's rotation of the whole head, in one pass.

Saves the inputs, the two weights and the tables.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import norms, rotary
from .arithmetic import bound, rounded
from .function import Gradients, KernelFunction, differentiate
from .norm_kernels import inverse_root
from .partial_sums import add_up
from .rotary import load_pairs, store_pairs
from .runtime import Count, Kernel, Pointer, Real, Stride, Tile, ceil_div, describe_device, jit, power_of_two, tl

WARPS, RESIDENT = 4, 4  # backward is 1.11 x the memory floor on an H100


def reference(norm: norms.Norm, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rotary.reference(rotary.RopeVariant(), norms.reference(norm, x, weight), cos, sin)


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


def _launch(spec: Any, inputs: Any, dtypes: Any, grads: Any = (None, None), weighted: Any = (False, False)) -> Any:
    """The two results, or with `grads` the two input gradients; then the partial gradients of `weighted` weights."""
    norm, _, layout = spec
    q, k, q_weight, k_weight, cos, sin = inputs
    pairs, tokens = q.shape[-1] // 2, layout.batch * layout.length
    block = power_of_two(pairs)
    q_tiling, k_tiling = rotary.head_blocks(layout.heads(q), 0, block), rotary.head_blocks(layout.heads(k), 0, block)
    programs = ceil_div(tokens, q_tiling[-1])
    if grads[0] is not None:
        programs = min(programs, describe_device(q.device).processors * RESIDENT)
    outs = rotary.empty_result(q, dtypes[0]), rotary.empty_result(k, dtypes[1])
    partial = [q.new_empty((programs, 2 * pairs), dtype=torch.float32) if need else None for need in weighted]
    tensors, strides = layout.operands((q, outs[0], grads[0], k, outs[1], grads[1]), cos)
    tilings = (*q_tiling[:2], q_tiling[-1], *k_tiling[:2], k_tiling[-1])
    _norm_rope(
        (programs, 2),
        (*tensors, q_weight.contiguous(), k_weight.contiguous(), *partial, cos, sin),
        strides,
        (tokens, layout.length, norm.eps),
        (*tilings, pairs, block, norm.variant.weight_offset, norm.variant.round_first),
        WARPS,
    )
    return (*outs, *partial)


class _NormRope(KernelFunction):
    @staticmethod
    def forward(ctx: Any, spec: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        outs = _launch(spec, inputs, spec[1])[:2]
        KernelFunction.keep(ctx, spec, *inputs)
        return outs

    @staticmethod
    def gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        if grads[0] is None or grads[1] is None:
            return _NormRope.reference_gradients(spec, saved, grads, needed)
        found = _launch(spec, saved, (saved[0].dtype, saved[1].dtype), grads, needed[2:4])
        return found[0], found[1], add_up(found[2], saved[2]), add_up(found[3], saved[3]), None, None

    @staticmethod
    def reference_gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        def both(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, *tables: Tensor) -> tuple[Tensor, Tensor]:
            return reference(spec[0], q, q_weight, *tables), reference(spec[0], k, k_weight, *tables)

        return differentiate(both, saved, needed, grads)


def run(
    norm: norms.Norm, dtypes: tuple[torch.dtype, ...], q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor,
    cos: Tensor, sin: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The kernel, for launchable tensors and tables as wide as a head."""
    spec = (norm, dtypes, rotary.find_layout(q, k, cos, sin))
    return _NormRope.run(spec, q, k, q_weight, k_weight, *rotary.shared_tables(cos, sin))
