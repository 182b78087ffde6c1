"""Puts off an operation on each element, or on each row, that has no simpler recipe.

Its arguments may be the logits of several heads, and ordinary tensors that broadcast to them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core._torch import OpOverload
from liger_autopatch.core.dispatch.scope import Kwargs
from .expression import DEEPEST, MOST_DENSE, Chosen, Given, Node, Operand
from .recipe import Outcome, Recipe, Stage, all_rows, aten, layout_of

NAMES = (
    "add sub rsub mul div neg abs pow sqrt exp expm1 log log1p tanh sigmoid xlogy logaddexp minimum maximum clamp "
    "clamp_min clamp_max relu nan_to_num where masked_fill eq ne lt le gt ge isnan isinf logical_not logical_and "
    "logical_or bitwise_not bitwise_and bitwise_or"
).split()
_SOFTMAXES = (_torch.aten_softmax, _torch.aten_log_softmax)
_OVER_A_STACK = (aten.logsumexp.default, aten.sum.dim_IntList, aten.mean.dim)
_ELEMENTWISE = frozenset(getattr(aten, name) for name in NAMES)
_IN_PLACE = frozenset(getattr(aten, f"{name}_") for name in NAMES if name != "where" and hasattr(aten, f"{name}_"))


class Deferred(NamedTuple):
    """An argument that is deferred."""

    recipe: Recipe
    layout: Tensor
    flows: bool  # whether the call passes gradients to it

    @property
    def axis(self) -> int:
        """Counted from the end, as broadcasting does."""
        return self.recipe.axis - self.layout.ndim


def is_in_place(op: OpOverload) -> bool:
    return op.overloadpacket in _IN_PLACE


def covers(op: OpOverload) -> bool:
    others = (*_SOFTMAXES, *_OVER_A_STACK, _torch.aten_to_copy, aten.stack.default)
    return op.overloadpacket in _ELEMENTWISE or op in others or is_in_place(op)


@functools.cache
def on_a_copy(op: OpOverload) -> Callable[..., Tensor]:
    def call(x: Tensor, *args: object, **kwargs: object) -> Tensor:
        return op(x.clone(), *args, **kwargs)

    vars(call)["__wrapped__"] = op
    return call


def stack(*tensors: Tensor) -> Tensor:
    return torch.stack(tensors)


def unexpanded(x: Tensor) -> Tensor:
    """With one entry along each axis that only repeats it, so that an expanded mask stays small."""
    for axis in range(x.ndim):
        x = x.narrow(axis, 0, 1) if x.stride(axis) == 0 and x.shape[axis] > 1 else x
    return x


def _with_one_at(shape: Sequence[int], axis: int) -> torch.Size:
    """`axis` counts from the end, and may lie before the first."""
    padded = [*[1] * (-axis - len(shape)), *shape]
    padded[axis] = 1
    return torch.Size(padded)


def _spread(rows: Tensor | None, own: torch.Size, positions: torch.Size, device: torch.device) -> Tensor | None:
    """The rows of an argument, whose positions are `own`, for each of the result's positions."""
    if own.numel() == positions.numel():
        return rows
    return (all_rows(own, device) if rows is None else rows).expand(positions)


def _argument(arg: object, axis: int, positions: torch.Size, device: torch.device) -> object:
    if isinstance(arg, Deferred):
        rows = _spread(arg.recipe.rows, _with_one_at(arg.layout.shape, axis), positions, device)
        return Chosen(arg.recipe.value, rows, arg.flows, arg.recipe)
    if not isinstance(arg, Operand):
        return arg
    arg = arg._replace(value=unexpanded(arg.value))
    own = _with_one_at(arg.value.shape, axis)
    given = Given(arg, axis, is_dense_teacher(arg.value, axis))
    return given if own.numel() == 1 else Chosen(given, _spread(None, own, positions, device))


def is_dense_teacher(operand: Tensor, axis: int) -> bool:
    """Whether it has a value for each token of the vocabulary in several rows."""
    shape = unexpanded(layout_of(operand)).shape
    return 1 < _with_one_at(shape, axis).numel() < shape.numel()


def _outcome(node: Node, layout: Tensor, axis: int, has_teacher: bool, device: torch.device) -> Outcome:
    rows = None if axis == -1 else all_rows(_with_one_at(layout.shape, axis), device)
    recipe = Recipe(layout.ndim + axis, layout.shape[axis], node, rows, stage=Stage.OTHER, has_teacher=has_teacher)
    return recipe, layout


def _layout(op: OpOverload, args: Sequence[object], kwargs: Kwargs) -> Tensor | None:
    """None for arguments that do not fit, whose error stock gives."""
    on_meta = [
        x.layout if isinstance(x, Deferred) else layout_of(x.value) if isinstance(x, Operand) else x for x in args
    ]
    try:
        return op(*on_meta, **kwargs)
    except (RuntimeError, TypeError, ValueError, NotImplementedError):
        return None


def _over_a_stack(op: OpOverload, args: Sequence[object], kwargs: Kwargs, device: torch.device) -> Outcome | None:
    """As in the logarithm of a mixture: `torch.stack([a, b]).logsumexp(0)`."""
    x = args[0]
    if not isinstance(x, Deferred) or x.recipe.stage is not Stage.STACKED or args[1:] not in ([[0]], [[0], False]):
        return None
    layout = _layout(op, args, kwargs)
    node = Node(op, (Chosen(x.recipe.value, None, x.flows), *args[1:]), kwargs)
    return None if layout is None else _outcome(node, layout.contiguous(), x.axis, x.recipe.has_teacher, device)


def describe(
    op: OpOverload, args: Sequence[object], kwargs: Kwargs, has_teacher: bool, device: torch.device
) -> Outcome | None:
    """Each tensor in `args` is a `Deferred` or an `Operand`. For a stack they are its tensors."""
    if op in _OVER_A_STACK:
        return _over_a_stack(op, args, kwargs, device)
    deferred = [arg for arg in args if isinstance(arg, Deferred)]
    first, axis = deferred[0], deferred[0].axis
    for x in deferred:
        is_rows = x.recipe.stage not in (Stage.STACKED, Stage.COLUMNS) and getattr(x.recipe.value, "depth", 0) < DEEPEST
        if not is_rows or (x.axis, x.recipe.width) != (axis, first.recipe.width):
            return None

    function: Callable[..., Tensor] = on_a_copy(op) if is_in_place(op) else op
    layout: Tensor | None
    if op is aten.stack.default:
        if (
            len(deferred) < len(args)
            or any(x.layout.shape != first.layout.shape for x in deferred)
            or first.recipe.axis < 1
        ):
            return None
        function, layout = stack, torch.stack([x.layout for x in deferred]).contiguous()
    elif op in _SOFTMAXES:
        if args[1] not in (axis, first.recipe.axis) or not first.layout.is_floating_point():
            return None
        args, dtype = (first, -1, args[2]), torch.float32 if args[2] else first.layout.dtype
        layout = torch.empty(first.layout.shape, dtype=dtype, device="meta")
    elif op is _torch.aten_to_copy:
        if (kwargs.get("device") or device) != device or kwargs.get("pin_memory") or kwargs.get("memory_format"):
            return None
        kwargs = {"dtype": kwargs.get("dtype") or first.layout.dtype}
        layout = torch.empty_like(first.layout, **kwargs)
    else:
        layout = _layout(op, args, kwargs)
    if layout is None or not layout.numel() or layout.is_complex() or layout.shape[axis] != first.recipe.width:
        return None

    positions = _with_one_at((first.layout if function is stack else layout).shape, axis)
    node = Node(function, [_argument(arg, axis, positions, device) for arg in args], kwargs)
    if len(node.dense) > MOST_DENSE:
        return None
    recipe, layout = _outcome(node, layout, axis, has_teacher, device)
    return recipe._replace(stage=Stage.STACKED) if function is stack else recipe, layout
