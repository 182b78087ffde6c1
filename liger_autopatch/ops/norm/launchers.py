"""Launches the norm kernels. `operation.py` has the formula. Inputs are (..., width), and parameters (width,)."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from liger_autopatch.core.runtime import Constants, as_rows, ceil_div, describe_device, empty_rows, power_of_two
from liger_autopatch.ops.common.partial_sums import add_up
from .kernels import norm_backward, norm_forward

WIDEST_BLOCK = 16384


@dataclass(frozen=True)
class NormVariant:
    """The default normalises in fp32, rounds to the input's dtype, and then applies the weight."""

    round_first: bool = True
    weight_offset: float = 0.0
    centered: bool = False
    groups: int = 1
    gate_function: str | None = None
    gate_first: bool = False


class Norm(NamedTuple):
    variant: NormVariant
    eps: float
    dtype: torch.dtype  # the output's dtype


class NormResults(NamedTuple):
    y: Tensor
    total: Tensor | None  # x + branch
    cast_y: Tensor | None  # y in a second dtype
    input_copy: Tensor | None  # a copy of what was normalised: x, or the total
    weight_copy: Tensor | None
    bias_copy: Tensor | None


class NormGradients(NamedTuple):
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    gate: Tensor | None
    cast_x: Tensor | None  # the gradient of x in a second dtype


@functools.cache
def backward_tiling(width: int, bytes_read: int, device: torch.device) -> tuple[int, int, int, int, int]:
    """A program's rows, columns and warps, the maximum number of programs, and the pipeline's stages.

    `bytes_read` is for one element, summed over the inputs. On Hopper, prefetching two tiles cuts the time from
    1.3-1.6 x the memory-bound time to 1.1-1.3 x. Rows of 257 to 2048 columns get as few warps as can hold them, which
    spares their sums most barriers: LayerNorm then takes 0.5 to 0.9 x the time, and RMSNorm 0.7 to 0.95 x.
    """
    block = min(power_of_two(width), WIDEST_BLOCK)
    rows, gpu = max(4096 // block, 1), describe_device(device)
    warps, resident = (max(block // 1024, 8), 1) if block > 4096 else (4, 3) if 4 * width <= 3 * block else (8, 2)
    if 256 < block <= 2048:
        rows, warps = max(1024 // block, 1), max(block // 1024, 1)
        resident = 8 // warps
    has_room = width <= block and 2 * rows * block * bytes_read + 16384 <= gpu.shared_bytes
    return rows, block, warps, gpu.processors * resident, 3 if has_room else 1


def _formula(variant: NormVariant) -> Constants:
    return variant.centered, variant.weight_offset, variant.gate_function, variant.gate_first


@functools.cache
def _forward_setup(variant: NormVariant, columns: int) -> tuple[int, int, int, Constants]:
    """The rows of a program, the programs across a row, the warps and the constants."""
    width = columns // variant.groups
    # On an H100, this tiling takes 1.02 to 1.10 x the memory-bound time for widths 128 to 8192.
    block = min(power_of_two(width), WIDEST_BLOCK)
    rows = max(2048 // block, 1)
    warps = max(rows * block // 1024, 4)
    constants = (width, variant.groups, rows, block, *_formula(variant), variant.round_first)
    return rows, variant.groups * ceil_div(width, block), warps, constants


def forward(
    norm: Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None = None, gate: Tensor | None = None,
    branch: Tensor | None = None, cast_dtype: torch.dtype | None = None, copies_input: bool = False,
    copies_parameters: bool = False,
) -> NormResults:  # fmt: skip
    """The kernel also writes any copies, since separate launches would cost more CPU time than they take on the GPU."""
    columns = x.shape[-1]
    rows = x.numel() // columns
    y = empty_rows(x, norm.dtype)
    total = None if branch is None else empty_rows(x, torch.promote_types(x.dtype, branch.dtype))
    cast_y = None if cast_dtype is None else empty_rows(x, cast_dtype)
    input_copy = empty_rows(x if total is None else total) if copies_input else None
    weight_copy = empty_rows(weight) if copies_parameters and weight is not None else None
    bias_copy = empty_rows(bias) if copies_parameters and bias is not None else None
    (x, x_stride), (branch, branch_stride), (gate, gate_stride) = as_rows(x), as_rows(branch), as_rows(gate)
    tile_rows, across, warps, constants = _forward_setup(norm.variant, columns)
    norm_forward(
        (ceil_div(rows, tile_rows), across),
        (x, branch, gate, as_rows(weight)[0], as_rows(bias)[0], y, total, cast_y, input_copy, weight_copy, bias_copy),
        (x_stride, branch_stride, gate_stride),
        (rows, norm.eps),
        constants,
        warps,
    )
    return NormResults(y, total, cast_y, input_copy, weight_copy, bias_copy)


def backward(
    norm: Norm, x: Tensor, weight: Tensor | None, gate: Tensor | None, grad_y: Tensor,
    weight_dtype: torch.dtype | None, bias_dtype: torch.dtype | None,
    grad_sum: Tensor | None = None, cast_dtype: torch.dtype | None = None,
) -> NormGradients:  # fmt: skip
    """A parameter gets a gradient if its dtype is given. `grad_sum`, the residual's gradient, is added to x's."""
    variant, shape = norm.variant, x.shape
    width = shape[-1] // variant.groups
    rows = x.numel() // shape[-1]
    bytes_read = sum([tensor.element_size() for tensor in (x, gate, grad_y, grad_sum) if tensor is not None])
    tile_rows, block, warps, most, stages = backward_tiling(width, bytes_read, x.device)
    programs = min(ceil_div(rows, tile_rows), most)
    grad_x = empty_rows(x)
    cast_x = None if cast_dtype is None else empty_rows(x, cast_dtype)
    grad_gate = None if gate is None else empty_rows(gate)
    weight_sums = x.new_empty((programs, shape[-1]), dtype=torch.float32) if weight_dtype else None
    bias_sums = x.new_empty((programs, shape[-1]), dtype=torch.float32) if bias_dtype else None
    (x, x_stride), (gate, gate_stride) = as_rows(x), as_rows(gate)
    (grad_y, grad_y_stride), (grad_sum, grad_sum_stride) = as_rows(grad_y), as_rows(grad_sum)
    norm_backward(
        (programs, variant.groups * ceil_div(width, block)),
        (x, gate, as_rows(weight)[0], grad_y, grad_sum, grad_x, cast_x, grad_gate, weight_sums, bias_sums),
        (x_stride, gate_stride, grad_y_stride, grad_sum_stride),
        (rows, norm.eps),
        (width, variant.groups, tile_rows, block, *_formula(variant), stages),
        warps,
    )
    if not (weight_dtype or bias_dtype):
        return NormGradients(grad_x, None, None, grad_gate, cast_x)
    grad_weight, grad_bias = add_up((weight_sums, weight_dtype), (bias_sums, bias_dtype))
    return NormGradients(grad_x, grad_weight, grad_bias, grad_gate, cast_x)
