"""One Triton kernel over pairs of rows of logits: a student's, whose softmax is p, and a teacher's, whose softmax is q.

With the mixture `m = exp(u) p + exp(v) q`, it sums over the vocabulary

    p (a log p + b log q + c log m)  +  q (d log p + e log q + f log m)

KL in either direction, cross entropy and the generalised Jensen-Shannon divergence are choices of these eight weights.
A first pass finds both logsumexps and a second the sum. A third writes the student's gradient over its logits. Where
only d and e count, as in forward KL, that gradient is `d (q - p)`, and the second pass writes it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core.arithmetic import exp, load, store
from liger_autopatch.core.autograd.records import T
from liger_autopatch.core.runtime import Count, Kernel, Pointer, Real, Stride, Tile, ceil_div, jit, power_of_two, tl
from . import launchers
from .launchers import Chunk, Head, Logits, Operands
from .softmax_kernel import transformed


class Weights(NamedTuple, Generic[T]):
    """The formula's eight weights, in its order. `stacked` makes them the columns of a matrix."""

    p_log_p: T
    p_log_q: T
    p_log_m: T
    q_log_p: T
    q_log_q: T
    q_log_m: T
    log_share_of_p: T
    log_share_of_q: T

    @property
    def is_forward(self) -> bool:
        others = (self.p_log_p, self.p_log_q, self.p_log_m, self.q_log_m)
        return not any(isinstance(weight, Tensor) or weight for weight in others)


class Divergence(NamedTuple):
    student: Logits  # Both sides come from a head.
    teacher: Logits
    weights: Tensor  # (rows or 1, 8), fp32
    is_mixed: bool  # whether log m has any weight
    length: int  # the number of rows
    is_forward: bool = False  # whether only d and e are nonzero


@jit
def _read(side: Tile, column: Tile, mask: Tile, CAPPED: tl.constexpr, PRECISE: tl.constexpr) -> Tile:
    X, scale, cap = side
    z, slope = transformed(load(X + column, mask), scale, cap, CAPPED, PRECISE)
    return tl.where(mask, z, -float("inf")), slope


@jit
def _grow(state: Tile, z: Tile, PRECISE: tl.constexpr) -> Tile:
    peak, mass = state
    higher = tl.maximum(peak, tl.max(z, axis=1, keep_dims=True))
    return higher, mass * exp(peak - higher, PRECISE) + tl.sum(exp(z - higher, PRECISE), axis=1, keep_dims=True)


@jit
def _times(factor: Tile, x: Tile) -> Tile:
    """A token that is masked by -inf, or a term with no weight, adds nothing."""
    return tl.where(factor == 0, 0.0, factor * x)


@jit
def _terms(z: Tile, y: Tile, sums: Tile, weights: Tile, MIXED: tl.constexpr, PRECISE: tl.constexpr) -> Tile:
    """Each token's term, p, and the sum's derivative by log p, less `a p`, which the softmax's derivative cancels."""
    z_peak, z_log_sum, y_peak, y_log_sum = sums
    a, b, c, d, e, f, u, v = weights
    log_p, log_q = (z - z_peak) - z_log_sum, (y - y_peak) - y_log_sum
    p, q = exp(log_p, PRECISE), exp(log_q, PRECISE)
    under_p, under_q = _times(a, log_p) + _times(b, log_q), _times(d, log_p) + _times(e, log_q)
    slope = d * q
    if MIXED:
        own, other = log_p + u, log_q + v
        higher = tl.maximum(own, other)
        ratio = exp(tl.where(higher == -float("inf"), 0.0, -tl.abs(own - other)), PRECISE)
        log_m = higher + tl.log(1.0 + ratio)
        under_p += _times(c, log_m)
        under_q += _times(f, log_m)
        slope += (c * p + f * q) * tl.where(own >= other, 1.0, ratio) / (1.0 + ratio)
    first = _times(p, under_p)
    return first + _times(q, under_q), p, first + slope


@Kernel
def _divergence(
    X: Pointer, Y: Pointer, WEIGHTS: Pointer, SUMS: Pointer, FACTORS: Pointer, x_stride: Stride, y_stride: Stride,
    weight_stride: Stride, rows: Count, x_scale: Real, x_cap: Real, y_scale: Real, y_cap: Real, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, X_CAPPED: tl.constexpr, Y_CAPPED: tl.constexpr, MIXED: tl.constexpr,
    FORWARD: tl.constexpr,
) -> None:  # fmt: skip
    PRECISE: tl.constexpr = X.dtype.element_ty == tl.float32
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live, lane = row < rows, tl.arange(0, BLOCK)[None, :]
    x, y = (X + row * x_stride, x_scale, x_cap), (Y + row * y_stride, y_scale, y_cap)
    at = WEIGHTS + row * weight_stride
    weights = (
        load(at, live), load(at + 1, live), load(at + 2, live), load(at + 3, live), load(at + 4, live),
        load(at + 5, live), load(at + 6, live), load(at + 7, live),
    )  # fmt: skip
    if FORWARD:  # Constant zeros let the compiler drop the other terms.
        weights = (0.0, 0.0, 0.0, weights[3], weights[4], 0.0, 0.0, 0.0)

    zero = tl.zeros((ROWS, 1), tl.float32)
    of_x = (zero - 3.4028234663852886e38, zero)  # A peak of -inf would make a masked tile NaN.
    of_y = of_x
    for start in range(0, WIDTH, BLOCK):
        mask = live & (start + lane < WIDTH)
        of_x = _grow(of_x, _read(x, start + lane, mask, X_CAPPED, PRECISE)[0], PRECISE)
        of_y = _grow(of_y, _read(y, start + lane, mask, Y_CAPPED, PRECISE)[0], PRECISE)
    sums = (of_x[0], tl.log(of_x[1]), of_y[0], tl.log(of_y[1]))

    total, total_slope = zero, zero
    if FACTORS is not None:
        factor = load(FACTORS + row, live)
        if FORWARD:
            tl.debug_barrier()  # Every logit must be read before any is overwritten.
    for start in range(0, WIDTH, BLOCK):
        mask = live & (start + lane < WIDTH)
        z, z_slope = _read(x, start + lane, mask, X_CAPPED, PRECISE)
        term, p, slope = _terms(z, _read(y, start + lane, mask, Y_CAPPED, PRECISE)[0], sums, weights, MIXED, PRECISE)
        total += tl.sum(term, axis=1, keep_dims=True)
        if not FORWARD:
            total_slope += tl.sum(slope, axis=1, keep_dims=True)
        elif FACTORS is not None:
            store(x[0] + start + lane, (slope - p * weights[3]) * (factor * z_slope), mask)
    if SUMS is not None:
        tl.store(SUMS + row, total, mask=live)

    if FACTORS is not None and not FORWARD:
        tl.debug_barrier()
        for start in range(0, WIDTH, BLOCK):
            mask = live & (start + lane < WIDTH)
            z, z_slope = _read(x, start + lane, mask, X_CAPPED, PRECISE)
            _, p, slope = _terms(z, _read(y, start + lane, mask, Y_CAPPED, PRECISE)[0], sums, weights, MIXED, PRECISE)
            store(x[0] + start + lane, (slope - p * total_slope) * (factor * z_slope), mask)


def _launch(job: Divergence, span: slice, x: Tensor, y: Tensor, sums: Tensor | None, factors: Tensor | None) -> None:
    (rows, width), has_own_weights = x.shape, len(job.weights) > 1
    (x_scale, x_cap), (y_scale, y_cap) = job.student.transform, job.teacher.transform
    block = min(power_of_two(width), 4096)  # Like the softmax kernel's capped tiles, these hold many values at once.
    _divergence(
        (ceil_div(rows, 4096 // block), 1),
        (
            x,
            y,
            job.weights[span] if has_own_weights else job.weights,
            *[t if t is None else t[span] for t in (sums, factors)],
        ),
        (x.stride(0), y.stride(0), job.weights.stride(0) * has_own_weights),
        (rows, float(x_scale), float(x_cap or 0.0), float(y_scale), float(y_cap or 0.0)),
        (width, 4096 // block, block, x_cap is not None, y_cap is not None, job.is_mixed, job.is_forward),
        8,
    )


def stacked(weights: Weights[float | Tensor], device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Each weight is a number, or a tensor with one for each row. Nothing is copied from the CPU, which would wait."""
    matrix = torch.zeros(
        (max(x.numel() if isinstance(x, Tensor) else 1 for x in weights), len(weights)), dtype=dtype, device=device
    )
    for column, x in zip(matrix.unbind(1), weights, strict=True):
        if isinstance(x, Tensor) and x.ndim:
            column.copy_(x)
        elif isinstance(x, Tensor) or x:
            column.fill_(x)
    return matrix


def _chunks(job: Divergence, spans: list[slice]) -> Iterator[tuple[Chunk, Chunk]]:
    student, teacher = job.student.operands, job.teacher.operands
    assert isinstance(student, Head) and isinstance(teacher, Head)
    own, others = launchers.chunks(student, job.student.rows, spans), launchers.chunks(teacher, job.teacher.rows, spans)
    return zip(own, others, strict=True)


def fill_sums(job: Divergence, sums: Tensor) -> None:
    for own, other in _chunks(job, launchers.spans_of(job.length, job.student, job.teacher)):
        _launch(job, own.span, own.logits, other.logits, sums, None)


def gradients(
    job: Divergence, factors: Tensor, needs: Operands[torch.dtype | None], sums: Tensor | None = None
) -> Head[Tensor | None]:
    """The student's gradients, given the sums' gradients in `factors`. The same pass can fill `sums`."""
    assert isinstance(job.student.operands, Head) and isinstance(needs, Head)
    spans = launchers.spans_of(job.length, job.student, job.teacher)
    grads = launchers.head_gradients(job.student.operands, job.student.rows, spans, needs)
    for own, other in _chunks(job, spans):
        _launch(job, own.span, own.logits, other.logits, sums, factors)
        launchers.add_gradients(own, job.student.rows, grads)
    return grads
