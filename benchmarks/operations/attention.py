"""Attention over documents and windows, or with a bias. Eager is what transformers runs: SDPA, or plain code."""

import functools
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from benchmarks.harness import device
from benchmarks.operations.case import Case, Providers, random
from benchmarks.operations.timing import bytes_per_ms, gpu_ms
from liger_autopatch.batch.layout import Band, Documents, KeyRanges
from liger_autopatch.ops.attention import flash, operation


def causal_ranges(batch: int, length: int, median: int, window: int) -> KeyRanges:
    """Documents have log-normal lengths. With a `median` of 0 each row is one, and a `window` of 0 is none."""
    token = torch.arange(batch * length)
    is_start = token % length == 0
    if median:
        lengths = (0.8 * torch.randn(len(token), generator=torch.Generator().manual_seed(0))).exp() * median
        is_start |= torch.isin(token, lengths.ceil().long().cumsum(0))
    starts = F.pad(token[is_start], (0, 1), value=len(token))
    first = (token * is_start).cummax(0).values.maximum(token - (window or length) + 1)
    first, end = ((x % length).view(batch, length).to(device.name(), torch.int32) for x in (first, token))
    documents = Documents(starts.to(first), int(starts.diff().max()))
    return KeyRanges(first, end + 1, length, Band(documents, window - 1 if window else None, 0))


def masked(mask: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if sinks is None:
        return F.scaled_dot_product_attention(q, k, v, mask)
    scores = q @ k.mT * q.shape[3] ** -0.5 + mask
    scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


class Flash(torch.autograd.Function):
    """torch's variable-length flash kernel, with sinks applied to its result."""

    @staticmethod
    def forward(ctx: Any, band: Band, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        ctx.call = q.shape[3] ** -0.5, band
        out, lse = flash.forward(*ctx.call, q, k, v, sinks)
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks = ctx.saved_tensors
        found = flash.backward(*ctx.call, q, k, v, out, lse, grad, sinks is not None)
        return None, *found[:3], operation.gradient_of_sinks(sinks, lse, found.delta)


@functools.cache
def operations_per_ms() -> float:
    side = 8192 if device.on_gpu() else 16
    x = random(side, side, trained=False)
    return 2 * side**3 / gpu_ms(lambda: x @ x)


def floor_of(ranges: KeyRanges, q: Tensor, k: Tensor) -> tuple[float, float]:
    """Two matmuls forward and four backward over the pairs that are seen, or the bytes if they take longer."""
    product_ms = 2 * int((ranges.end - ranges.first).sum()) * q.shape[1] * q.shape[3] / operations_per_ms()
    forward_ms = max(2 * product_ms, 2 * (q.nbytes + k.nbytes) / bytes_per_ms())
    return forward_ms, 2 * forward_ms


def attention(
    batch: int, length: int, heads: int, key_heads: int, size: int, median: int, window: int, has_sinks: int
) -> Case:
    q, k, v = (random(batch, length, count, size).detach().transpose(1, 2) for count in (heads, key_heads, key_heads))
    inputs = tuple(x.requires_grad_() for x in (q, k, v, *[random(heads)] * has_sinks))
    ranges = causal_ranges(batch, length, median, window)

    def sees(row: Tensor, head: object, query: Tensor, key: Tensor) -> Tensor:
        return (key >= ranges.first[row, query]) & (key <= query)

    @functools.cache
    def dense_mask() -> Tensor:
        key = torch.arange(length, device=q.device)
        mask = ((key >= ranges.first[..., None]) & (key < ranges.end[..., None]))[:, None]
        return torch.where(mask, q.new_zeros(()), torch.finfo(q.dtype).min) if has_sinks else mask

    @functools.cache
    def compiled_flex() -> Any:
        blocks = flex.create_block_mask(sees, batch, None, length, length, q.device)
        compiled = torch.compile(flex.flex_attention, dynamic=False)
        return functools.partial(compiled, block_mask=blocks, enable_gqa=True, return_lse=True)

    def eager(q: Tensor, k: Tensor, v: Tensor, *sinks: Tensor) -> Tensor:
        if median or window or sinks:
            return masked(dense_mask(), q, k, v, *sinks).transpose(1, 2).contiguous()
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).contiguous()

    def with_flex(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # older releases lack the successor of return_lse
            out, lse = compiled_flex()(q, k, v)
        if sinks is not None:
            out = out * (lse - sinks[:, None]).sigmoid().to(out.dtype)[..., None]
        return out.transpose(1, 2).contiguous()

    providers: Providers = {
        "eager": eager,
        "ours": lambda q, k, v, sinks=None: operation.run(operation.Options(size**-0.5), q, k, v, ranges, sinks),
    }
    gpu_providers: Providers = {
        "flash": lambda q, k, v, sinks=None: Flash.apply(ranges.band, q, k, v, sinks),
        "flex": with_flex,
    }
    return Case(inputs, providers, functools.partial(floor_of, ranges, q, k), gpu_providers)


def with_bias(batch: int, length: int, heads: int, size: int, median: int, is_learned: int) -> Case:
    """T5's encoder on right-padded rows, or a decoder with ALiBi. Eager gives SDPA the bias and the mask as one."""
    q, k, v = (random(batch, length, heads, size).detach().transpose(1, 2).requires_grad_() for _ in range(3))
    key, lengths = torch.arange(length, device=q.device), torch.full((batch, 1), length)
    if median:
        noise = torch.randn(batch, 1, generator=torch.Generator().manual_seed(0))
        lengths = ((0.8 * noise).exp() * median).clamp(1, length).long()
    end = lengths.to(q.device).expand(batch, length) if is_learned else (key + 1).expand(batch, length)
    ranges, mask = KeyRanges(torch.zeros_like(end), end, length), (key < end[..., None])[:, None]
    slopes = 2 ** (-8 * torch.arange(1, heads + 1, device=q.device) / heads)
    alibi = (slopes.view(1, -1, 1, 1) * (key - length + 1)).to(q.dtype)

    def eager(q: Tensor, k: Tensor, v: Tensor, bias: Tensor = alibi) -> Tensor:
        both = torch.where(mask, bias, torch.finfo(q.dtype).min)
        return F.scaled_dot_product_attention(q, k, v, both).transpose(1, 2).contiguous()

    def ours(q: Tensor, k: Tensor, v: Tensor, bias: Tensor = alibi) -> Tensor:
        return operation.run(operation.Options(size**-0.5), q, k, v, ranges, None, bias)

    inputs = (q, k, v, *[random(1, heads, length, length)] * is_learned)
    return Case(inputs, {"eager": eager, "ours": ours}, functools.partial(floor_of, ranges, q, k))
