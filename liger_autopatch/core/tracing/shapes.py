"""Works out each size of an operation's result as a formula in the call's sizes, so that a branch on it has a guard.

Most sizes are copies of an input's, and are matched by their value. A size with no formula may still be passed on.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from liger_autopatch.core.trees import leaves_of
from .graph import Args, Kwargs
from .sizes import Dim, Size, Symbols, dim_of

Shape = tuple[Dim, ...]

_RESHAPING = frozenset("view reshape flatten unflatten".split())
_REPEATING = frozenset("repeat repeat_interleave tile".split())
_RESIZING = frozenset("cat pad split chunk tensor_split diff conv1d avg_pool1d max_pool1d".split())
_BROADCASTING = frozenset("add sub mul div where masked_fill".split())
_SAME_SHAPE = frozenset("cast contiguous clone neg pow clamp clamp_min floordiv scatter_add_ rms_norm".split())


def constant_shape(sizes: Sequence[int]) -> Shape:
    return tuple(Dim.constant(size) for size in sizes)


def result_shape(
    name: str, sizes: Sequence[int], inputs: Sequence[Shape], args: Args, kwargs: Kwargs, symbols: Symbols
) -> Shape:
    """`inputs` are the shapes of the tensors among the arguments."""
    values = leaves_of((args, kwargs))
    numbers = [x for x in leaves_of([_bounds(x) if type(x) is slice else x for x in values]) if type(x) in (int, Size)]
    given = [dim_of(number) for number in numbers]
    dims = [*(dim for shape in inputs for dim in shape), *given]
    if all(dim.is_constant for dim in dims):
        return constant_shape(sizes)
    if name in _SAME_SHAPE and len(inputs) == 1:
        return inputs[0]
    if name in ("call", "hooks"):  # An opaque child changes at most the width.
        return inputs[0] if sizes[-1] == inputs[0][-1].size else (*inputs[0][:-1], Dim.constant(sizes[-1]))
    if name == "getitem":
        index = args[1] if type(args[1]) is tuple else (args[1],)
        if not any(isinstance(item, (Tensor, list, bool)) for item in index):
            return _sliced(sizes, inputs[0], index, symbols)
        if any(type(item) is slice and any(x is not None for x in _bounds(item)) for item in index):
            return tuple(Dim(size, None) for size in sizes)
        dims = [dim for shape in inputs for dim in shape]
    if name in _RESIZING and len(sizes) == len(inputs[0]):
        return tuple(_resized(name, i, size, inputs, args, kwargs, symbols) for i, size in enumerate(sizes))
    if name in _BROADCASTING:
        return tuple(_broadcast(size, i - len(sizes), inputs) for i, size in enumerate(sizes))
    are_products = all(dim.is_product and not (dim.is_constant and symbols.varies(dim.size)) for dim in dims)
    if are_products and name in _RESHAPING | _REPEATING:
        return tuple(map(symbols.product, sizes))
    shape = [_matching(size, dims) for size in sizes]
    missing = [position for position, dim in enumerate(shape) if dim.formula is None]
    if name in _RESHAPING and len(missing) == 1:  # The number of elements stays the same.
        rest = [dim for dim in shape if dim.formula is not None]
        template = f"{' * '.join(['{}'] * len(inputs[0])) or 1} // ({' * '.join(['{}'] * len(rest)) or 1})"
        shape[missing[0]] = Dim.computed(sizes[missing[0]], template, *inputs[0], *rest)
    return tuple(shape)


def _bounds(item: slice) -> tuple[object, ...]:
    return item.start, item.stop, item.step


def _matching(size: int, dims: Sequence[Dim]) -> Dim:
    """If several sizes have this value among the stand-ins, the formula holds only while they really are equal."""
    found = list(dict.fromkeys(dim for dim in dims if dim.size == size))
    if len(found) == 1 or (size == 1 and not found):
        return found[0] if found else Dim.constant(1)
    return Dim.computed(size, f"common({'{}, ' * len(found)})", *found) if found else Dim(size, None)


def _broadcast(size: int, position: int, inputs: Sequence[Shape]) -> Dim:
    """`position` counts from the end. The real sizes there are equal, or the operation would fail or broadcast."""
    found = [shape[position] for shape in inputs if len(shape) >= -position and shape[position].size == size]
    if size > 1 and (exact := [dim for dim in found if dim.is_product]):
        return exact[0]
    return _matching(size, found)


def _resized(
    name: str, position: int, size: int, inputs: Sequence[Shape], args: Args, kwargs: Kwargs, symbols: Symbols
) -> Dim:
    rank, source = len(inputs[0]), inputs[0][position]
    if name == "cat":
        parts = [shape[position] for shape in inputs if len(shape) == rank]
        axis = args[1] if len(args) > 1 else kwargs["dim"] if "dim" in kwargs else kwargs.get("axis", 0)
        if position != axis % rank:
            return _broadcast(size, position - rank, inputs)
        return _sum(size, parts, symbols)
    if name == "pad":
        start = 2 * (rank - 1 - position)
        amounts = (args[1] if len(args) > 1 else kwargs["pad"])[start : start + 2]
        return _sum(size, [source, *map(dim_of, amounts)], symbols) if amounts else source
    if name == "conv1d" and position == rank - 1 and set(leaves_of(args[3:4] or kwargs.get("stride", 1))) == {1}:
        return _sum(size, [source, Dim.constant(size - source.size)], symbols)
    if name == "diff" and len(inputs) == 1 and size != source.size:
        return _sum(size, [source, Dim.constant(size - source.size)], symbols)
    if size == source.size:
        return source
    is_sized = any(type(value) is Size for value in leaves_of((args, kwargs)))
    return Dim.constant(size) if source.is_constant and not is_sized else Dim(size, None)


def _sum(size: int, parts: Sequence[Dim], symbols: Symbols) -> Dim:
    if all(part.is_constant for part in parts):
        return Dim.constant(size)
    total = Dim.computed(size, " + ".join(["{}"] * len(parts)), *parts)
    if total.formula and symbols.varies(size) and symbols.is_identity(total.formula, symbols.product(size)):
        return symbols.product(size)
    return total


def _sliced(sizes: Sequence[int], source: Shape, index: tuple, symbols: Symbols) -> Shape:
    skipped = len(source) - sum(item is not None and item is not ... for item in index)
    items = index if any(item is ... for item in index) else (*index, ...)
    shape: list[Dim] = []
    dims = iter(source)
    for item in leaves_of([[slice(None)] * skipped if item is ... else item for item in items]):
        dim = Dim.constant(1) if item is None else next(dims)
        if item is None or type(item) is slice:
            shape.append(dim if item is None else _slice_length(sizes[len(shape)], dim, item, symbols))
    return tuple(shape)


def _slice_length(size: int, source: Dim, item: slice, symbols: Symbols) -> Dim:
    bounds = _bounds(item)
    numbers = [dim_of(bound) for bound in bounds if bound is not None]  # type: ignore[arg-type]
    if not numbers:
        return source
    if all(dim.is_constant for dim in numbers) and (
        source.is_constant or bounds in ((None, 1, None), (0, 1, None), (-1, None, None))
    ):
        return Dim.constant(size)
    template = f"len(range({{}})[{':'.join('' if bound is None else '{}' for bound in bounds)}])"
    length = Dim.computed(size, template, source, *numbers)
    is_candidate = length.formula and symbols.varies(size) and not all(dim.is_constant for dim in numbers)
    if is_candidate and symbols.is_identity(str(length.formula), symbols.product(size)):
        return symbols.product(size)  # An example is `[:length]` after a padded convolution.
    return length
