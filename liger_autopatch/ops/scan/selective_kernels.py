"""The kernels of Mamba-1's scan. Its decay differs for each channel and state value, so it cannot be a matmul.

A program carries some channels along a row, in tiles of (tokens, channels, state). Backward scans the decayed state
before each token's own write, because subtracting that write afterwards would cancel when the decay is strong.
Sequences are (batch, length, channels) or (batch, length, state), with any strides.
"""

from __future__ import annotations

from typing import Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core.arithmetic import IN_INTERPRETER, bound, exp, load, store
from liger_autopatch.core.autograd.records import Gradient, T
from liger_autopatch.core.runtime import (
    Count,
    Kernel,
    Pointer,
    Stride,
    Tile,
    Unsupported,
    ceil_div,
    jit,
    power_of_two,
    tl,
)

LARGEST_STATE = 256
TOKENS = 16
_TILE = 2048  # Backward holds about eight tiles of this many values in the registers of four warps.


class Inputs(NamedTuple, Generic[T]):
    x: T  # (batch, length, channels)
    dt: T
    a: T  # (channels, state size)
    b: T  # (batch, length, state size)
    c: T
    initial: T | None  # (batch, channels, state size)
    documents: T | None  # (batch, length)


@jit
def _combine(decay: Tile, total: Tile, next_decay: Tile, next_total: Tile) -> Tile:
    return decay * next_decay, total * next_decay + next_total


@jit
def _scan(decay: Tile, added: Tile, carry: Tile, IS_REVERSED: tl.constexpr) -> Tile:
    """`h = decay * h + added` along the tokens, from `carry`."""
    if IN_INTERPRETER:  # The interpreter's own scan calls Python for every value.
        token, found = tl.arange(0, decay.shape[0])[:, None, None], tl.zeros(decay.shape, tl.float32)
        for step in tl.static_range(decay.shape[0]):
            is_now = token == (decay.shape[0] - 1 - step if IS_REVERSED else step)
            carry = tl.sum(tl.where(is_now, decay * carry + added, 0.0), 0, keep_dims=True)
            found = tl.where(is_now, carry, found)
    else:
        left, total = tl.associative_scan((decay, added), 0, _combine, reverse=IS_REVERSED)
        found = left * carry + total
    return found


@jit
def _at(tile: Tile, TOKEN: tl.constexpr) -> Tile:
    return tl.sum(tl.where(tl.arange(0, tile.shape[0])[:, None, None] == TOKEN, tile, 0.0), 0, keep_dims=True)


@jit
def _decays(
    DT: Pointer, DOCUMENTS: Pointer, a: Tile, dt_token: Tile, token: Tile, is_channel: Tile, length: Tile,
    PRECISE: tl.constexpr,
) -> Tile:  # fmt: skip
    """The tokens' steps and decays. After the row's end nothing decays, and nothing is written."""
    dt = load(DT + token * dt_token, (token < length) & is_channel)
    decay = exp(dt * a, PRECISE)
    if DOCUMENTS is not None:
        has_previous = (token > 0) & (token < length)
        is_start = tl.load(DOCUMENTS + token, has_previous, 0) != tl.load(DOCUMENTS + token - 1, has_previous, 0)
        decay = tl.where(is_start, 0.0, decay)
    return dt, decay


@jit
def _received(
    X: Pointer, DT: Pointer, B: Pointer, decay: Tile, state: Tile, x_token: Tile, dt_token: Tile, b_token: Tile,
    token: Tile, is_channel: Tile, is_value: Tile, length: Tile,
) -> Tile:  # fmt: skip
    """The decayed state that each token receives. `state` is the state after the previous tile's last token."""
    before, is_inside = token - 1, (token % decay.shape[0] > 0) & (token <= length)
    step = load(X + before * x_token, is_inside & is_channel) * load(DT + before * dt_token, is_inside & is_channel)
    return _scan(decay, decay * step * load(B + before * b_token, is_inside & is_value), state, False)


@Kernel
def selective_forward(
    X: Pointer, DT: Pointer, A: Pointer, B: Pointer, C: Pointer, DOCUMENTS: Pointer, INITIAL: Pointer, Y: Pointer,
    FINAL: Pointer, STATES: Pointer, x_batch: Stride, x_token: Stride, x_channel: Stride, dt_batch: Stride,
    dt_token: Stride, dt_channel: Stride, b_batch: Stride, b_token: Stride, b_value: Stride, c_batch: Stride,
    c_token: Stride, c_value: Stride, length: Count, CHANNELS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    VALUES: tl.constexpr, TOKENS: tl.constexpr, PRECISE: tl.constexpr,
) -> None:  # fmt: skip
    """When it runs for backward, it stores the state before each tile in STATES, and Y is None."""
    batch, value = tl.program_id(0).to(tl.int64), tl.arange(0, VALUES)[None, None, :]
    channel = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :, None]
    is_channel, is_value, own = channel < CHANNELS, value < SIZE, channel * SIZE + value
    X += batch * x_batch + channel * x_channel
    DT += batch * dt_batch + channel * dt_channel
    B += batch * b_batch + value.to(tl.int64) * b_value
    C += batch * c_batch + value.to(tl.int64) * c_value
    if DOCUMENTS is not None:
        DOCUMENTS += batch * length
    a, state = load(A + own, is_channel & is_value), tl.zeros((1, BLOCK, VALUES), tl.float32)
    tiles = tl.cdiv(length, TOKENS)
    if INITIAL is not None:
        state = load(INITIAL + batch * (CHANNELS * SIZE) + own, is_channel & is_value)
    for tile in range(0, bound(tiles)):
        token = (tile * TOKENS + tl.arange(0, TOKENS)[:, None, None]).to(tl.int64)
        is_real = token < length
        if STATES is not None:
            store(STATES + (batch * tiles + tile) * (CHANNELS * SIZE) + own, state, is_channel & is_value)
        dt, decay = _decays(DT, DOCUMENTS, a, dt_token, token, is_channel, length, PRECISE)
        written = dt * load(X + token * x_token, is_real & is_channel) * load(B + token * b_token, is_real & is_value)
        states = _scan(decay, written, state, False)
        if Y is not None:
            y = tl.sum(states * load(C + token * c_token, is_real & is_value), 2, keep_dims=True)
            store(Y + (batch * length + token) * CHANNELS + channel, y, is_real & is_channel)
        state = _at(states, TOKENS - 1)
    if FINAL is not None:
        store(FINAL + batch * (CHANNELS * SIZE) + own, state, is_channel & is_value)


@Kernel
def selective_backward(
    X: Pointer, DT: Pointer, A: Pointer, B: Pointer, C: Pointer, DOCUMENTS: Pointer, STATES: Pointer, D_Y: Pointer,
    D_FINAL: Pointer, D_X: Pointer, D_DT: Pointer, D_A: Pointer, D_BC: Pointer, D_INITIAL: Pointer, x_batch: Stride,
    x_token: Stride, x_channel: Stride, dt_batch: Stride, dt_token: Stride, dt_channel: Stride, b_batch: Stride,
    b_token: Stride, b_value: Stride, c_batch: Stride, c_token: Stride, c_value: Stride, length: Count,
    CHANNELS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, VALUES: tl.constexpr, TOKENS: tl.constexpr,
    PRECISE: tl.constexpr,
) -> None:  # fmt: skip
    """D_A gets a partial sum for each row. D_BC, (batch, programs, length, 2, state), gets one for each program."""
    batch, value = tl.program_id(0).to(tl.int64), tl.arange(0, VALUES)[None, None, :]
    channel = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :, None]
    is_channel, is_value, own = channel < CHANNELS, value < SIZE, channel * SIZE + value
    X += batch * x_batch + channel * x_channel
    DT += batch * dt_batch + channel * dt_channel
    B += batch * b_batch + value.to(tl.int64) * b_value
    C += batch * c_batch + value.to(tl.int64) * c_value
    D_BC += (batch * tl.num_programs(1) + tl.program_id(1)) * length * (2 * SIZE) + value
    if DOCUMENTS is not None:
        DOCUMENTS += batch * length
    a, tiles = load(A + own, is_channel & is_value), tl.cdiv(length, TOKENS)
    d_a, d_state = tl.zeros((1, BLOCK, VALUES), tl.float32), tl.zeros((1, BLOCK, VALUES), tl.float32)
    if D_FINAL is not None:
        d_state = load(D_FINAL + batch * (CHANNELS * SIZE) + own, is_channel & is_value)
    for done in range(0, bound(tiles)):
        tile = tiles - 1 - done
        token = (tile * TOKENS + tl.arange(0, TOKENS)[:, None, None]).to(tl.int64)
        is_real, at = token < length, (batch * length + token) * CHANNELS + channel
        state = load(STATES + (batch * tiles + tile) * (CHANNELS * SIZE) + own, is_channel & is_value)
        dt, decay = _decays(DT, DOCUMENTS, a, dt_token, token, is_channel, length, PRECISE)
        received = _received(X, DT, B, decay, state, x_token, dt_token, b_token, token, is_channel, is_value, length)
        x, b = load(X + token * x_token, is_real & is_channel), load(B + token * b_token, is_real & is_value)
        d_y, c = load(D_Y + at, is_real & is_channel), load(C + token * c_token, is_real & is_value)
        next_decay = _decays(DT, DOCUMENTS, a, dt_token, token + 1, is_channel, length, PRECISE)[1]
        d_states = _scan(next_decay, d_y * c, d_state, True)
        d_state, d_exponent, d_step = _at(d_states, 0), d_states * received, tl.sum(d_states * b, 2, keep_dims=True)
        d_a += tl.sum(d_exponent * dt, 0, keep_dims=True)
        store(D_X + at, d_step * dt, is_real & is_channel)
        store(D_DT + at, d_step * x + tl.sum(d_exponent * a, 2, keep_dims=True), is_real & is_channel)
        store(D_BC + token * (2 * SIZE), tl.sum(d_states * (dt * x), 1, keep_dims=True), is_real & is_value)
        d_c = tl.sum((received + dt * x * b) * d_y, 1, keep_dims=True)
        store(D_BC + token * (2 * SIZE) + SIZE, d_c, is_real & is_value)
    store(D_A + batch * (CHANNELS * SIZE) + own, d_a, is_channel & is_value)
    if D_INITIAL is not None:
        d_state *= exp(load(DT, is_channel) * a, PRECISE)
        store(D_INITIAL + batch * (CHANNELS * SIZE) + own, d_state, is_channel & is_value)


def require_fit(x: Tensor, a: Tensor) -> None:
    if a.shape[1] > LARGEST_STATE:
        raise Unsupported(f"its state has {a.shape[1]} values a channel, and the kernel takes at most {LARGEST_STATE}")
    if not (x.numel() and a.numel()):
        raise Unsupported("the batch is empty")


class SelectiveLauncher:
    """The launches of one call."""

    def __init__(self, inputs: Inputs[Tensor]) -> None:
        x, dt, a, b, c, self.initial, documents = inputs
        self.x, self.dt, self.size = x, dt, a.shape[1]
        self.batch, self.length, self.channels = x.shape
        values = power_of_two(self.size)
        block = max(min(_TILE // TOKENS // values, power_of_two(self.channels)), 1)
        self.given = (x, dt, a.contiguous(), b, c, None if documents is None else documents.contiguous())
        self.grid = (self.batch, ceil_div(self.channels, block))
        self.strides = (*x.stride(), *dt.stride(), *b.stride(), *c.stride())
        self.constants = (self.channels, self.size, block, values, TOKENS, x.dtype == torch.float32)

    def _empty_fp32(self, *shape: int) -> Tensor:
        return self.x.new_empty((self.batch, *shape), dtype=torch.float32)

    def _launch(self, kernel: Kernel, *pointers: Tensor | None) -> None:
        pointers = tuple(None if x is None else x.contiguous() for x in pointers)
        kernel(self.grid, (*self.given, *pointers), self.strides, (self.length,), self.constants, 4)

    def forward(self, with_final: bool) -> tuple[Tensor, Tensor | None]:
        y, final = self.x.new_empty(self.x.shape), self._empty_fp32(self.channels, self.size) if with_final else None
        self._launch(selective_forward, self.initial, y, final, None)
        return y, final

    def backward(self, d_y: Tensor, d_final: Tensor | None) -> Inputs[Gradient]:
        states = self._empty_fp32(ceil_div(self.length, TOKENS), self.channels, self.size)
        self._launch(selective_forward, self.initial, None, None, states)
        d_x, d_dt = self.x.new_empty(self.x.shape), self.dt.new_empty(self.x.shape)
        d_a = self._empty_fp32(self.channels, self.size)
        d_bc = self._empty_fp32(self.grid[1], self.length, 2, self.size)
        d_initial = None if self.initial is None else self.initial.new_empty(self.initial.shape)
        self._launch(selective_backward, states, d_y, d_final, d_x, d_dt, d_a, d_bc, d_initial)
        d_b, d_c = d_bc.sum(1).unbind(2)
        return Inputs(d_x, d_dt, d_a.sum(0), d_b, d_c, d_initial, None)
