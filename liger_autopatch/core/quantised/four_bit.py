"""Dequantises a bitsandbytes 4-bit weight in one launch. The library's function takes up to three, and much Python.

The first weight of each format is unpacked both ways, and the kernel is used only if it gives the same bits.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from liger_autopatch.core.runtime import KernelError, cast
from . import kernels

_FUNCTIONAL = "bitsandbytes.functional"
_tables: dict[tuple, Tensor | None] = {}  # each format's 16 values, or None if the kernel must not be used


class Packed(NamedTuple):
    shape: torch.Size
    unpack: Callable[[], Tensor]  # It gives the weight in the dtype of its matmul.
    unpack_for_gradient: Callable[[], Tensor] | None = None  # It is set if backward reads other values.
    is_apart: bool = False  # Its matmul has another dtype than its caller's, or backward reads other values.
    least_rows: int = 0  # With fewer rows, the library may compute in a wider dtype.


class QuantState(Protocol):
    """The fields that are read from bitsandbytes' class of this name."""

    shape: torch.Size
    dtype: torch.dtype  # the weight's dtype before quantisation
    quant_type: str
    blocksize: int
    absmax: Tensor
    code: Tensor
    nested: bool  # If it is set, `absmax` holds the scales minus `offset`, quantised as `state2` describes.
    offset: Tensor
    state2: QuantState


def by_library(data: Tensor, state: QuantState, dtype: torch.dtype) -> Tensor:
    return sys.modules[_FUNCTIONAL].dequantize_4bit(data, state).to(dtype)


def _is_readable(data: Tensor, state: QuantState) -> bool:
    count, block = state.shape.numel(), state.blocksize
    if count % block or count != 2 * data.nbytes or data.data_ptr() % 4 or state.absmax.numel() != count // block:
        return False
    floats = (state.state2.code, state.state2.absmax, state.offset) if state.nested else (state.absmax,)
    for tensor in floats:
        if type(tensor) is not Tensor or tensor.dtype != torch.float32:
            return False
    return all([tensor.device == data.device and tensor.is_contiguous() for tensor in (data, state.absmax, *floats)])


def _by_kernel(data: Tensor, state: QuantState, dtype: torch.dtype, table: Tensor) -> Tensor:
    inner = state.state2
    nested = (inner.code, inner.absmax, state.offset, inner.blocksize) if state.nested else ()
    nibbles = kernels.Nibbles(data, table, state.blocksize, state.absmax, *nested)
    return cast(kernels.unpack(nibbles, state.shape, dtype if state.dtype == torch.float32 else state.dtype), dtype)


def _proven_table(data: Tensor, state: QuantState, dtype: torch.dtype, expected: Tensor) -> Tensor | None:
    """The table, if it reproduces `expected`. `state.code` is ignored, as it is by the library's own kernels."""
    table = sys.modules[_FUNCTIONAL].get_4bit_type(state.quant_type, data.device).float()
    try:
        return table if torch.equal(_by_kernel(data, state, dtype, table), expected) else None
    except KernelError:
        return None


def unpack(data: Tensor, state: QuantState, dtype: torch.dtype) -> Tensor:
    if not _is_readable(data, state):
        return by_library(data, state, dtype)
    key = data.device, dtype, state.dtype, state.quant_type, state.blocksize, state.nested and state.state2.blocksize
    if (table := _tables.get(key)) is not None:
        return _by_kernel(data, state, dtype, table)
    weight = by_library(data, state, dtype)
    if key not in _tables and not (data.is_cuda and torch.cuda.is_current_stream_capturing()):
        _tables[key] = _proven_table(data, state, dtype, weight)
    return weight


def has_direct_forward() -> bool:
    """Whether the library's forward pass dequantises straight to the matmul's dtype, as its `gemm_4bit` does."""
    return hasattr(torch.ops.bitsandbytes, "gemm_4bit")


def as_if_from(state: QuantState, dtype: torch.dtype) -> QuantState:
    """The state of the same weight, had it been quantised from `dtype`."""
    other = copy.copy(state)
    other.dtype = dtype
    return other
