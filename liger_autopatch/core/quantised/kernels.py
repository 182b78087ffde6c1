"""One Triton kernel that unpacks 4-bit values: `table[nibble] * scale`, where each block of values has its own scale.

A byte holds two values, the first in its high half. The scales are fp32, or are themselves packed into a byte each:
`scale_table[byte] * group_scale + offset`, with one `group_scale` for a group of blocks.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from liger_autopatch.core.arithmetic import store
from liger_autopatch.core.runtime import Count, Kernel, Pointer, ceil_div, tl

TILE = 4096  # values per Triton program


class Nibbles(NamedTuple):
    """The tensors are contiguous and on one device, and fp32 unless they hold bytes."""

    data: Tensor  # bytes, in whole blocks
    table: Tensor  # (16,)
    block: int  # values per block: a power of two, up to TILE
    scales: Tensor  # one for each block; bytes if the rest is given
    scale_table: Tensor | None = None  # (256,)
    group_scales: Tensor | None = None
    offset: Tensor | None = None  # ()
    group: int = 1  # blocks per group


@Kernel
def _unpack(
    OUT: Pointer, DATA: Pointer, TABLE: Pointer, SCALES: Pointer, SCALE_TABLE: Pointer, GROUP_SCALES: Pointer,
    OFFSET: Pointer, blocks: Count, BLOCK: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    # A row is the four bytes that one thread reads, and the eight values that it writes.
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    block, place = row // (BLOCK // 8), tl.arange(0, 8)[None, :]
    live = block < blocks
    scale = tl.load(SCALES + block, mask=live, other=0)
    if SCALE_TABLE is not None:
        group_scale = tl.load(GROUP_SCALES + block // GROUP, mask=live, other=0.0)
        # bitsandbytes rounds the multiplication before it adds. The compiler would fuse a plain `*` with the `+`.
        scale = tl.fma(tl.load(SCALE_TABLE + scale.to(tl.int32)), group_scale, 0.0) + tl.load(OFFSET)
    word = tl.load(DATA.to(tl.pointer_type(tl.int32)) + row, mask=live, other=0)
    store(OUT + row * 8 + place, tl.load(TABLE + ((word >> ((place ^ 1) * 4)) & 15)) * scale, live)


def unpack(nibbles: Nibbles, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    data, table, block, scales, scale_table, group_scales, offset, group = nibbles
    found = torch.empty(shape, dtype=dtype, device=data.device)
    pointers, count = (found, data, table, scales, scale_table, group_scales, offset), found.numel()
    _unpack((ceil_div(count, TILE), 1), pointers, (), (count // block,), (block, group, TILE // 8), 4)
    return found
