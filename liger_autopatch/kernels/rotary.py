"""Rotary embedding: each pair `(a, b)` of a head becomes `(a cos - b sin, b cos + a sin)`.

Queries and keys go in one launch and are read through their strides. Saves only the tables.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arithmetic import load, store
from .function import Gradients, KernelFunction, differentiate
from .runtime import (
    Count,
    Kernel,
    Pointer,
    Stride,
    Tile,
    Unsupported,
    can_launch,
    ceil_div,
    empty_rows,
    jit,
    power_of_two,
    tl,
)

TILE, WARPS = 1024, 4  # pairs a program holds at once; 1.06 x the memory floor on an H100


@dataclass(frozen=True)
class RopeVariant:
    """The default is Llama's: pairs are half a head apart, and the tables have an entry for each rotated value."""

    adjacent_in: bool = False
    adjacent_out: bool = False
    entry_per_pair: bool = False
    rotates_tail: bool = False  # which end of the head a partial rotation takes
    direction: int = 1


class Rotation(NamedTuple):
    variant: RopeVariant
    dtypes: tuple[torch.dtype, ...]  # of the results
    contiguous: bool = False  # results are contiguous, rather than laid out like the inputs


def _pairs(x: Tensor, adjacent: bool) -> Sequence[Tensor]:
    return (x[..., 0::2], x[..., 1::2]) if adjacent else x.chunk(2, dim=-1)


def reference(variant: RopeVariant, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width = cos.shape[-1] * (1 + variant.entry_per_pair)
    start = x.shape[-1] - width if variant.rotates_tail else 0
    a, b = _pairs(x[..., start : start + width], variant.adjacent_in)
    sin = sin * variant.direction
    cos_a, cos_b = (cos, cos) if variant.entry_per_pair else _pairs(cos, variant.adjacent_in)
    sin_a, sin_b = (sin, sin) if variant.entry_per_pair else _pairs(sin, variant.adjacent_in)
    turned = (a * cos_a - b * sin_a, b * cos_b + a * sin_b)
    y = torch.stack(turned, dim=-1).flatten(-2) if variant.adjacent_out else torch.cat(turned, dim=-1)
    return torch.cat((x[..., :start], y, x[..., start + width :]), dim=-1)


@jit
def load_pairs(at: Pointer, live: Tile, PAIRS: tl.constexpr, BLOCK: tl.constexpr, ADJACENT: tl.constexpr) -> Tile:
    if ADJACENT:
        lane = tl.arange(0, 2 * BLOCK)[None, None, :]
        both = load(at + lane, live & (lane < 2 * PAIRS))
        a, b = tl.split(tl.reshape(both, (both.shape[0], both.shape[1], BLOCK, 2)))
    else:
        lane = tl.arange(0, BLOCK)[None, None, :]
        a, b = load(at + lane, live & (lane < PAIRS)), load(at + PAIRS + lane, live & (lane < PAIRS))
    return a, b


@jit
def store_pairs(
    at: Pointer, a: Tile, b: Tile, live: Tile, PAIRS: tl.constexpr, BLOCK: tl.constexpr, ADJACENT: tl.constexpr
) -> None:
    if ADJACENT:
        lane = tl.arange(0, 2 * BLOCK)[None, None, :]
        store(at + lane, tl.reshape(tl.join(a, b), (a.shape[0], a.shape[1], 2 * BLOCK)), live & (lane < 2 * PAIRS))
    else:
        lane = tl.arange(0, BLOCK)[None, None, :]
        store(at + lane, a, live & (lane < PAIRS))
        store(at + PAIRS + lane, b, live & (lane < PAIRS))


@jit
def _rotate_heads(
    X: Pointer, Y: Pointer, x_head: Stride, y_head: Stride, live: Tile, tables: Tile, HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr, START: tl.constexpr, KEPT: tl.constexpr,
    KEPT_BLOCK: tl.constexpr, ADJACENT_IN: tl.constexpr, ADJACENT_OUT: tl.constexpr,
) -> None:  # fmt: skip
    cos_a, cos_b, sin_a, sin_b = tables
    for first in range(0, HEADS, HEAD_BLOCK):
        head = first + tl.arange(0, HEAD_BLOCK)[None, :, None].to(tl.int64)
        mask = live & (head < HEADS)
        x, y = X + head * x_head, Y + head * y_head
        a, b = load_pairs(x + START, mask, PAIRS, BLOCK, ADJACENT_IN)
        store_pairs(y + START, a * cos_a - b * sin_a, b * cos_b + a * sin_b, mask, PAIRS, BLOCK, ADJACENT_OUT)
        if KEPT > 0:
            lane = tl.arange(0, KEPT_BLOCK)[None, None, :]
            kept = lane + (START == 0) * 2 * PAIRS
            store(y + kept, load(x + kept, mask & (lane < KEPT)), mask & (lane < KEPT))


@Kernel
def _rope(
    Q: Pointer, Q_OUT: Pointer, K: Pointer, K_OUT: Pointer, COS: Pointer, SIN: Pointer,
    q_batch: Stride, q_head: Stride, q_step: Stride, q_out_batch: Stride, q_out_head: Stride, q_out_step: Stride,
    k_batch: Stride, k_head: Stride, k_step: Stride, k_out_batch: Stride, k_out_head: Stride, k_out_step: Stride,
    table_batch: Stride, table_step: Stride, tokens: Count, length: Count,
    Q_HEADS: tl.constexpr, Q_BLOCK: tl.constexpr, K_HEADS: tl.constexpr, K_BLOCK: tl.constexpr, TOKENS: tl.constexpr,
    PAIRS: tl.constexpr, BLOCK: tl.constexpr, START: tl.constexpr, KEPT: tl.constexpr, KEPT_BLOCK: tl.constexpr,
    ADJACENT_IN: tl.constexpr, ADJACENT_OUT: tl.constexpr, ADJACENT_TABLES: tl.constexpr,
    ENTRY_PER_PAIR: tl.constexpr, DIRECTION: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    live = token < tokens
    batch, step = (token // length).to(tl.int64), (token % length).to(tl.int64)
    entry = batch * table_batch + step * table_step
    if ENTRY_PER_PAIR:
        lane = tl.arange(0, BLOCK)[None, None, :]
        cos_a = load(COS + entry + lane, live & (lane < PAIRS))
        sin_a = load(SIN + entry + lane, live & (lane < PAIRS))
        cos_b, sin_b = cos_a, sin_a
    else:
        cos_a, cos_b = load_pairs(COS + entry, live, PAIRS, BLOCK, ADJACENT_TABLES)
        sin_a, sin_b = load_pairs(SIN + entry, live, PAIRS, BLOCK, ADJACENT_TABLES)
    if TRANSPOSED:
        tables = (cos_a, cos_b, -DIRECTION * sin_b, -DIRECTION * sin_a)
    else:
        tables = (cos_a, cos_b, DIRECTION * sin_a, DIRECTION * sin_b)
    _rotate_heads(
        Q + batch * q_batch + step * q_step, Q_OUT + batch * q_out_batch + step * q_out_step, q_head, q_out_head, live,
        tables, Q_HEADS, Q_BLOCK, PAIRS, BLOCK, START, KEPT, KEPT_BLOCK, ADJACENT_IN, ADJACENT_OUT,
    )  # fmt: skip
    if K is not None:
        _rotate_heads(
            K + batch * k_batch + step * k_step, K_OUT + batch * k_out_batch + step * k_out_step, k_head, k_out_head,
            live, tables, K_HEADS, K_BLOCK, PAIRS, BLOCK, START, KEPT, KEPT_BLOCK, ADJACENT_IN, ADJACENT_OUT,
        )  # fmt: skip


class Layout(NamedTuple):
    """Which leading axes are batch, heads and position, once shapes are padded in front to three of them."""

    axes: tuple[int, int, int]
    batch: int
    length: int

    def operands(self, tensors: Sequence[Any], table: Tensor) -> tuple[Sequence[Any], tuple[int, ...]]:
        """The tensors with adjacent columns; their strides along the three axes, and the table's along two."""
        forms = tuple([None if x is None else (x.shape, x.stride()) for x in (*tensors, table)])
        strides = _strides(self.axes, forms)
        if strides is None:
            return self.operands(
                [x if x is None or x.stride(-1) == 1 else empty_rows(x).copy_(x) for x in tensors], table
            )
        return tensors, strides

    def heads(self, tensor: Tensor | None) -> int:
        axis = self.axes[1] - 4
        return 0 if tensor is None else tensor.shape[axis] if tensor.ndim >= -axis else 1


@functools.lru_cache(maxsize=64)
def _strides(axes: tuple[int, int, int], forms: tuple[Any, ...]) -> tuple[int, ...] | None:
    found: list[int] = []
    for shape, strides in [form or ((1,), (1,)) for form in forms]:
        if strides[-1] != 1 and shape[-1] > 1:
            return None
        shape, strides = (1, 1, 1, *shape)[-4:], (0, 0, 0, *strides)[-4:]
        found += [strides[axis] if shape[axis] > 1 else 0 for axis in axes]
    return (*found[:-2], found[-1])


@functools.lru_cache(maxsize=64)
def _layout(q: torch.Size, k: torch.Size, cos: torch.Size, sin: torch.Size) -> Layout:
    if len(cos) <= len(q) == len(k) <= 4 and cos == sin and q[-1] == k[-1]:
        queries, keys, table = ((1, 1, 1, *shape)[-4:] for shape in (q, k, cos))
        # With one position either middle axis would do. The longer is taken, so that heads fill the tile.
        for axes in ((0, 1, 2), (0, 2, 1)) if queries[1] >= queries[2] else ((0, 2, 1), (0, 1, 2)):
            if table[axes[1]] == 1 and all(queries[i] == keys[i] and table[i] in (1, keys[i]) for i in axes[::2]):
                return Layout(axes, queries[0], queries[axes[2]])
    raise Unsupported(f"tables {tuple(cos)} do not spread over the heads of {tuple(q)} and {tuple(k)}")


def find_layout(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> Layout:
    """Heads are the axis along which the tables are constant; queries and keys agree on the other two."""
    if cos.requires_grad or sin.requires_grad:
        raise Unsupported("cos or sin needs a gradient")
    return _layout(q.shape, (q if k is None else k).shape, cos.shape, sin.shape)


def shared_tables(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The tables with one set of strides."""
    return (cos, sin) if cos.stride(-1) == 1 and cos.stride() == sin.stride() else (cos.contiguous(), sin.contiguous())


@functools.cache
def head_blocks(q_heads: int, k_heads: int, block: int) -> tuple[int, ...]:
    """Heads of each input with how many a program takes at once, and its tokens."""
    at_once = max(TILE // block, 1)
    q_block = min(power_of_two(q_heads), at_once)
    return q_heads, q_block, k_heads, min(power_of_two(k_heads), at_once), max(at_once // q_block, 1)


def _launch(
    variant: RopeVariant, layout: Layout, xs: Sequence[Any], ys: Sequence[Any], cos: Tensor, sin: Tensor,
    transposed: bool,
) -> None:  # fmt: skip
    tensors, strides = layout.operands((xs[0], ys[0], xs[1], ys[1]), cos)
    pairs = cos.shape[-1] // (2 - variant.entry_per_pair)
    kept = xs[0].shape[-1] - 2 * pairs
    blocks = head_blocks(layout.heads(xs[0]), layout.heads(xs[1]), power_of_two(pairs))
    sizes = (pairs, power_of_two(pairs), kept * variant.rotates_tail, kept, power_of_two(kept))
    order = (variant.adjacent_in, variant.adjacent_out)[:: -1 if transposed else 1]
    tokens = layout.batch * layout.length
    _rope(
        (ceil_div(tokens, blocks[-1]), 1),
        (*tensors, cos, sin),
        strides,
        (tokens, layout.length),
        (*blocks, *sizes, *order, variant.adjacent_in, variant.entry_per_pair, variant.direction, transposed),
        WARPS,
    )


def empty_result(x: Any, dtype: torch.dtype, contiguous: bool = False) -> Any:
    if x is None:
        return None
    return empty_rows(x, dtype) if contiguous or x.stride(-1) != 1 else torch.empty_like(x, dtype=dtype)


def _forward(spec: tuple[Rotation, Layout], q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Any, Any]:
    rotation, layout = spec
    q_out = empty_result(q, rotation.dtypes[0], rotation.contiguous)
    k_out = empty_result(k, rotation.dtypes[-1], rotation.contiguous)
    _launch(rotation.variant, layout, (q, k), (q_out, k_out), cos, sin, False)
    return q_out, k_out


class _Rope(KernelFunction):
    @staticmethod
    def forward(ctx: Any, spec: Any, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Any, Any]:
        ys = _forward(spec, q, k, cos, sin)
        # Gradients laid out like the results flow back through the model's transposes and views without a copy.
        forms = [None if x is None else (x.shape, y.stride(), x.dtype) for x, y in zip((q, k), ys, strict=True)]
        for y, needed in zip(ys, ctx.needs_input_grad[1:3], strict=True):
            if y is not None and not needed:
                ctx.mark_non_differentiable(y)
        KernelFunction.keep(ctx, (spec[0].variant, spec[1], forms), cos, sin)
        return ys

    @staticmethod
    def gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        variant, layout, forms = spec
        found = [
            None if grad is None else grad.new_empty_strided(form[0], form[1], dtype=form[2])
            for grad, form in zip(grads, forms, strict=True)
        ]
        first = -1 if grads[0] is None else 1
        _launch(variant, layout, grads[::first], found[::first], saved[0], saved[1], True)
        return (*found, None, None)

    @staticmethod
    def reference_gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        def transpose(grad: Tensor) -> Tensor | None:  # the rotation is linear, so any point will do
            point = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
            return differentiate(lambda x: reference(spec[0], x, *saved), [point], [True], [grad])[0]

        return (*[None if grad is None else transpose(grad) for grad in grads], None, None)


def run(rotation: Rotation, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Any, Any]:
    """The kernel, for launchable tensors and tables that broadcast against them."""
    spec = (rotation, find_layout(q, k, cos, sin))
    if not torch.is_grad_enabled():
        return _forward(spec, q, k, *shared_tables(cos, sin))
    return _Rope.run(spec, q, k, *shared_tables(cos, sin))


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1, variant: RopeVariant | None = None
) -> tuple[Tensor, Tensor]:
    """Rotate queries and keys. The tables get their head axis at `unsqueeze_dim`; narrow ones rotate part of a head."""
    variant = variant or RopeVariant()
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    width = cos.shape[-1] * (1 + variant.entry_per_pair)
    if width % 2 or not 0 < width <= q.shape[-1]:
        raise ValueError(f"the tables rotate {width} values; that must be even and within a head of {q.shape[-1]}")
    if can_launch(q, k, cos, sin):
        dtypes = tuple(torch.promote_types(x.dtype, torch.promote_types(cos.dtype, sin.dtype)) for x in (q, k))
        try:
            return run(Rotation(variant, dtypes), q, k, cos, sin)
        except Unsupported:
            pass
    return reference(variant, q, cos, sin), reference(variant, k, cos, sin)
