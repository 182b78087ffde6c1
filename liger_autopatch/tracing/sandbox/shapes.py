"""Which sizes of an operation's result are not known to be a constant or a product of the call's sizes.

Such a size, like `length + 1` or `min(length, window)`, may be passed on, but a branch on it cannot be guarded.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..graph import flatten
from .symbolic import Size, Symbols

_MULTIPLYING = frozenset("view reshape flatten unflatten repeat repeat_interleave tile".split())
_RESIZING = frozenset("cat pad narrow split chunk tensor_split diff conv1d avg_pool1d max_pool1d topk".split())
_BROADCASTING = frozenset("add sub mul div where masked_fill".split())


class Shape(NamedTuple):
    sizes: tuple[int, ...]
    unknown: frozenset[int]  # positions
    is_fixed: bool  # it is computed from the layer's state alone, so no size varies
    excess: int = 0  # if not zero, the last size is a product of the call's sizes plus this much, as after padding

    def varies(self, position: int, symbols: Symbols) -> bool:
        return position in self.unknown or (not self.is_fixed and symbols.varies(self.sizes[position]))


def result_shape(
    name: str, sizes: tuple[int, ...], inputs: Sequence[Shape], args: Sequence[object], symbols: Symbols
) -> Shape:
    """`inputs` are the shapes of the tensors among `args`."""
    leaves = list(flatten([(x.start, x.stop, x.step) if type(x) is slice else x for x in flatten(args)]))
    given = [leaf for leaf in leaves if isinstance(leaf, Size)]
    if not given and all(shape.is_fixed for shape in inputs):
        return Shape(sizes, frozenset(), True)
    if name == "getitem" and not any(isinstance(x, (Tensor, list, bool)) for x in _as_tuple(args[1])):
        return Shape(sizes, _after_slicing(sizes, inputs[0], _as_tuple(args[1]), symbols), False)
    if (excess := _excess(name, sizes, inputs, args, bool(given), symbols)) is not None:
        last = {len(sizes) - 1}
        return Shape(sizes, inputs[0].unknown | last if excess else inputs[0].unknown - last, False, excess)
    constants = {leaf for leaf in leaves if type(leaf) is int}
    doubtful = {size.value for size in given if not size.is_product}
    certain = {1, *(size.value for size in given if size.is_product)}
    for shape in inputs:
        for position, size in enumerate(shape.sizes):
            is_doubtful = position in shape.unknown or (shape.is_fixed and symbols.varies(size))
            (doubtful if is_doubtful else certain).add(size)
    if name in _BROADCASTING:
        doubtful -= {size for size in certain if symbols.varies(int(size))}

    def is_unknown(position: int, size: int) -> bool:
        if name in _RESIZING:
            source = inputs[0]
            if name == "pad" and given and len(sizes) - position <= len(list(flatten(args[1]))) // 2:
                return True
            if size == source.sizes[position] and not (given and size in doubtful):
                return position in source.unknown
            varies = any(x.varies(position, symbols) for x in inputs if len(x.sizes) == len(sizes))
            return varies or bool(given) or symbols.varies(size)
        if size in doubtful or (size in constants and symbols.varies(size)):
            return True
        if name == "getitem" and any(type(x) is slice and _has_bounds(x) for x in _as_tuple(args[1])):
            return True
        return not (size in certain or size in constants or (name in _MULTIPLYING and not doubtful))

    return Shape(sizes, frozenset(i for i, size in enumerate(sizes) if is_unknown(i, size)), False)


def _excess(
    name: str, sizes: tuple[int, ...], inputs: Sequence[Shape], args: Sequence, is_sized: bool, symbols: Symbols
) -> int | None:
    """Constant padding, and a convolution with a stride of 1, add a constant to the length."""
    if name not in ("pad", "conv1d") or is_sized or sizes[:-2] != inputs[0].sizes[:-2]:
        return None
    source, last = inputs[0], len(sizes) - 1
    if not source.varies(last, symbols) or (last in source.unknown and not source.excess):
        return None
    is_shift = len(args[1]) == 2 if name == "pad" else set(flatten(args[3:4])) <= {1}
    return source.excess + sizes[-1] - source.sizes[-1] if is_shift else None


def _has_bounds(item: slice) -> bool:
    return not (item.start is item.stop is item.step is None)


def _as_tuple(index: object) -> tuple[object, ...]:
    return index if type(index) is tuple else (index,)


def _after_slicing(
    sizes: tuple[int, ...], source: Shape, index: tuple[object, ...], symbols: Symbols
) -> frozenset[int]:
    skipped = len(source.sizes) - sum(item is not None and item is not ... for item in index)
    items = index if any(item is ... for item in index) else (*index, ...)
    unknown, position = [], 0
    for item in flatten([[slice(None)] * skipped if item is ... else item for item in items]):
        if item is None:
            unknown.append(False)
            continue
        if isinstance(item, slice):
            bounds = [bound for bound in (item.start, item.stop, item.step) if bound is not None]
            is_sized = any(isinstance(bound, Size) for bound in bounds)
            is_cut = bool(bounds) and (source.varies(position, symbols) or symbols.varies(sizes[len(unknown)]))
            is_known = _is_exact_slice(item, source, position)
            unknown.append(not is_known and (position in source.unknown or is_sized or is_cut))
        position += 1
    return frozenset(i for i, flag in enumerate(unknown) if flag)


def _is_exact_slice(item: slice, source: Shape, position: int) -> bool:
    """The first or the last item, or `[:length]` of what is at least that long."""
    if item.step is not None or isinstance(item.start, Size):
        return False
    if not isinstance(item.stop, Size):
        return (item.start, item.stop) in ((None, 1), (0, 1), (-1, None))
    excess = source.excess if position == len(source.sizes) - 1 else 0
    is_long_enough = excess > 0 or position not in source.unknown
    return not item.start and is_long_enough and item.stop.is_product and item.stop.value == source.sizes[position] - excess
