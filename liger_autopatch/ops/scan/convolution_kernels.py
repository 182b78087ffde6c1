"""The short depthwise causal convolution. Tensors are (batch, channels, length), with any strides.

Triton specialises on a stride of 1 and lays its threads along that dimension, so one kernel serves both layouts.
Where channels are adjacent, a thread takes a run of consecutive tokens, so that it loads each input once.
"""

# The kernels grow tuples in static loops, and cannot annotate them, because Triton would evaluate the annotation.
# mypy: disable-error-code="assignment"

from __future__ import annotations

from typing import Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core.arithmetic import bound, load, sigmoid, store
from liger_autopatch.core.autograd.records import T
from liger_autopatch.core.runtime import Count, Kernel, Pointer, Stride, Tile, Unsupported, ceil_div, jit, tl
from liger_autopatch.ops.common.partial_sums import add_up

MAX_TAPS = 8


class ConvVariant(NamedTuple):
    has_silu: bool
    dilation: int = 1


class Inputs(NamedTuple, Generic[T]):
    x: T
    weight: T
    bias: T | None
    documents: T | None  # (batch, length)


class ConvTiling(NamedTuple):
    span: int  # A program takes this many tokens, and loads the filter and reduces its gradient once for them all.
    runs: int  # the rows of a tile
    run: int  # Each row of a tile computes this many consecutive tokens, which share what they load.
    channels: int
    warps: int


@jit
def _locate(length: Tile, SPAN: tl.constexpr, BLOCK: tl.constexpr) -> Tile:
    """The program's row of the batch, its first token, its number of tokens, and its channels."""
    spans = tl.cdiv(length, SPAN)
    start, channel = tl.program_id(0) % spans * SPAN, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    return (tl.program_id(0) // spans).to(tl.int64), start, tl.minimum(length - start, SPAN), channel.to(tl.int64)


@jit
def _filter(WEIGHT: Pointer, BIAS: Pointer, channel: Tile, CHANNELS: tl.constexpr, TAPS: tl.constexpr) -> Tile:
    taps = ()
    bias = tl.zeros(channel.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        taps += (load(WEIGHT + channel * TAPS + tap, channel < CHANNELS),)
    if BIAS is not None:
        bias = load(BIAS + channel, channel < CHANNELS)
    return taps, bias


@jit
def _neighbours(
    X: Pointer, x_token: Tile, token: Tile, is_channel: Tile, length: Tile, FIRST: tl.constexpr, END: tl.constexpr,
    DILATION: tl.constexpr,
) -> Tile:  # fmt: skip
    """Loads X at `token + step * DILATION` for each step in range(FIRST, END), with zeros outside the row."""
    tiles, own = (), X + token.to(tl.int64) * x_token
    for step in tl.static_range(FIRST, END):
        source = token + step * DILATION
        is_inside = source >= 0 if step < 0 else source < length
        tiles += (load(own + step * DILATION * tl.cast(x_token, tl.int64), is_inside & (token < length) & is_channel),)
    return tiles


@jit
def _links(
    DOCUMENTS: Pointer, token: Tile, length: Tile, FIRST: tl.constexpr, END: tl.constexpr, DILATION: tl.constexpr
) -> Tile:
    """For each step from FIRST until END - 1, whether no document starts between its token and the next step's."""
    links = ()
    for step in tl.static_range(FIRST, END - 1):
        link = tl.full(token.shape, True, tl.int1)
        if DOCUMENTS is not None:
            for gap in tl.static_range(DILATION):
                at = tl.minimum(tl.maximum(token + (step * DILATION + gap), 0), length - 1)
                link &= tl.load(DOCUMENTS + at) == tl.load(DOCUMENTS + tl.minimum(at + 1, length - 1))
        links += (link,)
    return links


@jit
def _within_document(x: Tile, links: Tile, FROM: tl.constexpr, TO: tl.constexpr) -> Tile:
    """`x`, or zero if a document starts between two neighbours."""
    if FROM < TO:
        is_linked = links[FROM]
        for step in tl.static_range(FROM + 1, TO):
            is_linked &= links[step]
        x = tl.where(is_linked, x, 0.0)
    return x


@jit
def _seen(neighbours: Tile, links: Tile, FIRST: tl.constexpr, TAPS: tl.constexpr) -> Tile:
    """The input that each tap multiplies for one token. The first tap reads `neighbours[FIRST]`."""
    seen = ()
    for tap in tl.static_range(TAPS):
        seen += (_within_document(neighbours[FIRST + tap], links, FIRST + tap, FIRST + TAPS - 1),)
    return seen


@jit
def _convolved(seen: Tile, taps: Tile, bias: Tile, TAPS: tl.constexpr) -> Tile:
    total = bias
    for tap in tl.static_range(TAPS):
        total = total + taps[tap] * seen[tap]
    return total


@jit
def _accumulate_filter_gradient(d_filter: Tile, d_sum: Tile, seen: Tile, TAPS: tl.constexpr) -> Tile:
    added = ()
    for tap in tl.static_range(TAPS):
        added += (d_filter[tap] + d_sum * seen[tap],)
    added += (d_filter[TAPS] + d_sum,)
    return added


@Kernel
def conv_forward(
    X: Pointer, WEIGHT: Pointer, BIAS: Pointer, DOCUMENTS: Pointer, Y: Pointer, x_batch: Stride, x_channel: Stride,
    x_token: Stride, y_batch: Stride, y_channel: Stride, y_token: Stride, length: Count, CHANNELS: tl.constexpr,
    TAPS: tl.constexpr, HAS_SILU: tl.constexpr, DILATION: tl.constexpr, PRECISE: tl.constexpr, SPAN: tl.constexpr,
    RUNS: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    batch, start, count, channel = _locate(length, SPAN, BLOCK)
    is_channel = channel < CHANNELS
    X += batch * x_batch + channel * x_channel
    Y += batch * y_batch + channel * y_channel
    if DOCUMENTS is not None:
        DOCUMENTS += batch * length
    taps, bias = _filter(WEIGHT, BIAS, channel, CHANNELS, TAPS)
    for done in range(0, bound(count), RUNS * RUN):
        token = start + done + tl.arange(0, RUNS)[:, None] * RUN
        neighbours = _neighbours(X, x_token, token, is_channel, length, 1 - TAPS, RUN, DILATION)
        links = _links(DOCUMENTS, token, length, 1 - TAPS, RUN, DILATION)
        for step in tl.static_range(RUN):
            y = _convolved(_seen(neighbours, links, step, TAPS), taps, bias, TAPS)
            if HAS_SILU:
                y *= sigmoid(y, PRECISE)[0]
            store(Y + (token.to(tl.int64) + step) * y_token, y, (token + step < length) & is_channel)


@Kernel
def conv_backward(
    X: Pointer, WEIGHT: Pointer, BIAS: Pointer, DOCUMENTS: Pointer, D_Y: Pointer, D_X: Pointer, PARTIAL_WEIGHT: Pointer,
    PARTIAL_BIAS: Pointer, x_batch: Stride, x_channel: Stride, x_token: Stride, y_batch: Stride, y_channel: Stride,
    y_token: Stride, d_batch: Stride, d_channel: Stride, d_token: Stride, length: Count, CHANNELS: tl.constexpr,
    TAPS: tl.constexpr, HAS_SILU: tl.constexpr, DILATION: tl.constexpr, PRECISE: tl.constexpr, SPAN: tl.constexpr,
    RUNS: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each partial sum gets a row for each span of tokens."""
    batch, start, count, channel = _locate(length, SPAN, BLOCK)
    is_channel = channel < CHANNELS
    X += batch * x_batch + channel * x_channel
    D_Y += batch * y_batch + channel * y_channel
    D_X += batch * d_batch + channel * d_channel
    if DOCUMENTS is not None:
        DOCUMENTS += batch * length
    taps, bias = _filter(WEIGHT, BIAS, channel, CHANNELS, TAPS)
    d_filter = ()
    for _ in tl.static_range(TAPS + 1):
        d_filter += (tl.zeros((RUNS, BLOCK), tl.float32),)
    BACK: tl.constexpr = TAPS - 1
    for done in range(0, bound(count), RUNS * RUN):
        token = start + done + tl.arange(0, RUNS)[:, None] * RUN
        neighbours = _neighbours(X, x_token, token, is_channel, length, -BACK, RUN + BACK, DILATION)
        d_results = _neighbours(D_Y, y_token, token, is_channel, length, 0, RUN + BACK, DILATION)
        links = _links(DOCUMENTS, token, length, -BACK, RUN + BACK, DILATION)
        d_sums = ()
        for step in tl.static_range(RUN + BACK):
            seen, d_sum = _seen(neighbours, links, step, TAPS), d_results[step]
            if HAS_SILU:
                total = _convolved(seen, taps, bias, TAPS)
                value, derivative = sigmoid(total, PRECISE)
                d_sum *= value + total * derivative
            if step < RUN:
                d_filter = _accumulate_filter_gradient(d_filter, d_sum, seen, TAPS)
            d_sums += (d_sum,)
            if step >= BACK:  # Every output that reads the token at `step - BACK` now has its gradient.
                d_x = taps[0] * _within_document(d_sum, links, step, step + BACK)
                for tap in tl.static_range(1, TAPS):
                    d_x += taps[tap] * _within_document(d_sums[step - tap], links, step, step + BACK - tap)
                own = token + (step - BACK)
                store(D_X + own.to(tl.int64) * d_token, d_x, (own < length) & is_channel)
    part = tl.program_id(0).to(tl.int64) * CHANNELS + channel
    if PARTIAL_WEIGHT is not None:
        for tap in tl.static_range(TAPS):
            tl.store(PARTIAL_WEIGHT + part * TAPS + tap, tl.sum(d_filter[tap], 0, keep_dims=True), is_channel)
    if PARTIAL_BIAS is not None:
        tl.store(PARTIAL_BIAS + part, tl.sum(d_filter[TAPS], 0, keep_dims=True), is_channel)


def require_fit(variant: ConvVariant, x: Tensor, weight: Tensor) -> None:
    if weight.shape[1] > MAX_TAPS or variant.dilation > MAX_TAPS:
        raise Unsupported(
            f"its filter has {weight.shape[1]} taps and dilation {variant.dilation}; the limit is {MAX_TAPS}"
        )
    if not (x.numel() and weight.numel()):
        raise Unsupported("the batch is empty")


def has_channels_last(x: Tensor) -> bool:
    return x.stride(1) < x.stride(2) or x.shape[2] == 1


def _empty_like(x: Tensor) -> Tensor:
    _, channels, length = x.shape
    return x.new_empty_strided(x.shape, (channels * length, *((1, channels) if has_channels_last(x) else (length, 1))))


def _launch(
    kernel: Kernel, variant: ConvVariant, inputs: Inputs[Tensor], strided: tuple[Tensor, ...], *rest: Tensor | None
) -> None:
    x, weight = inputs[:2]
    (batch, channels, length), (span, runs, run, block, warps) = x.shape, _tiling(variant, x)
    pointers = (x, *[None if given is None else given.contiguous() for given in inputs[1:]], *strided, *rest)
    strides = tuple(y.stride(dim) * (y.shape[dim] > 1) for y in (x, *strided) for dim in range(3))
    constants = (channels, weight.shape[1], *variant, x.dtype == torch.float32, span, runs, run, block)
    kernel((batch * ceil_div(length, span), ceil_div(channels, block)), pointers, strides, (length,), constants, warps)


def _tiling(variant: ConvVariant, x: Tensor) -> ConvTiling:
    """Backward holds about forty tiles in registers, so in a run a thread gets only two channels.

    Without runs, backward computes each activation once for every tap, and takes 2.5 to 3 x as long on an H200.
    """
    if not has_channels_last(x):
        return ConvTiling(1024, 128, 1, 4, 4)
    return ConvTiling(64, 8, 1, 64, 4) if variant.dilation > 1 else ConvTiling(64, 1, 16, 128, 2)


def forward(variant: ConvVariant, inputs: Inputs[Tensor]) -> Tensor:
    """The result is laid out as `x` is."""
    y = _empty_like(inputs.x)
    _launch(conv_forward, variant, inputs, (y,))
    return y


def backward(
    variant: ConvVariant, inputs: Inputs[Tensor], d_y: Tensor, weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:  # fmt: skip
    """A parameter gets a gradient if its dtype is given."""
    x, weight = inputs[:2]
    d_x, spans = _empty_like(x), len(x) * ceil_div(x.shape[2], _tiling(variant, x).span)
    weight_sums = x.new_empty(spans, weight.numel(), dtype=torch.float32) if weight_dtype else None
    bias_sums = x.new_empty(spans, len(weight), dtype=torch.float32) if bias_dtype else None
    _launch(conv_backward, variant, inputs, (d_y, d_x), weight_sums, bias_sums)
    d_weight, d_bias = add_up((weight_sums, weight_dtype), (bias_sums, bias_dtype))
    return d_x, None if d_weight is None else d_weight.view(weight.shape), d_bias
