"""The short depthwise causal convolution. Tensors are (batch, channels, length), with any strides.

Triton specialises on a stride of 1 and lays its threads along that dimension, so one kernel serves both layouts.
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
    tokens: int
    channels: int
    warps: int


@jit
def _locate(length: Tile, SPAN: tl.constexpr, BLOCK: tl.constexpr) -> Tile:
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
def _reaches(DOCUMENTS: Pointer, token: Tile, length: Tile, DISTANCE: tl.constexpr) -> Tile:
    """Whether the token DISTANCE back exists and is in the same document."""
    reaches = (token >= DISTANCE) & (token < length)
    if DOCUMENTS is not None:
        own = tl.load(DOCUMENTS + token, reaches, 0)
        for back in tl.static_range(1, DISTANCE + 1):
            reaches &= tl.load(DOCUMENTS + token - back, reaches, 0) == own
    return reaches


@jit
def _neighbours(
    X: Pointer, x_token: Tile, token: Tile, is_channel: Tile, length: Tile, BACK: tl.constexpr, AHEAD: tl.constexpr,
    DILATION: tl.constexpr,
) -> Tile:  # fmt: skip
    """One tile for each step from BACK before the token to AHEAD after it."""
    tiles = ()
    for step in tl.static_range(BACK + 1 + AHEAD):
        source = token + (step - BACK) * DILATION
        tiles += (load(X + source * x_token, (source >= 0) & (source < length) & is_channel),)
    return tiles


@jit
def _seen(
    neighbours: Tile, DOCUMENTS: Pointer, reader: Tile, length: Tile, FIRST: tl.constexpr, TAPS: tl.constexpr,
    DILATION: tl.constexpr,
) -> Tile:  # fmt: skip
    """The input that each tap multiplies for the token `reader`. The first tap reads `neighbours[FIRST]`."""
    seen = ()
    for tap in tl.static_range(TAPS):
        x = neighbours[FIRST + tap]
        if DOCUMENTS is not None:
            x = tl.where(_reaches(DOCUMENTS, reader, length, (TAPS - 1 - tap) * DILATION), x, 0.0)
        seen += (x,)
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
    TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    batch, start, count, channel = _locate(length, SPAN, BLOCK)
    is_channel = channel < CHANNELS
    X += batch * x_batch + channel * x_channel
    Y += batch * y_batch + channel * y_channel
    if DOCUMENTS is not None:
        DOCUMENTS += batch * length
    taps, bias = _filter(WEIGHT, BIAS, channel, CHANNELS, TAPS)
    for done in range(0, bound(count), TOKENS):
        token = (start + done + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
        neighbours = _neighbours(X, x_token, token, is_channel, length, TAPS - 1, 0, DILATION)
        y = _convolved(_seen(neighbours, DOCUMENTS, token, length, 0, TAPS, DILATION), taps, bias, TAPS)
        if HAS_SILU:
            y *= sigmoid(y, PRECISE)[0]
        store(Y + token * y_token, y, (token < length) & is_channel)


@Kernel
def conv_backward(
    X: Pointer, WEIGHT: Pointer, BIAS: Pointer, DOCUMENTS: Pointer, D_Y: Pointer, D_X: Pointer, PARTIAL: Pointer,
    x_batch: Stride, x_channel: Stride, x_token: Stride, y_batch: Stride, y_channel: Stride, y_token: Stride,
    d_batch: Stride, d_channel: Stride, d_token: Stride, length: Count, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
    HAS_SILU: tl.constexpr, DILATION: tl.constexpr, PRECISE: tl.constexpr, SPAN: tl.constexpr, TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """PARTIAL gets a row for each span of tokens: the gradient of each tap, and then the bias's."""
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
        d_filter += (tl.zeros((TOKENS, BLOCK), tl.float32),)
    for done in range(0, bound(count), TOKENS):
        token = (start + done + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
        neighbours = _neighbours(X, x_token, token, is_channel, length, TAPS - 1, TAPS - 1, DILATION)
        d_results = _neighbours(D_Y, y_token, token, is_channel, length, 0, TAPS - 1, DILATION)
        d_x = tl.zeros((TOKENS, BLOCK), tl.float32)
        for step in tl.static_range(TAPS):
            reader, d_sum = token + step * DILATION, d_results[step]
            seen = _seen(neighbours, DOCUMENTS, reader, length, step, TAPS, DILATION)
            if HAS_SILU:
                total = _convolved(seen, taps, bias, TAPS)
                value, derivative = sigmoid(total, PRECISE)
                d_sum *= value + total * derivative
            if step == 0 and PARTIAL is not None:
                d_filter = _accumulate_filter_gradient(d_filter, d_sum, seen, TAPS)
            if DOCUMENTS is not None:
                d_sum = tl.where(_reaches(DOCUMENTS, reader, length, step * DILATION), d_sum, 0.0)
            d_x += taps[TAPS - 1 - step] * d_sum
        store(D_X + token * d_token, d_x, (token < length) & is_channel)
    if PARTIAL is not None:
        PARTIAL += tl.program_id(0).to(tl.int64) * ((TAPS + 1) * CHANNELS) + channel
        for row in tl.static_range(TAPS + 1):
            tl.store(PARTIAL + row * CHANNELS, tl.sum(d_filter[row], 0, keep_dims=True), is_channel)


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
    (batch, channels, length), (span, tokens, block, warps) = x.shape, _tiling(x)
    pointers = (x, *[None if given is None else given.contiguous() for given in inputs[1:]], *strided, *rest)
    strides = tuple(y.stride(dim) * (y.shape[dim] > 1) for y in (x, *strided) for dim in range(3))
    constants = (channels, weight.shape[1], *variant, x.dtype == torch.float32, span, tokens, block)
    kernel((batch * ceil_div(length, span), ceil_div(channels, block)), pointers, strides, (length,), constants, warps)


def _tiling(x: Tensor) -> ConvTiling:
    """A thread gets only four values, since backward holds about twenty tiles in registers."""
    return ConvTiling(64, 8, 64, 4) if has_channels_last(x) else ConvTiling(1024, 128, 4, 4)


def forward(variant: ConvVariant, inputs: Inputs[Tensor]) -> Tensor:
    """The result is laid out as `x` is."""
    y = _empty_like(inputs.x)
    _launch(conv_forward, variant, inputs, (y,))
    return y


def backward(
    variant: ConvVariant, inputs: Inputs[Tensor], d_y: Tensor, trains_filter: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    x, weight, bias, _ = inputs
    (batch, channels, length), taps, d_x, partial = x.shape, weight.shape[1], _empty_like(x), None
    if trains_filter:
        partial = x.new_empty(batch * ceil_div(length, _tiling(x).span), (taps + 1) * channels, dtype=torch.float32)
    _launch(conv_backward, variant, inputs, (d_y, d_x), partial)
    if (total := add_up(partial, torch.float32)) is None:
        return d_x, None, None
    total = total.view(taps + 1, channels)
    return d_x, total[:taps].t().to(weight.dtype).contiguous(), None if bias is None else total[taps].to(bias.dtype)
