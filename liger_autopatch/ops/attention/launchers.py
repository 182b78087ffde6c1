"""Launches attention's kernels. `operation.py` has the formula and the shapes."""

from __future__ import annotations

import enum
import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from liger_autopatch.batch.layout import KeyRanges
from liger_autopatch.core import _torch
from liger_autopatch.core.runtime import (
    Boxes,
    Constants,
    Declined,
    Unsupported,
    ceil_div,
    describe_device,
    power_of_two,
    require_tensor_cores,
)
from . import tiling
from .backward_kernels import attention_backward_keys, attention_backward_queries, attention_query_spans
from .bias_kernel import attention_backward_bias
from .forward_kernel import attention_forward
from .tiling import SMALLEST, AttnTiling, Tilings

LARGEST_HEAD = 512
DROPOUT_LEVELS = 2**24
LARGEST_BIAS = 2**31  # Its strides are int32.
_LARGEST_TOKEN_STRIDE = 2**23  # Offsets inside a tile are int32.


class EmptyRows(enum.Enum):
    """The output of a query that sees no key. With sinks it is always zero, since the sink takes all the weight."""

    ZERO = 0  # Most SDPA backends return zeros under a boolean mask, and no gradient flows.
    MEAN = 1  # Eager attention's finite mask swamps the scores, so it averages all the values, and gradients flow.
    ALL = 2  # cuDNN's finite mask preserves the scores, so the query attends to every key.


class Options(NamedTuple):
    scale: float
    softcap: float | None = None
    dropout: float = 0.0
    empty_rows: EmptyRows = EmptyRows.ZERO
    # Flash attention never reads the padding, so a NaN there must not spread. This rules out TMA, which reads whole
    # tiles. Under SDPA and eager attention such a NaN spreads in stock too.
    isolates_padding: bool = False


class Setup(NamedTuple):
    """The part of a launch that is the same for every batch."""

    scalars: tuple[int, float, float, float]
    constants: Constants
    empty: int
    tilings: Tilings
    share: int  # the number of query heads that one program of the keys' kernel sums over
    balances: bool  # `attention_backward_queries` explains this.
    blocks: tuple[int, int]  # the columns of a tile of keys, and of a tile of values

    def boxes(self, sizes: AttnTiling, *places: int) -> Boxes:
        """The tiles that TMA loads. The first place holds keys or queries, the second values or the gradient."""
        pairs = zip(places, self.blocks, strict=True) if sizes.tma else ()
        return tuple([(at, (1, 1, sizes.streamed, block)) for at, block in pairs])


def dropout_threshold(rate: float) -> int:
    return round(rate * DROPOUT_LEVELS)


def kept_scale(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0


@functools.lru_cache(maxsize=256)
def _setup(
    options: Options, device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, size: int, value_size: int,
    has_sinks: bool, is_tf32: bool, has_bias: bool, is_empty: bool,
) -> Setup:  # fmt: skip
    scale, softcap, dropout, empty_rows, isolates_padding = options
    if not (0 < size <= LARGEST_HEAD and 0 < value_size <= LARGEST_HEAD):
        raise Unsupported(f"heads of {size} and {value_size} values are outside the kernel's 1 to {LARGEST_HEAD}")
    if not (0 < scale < math.inf and (softcap is None or 0 < softcap < math.inf) and 0 <= dropout <= 1):
        raise Unsupported(f"scale {scale}, cap {softcap} or dropout {dropout} is out of range")
    require_tensor_cores(device)
    gpu = describe_device(device)
    size_block, value_block = max(power_of_two(size), SMALLEST), max(power_of_two(value_size), SMALLEST)
    # TMA moves multiples of 16 bytes, and a descriptor cannot have an empty dimension.
    allows_tma = size % 8 == value_size % 8 == 0 and not (is_empty or isolates_padding)
    tilings = tiling.choose(gpu, max(size_block, value_block), dtype.itemsize, has_bias, allows_tma)
    if tilings is None:
        raise Declined(f"heads of {max(size, value_size)} in {dtype} do not fit this GPU's shared memory")
    precision = "half" if dtype.itemsize == 2 else "tf32" if is_tf32 and gpu.is_nvidia else "ieee"
    empty, group = (EmptyRows.ZERO if has_sinks else empty_rows).value, heads // key_heads
    inner_scale, outer_scale = (1.0, float(scale)) if softcap is None else (scale / softcap, float(softcap))
    return Setup(
        (dropout_threshold(dropout), inner_scale, outer_scale, kept_scale(dropout)),
        (heads, group, size, size_block, value_size, value_block, softcap is not None, empty, precision),
        empty,
        tilings,
        tiling.share_of_heads(key_heads, group),
        precision == "ieee" and not has_sinks,
        (size_block, value_block),
    )


def setup(options: Options, q: Tensor, v: Tensor, dtype: torch.dtype, has_sinks: bool, has_bias: bool = False) -> Setup:
    """Raises `Unsupported` if there is no kernel for such a call."""
    (_, heads, queries, size), (_, key_heads, keys, value_size) = q.shape, v.shape
    is_tf32, is_empty = dtype is torch.float32 and _torch.allows_tf32(), not (queries and keys)
    return _setup(options, q.device, dtype, heads, key_heads, size, value_size, has_sinks, is_tf32, has_bias, is_empty)


def _readable(x: Tensor, token_dim: int = 2) -> tuple[Tensor, tuple[int, ...]]:
    """Returns `x`, copied if the kernels cannot address it, and its first three strides."""
    strides = x.stride()
    if strides[3] != 1 or strides[token_dim] >= _LARGEST_TOKEN_STRIDE:
        x = x.clone(memory_format=torch.contiguous_format)
        strides = x.stride()
    return x, strides[:3]


def _for_tma(x: Tensor) -> Tensor:
    """Returns `x`, copied unless its address and its strides are positive multiples of 16 bytes."""
    strides = x.stride()[:3]
    is_fit = 0 not in strides and math.gcd(x.data_ptr(), x.element_size() * math.gcd(*strides)) % 16 == 0
    return x if is_fit else x.new_empty(x.shape).copy_(x)


def _aligned(strides: tuple[int, ...], size: int, value_size: int) -> tuple[tuple[int, ...], int]:
    """The strides in units of a sixteenth of their alignment, and that alignment.

    Triton knows only whether a stride is a multiple of 16. With heads of 72, say, it would load one value at a time,
    and would recompile for some lengths.
    """
    align = math.gcd(16, size, value_size, *strides)
    return strides if align == 16 else tuple(stride * 16 // align for stride in strides), align


class _BiasArguments(NamedTuple):
    """Without a bias all are None, which Triton leaves out of the compiled kernel."""

    pointers: tuple[Tensor | None, ...] = (None, None)  # the bias, and the origins of a flat row's tokens
    counts: tuple = (None,) * 5  # its three strides, which follow the length, and its queries and keys

    @classmethod
    def of(cls, bias: Tensor | None, q: Tensor, ranges: KeyRanges) -> _BiasArguments:
        if bias is None:
            return _NO_BIAS
        sizes = bias.shape[2:] if ranges.rows else (q.shape[2], ranges.keys)
        bias = bias.expand(*bias.shape[:3], sizes[1])
        if bias.stride(3) != 1 or max(bias.stride(2) * sizes[0], *bias.stride()) >= LARGEST_BIAS:
            bias = bias.contiguous()
        strides = bias.expand(*q.shape[:2], *sizes).stride()[:3]
        return cls((bias, ranges.rows and ranges.rows.origins), (*strides, *sizes))


_NO_BIAS = _BiasArguments()


def forward(
    setup: Setup, ranges: KeyRanges, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, seed: Tensor | None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The result, and each query's logsumexp as (heads, batch, queries), which is flash attention's layout too."""
    if setup.tilings.forward.tma:
        k, v = _for_tma(k), _for_tma(v)
    (q, q_strides), (k, k_strides), (v, v_strides) = _readable(q), _readable(k), _readable(v)
    (batch, heads, queries, size), value_size = q.shape, v.shape[3]
    out = q.new_empty((batch, queries, heads, value_size))
    lse = q.new_empty((heads, batch, queries), dtype=torch.float32)
    (strides, align), sizes = _aligned(q_strides + k_strides + v_strides, size, value_size), setup.tilings.forward
    added = _BiasArguments.of(bias, q, ranges)
    attention_forward(
        (batch * heads * ceil_div(queries, sizes.held), 1),
        (
            q,
            k,
            v,
            ranges.first,
            ranges.end,
            seed,
            None if sinks is None else sinks.contiguous(),
            out,
            lse,
            *added.pointers,
        ),
        strides,
        (batch, queries, ranges.keys, *setup.scalars, *added.counts),
        (*setup.constants, align, sizes.held, sizes.streamed, sizes.tma),
        sizes.warps,
        sizes.stages,
        setup.boxes(sizes, 1, 2),
    )
    return out, lse


def _query_spans(ranges: KeyRanges, tile: int, padded: int, empty: int) -> tuple[Tensor, ...]:
    """The ranges padded to `padded` queries, and the span of queries for each tile of keys. Layers share the result."""
    first, is_shared, stream = ranges.first, True, None
    if first.is_cuda:
        # A graph may be replayed on other ranges, and another stream would not wait for the result.
        is_shared, stream = not torch.cuda.is_current_stream_capturing(), _torch.current_raw_stream(first.get_device())
    name = (tile, padded, empty, stream)
    if is_shared and name in ranges.derived:
        return ranges.derived[name]
    batch, queries = first.shape
    spans = first.new_empty((batch * ceil_div(ranges.keys, tile), 4))
    attention_query_spans(
        (len(spans), 1), (first, ranges.end, spans), (), (queries, ranges.keys), (empty, 1024, tile), 4
    )
    found = (*torch.nn.functional.pad(torch.stack([first, ranges.end]), (0, padded - queries)), spans)
    if is_shared:
        ranges.derived[name] = found
    return found


class AttentionGradients(NamedTuple):
    q: Tensor
    k: Tensor | None
    v: Tensor | None
    delta: Tensor | None  # each query's `sum(grad * out)`, laid out like the logsumexp but with padded rows
    bias: Tensor | None = None


def backward(
    setup: Setup, ranges: KeyRanges, q: Tensor, k: Tensor, v: Tensor, seed: Tensor | None, out: Tensor, lse: Tensor,
    grad: Tensor, for_keys: bool, bias: Tensor | None = None, for_bias: bool = False,
) -> AttentionGradients:  # fmt: skip
    """The gradients are token-major in memory, which is the layout that the projections' backward needs."""
    if setup.tilings.queries.tma or setup.tilings.keys.tma:
        q, k, v, grad = map(_for_tma, (q, k, v, grad))
    (q, q_strides), (k, k_strides), (v, v_strides) = _readable(q), _readable(k), _readable(v)
    grad, grad_strides = _readable(grad, 1)
    (batch, heads, queries, size), (_, key_heads, keys, value_size) = q.shape, v.shape
    out, lse = out.contiguous(), lse.contiguous()  # Activation offloading may return them with other strides.
    pad = setup.tilings.queries.held
    padded = ceil_div(queries, pad) * pad
    grad_q, delta = q.new_empty((batch, queries, heads, size)), lse.new_empty((heads, batch, padded))
    shift = torch.empty_like(delta)
    strides, align = _aligned(q_strides + k_strides + v_strides + grad_strides, size, value_size)
    added = _BiasArguments.of(bias, q, ranges)
    scalars, constants = (batch, queries, keys, *setup.scalars, *added.counts), (*setup.constants, align)
    sizes = setup.tilings.queries
    attention_backward_queries(
        (batch * heads * ceil_div(queries, sizes.held), 1),
        (q, k, v, ranges.first, ranges.end, seed, grad, shift, delta, lse, out, grad_q, *added.pointers),
        strides,
        scalars,
        (*constants, sizes.held, sizes.streamed, sizes.tma, setup.balances),
        sizes.warps,
        sizes.stages,
        setup.boxes(sizes, 1, 2),
    )
    grad_bias = None
    if bias is not None and for_bias:
        owners, (bias_queries, bias_keys) = len(bias), added.counts[3:]
        # A bias that is broadcast over heads, queries or keys needs a further sum, which is in fp32.
        shape = owners, heads, bias_queries, bias_keys
        grad_bias = bias.new_empty(shape, dtype=bias.dtype if shape == bias.shape else torch.float32)
        attention_backward_bias(
            (owners * heads * ceil_div(bias_queries, sizes.held), ceil_div(bias_keys, sizes.streamed)),
            (q, k, v, ranges.first, ranges.end, seed, grad, shift, delta, grad_bias, *added.pointers,
             ranges.rows and ranges.rows.ends),
            strides,
            (*scalars, batch // owners, padded),
            (*constants, sizes.held, sizes.streamed),
            sizes.warps,
        )  # fmt: skip
        grad_bias = grad_bias.sum_to_size(bias.shape).to(bias.dtype)
    if not for_keys:
        return AttentionGradients(grad_q.transpose(1, 2), None, None, delta, grad_bias)

    parts, sizes = heads // setup.share, setup.tilings.keys
    dtype = q.dtype if parts == key_heads else torch.float32
    grad_k = q.new_empty((batch, keys, parts, size), dtype=dtype)
    grad_v = q.new_empty((batch, keys, parts, value_size), dtype=dtype)
    first, end, spans = _query_spans(ranges, sizes.held, padded, setup.empty)
    for written in ((grad_k, None), (None, grad_v)) if setup.tilings.splits_kv else ((grad_k, grad_v),):
        attention_backward_keys(
            (batch * parts * ceil_div(keys, sizes.held), 1),
            (q, k, v, first, end, seed, grad.transpose(1, 2), shift, delta, spans, *written, *added.pointers),
            strides,
            scalars,
            (*constants, sizes.streamed, sizes.held, sizes.tma, pad, setup.share),
            sizes.warps,
            sizes.stages,
            setup.boxes(sizes, 0, 6),
        )
    if parts > key_heads:
        grad_k, grad_v = (x.unflatten(2, (key_heads, -1)).sum(3).to(q.dtype) for x in (grad_k, grad_v))
    return AttentionGradients(grad_q.transpose(1, 2), grad_k.transpose(1, 2), grad_v.transpose(1, 2), delta, grad_bias)
