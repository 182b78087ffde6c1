"""The short depthwise causal convolution. Tensors are (batch, channels, length), with any strides.

Triton compiles a stride of 1 in, and lays its threads along that dimension, so one kernel serves both layouts.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .arithmetic import load, sigmoid, store
from .partial_sums import add_up
from .runtime import Count, Kernel, Pointer, Stride, Tile, Unsupported, ceil_div, jit, tl

MOST_TAPS = 8
_WARPS = 8


class ConvVariant(NamedTuple):
    has_silu: bool
    dilation: int = 1


@jit
def _locate(length: Tile, TOKENS: tl.constexpr, BLOCK: tl.constexpr) -> Tile:
    tiles = tl.cdiv(length, TOKENS)
    token = tl.program_id(0) % tiles * TOKENS + tl.arange(0, TOKENS)[:, None]
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    return (tl.program_id(0) // tiles).to(tl.int64), token.to(tl.int64), channel.to(tl.int64)


@jit
def _reaches(DOCUMENTS: Pointer, token: Tile, length: Tile, DISTANCE: tl.constexpr) -> Tile:
    """Whether the token this far back exists, with no document's start after it."""
    reaches = (token >= DISTANCE) & (token < length)
    if DOCUMENTS is not None:
        own = tl.load(DOCUMENTS + token, reaches, 0)
        for back in tl.static_range(1, DISTANCE + 1):
            reaches &= tl.load(DOCUMENTS + token - back, reaches, 0) == own
    return reaches


@jit
def _earlier(
    X: Pointer, DOCUMENTS: Pointer, x_token: Tile, token: Tile, is_channel: Tile, length: Tile, AHEAD: tl.constexpr,
    DISTANCE: tl.constexpr,
) -> Tile:  # fmt: skip
    """What the token AHEAD sees this far back. The load depends on their difference alone, so equal ones are merged."""
    source = token + (AHEAD - DISTANCE)
    x = load(X + source * x_token, (source >= 0) & (source < length) & is_channel)
    if DOCUMENTS is not None:
        x = tl.where(_reaches(DOCUMENTS, token + AHEAD, length, DISTANCE), x, 0.0)
    return x


@jit
def _convolved(
    X: Pointer, WEIGHT: Pointer, BIAS: Pointer, DOCUMENTS: Pointer, x_token: Tile, token: Tile, channel: Tile,
    length: Tile, AHEAD: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr,
) -> Tile:  # fmt: skip
    is_channel = channel < CHANNELS
    total = tl.zeros((token.shape[0], channel.shape[1]), tl.float32)
    if BIAS is not None:
        total += load(BIAS + channel, is_channel)
    for tap in tl.static_range(TAPS):
        x = _earlier(X, DOCUMENTS, x_token, token, is_channel, length, AHEAD, (TAPS - 1 - tap) * DILATION)
        total += load(WEIGHT + channel * TAPS + tap, is_channel) * x
    return total


@Kernel
def conv_forward(
    X: Pointer, WEIGHT: Pointer, BIAS: Pointer, DOCUMENTS: Pointer, Y: Pointer, x_batch: Stride, x_channel: Stride,
    x_token: Stride, y_batch: Stride, y_channel: Stride, y_token: Stride, length: Count, CHANNELS: tl.constexpr,
    TAPS: tl.constexpr, HAS_SILU: tl.constexpr, DILATION: tl.constexpr, PRECISE: tl.constexpr, TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    batch, token, channel = _locate(length, TOKENS, BLOCK)
    X += batch * x_batch + channel * x_channel
    if DOCUMENTS is not None:
        DOCUMENTS += batch * length
    y = _convolved(X, WEIGHT, BIAS, DOCUMENTS, x_token, token, channel, length, 0, CHANNELS, TAPS, DILATION)
    if HAS_SILU:
        y *= sigmoid(y, PRECISE)[0]
    store(Y + batch * y_batch + channel * y_channel + token * y_token, y, (token < length) & (channel < CHANNELS))


@Kernel
def conv_backward(
    X: Pointer, WEIGHT: Pointer, BIAS: Pointer, DOCUMENTS: Pointer, D_Y: Pointer, D_X: Pointer, PARTIAL: Pointer,
    x_batch: Stride, x_channel: Stride, x_token: Stride, y_batch: Stride, y_channel: Stride, y_token: Stride,
    d_batch: Stride, d_channel: Stride, d_token: Stride, length: Count, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
    HAS_SILU: tl.constexpr, DILATION: tl.constexpr, PRECISE: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """PARTIAL gets a row for each tile of tokens: the gradient of each tap, and then the bias's."""
    batch, token, channel = _locate(length, TOKENS, BLOCK)
    is_channel = channel < CHANNELS
    X += batch * x_batch + channel * x_channel
    D_Y += batch * y_batch + channel * y_channel
    if DOCUMENTS is not None:
        DOCUMENTS += batch * length
    d_x = tl.zeros((TOKENS, BLOCK), tl.float32)
    for step in tl.static_range(TAPS):
        reader = token + step * DILATION
        d_sum = load(D_Y + reader * y_token, (reader < length) & is_channel)
        if HAS_SILU:
            total = _convolved(
                X, WEIGHT, BIAS, DOCUMENTS, x_token, token, channel, length, step * DILATION, CHANNELS, TAPS, DILATION
            )
            value, slope = sigmoid(total, PRECISE)
            d_sum *= value + total * slope
        if step == 0 and PARTIAL is not None:
            own = PARTIAL + tl.program_id(0).to(tl.int64) * ((TAPS + 1) * CHANNELS) + channel
            for tap in tl.static_range(TAPS):
                x = _earlier(X, DOCUMENTS, x_token, token, is_channel, length, 0, (TAPS - 1 - tap) * DILATION)
                tl.store(own + tap * CHANNELS, tl.sum(d_sum * x, 0, keep_dims=True), is_channel)
            tl.store(own + TAPS * CHANNELS, tl.sum(d_sum, 0, keep_dims=True), is_channel)
        if DOCUMENTS is not None:
            d_sum = tl.where(_reaches(DOCUMENTS, reader, length, step * DILATION), d_sum, 0.0)
        d_x += load(WEIGHT + channel * TAPS + (TAPS - 1 - step), is_channel) * d_sum
    store(D_X + batch * d_batch + channel * d_channel + token * d_token, d_x, (token < length) & is_channel)


def require_fit(variant: ConvVariant, x: Tensor, weight: Tensor) -> None:
    if weight.shape[1] > MOST_TAPS or variant.dilation > MOST_TAPS:
        raise Unsupported(f"its filter has over {MOST_TAPS} taps, or they lie further apart than that")
    if not (x.numel() and weight.numel()):
        raise Unsupported("the batch is empty")


def _has_channels_last(x: Tensor) -> bool:
    return x.stride(1) < x.stride(2) or x.shape[2] == 1


def _empty_like(x: Tensor) -> Tensor:
    _, channels, length = x.shape
    return x.new_empty_strided(x.shape, (channels * length, *((1, channels) if _has_channels_last(x) else (length, 1))))


def _launch(
    kernel: Kernel, variant: ConvVariant, inputs: tuple, strided: tuple[Tensor, ...], *rest: Tensor | None
) -> None:
    x, weight = inputs[:2]
    (batch, channels, length), (tokens, block) = x.shape, _tile(x)
    pointers = (x, *[None if given is None else given.contiguous() for given in inputs[1:]], *strided, *rest)
    strides = tuple(y.stride(dim) * (y.shape[dim] > 1) for y in (x, *strided) for dim in range(3))
    constants = (channels, weight.shape[1], *variant, x.dtype == torch.float32, tokens, block)
    kernel(
        (batch * ceil_div(length, tokens), ceil_div(channels, block)), pointers, strides, (length,), constants, _WARPS
    )


def _tile(x: Tensor) -> tuple[int, int]:
    """Tokens and channels. Eight values a thread, since backward holds some ten tiles."""
    return (32, 64) if _has_channels_last(x) else (256, 8)


def forward(variant: ConvVariant, x: Tensor, weight: Tensor, bias: Tensor | None, documents: Tensor | None) -> Tensor:
    """The result is laid out as `x` is."""
    y = _empty_like(x)
    _launch(conv_forward, variant, (x, weight, bias, documents), (y,))
    return y


def backward(
    variant: ConvVariant, x: Tensor, weight: Tensor, bias: Tensor | None, documents: Tensor | None, d_y: Tensor,
    trains_filter: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:  # fmt: skip
    (batch, channels, length), taps, d_x, partial = x.shape, weight.shape[1], _empty_like(x), None
    if trains_filter:
        partial = x.new_empty(batch * ceil_div(length, _tile(x)[0]), (taps + 1) * channels, dtype=torch.float32)
    _launch(conv_backward, variant, (x, weight, bias, documents), (d_y, d_x), partial)
    if (total := add_up(partial, torch.float32)) is None:
        return d_x, None, None
    total = total.view(taps + 1, channels)
    return d_x, total[:taps].t().to(weight.dtype).contiguous(), None if bias is None else total[taps].to(bias.dtype)
