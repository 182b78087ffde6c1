"""Gives each row of a shared prefix its own copy of the keys or values, and sums the copies' gradients."""

from __future__ import annotations

from torch import Tensor

from liger_autopatch.batch.layout import KeyCopies
from liger_autopatch.core.arithmetic import bound, load, store
from liger_autopatch.core.runtime import Count, Kernel, Pointer, ceil_div, power_of_two, tl

_TILE = 2048  # values for each program


@Kernel
def attention_sum_copies(
    GRAD: Pointer, SOURCES: Pointer, ORDER: Pointer, FIRST: Pointer, END: Pointer, OUT: Pointer, tokens: Count,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each token adds up its slots in a fixed order, so no atomics are needed."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    first = tl.load(FIRST + token, mask=token < tokens, other=0)
    end = tl.load(END + token, mask=token < tokens, other=0)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for step in range(0, bound(tl.max(end - first))):
        is_left = first + step < end
        slot = tl.load(ORDER + first + step, mask=is_left, other=0).to(tl.int64)
        # A graph's bucket padding repeats the last token's list of slots, and must not get their gradient.
        is_own = is_left & (tl.load(SOURCES + slot) == token)
        total += load(GRAD + slot[:, None] * WIDTH + column, is_own[:, None] & (column < WIDTH))
    store(OUT + token[:, None] * WIDTH + column, total, (token[:, None] < tokens) & (column < WIDTH))


def gathered(x: Tensor, copies: KeyCopies | None) -> Tensor:
    """Takes (1, heads, tokens, size) to (1, heads, slots, size)."""
    if copies is None:
        return x
    return x[0].transpose(0, 1).index_select(0, copies.sources.flatten())[None].transpose(1, 2)


def summed(grad: Tensor | None, copies: KeyCopies | None) -> Tensor | None:
    """The gradient of `gathered`."""
    if grad is None or copies is None:
        return grad
    (_, heads, _, size), tokens = grad.shape, copies.first.shape[1]
    out, width = grad.new_empty((1, tokens, heads, size)), heads * size
    block = min(power_of_two(width), _TILE // 2)
    grid, pointers = (ceil_div(tokens, _TILE // block), ceil_div(width, block)), (*copies, out)
    constants = width, _TILE // block, block
    attention_sum_copies(grid, (grad.transpose(1, 2).contiguous(), *pointers), (), (tokens,), constants, 4)
    return out.transpose(1, 2)
