"""Adds an embedding lookup's gradient to one that exists, touching only the rows that were looked up."""

from __future__ import annotations

import torch
from torch import Tensor

from liger_autopatch.core.arithmetic import load, store
from liger_autopatch.core.runtime import Count, Kernel, Pointer, ceil_div, power_of_two, tl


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


def add_lookups(total: Tensor, grad: Tensor, ids: Tensor, padding: int) -> None:
    """`total[ids] += grad`, in a fixed order. `total` is contiguous (vocabulary, width), and `grad` (tokens, width)."""
    tokens, width = grad.shape
    ids, order = ids.sort(stable=True)
    run = torch.diff(ids, prepend=ids[:1]).ne(0).cumsum(0)
    compact = torch.empty_like(run).scatter_(0, order, run.masked_fill(ids == padding, tokens))
    sums = torch.ops.aten.embedding_dense_backward(grad, compact, tokens + 1, tokens, False)
    block = min(power_of_two(width), 1024)
    grid = (ceil_div(tokens, 2048 // block), ceil_div(width, block))
    _add_runs(grid, (total, sums, ids, run), (), (tokens,), (width, 2048 // block, block), 4)
