"""x @ weight.T on tensor descriptors (TMA), one program for each multiprocessor, with two epilogues.

Gated: stores gate, up and silu(gate) * up. Softmax: stores the logits, and each tile's log-sum-exp of each row.
Both epilogues read the product as rounded to the output's dtype, as a separate kernel would.
"""

# Triton reads a kernel's annotations, so its run-time arguments carry none.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks.epilogues.experiments import Tiling

BAND = tl.constexpr(8)  # row tiles that walk the columns together, so that both operands stay in the L2 cache


@triton.jit
def tile_position(tile, row_tiles, column_tiles):
    band_tiles = column_tiles * BAND
    first_row = tile // band_tiles * BAND
    height = tl.minimum(row_tiles - first_row, BAND)
    within = tile % band_tiles
    return first_row + within % height, within // height


@triton.jit
def gated_kernel(
    x,
    weights,
    gate_out,
    up_out,
    out,
    rows,
    columns,
    depth,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PROGRAMS: tl.constexpr,
    STACKED: tl.constexpr,
):
    row_tiles, column_tiles = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    # The epilogue counts tiles by itself: sharing the position with the loads would stop the two from overlapping.
    finished = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, PROGRAMS, flatten=True):
        row, column = tile_position(tile, row_tiles, column_tiles)
        if STACKED:
            both = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
            for step in range(tl.cdiv(depth, DEPTH)):
                weight = weights.load([0, column * COLUMNS, step * DEPTH]).reshape(2 * COLUMNS, DEPTH)
                both = tl.dot(x.load([row * ROWS, step * DEPTH]), weight.T, both)
            gate, up = both.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        else:
            gate, up = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
            for step in range(tl.cdiv(depth, DEPTH)):
                block = x.load([row * ROWS, step * DEPTH])
                gate_weight = weights.load([0, column * COLUMNS, step * DEPTH]).reshape(COLUMNS, DEPTH)
                up_weight = weights.load([1, column * COLUMNS, step * DEPTH]).reshape(COLUMNS, DEPTH)
                gate, up = tl.dot(block, gate_weight.T, gate), tl.dot(block, up_weight.T, up)
        finished += PROGRAMS
        out_row, out_column = tile_position(finished, row_tiles, column_tiles)
        rounded_gate, rounded_up = gate.to(out.dtype), up.to(out.dtype)
        gate_out.store([out_row * ROWS, out_column * COLUMNS], rounded_gate)
        up_out.store([out_row * ROWS, out_column * COLUMNS], rounded_up)
        wide_gate = rounded_gate.to(tl.float32)
        activated = wide_gate * tl.sigmoid(wide_gate) * rounded_up.to(tl.float32)
        out.store([out_row * ROWS, out_column * COLUMNS], activated.to(out.dtype))


@triton.jit
def softmax_kernel(
    x,
    weight,
    out,
    partial_sums,
    rows,
    columns,
    depth,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PROGRAMS: tl.constexpr,
):
    row_tiles, column_tiles = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    finished = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, PROGRAMS, flatten=True):
        row, column = tile_position(tile, row_tiles, column_tiles)
        product = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(tl.cdiv(depth, DEPTH)):
            block = x.load([row * ROWS, step * DEPTH])
            product = tl.dot(block, weight.load([column * COLUMNS, step * DEPTH]).T, product)
        finished += PROGRAMS
        out_row, out_column = tile_position(finished, row_tiles, column_tiles)
        logits = product.to(out.dtype)
        out.store([out_row * ROWS, out_column * COLUMNS], logits)
        exists = tl.arange(0, COLUMNS) < columns - out_column * COLUMNS
        wide = tl.where(exists[None, :], logits.to(tl.float32), float("-inf"))
        largest = tl.max(wide, 1)
        log_sum = largest + tl.log(tl.sum(tl.exp(wide - largest[:, None]), 1))
        row_indices = out_row * ROWS + tl.arange(0, ROWS)
        tl.store(partial_sums + out_column * rows + row_indices, log_sum, row_indices < rows)


def launch(kernel: triton.JITFunction, x: Tensor, columns: int, tiling: Tiling, *others: object, **more: bool) -> None:
    programs = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
    kernel[(programs,)](
        TensorDescriptor.from_tensor(x, [tiling.rows, tiling.depth]),
        *others,
        x.shape[0],
        columns,
        x.shape[1],
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        DEPTH=tiling.depth,
        PROGRAMS=programs,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **more,
    )


def gated_product(x: Tensor, weights: Tensor, tiling: Tiling) -> tuple[Tensor, ...]:
    """Gate, up and the activation, for weights of shape (2, width, hidden)."""
    outputs = tuple(x.new_empty(len(x), weights.shape[1]) for _ in range(3))
    descriptors = [TensorDescriptor.from_tensor(weights, [1 + tiling.stacked, tiling.columns, tiling.depth])]
    descriptors += [TensorDescriptor.from_tensor(output, [tiling.rows, tiling.columns]) for output in outputs]
    launch(gated_kernel, x, weights.shape[1], tiling, *descriptors, STACKED=tiling.stacked)
    return outputs


def softmax_product(x: Tensor, weight: Tensor, tiling: Tiling) -> tuple[Tensor, Tensor]:
    """The logits, and the log-sum-exp of each row."""
    logits = x.new_empty(len(x), len(weight))
    partial_sums = x.new_empty(triton.cdiv(len(weight), tiling.columns), len(x), dtype=torch.float32)
    weight_descriptor = TensorDescriptor.from_tensor(weight, [tiling.columns, tiling.depth])
    logits_descriptor = TensorDescriptor.from_tensor(logits, [tiling.rows, tiling.columns])
    launch(softmax_kernel, x, len(weight), tiling, weight_descriptor, logits_descriptor, partial_sums)
    return logits, partial_sums.logsumexp(0)
