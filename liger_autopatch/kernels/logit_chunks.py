"""Runs the softmax kernel over logits that exist, or over a head's logits a chunk at a time, with their gradients."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import softmax_rows
from .products import product
from .runtime import as_rows, ceil_div
from .softmax_rows import Transform

CHUNK_BYTES = 2**30
NARROW_CHUNKS = 6  # Summed in bf16, a weight gradient has 1.7 x stock's error at 8 chunks; the rule allows 2 x.


class Logits(NamedTuple):
    """Rows of logits, described without being computed.

    `values` is `(logits,)`, or `(bias, hidden, weight, ...)` for `bias + hidden @ weight.T + ...`, all as matrices in
    the dtype of the product. Gradients go to `ports`, which have the same shapes and may be the same tensors.
    """

    values: tuple[Any, ...]
    ports: tuple[Any, ...]
    transform: Transform = Transform()
    rows: Tensor | None = None  # which rows, if not all; of dense logits, no row twice

    @property
    def is_dense(self) -> bool:
        return len(self.values) == 1

    @property
    def width(self) -> int:
        return self.values[0].shape[1] if self.is_dense else self.values[2].shape[0]


def reference(logits: Logits) -> Tensor:
    def chosen(matrix: Tensor) -> Tensor:
        return matrix if logits.rows is None else matrix[logits.rows]

    if logits.is_dense:
        return softmax_rows.reference(chosen(logits.values[0]), logits.transform)
    x = torch.nn.functional.linear(chosen(logits.values[1]), logits.values[2], logits.values[0])
    for hidden, weight in zip(logits.values[3::2], logits.values[4::2], strict=True):
        x = x + torch.nn.functional.linear(chosen(hidden), weight)
    return softmax_rows.reference(x, logits.transform)


def _spans(rows: int, width: int, itemsize: int) -> list[slice]:
    """As few chunks as the budget allows, of equal size, in whole tiles of the matrix product."""
    most = max(CHUNK_BYTES // (width * itemsize), 1)
    tile = 128 if most >= 128 else 1
    count = max(ceil_div(rows, most // tile * tile), 1)
    size = max(ceil_div(ceil_div(rows, count), tile) * tile, 1)
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def _bands(width: int) -> list[slice]:
    """The vocabulary's odd end, then the rest: cuBLAS leaves its fastest kernels for a size that 8 does not divide."""
    even = width // 8 * 8
    return [slice(0, width)] if even in (0, width) else [slice(even, width), slice(0, even)]


def _count(logits: Logits) -> int:
    return (logits.values[1 - logits.is_dense] if logits.rows is None else logits.rows).shape[0]


def chunks(logits: Logits) -> Iterator[tuple[slice, Tensor, list[Tensor]]]:
    """Each span of rows, its untransformed logits in a buffer that the next chunk reuses, and its hidden states."""
    bias, hiddens, weights = logits.values[0], logits.values[1::2], logits.values[2::2]
    spans = _spans(_count(logits), logits.width, weights[0].element_size())
    # Aligned rows keep cuBLAS and the kernel on their fast paths when the vocabulary is odd.
    buffer = weights[0].new_empty((spans[0].stop if spans else 0, ceil_div(logits.width, 64) * 64))
    for span in spans:
        parts = [h[span] if logits.rows is None else h.index_select(0, logits.rows[span]) for h in hiddens]
        x = buffer[: span.stop - span.start, : logits.width]
        for band in _bands(logits.width):
            if bias is None:
                product(x[:, band], parts[0], weights[0][band].t())
            else:
                torch.addmm(bias[band], parts[0], weights[0][band].t(), out=x[:, band])
            for part, weight in zip(parts[1:], weights[1:], strict=True):
                product(x[:, band], part, weight[band].t(), accumulate=True)
        yield span, x, parts


def _sweep_dense(logits: Logits, targets: Tensor, statistics: Any, moments: bool, factors: Any) -> list[Tensor | None]:
    x = as_rows(logits.values[0])[0]
    grad = None
    if factors is not None:
        grad = x.new_empty(x.shape)
        if logits.rows is not None:
            skipped = torch.ones(len(x), dtype=torch.bool, device=x.device).index_fill_(0, logits.rows, False)
            grad.index_fill_(0, torch.nonzero_static(skipped, size=len(x) - len(logits.rows))[:, 0], 0)
    softmax_rows.launch(x, logits.transform, targets, statistics, moments, grad, factors or (None,) * 4, logits.rows)
    return [grad]


def sweep(
    logits: Logits, targets: Tensor, statistics: Tensor | None, moments: bool,
    factors: Sequence[Tensor | None] | None = None, needed: Sequence[bool] = (),
) -> list[Tensor | None]:  # fmt: skip
    """Fill `statistics`. Given their gradients, `factors`, return those of the ports that are `needed`."""
    if logits.is_dense:
        return _sweep_dense(logits, targets, statistics, moments, factors)
    values, rows = logits.values, logits.rows
    many = len(_spans(len(targets), logits.width, values[2].element_size())) > NARROW_CHUNKS
    grads: list[Any] = [None] * len(values)
    for index in [index for index, need in enumerate(needed) if need]:
        value = values[index]
        if index % 2:  # Zero in skipped rows, but NaN where stock's would be, so that a loss scaler sees an overflow.
            grads[index] = value.new_empty(value.shape) if rows is None else torch.mul(value, 0).contiguous()
        else:
            dtype = torch.float32 if many or index == 0 else logits.ports[index].dtype
            grads[index] = (value.new_empty if index and len(targets) else value.new_zeros)(value.shape, dtype=dtype)

    for span, x, parts in chunks(logits):
        part_statistics = None if statistics is None else statistics[span]
        if factors is None:
            softmax_rows.launch(x, logits.transform, targets[span], part_statistics, moments)
            continue
        part_factors = [None if factor is None else factor[span] for factor in factors]
        softmax_rows.launch(x, logits.transform, targets[span], part_statistics, moments, x, part_factors)
        if grads[0] is not None:
            grads[0] += x.sum(0, dtype=torch.float32)
        for part, weight, grad_hidden, grad_weight in zip(parts, values[2::2], grads[1::2], grads[2::2], strict=True):
            for band in _bands(logits.width) if grad_weight is not None else ():
                product(grad_weight[band], x[:, band].t(), part, accumulate=span.start > 0)
            if grad_hidden is None:
                continue
            out = grad_hidden[span] if rows is None else part  # a copy by then, and spent
            for index, band in enumerate(_bands(logits.width)):
                product(out, x[:, band], weight[band], accumulate=index > 0)
            if rows is not None:
                grad_hidden.index_add_(0, rows[span], out)
    return grads
