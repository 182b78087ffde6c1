"""Draws the mask that torch's dropout would draw, and advances the generator as it would.

torch can give a mask only together with a dropped tensor, which moves 5 to 9 times as many bytes. Its kernel gives each
of a fixed number of threads a Philox stream, and the threads take turns at groups of adjacent elements. A group's size
differs between dtypes and releases, so it is found by comparing with torch. If no size matches, torch draws the mask.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import NamedTuple

import torch
from torch import Tensor

from liger_autopatch.core import _torch, runtime
from liger_autopatch.core.dispatch import checking
from liger_autopatch.core.runtime import Count, Kernel, KernelError, Pointer, Real, ceil_div, describe_device, tl

LEAST_ELEMENTS = 2**21  # Smaller masks cost the GPU next to nothing, and torch uses fewer threads for the smallest.
_BLOCK = 512


class Dealing(NamedTuple):
    """How torch's kernel divides the elements among its threads."""

    threads: int
    group: int  # A thread takes this many adjacent elements at a time.
    step: int  # The generator's offset grows by a multiple of this.

    def next_offset(self, offset: int, count: int) -> int:
        return offset + ceil_div(count, self.threads * self.step) * self.step


@Kernel
def _dropout_mask(
    MASK: Pointer, words: Count, seed_low: Count, seed_high: Count, start_low: Count, start_high: Count, share: Real,
    row_words: Count, gap_words: Count, THREADS: tl.constexpr, DRAWS: tl.constexpr, BLOCK: tl.constexpr,
    HAS_GAPS: tl.constexpr,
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
    address = MASK + index
    if HAS_GAPS:
        address += index // row_words * gap_words
    tl.store(address, word, mask=(index < words) & (place < THREADS * DRAWS))


def _halves(value: int) -> list[int]:
    """The low and the high half of an unsigned 64-bit number, each as a signed 32-bit one."""
    return [((value >> shift) + 2**31) % 2**32 - 2**31 for shift in (0, 32)]


def _can_fill(mask: Tensor) -> bool:
    """There may be whole words between its rows, as in the real part of a graph's buffer."""
    if mask.is_contiguous():
        return True
    shape, strides = mask.shape, mask.stride()
    return strides[1:] == (shape[-1], 1) and not shape[-1] % 4 and shape[0] * strides[0] < 2**31


def fill(mask: Tensor, rate: float, seed: int, offset: int, dealing: Dealing) -> None:
    (threads, group, _), count = dealing, mask.numel()
    rows = mask.view(1 if mask.is_contiguous() else mask.shape[0], -1).view(torch.int32)
    row_words = rows.shape[1]
    gap_words = rows.stride(0) - row_words
    grid = ceil_div(threads * group // 4, _BLOCK), ceil_div(count, threads * group)
    scalars = count // 4, *_halves(seed), *_halves(offset // 4), 1.0 - rate, row_words, gap_words
    _dropout_mask(grid, (rows,), (), scalars, (threads, group // 4, _BLOCK, gap_words != 0), 4)


@functools.cache
def dealing_of(device: torch.device, dtype: torch.dtype) -> Dealing | None:
    properties, generator = torch.cuda.get_device_properties(device), torch.cuda.default_generators[device.index]
    threads = properties.multi_processor_count * (properties.max_threads_per_multi_processor // 256 * 256)
    seed, offset = generator.initial_seed(), generator.get_offset()
    expected = torch.native_dropout(torch.empty(18 * threads, dtype=dtype, device=device), 0.3, True)[1]
    next_offset = generator.get_offset()
    generator.set_offset(offset)
    mask = torch.empty_like(expected)
    with contextlib.suppress(KernelError), runtime.allowing_syncs():
        for dealing in (Dealing(threads, 4, 4), Dealing(threads, 8, 4), Dealing(threads, 8, 8)):
            fill(mask, 0.3, seed, offset, dealing)
            if dealing.next_offset(offset, len(mask)) == next_offset and torch.equal(mask, expected):
                return dealing
    return None


class _Seeds(threading.local):
    count = 0  # This thread has drawn so many. Code that rewinds the generator in mid-call rewinds this too.


seeds = _Seeds()


def generator_of(x: Tensor) -> torch.Generator:
    return torch.cuda.default_generators[x.device.index] if x.is_cuda else torch.default_generator


def draw_seed(device: torch.device, out: Tensor | None = None) -> Tensor:
    """A seed for masks that need not be stock's. Checkpointing rewinds the generator, and a CUDA graph advances it."""
    seeds.count += not checking.is_on()  # A check restores the generator.
    return torch.randint(2**31, (2,), device=device, out=out)


def draw_mask(
    shape: torch.Size, dtype: torch.dtype, device: torch.device, rate: float, out: Tensor | None = None
) -> Tensor:
    """The mask for a contiguous tensor of this shape and dtype. It may be written into `out`, or be a new tensor."""
    count = shape.numel()
    is_worth = LEAST_ELEMENTS <= count < 2**31 and not count % 8 and describe_device(device).is_nvidia
    # Replay intercepts `native_dropout` with a function mode, and under a capture the generator's offset is not known.
    is_eager = is_worth and not _torch.count_function_modes() and not torch.cuda.is_current_stream_capturing()
    dealing = dealing_of(device, dtype) if is_eager else None
    if dealing is not None:
        mask = out if out is not None and _can_fill(out) else torch.empty(shape, dtype=torch.bool, device=device)
        generator = torch.cuda.default_generators[device.index]
        seed, offset = generator.initial_seed(), generator.get_offset()
        # The offset moves before the launch, during which another thread may draw.
        generator.set_offset(dealing.next_offset(offset, count))
        try:
            fill(mask, rate, seed, offset, dealing)
            return mask
        except KernelError:
            generator.set_offset(offset)
    return torch.native_dropout(torch.empty(shape, dtype=dtype, device=device), rate, True)[1]
