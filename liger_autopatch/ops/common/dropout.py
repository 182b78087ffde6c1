"""Draws the mask that torch's dropout would draw, and advances the generator as it would.

torch can give a mask only together with a dropped tensor, which moves 5 to 9 times as many bytes. Its kernel gives each
of a fixed number of threads a Philox stream, and deals the elements out to them in groups. The groups' size differs
between dtypes and releases, so it is found by comparing with torch. Where nothing matches, torch draws the mask.
"""

from __future__ import annotations

import contextlib
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core.runtime import Count, Kernel, KernelError, Pointer, Real, ceil_div, describe_device, tl

LEAST_ELEMENTS = 2**21  # Smaller masks cost the GPU next to nothing, and torch uses fewer threads for the smallest.
_BLOCK = 512


class Dealing(NamedTuple):
    threads: int
    group: int  # A thread takes this many adjacent elements at a time.
    step: int  # The generator's offset grows by a multiple of this.


@Kernel
def _dropout_mask(
    MASK: Pointer, words: Count, seed_low: Count, seed_high: Count, start_low: Count, start_high: Count, share: Real,
    THREADS: tl.constexpr, DRAWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One Philox draw gives four booleans, which are stored as one word. A group takes `DRAWS` of them."""
    place, turn = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    seed = seed_high.to(tl.uint32).to(tl.uint64) << 32 | seed_low.to(tl.uint32).to(tl.uint64)
    start = start_high.to(tl.uint32).to(tl.uint64) << 32 | start_low.to(tl.uint32).to(tl.uint64)
    counter, thread = start + (turn * DRAWS + place % DRAWS).to(tl.uint64), (place // DRAWS).to(tl.uint32)
    draws = tl.philox(seed, counter.to(tl.uint32), (counter >> 32).to(tl.uint32), thread, tl.zeros_like(thread))
    word = tl.zeros((BLOCK,), tl.int32)
    for at in tl.static_range(4):
        word |= (draws[at].to(tl.float32) * 2.0**-32 + 2.0**-33 < share).to(tl.int32) << 8 * at
    index = turn * (THREADS * DRAWS) + place
    tl.store(MASK + index, word, mask=(index < words) & (place < THREADS * DRAWS))


def _halves(value: int) -> list[int]:
    """The low and the high half of an unsigned 64-bit number, each as a signed 32-bit one."""
    return [((value >> shift) + 2**31) % 2**32 - 2**31 for shift in (0, 32)]


def fill(mask: Tensor, rate: float, seed: int, offset: int, dealing: Dealing) -> int:
    """Returns the generator's next offset."""
    (threads, group, step), count = dealing, mask.numel()
    grid = ceil_div(threads * group // 4, _BLOCK), ceil_div(count, threads * group)
    scalars = count // 4, *_halves(seed), *_halves(offset // 4), 1.0 - rate
    _dropout_mask(grid, (mask.view(-1).view(torch.int32),), (), scalars, (threads, group // 4, _BLOCK), 4)
    return offset + ceil_div(count, threads * step) * step


@functools.cache
def dealing_of(device: torch.device, dtype: torch.dtype) -> Dealing | None:
    properties, generator = torch.cuda.get_device_properties(device), torch.cuda.default_generators[device.index]
    threads = properties.multi_processor_count * (properties.max_threads_per_multi_processor // 256 * 256)
    seed, offset = generator.initial_seed(), generator.get_offset()
    expected = torch.native_dropout(torch.empty(18 * threads, dtype=dtype, device=device), 0.3, True)[1]
    next_offset, mask = generator.get_offset(), torch.empty_like(expected)
    generator.set_offset(offset)
    with contextlib.suppress(KernelError):
        for dealing in (Dealing(threads, 4, 4), Dealing(threads, 8, 4), Dealing(threads, 8, 8)):
            if fill(mask, 0.3, seed, offset, dealing) == next_offset and torch.equal(mask, expected):
                return dealing
    return None


def draw_mask(
    shape: torch.Size, dtype: torch.dtype, device: torch.device, rate: float, out: Tensor | None = None
) -> Tensor:
    """The mask for a contiguous tensor of this shape and dtype. It may be written into `out`, or be a new tensor."""
    count = shape.numel()
    is_worth = LEAST_ELEMENTS <= count < 2**31 and not count % 8 and describe_device(device).is_nvidia
    # A replay's own mode supplies the masks, and in a capture the generator's offset is not known.
    is_eager = is_worth and not _torch.count_function_modes() and not torch.cuda.is_current_stream_capturing()
    dealing = dealing_of(device, dtype) if is_eager else None
    if dealing is None:
        return torch.native_dropout(torch.empty(shape, dtype=dtype, device=device), rate, True)[1]
    mask = out if out is not None and out.is_contiguous() else torch.empty(shape, dtype=torch.bool, device=device)
    generator = torch.cuda.default_generators[device.index]
    generator.set_offset(fill(mask, rate, generator.initial_seed(), generator.get_offset(), dealing))
    return mask
