"""An embedding lookup that also hands out its weight, for a tied head to use in the weight's place.

The head's gradient then arrives here, and the lookup adds its few rows to it, where stock fills a second
vocabulary-sized gradient with zeros and adds the two. Keeps the token ids.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .arithmetic import load, store
from .function import Gradients, KernelFunction
from .runtime import Count, Kernel, Pointer, ceil_div, power_of_two, tl


def gradient_port(like: Tensor, shape: torch.Size | None = None) -> Tensor:
    """Zeros like `like` that take no memory: an output whose only job is to receive a gradient."""
    return like.new_zeros(()).expand(like.shape if shape is None else shape).detach()


@Kernel
def _add_runs(
    TOTAL: Pointer, SUMS: Pointer, IDS: Pointer, RUN: Pointer, tokens: Count, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The first token of each run of equal ids adds that run's sum to its row."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    row = tl.load(IDS + token, mask=token < tokens, other=-1).to(tl.int64)
    mask = (token < tokens) & (row != tl.load(IDS + token - 1, mask=(token > 0) & (token < tokens), other=-1))
    run = tl.load(RUN + token, mask=mask, other=0)
    mask &= column < WIDTH
    at = TOTAL + row * WIDTH + column
    store(at, load(at, mask) + load(SUMS + run * WIDTH + column, mask), mask)


def _dense_gradient(grad: Tensor, ids: Tensor, rows: int, padding: int) -> Tensor:
    return torch.ops.aten.embedding_dense_backward(grad, ids, rows, padding, False)


class _SharedEmbedding(KernelFunction):
    saves = False  # a backward pass in stages comes here once for the head and again for the lookup

    @staticmethod
    def forward(ctx: Any, spec: tuple[Tensor, int], weight: Tensor) -> tuple[Tensor, Tensor]:
        ids, padding = spec
        KernelFunction.keep(ctx, (len(weight), padding, ids.clone()))
        return torch.embedding(weight, ids, padding).detach(), gradient_port(weight)

    @staticmethod
    def gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        grad, total = grads
        ids, width = spec[2].flatten(), grads[grad is None].shape[-1]
        if grad is None or total is None or not 0 < len(ids) < spec[0] or not total.is_contiguous():
            return _SharedEmbedding.reference_gradients(spec, saved, grads, needed)
        ids, order = ids.sort(stable=True)
        run = torch.diff(ids, prepend=ids[:1]).ne(0).cumsum(0)
        compact = torch.empty_like(run).scatter_(0, order, run.masked_fill(ids == spec[1], len(ids)))
        sums = _dense_gradient(grad.reshape(-1, width), compact, len(ids) + 1, len(ids))
        block = min(power_of_two(width), 1024)
        grid = (ceil_div(len(ids), 2048 // block), ceil_div(width, block))
        # Only the deferred head holds the port, so this gradient is nobody else's.
        _add_runs(grid, (total, sums, ids, run), (), (len(ids),), (width, 2048 // block, block), 4)
        return (total,)

    @staticmethod
    def reference_gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        if grads[0] is None:
            return (grads[1],)
        dense = _dense_gradient(grads[0], spec[2], spec[0], spec[1])
        return (dense if grads[1] is None else dense + grads[1],)


def run(ids: Tensor, weight: Tensor, padding_index: int | None) -> tuple[Tensor, Tensor]:
    """The embeddings, and a port for the head's gradient of `weight`."""
    return _SharedEmbedding.run((ids, -1 if padding_index is None else padding_index), weight)
