"""Launches the chunked scan. `operation.py` has the formula."""

from __future__ import annotations

import functools
from typing import Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core.autograd.records import Gradient, T
from liger_autopatch.core.runtime import Unsupported, ceil_div, describe_device, power_of_two
from liger_autopatch.ops.common.partial_sums import add_up
from .backward_kernels import scan_backward, scan_finish, scan_through_pairs, scan_through_states
from .forward_kernels import scan_forward, scan_prepare
from .tiles import FACTOR_ROWS

LARGEST_KEY = 256


class ScanVariant(NamedTuple):
    has_delta: bool
    scale: float = 1.0  # the queries' scale
    eps: float | None = None  # the epsilon in the L2 norm of queries and keys, or None for no norm


class Inputs(NamedTuple, Generic[T]):
    q: T  # (batch, length, key heads, key size)
    k: T
    v: T  # (batch, length, heads, value size)
    log_decay: T  # (batch, length, heads)
    strength: T
    skip: T | None  # (heads,)
    initial: T | None  # (batch, heads, key size, value size)
    documents: T | None  # (batch, length)


class ChunkTiling(NamedTuple):
    chunk: int  # the tokens in a chunk
    whole_key: int  # the key size, rounded up to a tile
    carried: int  # the value columns of a state that one program carries along a row
    keys: int  # the key columns of a tile, in the kernels that take one chunk each
    values: int  # the value columns of such a tile
    stages: int
    is_precise: bool  # Matmuls are in fp32, and the state in fp64.


class Prepared(NamedTuple):
    factors: Tensor  # (batch, heads, chunks, rows, chunk), with the rows that `tiles.py` lists
    inverse: Tensor | None  # (batch, heads, chunks, chunk, chunk)


@functools.cache
def tiling_for(device: torch.device, dtype: torch.dtype, key: int, value: int) -> ChunkTiling:
    """No matmul has 64 rows, because Hopper would then use wgmma, which Triton's ptxas 12.8 miscompiles here.

    fp32 matmuls use no tensor cores and are unrolled in registers, so their tiles are the smallest. A GPU whose
    tensor cores Triton does not use gets that tiling for every dtype, as larger tiles overflow its shared memory.
    """
    keys, values = (max(power_of_two(size), 16) for size in (key, value))
    gpu = describe_device(device)
    if dtype == torch.float32 or gpu.lacks_tensor_cores:
        return ChunkTiling(16, keys, 16, min(keys, 32), min(values, 32), 1, True)
    stages = 2 if gpu.shared_bytes >= 512 * keys else 1
    return ChunkTiling(32, keys, 16, min(keys, 64), min(values, 64), stages, False)


def require_fit(k: Tensor, v: Tensor) -> None:
    if k.shape[3] > LARGEST_KEY:
        raise Unsupported(f"its keys have {k.shape[3]} values, and the kernel takes at most {LARGEST_KEY}")
    if not (k.numel() and v.numel()):
        raise Unsupported("the batch is empty")


def _readable(x: Tensor) -> Tensor:
    """Copies `x` unless its columns are contiguous and a tile's offsets fit in int32."""
    return x if x.stride(3) == 1 and x.stride(1) < 2**24 else x.contiguous()


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x.contiguous() for x in tensors]


class ChunkedLauncher:
    """The launches of one call."""

    def __init__(self, variant: ScanVariant, inputs: Inputs[Tensor]) -> None:
        self.variant, self.inputs = variant, inputs
        self.q, self.k, self.v = map(_readable, inputs[:3])
        self.batch, self.length, self.heads, self.value = self.v.shape
        self.key, self.group = self.k.shape[3], self.heads // self.k.shape[2]
        self.tiling = tiling = tiling_for(self.v.device, self.v.dtype, self.key, self.value)
        self.chunks = ceil_div(self.length, tiling.chunk)
        self.strides = (*self.q.stride()[:3], *self.k.stride()[:3], *self.v.stride()[:3])
        sizes, self.ending = (self.heads, self.group, self.key, self.value), (tiling.chunk, tiling.is_precise)
        self.by_row = (self.batch * self.heads, ceil_div(self.value, tiling.carried))
        self.row_constants = (*sizes, tiling.whole_key, tiling.carried, *self.ending)
        self.by_chunk = (self.batch * self.heads * self.chunks, 1)
        self.chunk_constants = (variant.has_delta, *sizes, tiling.keys, tiling.values, *self.ending)

    def _empty_fp32(self, *shape: int) -> Tensor:
        return self.v.new_empty((self.batch, *shape), dtype=torch.float32)

    def prepare(self) -> Prepared:
        (has_delta, scale, eps), chunk = self.variant, self.tiling.chunk
        inverse = self._empty_fp32(self.heads, self.chunks, chunk, chunk) if has_delta else None
        prepared = Prepared(self._empty_fp32(self.heads, self.chunks, FACTOR_ROWS, chunk), inverse)
        given = _contiguous(self.inputs.log_decay, self.inputs.strength, self.inputs.documents)
        constants = (eps is not None, self.heads, self.group, self.key, self.tiling.whole_key, *self.ending)
        scalars = (self.length, float(scale), float(eps or 0))
        scan_prepare(self.by_chunk, (self.q, self.k, *given, *prepared), self.strides[:6], scalars, constants, 4)
        return prepared

    def _carry(self, prepared: Prepared, skip: Tensor | None, *results: Tensor | None) -> None:
        pointers = (self.q, self.k, self.v, *prepared, *_contiguous(skip, self.inputs.initial), *results)
        scan_forward(self.by_row, pointers, self.strides, (self.length,), self.row_constants, 4, self.tiling.stages)

    def forward(self, prepared: Prepared, dtype: torch.dtype, with_final: bool) -> tuple[Tensor, Tensor | None]:
        out = self.v.new_empty(self.v.shape, dtype=dtype)
        final = self._empty_fp32(self.heads, self.key, self.value) if with_final else None
        self._carry(prepared, self.inputs.skip, out, final, None, None)
        return out, final

    def backward(self, prepared: Prepared, d_out: Tensor, d_final: Tensor | None) -> Inputs[Gradient]:
        q, k, v, initial, heads, counts = self.q, self.k, self.v, self.inputs.initial, self.heads, (self.length,)
        d_out, d_final, skip = d_out.contiguous(), *_contiguous(d_final, self.inputs.skip)
        states, d_states = (self._empty_fp32(heads, self.chunks, self.value, self.key) for _ in range(2))
        writes, d_residuals = (self._empty_fp32(*v.shape[1:]) for _ in range(2))
        self._carry(prepared, None, None, None, states, writes)
        d_v, d_initial = v.new_empty(v.shape), None if initial is None else initial.new_empty(initial.shape)
        pointers = (q, k, d_out, *prepared, skip, d_final, d_v, d_initial, d_states, d_residuals)
        scan_backward(self.by_row, pointers, self.strides[:6], counts, self.row_constants, 4, self.tiling.stages)

        parts = [self._empty_fp32(self.length, heads, self.key) for _ in range(2)]
        d_log_decay, d_strength = (self._empty_fp32(self.length, heads) for _ in range(2))
        given, found = (d_out, prepared.factors, writes, d_residuals), (*parts, d_log_decay, d_strength)
        del pointers
        scan_through_states(
            self.by_chunk, (q, k, *given, states, d_states, *found), self.strides[:6], counts, self.chunk_constants, 4
        )
        del states, d_states
        d_skip = None if skip is None else self._empty_fp32(self.chunks, heads).flatten(0, 1)
        scan_through_pairs(
            self.by_chunk, (q, k, v, *given, *found, d_skip), self.strides, counts, self.chunk_constants, 4
        )
        d_q, d_k = self._finish(q, parts[0], self.variant.scale), self._finish(k, parts[1], 1.0)
        return Inputs(d_q, d_k, d_v, d_log_decay, d_strength, add_up(d_skip, torch.float32), d_initial, None)

    def _finish(self, x: Tensor, parts: Tensor, scale: float) -> Tensor:
        d_x, eps = x.new_empty(x.shape), self.variant.eps
        # Large groups mean few key heads, so smaller tiles are needed to launch enough programs.
        rows = max((512 if self.group > 4 else 2048) // self.tiling.whole_key, 1)
        grid = (ceil_div(self.batch * self.length, rows), x.shape[2])
        scalars = (self.batch, self.length, float(scale), float(eps or 0))
        constants = (eps is not None, x.shape[2], self.group, self.key, self.tiling.whole_key, rows)
        scan_finish(grid, (x, parts, d_x), x.stride()[:3], scalars, constants, 4)
        return d_x
