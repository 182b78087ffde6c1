"""Launches the chunked scan. `operation.py` has the formula."""

from __future__ import annotations

from typing import Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core.autograd.records import Gradient, T
from liger_autopatch.core.runtime import Constants, Kernel, Unsupported, ceil_div
from liger_autopatch.ops.common.partial_sums import add_up
from .gradient_kernels import scan_finish, scan_gradients
from .prepare_kernel import scan_prepare
from .row_kernels import scan_backward, scan_forward
from .tiles import FACTOR_ROWS, INVERSE_TERMS
from .tiling import ScanTile, share_of_heads, tiling_for

LARGEST_KEY = 256


class ScanVariant(NamedTuple):
    has_delta: bool
    scale: float = 1.0  # the queries' scale
    eps: float | None = None  # the epsilon in the L2 norm of queries and keys, or None for no norm


class Inputs(NamedTuple, Generic[T]):
    q: T  # (batch, length, key heads, key size)
    k: T
    v: T  # (batch, length, heads, value size)
    # It is (batch, length, heads) for the delta rule. Otherwise it is (heads,), and each token's strength scales it.
    log_decay: T
    strength: T  # (batch, length, heads)
    skip: T | None  # (heads,); only without the delta
    initial: T | None  # (batch, heads, key size, value size)
    documents: T | None  # (batch, length)


class Prepared(NamedTuple):
    """Each is (batch, heads, chunks, ...). `prepare_kernel.py` has the formula."""

    factors: Tensor  # (rows, chunk), with the rows that `tiles.py` lists
    scores: Tensor  # (terms, chunk, chunk)
    inverse: Tensor | None  # (terms, chunk, chunk), for the delta rule
    exact_scores: Tensor | None  # (chunk, chunk) in fp32, for backward
    overlaps: Tensor | None  # (chunk, chunk) in fp32, for the delta rule's backward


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
        self.tiling = tiling_for(self.v.device, self.v.dtype, self.key, self.value, variant.has_delta)
        self.chunks = ceil_div(self.length, self.tiling.chunk)
        self.strides = (*self.q.stride()[:3], *self.k.stride()[:3], *self.v.stride()[:3])
        self.log_decay = inputs.log_decay.contiguous()

    def _empty_fp32(self, *shape: int) -> Tensor:
        return self.v.new_empty((self.batch, *shape), dtype=torch.float32)

    def _empty_terms(self, rows: int, columns: int, terms: int = 2) -> Tensor:
        """A matrix for each chunk, as the terms that `tiles.split` gives."""
        terms, dtype = (1, torch.float32) if self.tiling.is_precise else (terms, torch.bfloat16)
        return self.v.new_empty((self.batch, self.heads, self.chunks, terms, rows, columns), dtype=dtype)

    def _constants(self, tile: ScanTile) -> Constants:
        sizes = self.heads, self.group, self.key, self.value
        return *sizes, tile.keys, tile.values, self.tiling.chunk, self.tiling.is_precise

    def _along_rows(self, kernel: Kernel, passes: int, prepared: Prepared, *others: Tensor | None) -> None:
        tile = self.tiling.along_row
        grid = self.batch * self.heads * ceil_div(self.value, tile.values), passes
        pointers = (self.q, self.k, self.v, *prepared[:3], *_contiguous(self.inputs.skip, self.inputs.initial), *others)
        kernel(grid, pointers, self.strides, (self.length,), (*self._constants(tile), tile.stages), tile.warps)

    def prepare(self, is_backward: bool = False, inverse: Tensor | None = None) -> Prepared:
        """Only the inverse is worth saving for backward, which passes it in."""
        (has_delta, scale, eps), tiling, chunk = self.variant, self.tiling, self.tiling.chunk
        prepared = Prepared(
            self._empty_fp32(self.heads, self.chunks, FACTOR_ROWS, chunk),
            self._empty_terms(chunk, chunk),
            self._empty_terms(chunk, chunk, INVERSE_TERMS.value) if has_delta and not is_backward else None,
            self._empty_fp32(self.heads, self.chunks, chunk, chunk) if is_backward else None,
            self._empty_fp32(self.heads, self.chunks, chunk, chunk) if is_backward and has_delta else None,
        )
        sizes = self.heads, self.group, self.key, tiling.along_row.keys, chunk
        scan_prepare(
            (self.batch * self.heads * self.chunks, 1),
            (self.q, self.k, self.log_decay, *_contiguous(self.inputs.strength, self.inputs.documents), *prepared),
            self.strides[:6],
            (self.length, float(scale), float(eps or 0)),
            (has_delta, eps is not None, *sizes, tiling.is_precise),
            tiling.preparing_warps,
        )
        return prepared._replace(inverse=inverse) if is_backward else prepared

    def forward(self, prepared: Prepared, dtype: torch.dtype, with_final: bool) -> tuple[Tensor, Tensor | None]:
        out = self.v.new_empty(self.v.shape, dtype=dtype)
        final = self._empty_fp32(self.heads, self.key, self.value) if with_final else None
        self._along_rows(scan_forward, 1, prepared, out, final)
        return out, final

    def backward(self, prepared: Prepared, d_out: Tensor, d_final: Tensor | None) -> Inputs[Gradient]:
        q, k, v, heads, tile = self.q, self.k, self.v, self.heads, self.tiling.in_chunk
        (has_delta, scale, eps), skip, initial = self.variant, self.inputs.skip, self.inputs.initial
        d_out, d_v = d_out.contiguous(), v.new_empty(v.shape)
        d_initial = None if initial is None else initial.new_empty(initial.shape)
        # These are the states and their gradients, and for the delta rule the writes and the residuals' gradients.
        carried: list[Tensor | None] = [self._empty_terms(self.value, self.key) for _ in range(2)]
        carried += [self._empty_terms(self.tiling.chunk, self.value) if has_delta else None for _ in range(2)]
        self._along_rows(scan_backward, 2, prepared, d_out, *_contiguous(d_final), d_v, d_initial, *carried)

        # `scan_finish` is needed if heads share their keys, or if a key's L2 norm spans several tiles.
        share, finishes = share_of_heads(self.group), self.group == 1 and (eps is None or self.key <= tile.keys)
        parts = self.length, heads // share, self.key
        d_q, d_k = (x.new_empty(x.shape) if finishes else self._empty_fp32(*parts) for x in (q, k))
        d_strength = self._empty_fp32(self.length, heads)
        d_log_decay = torch.empty_like(d_strength) if has_delta else self._empty_fp32(self.chunks, heads).flatten(0, 1)
        d_skip = None if skip is None else torch.empty_like(d_log_decay)
        given = q, k, v, d_out, self.log_decay, prepared.factors, prepared.exact_scores, prepared.overlaps
        scan_gradients(
            (self.batch * heads // share * self.chunks, 1),
            (*given, *carried, d_q, d_k, d_log_decay, d_strength, d_skip),
            self.strides,
            (self.length, float(scale)),
            (finishes and eps is not None, share, *self._constants(tile)),
            tile.warps,
            tile.stages,
        )
        del carried
        if not finishes:
            d_q, d_k = self._finish(q, d_q), self._finish(k, d_k)
        found: Inputs[Gradient] = Inputs(d_q, d_k, d_v, d_log_decay, d_strength, None, d_initial, None)
        if has_delta:
            return found
        totals = add_up((d_log_decay, self.log_decay.dtype), (d_skip, None if skip is None else skip.dtype))
        return found._replace(log_decay=totals[0], skip=totals[1])

    def _finish(self, x: Tensor, parts: Tensor) -> Tensor:
        d_x, eps, keys = x.new_empty(x.shape), self.variant.eps, self.tiling.along_row.keys
        # Large groups mean few key heads, so smaller tiles are needed to launch enough programs.
        rows = max((512 if self.group > 4 else 2048) // keys, 1)
        grid = (ceil_div(self.batch * self.length, rows), x.shape[2])
        constants = (eps is not None, x.shape[2], parts.shape[2] // x.shape[2], self.key, keys, rows)
        scan_finish(grid, (x, parts, d_x), x.stride()[:3], (self.batch, self.length, float(eps or 0)), constants, 4)
        return d_x
