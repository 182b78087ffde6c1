"""The rotary kernel, which reads strided queries and keys in one launch. `operation.py` has the formula."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from liger_autopatch.core.arithmetic import load, store
from liger_autopatch.core.runtime import (
    Constants,
    Count,
    Kernel,
    OptionalTensor,
    Pointer,
    Stride,
    Tile,
    Unsupported,
    ceil_div,
    empty_rows,
    jit,
    power_of_two,
    tl,
)

TILE, WARPS = 1024, 4  # A program holds TILE pairs at once. This takes 1.06 x the memory-bound time on an H100.


@dataclass(frozen=True)
class RopeVariant:
    """By default a pair's values are half a head apart, and the tables have an entry for each rotated value."""

    adjacent_in: bool = False
    adjacent_out: bool = False
    entry_per_pair: bool = False
    rotates_tail: bool = False  # If true, a partial rotation takes the end of the head rather than its start.
    direction: int = 1


Geometry: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and its strides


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


class RopeLayout(NamedTuple):
    """Which leading axes are batch, heads and position, after shapes are left-padded to four dimensions."""

    axes: tuple[int, int, int]
    batch: int
    length: int

    def operands(
        self, tensors: Sequence[Tensor | None], table: Tensor
    ) -> tuple[Sequence[Tensor | None], tuple[int, ...]]:
        """Returns the tensors with contiguous last dimensions, and their three strides each, then the table's two."""
        geometries = tuple([None if x is None else (x.shape, x.stride()) for x in (*tensors, table)])
        strides = _strides(self.axes, geometries)
        if strides is None:
            dense = [x if x is None or x.stride(-1) == 1 else empty_rows(x).copy_(x) for x in tensors]
            return self.operands(dense, table)
        return tensors, strides

    def heads(self, tensor: Tensor | None) -> int:
        axis = self.axes[1] - 4
        return 0 if tensor is None else tensor.shape[axis] if tensor.ndim >= -axis else 1


@functools.lru_cache(maxsize=64)
def _strides(axes: tuple[int, int, int], geometries: tuple[Geometry | None, ...]) -> tuple[int, ...] | None:
    found: list[int] = []
    for shape, strides in [geometry or ((1,), (1,)) for geometry in geometries]:
        if strides[-1] != 1 and shape[-1] > 1:
            return None
        shape, strides = (1, 1, 1, *shape)[-4:], (0, 0, 0, *strides)[-4:]
        found += [strides[axis] if shape[axis] > 1 else 0 for axis in axes]
    return (*found[:-2], found[-1])


@functools.lru_cache(maxsize=64)
def _layout(q: torch.Size, k: torch.Size, cos: torch.Size, sin: torch.Size) -> RopeLayout:
    if len(cos) <= len(q) == len(k) <= 4 and cos == sin and q[-1] == k[-1]:
        queries, keys, table = ((1, 1, 1, *shape)[-4:] for shape in (q, k, cos))
        # With one position either middle axis would do. The longer is taken, so that heads fill the tile.
        for axes in ((0, 1, 2), (0, 2, 1)) if queries[1] >= queries[2] else ((0, 2, 1), (0, 1, 2)):
            if table[axes[1]] == 1 and all(queries[i] == keys[i] and table[i] in (1, keys[i]) for i in axes[::2]):
                return RopeLayout(axes, queries[0], queries[axes[2]])
    raise Unsupported(f"tables {tuple(cos)} do not broadcast over the heads of {tuple(q)} and {tuple(k)}")


def find_layout(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> RopeLayout:
    """Heads are the axis along which the tables are constant; queries and keys agree on the other two."""
    if cos.requires_grad or sin.requires_grad:
        raise Unsupported("cos or sin needs a gradient")
    return _layout(q.shape, (q if k is None else k).shape, cos.shape, sin.shape)


def shared_tables(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the tables with equal strides, because the kernel takes only one set."""
    return (cos, sin) if cos.stride(-1) == 1 and cos.stride() == sin.stride() else (cos.contiguous(), sin.contiguous())


@functools.cache
def head_blocks(q_heads: int, k_heads: int, block: int) -> tuple[int, ...]:
    """For queries and then keys, the number of heads and of heads in a tile. Last come the tokens in a tile."""
    at_once = max(TILE // block, 1)
    q_block = min(power_of_two(q_heads), at_once)
    return q_heads, q_block, k_heads, min(power_of_two(k_heads), at_once), max(at_once // q_block, 1)


@functools.cache
def _constants(
    variant: RopeVariant, q_heads: int, k_heads: int, size: int, table_size: int, transposed: bool
) -> tuple[int, Constants]:
    """The number of tokens in a tile, and the kernel's constants."""
    pairs = table_size // (2 - variant.entry_per_pair)
    kept = size - 2 * pairs
    blocks = head_blocks(q_heads, k_heads, power_of_two(pairs))
    sizes = (pairs, power_of_two(pairs), kept * variant.rotates_tail, kept, power_of_two(kept))
    order = (variant.adjacent_in, variant.adjacent_out)[:: -1 if transposed else 1]
    tables = (variant.adjacent_in, variant.entry_per_pair, variant.direction)
    return blocks[-1], (*blocks, *sizes, *order, *tables, transposed)


def launch(
    variant: RopeVariant, layout: RopeLayout, q: Tensor, q_out: Tensor, k: Tensor | None, k_out: Tensor | None,
    cos: Tensor, sin: Tensor, transposed: bool,
) -> None:  # fmt: skip
    """Rotates `q` into `q_out`, and `k` into `k_out`. Backward uses the transposed rotation."""
    tensors, strides = layout.operands((q, q_out, k, k_out), cos)
    tile, constants = _constants(variant, layout.heads(q), layout.heads(k), q.shape[-1], cos.shape[-1], transposed)
    tokens = layout.batch * layout.length
    _rope((ceil_div(tokens, tile), 1), (*tensors, cos, sin), strides, (tokens, layout.length), constants, WARPS)


def empty_result(x: OptionalTensor, dtype: torch.dtype, contiguous: bool = False) -> OptionalTensor:
    if x is None:
        return None
    return empty_rows(x, dtype) if contiguous or x.stride(-1) != 1 else torch.empty_like(x, dtype=dtype)
