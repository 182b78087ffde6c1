"""One kernel for activations, alone or gated, forward and backward. `operation.py` has the formula."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from liger_autopatch.core.arithmetic import load, store
from liger_autopatch.core.runtime import (
    Constants,
    Count,
    Kernel,
    Pointer,
    Stride,
    as_rows,
    ceil_div,
    empty_rows,
    power_of_two,
    tl,
)
from .functions import value_and_derivative

TILE, WARPS = 2048, 4  # On an H100, every tile from 1024 to 4096 takes 1.02 x the memory-bound time.


class GatePacking(enum.Enum):
    """How `gate` and `up` are stored: as two tensors, or packed into one."""

    UNGATED = "ungated"
    SEPARATE = "separate"
    GATE_FIRST = "gate then up"
    UP_FIRST = "up then gate"
    INTERLEAVED = "interleaved"


@dataclass(frozen=True)
class ActivationVariant:
    function: str = "silu"  # a key of `functions.FUNCTIONS`
    packing: GatePacking = GatePacking.SEPARATE
    slope: float = 1.0  # SiLU is computed as x * sigmoid(slope * x).
    gate_limit: float | None = None  # an upper bound
    up_limit: float | None = None  # a bound on the magnitude
    up_offset: float = 0.0

    @functools.cached_property
    def is_packed(self) -> bool:
        return self.packing not in (GatePacking.UNGATED, GatePacking.SEPARATE)

    @functools.cached_property
    def constants(self) -> Constants:
        return self.packing.value, self.function, self.slope, self.gate_limit, self.up_limit, self.up_offset


class ActivationGradients(NamedTuple):
    gate: Tensor | None = None  # If the variant is packed, this is the gradient of the whole packed tensor.
    up: Tensor | None = None
    row_scale: Tensor | None = None


@Kernel
def _activation(
    GATE: Pointer, UP: Pointer, ROW_SCALE: Pointer, Y: Pointer,
    GRAD_Y: Pointer, GRAD_GATE: Pointer, GRAD_UP: Pointer, GRAD_ROW_SCALE: Pointer,
    gate_stride: Stride, up_stride: Stride, grad_y_stride: Stride, rows: Count,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PACKING: tl.constexpr, FUNCTION: tl.constexpr,
    SLOPE: tl.constexpr, GATE_LIMIT: tl.constexpr, UP_LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr,
) -> None:  # fmt: skip
    """Runs forward if Y is given, and backward if GRAD_Y is. Y may alias GRAD_Y."""
    TILES: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    tile = tl.program_id(0) % TILES
    row = (tl.program_id(0) // TILES).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tile * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < WIDTH)
    pair = tile * 2 * BLOCK + tl.arange(0, 2 * BLOCK)[None, :]
    pair_mask = (row < rows) & (pair < 2 * WIDTH)
    GATE_AT: tl.constexpr = WIDTH * (PACKING == "up then gate")
    UP_AT: tl.constexpr = WIDTH * (PACKING == "gate then up")

    if PACKING == "interleaved":
        gate, up = tl.split(tl.reshape(load(GATE + row * gate_stride + pair, pair_mask), (ROWS, BLOCK, 2)))
    else:
        gate = load(GATE + row * gate_stride + GATE_AT + column, mask)
        if PACKING == "ungated":
            up = tl.full((ROWS, BLOCK), 1.0, tl.float32)
        else:
            up = load(UP + row * up_stride + UP_AT + column, mask)
    if GRAD_Y is not None:
        grad = load(GRAD_Y + row * grad_y_stride + column, mask)

    if GATE_LIMIT is not None:
        gate_passes = gate <= GATE_LIMIT
        gate = tl.where(gate > GATE_LIMIT, GATE_LIMIT, gate)
    if UP_LIMIT is not None:
        up_passes = tl.abs(up) <= UP_LIMIT
        up = tl.where(up > UP_LIMIT, UP_LIMIT, tl.where(up < -UP_LIMIT, -UP_LIMIT, up))
    if UP_OFFSET != 0:
        up += UP_OFFSET
    value, derivative = value_and_derivative(gate, FUNCTION, SLOPE, GATE.dtype.element_ty == tl.float32)
    y = value * up
    if GRAD_ROW_SCALE is not None:
        tl.store(GRAD_ROW_SCALE + row * TILES + tile, tl.sum(grad * y, axis=1, keep_dims=True), mask=row < rows)
    if ROW_SCALE is not None:
        scale = load(ROW_SCALE + row, row < rows)
        y *= scale
        if GRAD_Y is not None:
            grad *= scale

    if GRAD_Y is not None:
        grad_gate, grad_up = grad * up * derivative, grad * value
        if FUNCTION == "relu" or FUNCTION == "relu2":  # As in PyTorch, even an infinite gradient becomes zero.
            grad_gate = tl.where(gate <= 0, 0.0, grad_gate)
        if GATE_LIMIT is not None:
            grad_gate = tl.where(gate_passes, grad_gate, 0.0)
        if UP_LIMIT is not None:
            grad_up = tl.where(up_passes, grad_up, 0.0)
        if PACKING == "interleaved":
            both = tl.reshape(tl.join(grad_gate, grad_up), (ROWS, 2 * BLOCK))
            store(GRAD_GATE + row * (2 * WIDTH) + pair, both, pair_mask)
        else:
            at = row * (WIDTH + GATE_AT + UP_AT) + column
            store(GRAD_GATE + at + GATE_AT, grad_gate, mask)
            if PACKING != "ungated":
                store(GRAD_UP + at + UP_AT, grad_up, mask)
    if Y is not None:
        if GRAD_Y is not None:
            tl.debug_barrier()  # Every thread must read its gradient before any thread overwrites it.
        store(Y + row * WIDTH + column, y, mask)


@functools.cache
def _column_block(width: int) -> int:
    """The widest block that leaves at most an eighth of the lanes idle."""
    block = min(power_of_two(width), TILE)
    while block > 64 and -width % block * 8 > width:
        block //= 2
    return block


def _launch(
    variant: ActivationVariant, width: int, gate: Tensor, up: Tensor | None, row_scale: Tensor | None,
    y: Tensor | None, grad_y: Tensor | None = None, grads: ActivationGradients | None = None,
) -> None:  # fmt: skip
    rows = gate.numel() // max(gate.shape[-1], 1)
    gate, gate_stride = as_rows(gate)
    up, up_stride = (gate, gate_stride) if variant.is_packed else as_rows(up)
    grad_y, grad_y_stride = as_rows(grad_y)
    block = _column_block(width)
    _activation(
        (ceil_div(rows, TILE // block) * ceil_div(width, block), 1),
        (gate, up, row_scale, y, grad_y, *(grads or (None, None, None))),
        (gate_stride, up_stride, grad_y_stride),
        (rows,),
        (width, TILE // block, block, *variant.constants),
        WARPS,
    )


def forward(
    variant: ActivationVariant, gate: Tensor, up: Tensor | None, dtype: torch.dtype, row_scale: Tensor | None = None
) -> Tensor:
    width = gate.shape[-1] // (1 + variant.is_packed)
    y = gate.new_empty((*gate.shape[:-1], width), dtype=dtype) if variant.is_packed else empty_rows(gate, dtype)
    _launch(variant, width, gate, up, row_scale, y)
    return y


def backward(
    variant: ActivationVariant, gate: Tensor, up: Tensor | None, grad_y: Tensor,
    rebuild_y: bool = False, row_scale: Tensor | None = None,
) -> ActivationGradients:  # fmt: skip
    """With `rebuild_y`, forward's output overwrites `grad_y`, which must be contiguous and owned by the caller."""
    width = grad_y.shape[-1]
    grad_gate = empty_rows(gate)
    grad_up = None if up is None else empty_rows(up)
    partial = None
    if row_scale is not None:
        partial = gate.new_empty((len(row_scale), ceil_div(width, _column_block(width))), dtype=torch.float32)
    grads = ActivationGradients(grad_gate, grad_gate if variant.is_packed else grad_up, partial)
    _launch(variant, width, gate, up, row_scale, grad_y if rebuild_y else None, grad_y, grads)
    return ActivationGradients(grad_gate, grad_up, None if partial is None else partial.sum(1))
