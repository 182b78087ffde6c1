"""Attention in which each query sees one range of keys: `out = dropout(softmax(cap(scale * q @ k.T) + bias)) @ v`.

`q` is (batch, heads, queries, size). `k` and `v` are (batch, key heads, keys, size), and a key head serves consecutive
query heads. The values' size may differ. `out` is contiguous, (batch, queries, heads, value size). `sinks` holds one
more score for each head, which takes its share of the softmax and has no value. `bias` broadcasts to (batch,
heads, queries, keys). On a flat row it is (1, heads, length, length), and is read at the tokens' columns in the batch.

Saves what SDPA saves: the inputs, the output and each query's logsumexp. Backward recomputes the weights.
Our kernel and torch's flash kernel save the same tensors, so each pass can choose between them independently.

With shared prefixes, each pass first gathers the keys and values into the slots that the ranges count.
"""

from __future__ import annotations

from typing import Generic

import numpy as np
import torch
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.batch.layout import FlatRows, KeyCopies, KeyRanges
from liger_autopatch.core.autograd.adapter import Operation
from liger_autopatch.core.autograd.records import Gradient, Need, T
from liger_autopatch.core.runtime import Declined, KernelError, Unsupported, cast, matmul_dtype, require_launchable
from liger_autopatch.core.validation import samples
from liger_autopatch.core.validation.samples import Sampler
from liger_autopatch.ops.common.dropout import draw_seed, generator_of, seeds
from . import flash, launchers
from .key_copies import gathered, summed
from .launchers import EmptyRows, Options, Setup

_LOW_BITS = 2**32 - 1


class Spec(NamedTuple):
    options: Options
    ranges: KeyRanges
    setup: Setup


class Inputs(NamedTuple, Generic[T]):
    q: T
    k: T
    v: T
    sinks: T | None = None  # (heads,)
    seed: T | None = None  # two integers that decide dropout
    bias: T | None = None


class Saved(NamedTuple):
    inputs: Inputs[Tensor]
    out: Tensor
    lse: Tensor  # (heads, batch, queries), sinks included


def _scrambled(x: Tensor) -> Tensor:
    x = x & _LOW_BITS
    x = (x ^ (x >> 16)) * 0x85EBCA6B & _LOW_BITS
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & _LOW_BITS
    return x ^ (x >> 16)


def kept(seed: Tensor, shape: torch.Size, rate: float) -> Tensor:
    """The kernels' dropout mask, computed in PyTorch, for weights of shape (batch, heads, queries, keys)."""
    batch, heads, queries, keys = shape
    batch_head, query, key = (torch.arange(count, device=seed.device) for count in (batch * heads, queries, keys))
    of_query = _scrambled(_scrambled(seed[0] + batch_head).view(batch, heads, 1, 1) + query[:, None])
    return _scrambled(of_query ^ _scrambled(seed[1] + key)) >> 8 >= launchers.dropout_threshold(rate)


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32)).repeat_interleave(q.shape[1] // x.shape[1], 1)


def bias_for_flat_row(bias: Tensor, rows: FlatRows) -> Tensor:
    """A query's entries are right for the keys of its own row, which are all that it sees."""
    token, origin = torch.arange(rows.origins.shape[1], device=bias.device), rows.origins[0, :, None]
    query, key = (token[:, None] - origin).clamp(0, bias.shape[2] - 1), (token - origin).clamp(0, bias.shape[3] - 1)
    return bias[:, :, query, key]


def weights(
    options: Options, q: Tensor, k: Tensor, ranges: KeyRanges, sinks: Tensor | None = None, seed: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The attention weights after dropout: (batch, heads, queries, keys), in at least fp32."""
    k = _for_each_head(k, q)
    scores = q.to(k.dtype) @ k.mT * options.scale
    if options.softcap is not None:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    if bias is not None:
        scores = scores + (bias_for_flat_row(bias, ranges.rows) if ranges.rows else bias).to(scores.dtype)
    key = torch.arange(ranges.keys, device=q.device)
    first, end = ranges.first[:, None, :, None], ranges.end[:, None, :, None]
    is_empty, masked = first >= end, scores.masked_fill((key < first) | (key >= end), -torch.inf)
    scores = torch.where(is_empty, scores if options.empty_rows is EmptyRows.ALL else scores - scores.detach(), masked)
    if sinks is None:
        shares = scores.softmax(-1)
    else:
        column = sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)
        shares = torch.cat([scores, column], -1).softmax(-1)[..., :-1]
    if sinks is not None or options.empty_rows is EmptyRows.ZERO:
        shares = shares.masked_fill(is_empty, 0)
    if options.dropout:
        is_kept = kept(draw_seed(q.device) if seed is None else seed, shares.shape, options.dropout)
        shares = shares * is_kept * launchers.kept_scale(options.dropout)
    return shares


def reference(
    options: Options, q: Tensor, k: Tensor, v: Tensor, ranges: KeyRanges, sinks: Tensor | None = None,
    bias: Tensor | None = None, seed: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Materializes the weights, so its memory grows with queries times keys."""
    k, v, ranges = gathered(k, ranges.copies), gathered(v, ranges.copies), ranges.of_slots
    out = weights(options, q, k, ranges, sinks, seed, bias) @ _for_each_head(v, q)
    return out.to(v.dtype).transpose(1, 2).contiguous()


def forward(spec: Spec, inputs: Inputs[Tensor], needs: Inputs[Need]) -> tuple[Tensor, Saved]:
    (options, ranges, setup), (q, k, v, sinks, seed, bias) = spec, inputs
    if ranges.band is not None and bias is None and flash.serves(options, q, v):
        out, lse = flash.forward(options.scale, ranges.band, q, k, v, sinks)
    else:
        k, v = gathered(k, ranges.copies), gathered(v, ranges.copies)
        out, lse = launchers.forward(setup, ranges.of_slots, q, k, v, sinks, seed, bias)
    return out, Saved(inputs, out, lse)


def gradient_of_sinks(sinks: Tensor | None, lse: Tensor, delta: Tensor | None) -> Gradient:
    """A sink has the gradient of a score whose value vector is zero."""
    if sinks is None or delta is None:
        return None
    return -((sinks[:, None, None] - lse).exp_() * delta[..., : lse.shape[2]]).sum((1, 2))


def backward(spec: Spec, saved: Saved, grad: Tensor, needs: Inputs[Need]) -> Inputs[Gradient]:
    (options, ranges, setup), ((q, k, v, sinks, seed, bias), out, lse) = spec, saved
    ranges = ranges if ranges.remake is None else ranges.remake()
    if ranges.band is not None and bias is None and flash.serves(options, q, v):
        found = flash.backward(options.scale, ranges.band, q, k, v, out, lse, grad, bool(needs.sinks))
    else:
        k, v = gathered(k, ranges.copies), gathered(v, ranges.copies)
        wanted = bool(needs.k or needs.v), bias, bool(needs.bias)
        found = launchers.backward(setup, ranges.of_slots, q, k, v, seed, out, lse, grad, *wanted)
        if ranges.copies is not None:
            found = found._replace(k=summed(found.k, ranges.copies), v=summed(found.v, ranges.copies))
    grad_sinks = gradient_of_sinks(sinks if needs.sinks else None, lse, found.delta)
    grad_q, grad_k, grad_v = found.q if needs.q else None, found.k if needs.k else None, found.v if needs.v else None
    return Inputs(grad_q, grad_k, grad_v, grad_sinks, None, found.bias)


def _reference(spec: Spec, inputs: Inputs[Tensor]) -> Tensor:
    return reference(spec.options, inputs.q, inputs.k, inputs.v, spec.ranges, inputs.sinks, inputs.bias, inputs.seed)


class _SampleSpec(NamedTuple):
    options: Options
    has_copies: bool
    has_rows: bool


def _describe(spec: Spec, inputs: Inputs[Tensor]) -> tuple[_SampleSpec, Inputs] | None:
    (options, ranges, _), (q, k, v, sinks, seed, bias) = spec, inputs
    if ranges.band is not None and bias is None and flash.serves(options, q, v):
        return None
    options = options._replace(
        scale=q.shape[3] ** -0.5, softcap=options.softcap and 4.0, dropout=0.25 if options.dropout else 0.0
    )
    sample = _SampleSpec(options, ranges.copies is not None, bias is not None and ranges.rows is not None)
    batch = 0, 1 if sample.has_copies else 2
    queries, *others = (samples.blank_for(x, (batch, (2, samples.LENGTH))) for x in (q, k, v))
    # With one key, the gradients of queries and keys would be nothing but rounding errors.
    keys, values = (x._replace(shape=(*x.shape[:2], samples.LENGTH, x.shape[3])) for x in others)
    added = samples.like(bias, (batch, (2, samples.LENGTH), (3, samples.LENGTH)))
    # A bias's strides select no variant, and their alignment changes with every length.
    added = added and added._replace(arrangement=samples.Arrangement((), added.arrangement.is_aligned))
    return sample, Inputs(queries, keys, values, samples.like(sinks), samples.like(seed, (), 0, 2**31), added)


def _complete(sample: _SampleSpec, inputs: Inputs[Tensor]) -> tuple[Spec, Inputs[Tensor]]:
    """The mask is causal. The second row starts with padding, and each row ends with a second document."""
    (options, has_copies, has_rows), (q, _, v, sinks, _, bias) = sample, inputs
    (batch, _, queries, _), keys = q.shape, v.shape[2]
    end = (torch.arange(queries, device=q.device) + 1 + keys - queries).clamp(min=1).expand(batch, -1)
    first = torch.where(end > 200, 200, 9 * torch.arange(batch, device=q.device)[:, None]).clamp(max=keys)
    setup = launchers.setup(options, q, v, q.dtype, sinks is not None, bias is not None)
    if has_rows:  # The two documents are rows of the batch, and the second had padding on its left.
        rows = FlatRows(torch.where(end > 200, 170, 0).int(), torch.where(end > 200, keys, 200).int())
        return Spec(options, KeyRanges(first, end, keys, rows=rows), setup), inputs
    if has_copies:  # Here the second document continues the first 90 tokens.
        copies = KeyCopies.of(np.r_[:200, :90, 200:keys], keys, q.device)
        return Spec(
            options, KeyRanges(first, torch.where(end > 200, end + 90, end), keys, copies=copies), setup
        ), inputs
    return Spec(options, KeyRanges(first, end, keys), setup), inputs


_operation = Operation("Attention", forward, backward, _reference, sampler=Sampler(_describe, _complete))


def _require_fit(q: Tensor, k: Tensor, v: Tensor, ranges: KeyRanges, sinks: Tensor | None) -> None:
    if ranges.first.device != q.device:
        raise Unsupported(f"the mask is on {ranges.first.device} and the queries are on {q.device}")
    if q.ndim == v.ndim == 4:
        (batch, heads, queries, size), (value_batch, key_heads, keys, _) = q.shape, v.shape
        if (
            k.shape == (batch, key_heads, keys, size)
            and (value_batch, keys) == (batch, ranges.keys)
            and ranges.first.shape == (batch, queries)
            and 0 < key_heads <= heads
            and heads % key_heads == 0
            and (sinks is None or sinks.shape == (heads,))
        ):
            return
    shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v, sinks) if x is not None)
    mask_shape = (*ranges.first.shape, ranges.keys)
    raise Unsupported(f"attention's inputs {shapes} do not fit each other or a mask {mask_shape}")


def _require_bias_fits(bias: Tensor, q: Tensor, ranges: KeyRanges, options: Options) -> None:
    whole = (*q.shape[:2], *bias.shape[2:]) if ranges.rows else (*q.shape[:3], ranges.keys)
    is_square = not ranges.rows or bias.shape[2:3] == bias.shape[3:]
    if (
        bias.ndim != 4
        or not is_square
        or any(size not in (1, full) for size, full in zip(bias.shape, whole, strict=True))
    ):
        raise Unsupported(f"a bias of shape {tuple(bias.shape)} does not fit scores of shape {whole}")
    if ranges.copies is not None or (bias.requires_grad and options.empty_rows is not EmptyRows.ZERO):
        raise Declined("it adds a bias, and some query sees no key or a shared prefix")
    if bias.shape[1] * whole[2] * whole[3] >= launchers.LARGEST_BIAS:
        raise Declined("one row's bias has more than 2**31 values")


def _run_with_dropout(spec: Spec, inputs: Inputs[Tensor]) -> Tensor:
    """A call that fails gives its seed back, since a checkpoint's recomputation goes straight to stock's dropout."""
    generator, count = generator_of(inputs.q), seeds.count
    state = None if inputs.q.is_cuda and torch.cuda.is_current_stream_capturing() else generator.get_state()
    try:
        return _operation(spec, inputs._replace(seed=draw_seed(inputs.q.device)))
    except (Unsupported, KernelError):
        if state is not None:
            generator.set_state(state)
            seeds.count = count
        raise


def run(
    options: Options, q: Tensor, k: Tensor, v: Tensor, ranges: KeyRanges, sinks: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Follows autocast as SDPA does, and never waits for the GPU. Raises `Unsupported` before it has any effect."""
    require_launchable(q, k, v, sinks, bias)
    _require_fit(q, k, v, ranges, sinks)
    if bias is not None:
        _require_bias_fits(bias, q, ranges, options)
    dtype = matmul_dtype(q)
    if not q.dtype == k.dtype == v.dtype and not dtype == matmul_dtype(k) == matmul_dtype(v):
        raise Unsupported(f"queries, keys and values are {q.dtype}, {k.dtype} and {v.dtype}")
    spec = Spec(options, ranges, launchers.setup(options, q, v, dtype, sinks is not None, bias is not None))
    inputs = Inputs(cast(q, dtype), cast(k, dtype), cast(v, dtype), sinks, None, bias)
    return _run_with_dropout(spec, inputs) if options.dropout else _operation(spec, inputs)
