"""A sample is a small, random version of a call of an operation, on which `first_use.py` checks its kernels.

A sample keeps all that Triton compiles a variant for: the widths, the dtypes, the order of the axes in memory, and the
alignment of addresses and strides. It has its own values and number of tokens. So its reference needs little memory,
and its verdict holds for every batch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

# This is a multiple of 16, so that strides stay aligned, and not of 32, so that the last of several tiles is partial.
LENGTH = 272
SHORT_LENGTH = 80  # This serves references that keep a state or a row of logits for each token.
_LEVELS = 16  # With so few values, sums are exact in fp32. Their order then cannot flip the sign that ReLU reads.

Sizes: TypeAlias = tuple[tuple[int, int], ...]  # pairs of a dimension and its size in the sample


class Axis(NamedTuple):
    dim: int
    alignment: int | None  # gcd(stride, 16); it is 0 for a stride of 0, and None if any stride will do
    has_gap: bool  # Its stride is more than the faster axes take up.


class Arrangement(NamedTuple):
    """How a tensor lies in memory, whatever its sizes."""

    axes: tuple[Axis, ...] = ()  # They are sorted by stride. Contiguous, aligned rows need none.
    is_aligned: bool = True  # Its address is a multiple of 16.


class Blank(NamedTuple):
    """A tensor that is yet to be drawn, uniformly from `low` up to `high`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    low: float = -1
    high: float = 1
    requires_grad: bool = False
    arrangement: Arrangement = Arrangement()


class Sampler(NamedTuple):
    """How an operation makes a sample of a call. Each function takes a spec and inputs."""

    # This returns both, hashable and with Blanks for tensors, or None if the call launches none of our kernels.
    describe: Callable[..., tuple[object, tuple] | None]
    # This returns both once the Blanks are drawn, with the parts of the spec that follow from the tensors.
    complete: Callable[..., tuple[object, tuple]] = lambda spec, inputs: (spec, inputs)
    # This replaces the operation's reference, if that has outputs which the kernels do not compute.
    reference: Callable[..., Tensor | Sequence[Tensor | None]] | None = None
    device: Callable[..., torch.device] = lambda spec, inputs: inputs[0].device


@functools.lru_cache(maxsize=1024)
def _axes(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Axis, ...]:
    axes, extent, is_sliced = [], 1, False
    for stride, size, dim in sorted(zip(strides, shape, range(len(shape)), strict=True)):
        # Launchers merge the leading axes of sliced rows, and would copy them if the sample padded one to align it.
        is_merged = is_sliced and stride == extent
        axes.append(Axis(dim, None if is_merged else stride and math.gcd(stride, 16), stride > extent))
        is_sliced |= stride > extent
        extent = max(extent, stride * size)
    return tuple(axes)


def arrangement_of(x: Tensor) -> Arrangement:
    is_plain = x.is_contiguous() and (x.ndim < 2 or x.shape[-1] % 16 == 0)
    return Arrangement(() if is_plain else _axes(x.shape, x.stride()), x.data_ptr() % 16 == 0)


def blank_for(x: Tensor, sizes: Sizes = (), low: float = -2, high: float = 2) -> Blank:
    """A Blank like `x`, resized to `sizes`. A dimension of size 1 keeps it, since it may be broadcast."""
    shape = list(x.shape)
    for dim, size in sizes:
        if -dim <= len(shape) and shape[dim] != 1:
            shape[dim] = size
    return Blank(tuple(shape), x.dtype, low, high, x.requires_grad, arrangement_of(x))


def like(x: Tensor | None, sizes: Sizes = (), low: float = -2, high: float = 2) -> Blank | None:
    return None if x is None else blank_for(x, sizes, low, high)


def rows(x: Tensor | None, low: float = -2, high: float = 2) -> Blank | None:
    """A Blank for a tensor of shape (..., width)."""
    if x is None or x.ndim < 2:
        return like(x, (), low, high)
    return like(x, ((-2, LENGTH), *[(dim, 2) for dim in range(x.ndim - 2)]), low, high)


def length_for(tensors: Sequence[Tensor | None], dim: int, length: int) -> int:
    """`length`, or a little more where the call's own length along `dim` decides whether strides are aligned."""
    for x in tensors:
        if x is not None and -dim <= x.ndim and x.stride(dim) % 16 and x.shape[dim] > 1:
            return length + math.gcd(x.shape[dim], 16) % 16
    return length


def bound_for(terms: int) -> float:
    """A power-of-two bound on weights, with which a sum of so many terms is about as large as its inputs."""
    return 2.0 ** (1 - terms.bit_length() // 2)


def weight(x: Tensor | None, summed_dim: int = -1) -> Blank | None:
    """A Blank for the operand of a matmul that sums over `summed_dim`."""
    if x is None:
        return None
    bound = bound_for(x.shape[summed_dim])
    return blank_for(x, (), -bound, bound)


def _strides(blank: Blank) -> list[int]:
    strides, extent = [0] * len(blank.shape), 1
    if not blank.arrangement.axes:
        return list(torch.empty(blank.shape, device="meta").stride())
    for dim, alignment, has_gap in blank.arrangement.axes:
        if alignment != 0:
            stride = extent + has_gap
            while alignment and math.gcd(stride, 16) != alignment:
                stride += 1
            strides[dim], extent = stride, stride * max(blank.shape[dim], 1)
    return strides


def _tensor(blank: Blank, generator: torch.Generator) -> Tensor:
    shape, dtype, low, high, requires_grad, (_, is_aligned) = blank
    strides, offset = _strides(blank), int(not is_aligned)
    count = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    memory = torch.empty(count, dtype=dtype, device=generator.device)
    if dtype.is_floating_point:
        memory.random_(_LEVELS, generator=generator).add_(0.5).mul_((high - low) / _LEVELS).add_(low)
    else:
        memory.random_(int(low), int(high), generator=generator)
    return memory.as_strided(shape, strides, offset).detach().requires_grad_(requires_grad)


def drawn(record: tuple, generator: torch.Generator) -> tuple:
    """`record` with a tensor for each Blank in it."""

    def fill(value: object) -> object:
        if isinstance(value, Blank):
            return _tensor(value, generator)
        return drawn(value, generator) if isinstance(value, tuple) and not isinstance(value, torch.Size) else value

    return tuple.__new__(type(record), map(fill, record))
