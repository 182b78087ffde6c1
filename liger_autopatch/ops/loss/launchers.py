"""Runs the softmax kernel over dense logits, or over a head's logits a chunk at a time, with their gradients.

A chunk is a cuBLAS matmul. A Triton matmul with the statistics as its epilogue was only 1.00 to 1.02 x as fast.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Generic, TypeAlias

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core.autograd.records import T
from liger_autopatch.core.runtime import as_rows, ceil_div
from liger_autopatch.ops.common.matmul import gemm
from . import softmax_kernel
from .softmax_kernel import StatisticsGradients, Transform

CHUNK_BYTES = 2**30
NARROW_CHUNKS = 6  # Summed in bf16, a weight gradient has 1.7 x stock's error at 8 chunks; the rule allows 2 x.


class Dense(NamedTuple, Generic[T]):
    """Logits that exist."""

    logits: T  # (rows, vocabulary)


class Term(NamedTuple, Generic[T]):
    hidden: T  # (rows, width)
    weight: T  # (vocabulary, width)


class Head(NamedTuple, Generic[T]):
    """Logits that are `bias + sum(hidden @ weight.T)` over the terms. A LoRA adapter on the head is a second term."""

    bias: T | None  # (vocabulary,)
    terms: tuple[Term[T], ...]


Operands: TypeAlias = Dense[T] | Head[T]


class Logits(NamedTuple):
    """Rows of logits, described without being computed. The operands all have the dtype of the matmul."""

    operands: Operands[Tensor]
    transform: Transform = Transform()
    rows: Tensor | None = None  # None for all; dense logits may not repeat a row

    @property
    def width(self) -> int:
        operands = self.operands
        return operands.logits.shape[1] if isinstance(operands, Dense) else operands.terms[0].weight.shape[0]


def by_row(operands: Operands[Tensor]) -> Tensor:
    """An operand with one row for each row of logits, and with their dtype and device."""
    return operands.logits if isinstance(operands, Dense) else operands.terms[0].hidden


def materialize(operands: Operands[Tensor]) -> Tensor:
    """All the logits, (rows, vocabulary), outside autograd."""
    if isinstance(operands, Dense):
        return operands.logits
    first, *others = operands.terms
    logits = torch.nn.functional.linear(first.hidden, first.weight, operands.bias)
    for term in others:
        gemm(logits, term.hidden, term.weight.t(), accumulate=True)
    return logits


def spans(rows: int, width: int, itemsize: int) -> list[slice]:
    """As few chunks as the budget allows, of equal size, in whole tiles of the matmul."""
    most = max(CHUNK_BYTES // (width * itemsize), 1)
    tile = 128 if most >= 128 else 1
    count = max(ceil_div(rows, most // tile * tile), 1)
    size = max(ceil_div(ceil_div(rows, count), tile) * tile, 1)
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def _bands(width: int) -> list[slice]:
    """Splits off the vocabulary's odd end, because cuBLAS's fastest kernels need a size that 8 divides."""
    even = width // 8 * 8
    return [slice(0, width)] if even in (0, width) else [slice(even, width), slice(0, even)]


class Chunk(NamedTuple):
    span: slice  # its place among the chosen rows
    logits: Tensor  # untransformed, in a buffer that the next chunk reuses
    terms: list[Term[Tensor]]  # only these rows' hidden states
    head: Head[Tensor]  # every row's hidden states


def spans_of(count: int, *sides: Logits) -> list[slice]:
    """The chunks of `count` rows, within one budget for all the sides, which have the same vocabulary."""
    return spans(count, sides[0].width, sum([by_row(side.operands).element_size() for side in sides]))


def chunks(head: Head[Tensor], rows: Tensor | None, spans: list[slice]) -> Iterator[Chunk]:
    weight = head.terms[0].weight
    width = weight.shape[0]
    # Aligned rows keep cuBLAS and the kernel on their fast paths when the vocabulary is odd.
    buffer = weight.new_empty((spans[0].stop if spans else 0, ceil_div(width, 64) * 64))
    for span in spans:
        terms = [Term(h[span] if rows is None else h.index_select(0, rows[span]), w) for h, w in head.terms]
        first, *others = terms
        x = buffer[: span.stop - span.start, :width]
        for band in _bands(width):
            if head.bias is None:
                gemm(x[:, band], first.hidden, first.weight[band].t())
            else:
                torch.addmm(head.bias[band], first.hidden, first.weight[band].t(), out=x[:, band])
            for term in others:
                gemm(x[:, band], term.hidden, term.weight[band].t(), accumulate=True)
        yield Chunk(span, x, terms, head)


def _dense_gradient(x: Tensor, rows: Tensor | None) -> Tensor:
    """Memory for the gradient, with zeros in the rows that the kernel will not write."""
    grad = x.new_empty(x.shape)
    if rows is not None:
        skipped = torch.ones(len(x), dtype=torch.bool, device=x.device).index_fill_(0, rows, False)
        grad.index_fill_(0, torch.nonzero_static(skipped, size=len(x) - len(rows))[:, 0], 0)
    return grad


def head_gradients(
    head: Head[Tensor], rows: Tensor | None, spans: list[slice], needs: Head[torch.dtype | None]
) -> Head[Tensor | None]:
    """Memory for the gradients of the chosen rows, which come in these chunks."""
    terms: list[Term[Tensor | None]] = []
    for (hidden, weight), need in zip(head.terms, needs.terms, strict=True):
        grad_hidden = grad_weight = None
        if need.hidden:
            grad_hidden = hidden.new_empty(hidden.shape) if rows is None else hidden.new_zeros(hidden.shape)
        if need.weight:
            is_long_sum = len(spans) > NARROW_CHUNKS
            make = weight.new_empty if spans else weight.new_zeros
            grad_weight = make(weight.shape, dtype=torch.float32 if is_long_sum else need.weight)
        terms.append(Term(grad_hidden, grad_weight))
    wants_bias = head.bias is not None and needs.bias
    return Head(weight.new_zeros(len(weight), dtype=torch.float32) if wants_bias else None, tuple(terms))


def add_gradients(chunk: Chunk, rows: Tensor | None, grads: Head[Tensor | None]) -> None:
    """Adds a chunk's share. Its buffer must already hold the gradient of its logits."""
    span, x, bands = chunk.span, chunk.logits, _bands(chunk.logits.shape[1])
    if grads.bias is not None:
        grads.bias.add_(x.sum(0, dtype=torch.float32))
    for term, whole, grad in zip(chunk.terms, chunk.head.terms, grads.terms, strict=True):
        if grad.weight is not None:
            if rows is not None and span.start == 0:  # Stock multiplies the other rows by zero, which keeps their NaNs.
                term.hidden[0].add_(whole.hidden.sum(0, dtype=torch.float32).mul_(0))
            for band in bands:
                gemm(grad.weight[band], x[:, band].t(), term.hidden, accumulate=span.start > 0)
        if grad.hidden is not None:
            # Chosen rows were gathered into a copy, which nothing reads after this, so it can take their gradient.
            out = grad.hidden[span] if rows is None else term.hidden
            for index, band in enumerate(bands):
                gemm(out, x[:, band], term.weight[band], accumulate=index > 0)
            if rows is not None:
                grad.hidden.index_add_(0, rows[span], out)


def fill_statistics(logits: Logits, targets: Tensor, statistics: Tensor, moments: bool) -> None:
    """`statistics` is (rows, 5): see `softmax_kernel.launch`."""
    operands, transform, rows = logits
    if isinstance(operands, Dense):
        softmax_kernel.launch(as_rows(operands.logits)[0], transform, targets, statistics, moments, None, None, rows)
        return
    for span, x, *_ in chunks(operands, rows, spans_of(len(targets), logits)):
        softmax_kernel.launch(x, transform, targets[span], statistics[span], moments)


def gradients(
    logits: Logits, targets: Tensor, factors: StatisticsGradients, needs: Operands[torch.dtype | None],
    statistics: Tensor | None = None, moments: bool = False,
) -> Operands[Tensor | None]:  # fmt: skip
    """The operands' gradients, from those of the statistics. The same pass fills `statistics`, if it is given."""
    operands, transform, rows = logits
    if isinstance(operands, Dense):
        x = as_rows(operands.logits)[0]
        grad = _dense_gradient(x, rows)
        softmax_kernel.launch(x, transform, targets, statistics, moments, grad, factors, rows)
        return Dense(grad)
    assert isinstance(needs, Head)
    parts = spans_of(len(targets), logits)
    grads = head_gradients(operands, rows, parts, needs)
    for chunk in chunks(operands, rows, parts):
        span, x = chunk.span, chunk.logits
        part = StatisticsGradients(*[None if factor is None else factor[span] for factor in factors])
        softmax_kernel.launch(
            x, transform, targets[span], None if statistics is None else statistics[span], moments, x, part
        )
        add_gradients(chunk, rows, grads)
    return grads
