"""Defers an operation on each element, or on each row, that no rule in `rules.py` can summarise.

Its arguments may be the logits of several heads, and plain tensors that broadcast to them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core._torch import OpOverload
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.lazy import aten
from liger_autopatch.core.runtime import PLAIN_TYPES
from .operand import Operand, is_dense_teacher, positions_of, unexpanded
from .program import DEEPEST
from .recorded import RecordedLogits, is_deferred, layout_of, needs_gradient
from .rules import SOFTMAXES, all_rows
from .source import Heads, LogitsState, Storage
from .steps import ROW_STAGES, LogitsStep, LogitsSummary, RowMap, Stage

NAMES = (
    "add sub rsub mul div neg abs pow sqrt exp expm1 log log1p tanh sigmoid xlogy logaddexp minimum maximum clamp "
    "clamp_min clamp_max relu nan_to_num where masked_fill eq ne lt le gt ge isnan isinf logical_not logical_and "
    "logical_or bitwise_not bitwise_and bitwise_or"
).split()
MOST_DENSE = 4  # A chain may copy this many operands as large as the logits. `F.kl_div` takes two of a teacher.
_OVER_A_STACK = (aten.logsumexp.default, aten.sum.dim_IntList, aten.mean.dim)
_ELEMENTWISE = frozenset(getattr(aten, name) for name in NAMES)
_IN_PLACE = frozenset(getattr(aten, f"{name}_") for name in NAMES if name != "where" and hasattr(aten, f"{name}_"))
_MOST_LAYOUTS = 1024
_layouts: dict[tuple[object, ...], Tensor] = {}  # torch finds a meta result in Python, which is slow.


def is_in_place(op: OpOverload) -> bool:
    return op.overloadpacket in _IN_PLACE


def covers(op: OpOverload) -> bool:
    others = (*SOFTMAXES, *_OVER_A_STACK, _torch.aten_to_copy, aten.stack.default)
    return op.overloadpacket in _ELEMENTWISE or op in others or is_in_place(op)


@functools.cache
def _on_a_copy(op: OpOverload) -> Callable[..., Tensor]:
    def call(x: Tensor, *args: object, **kwargs: object) -> Tensor:
        return op(x.clone(), *args, **kwargs)

    vars(call)["__wrapped__"] = op
    return call


def _stack(*tensors: Tensor) -> Tensor:
    return torch.stack(tensors)


def _joined_heads(deferred: Sequence[RecordedLogits]) -> Heads:
    heads: Heads = {}
    for x in deferred:
        for source, head in x.state.heads.items():
            heads[source] = heads.get(source) or (head if needs_gradient(x) else None)
    return heads


def _can_combine(x: Tensor, logits: RecordedLogits) -> bool:
    is_readable = type(x) in (*PLAIN_TYPES, type(logits)) and x.layout is torch.strided and not x.is_nested
    return is_readable and (x.device == logits.device or (x.ndim == 0 and x.is_cpu))


def _may_be_replaced(x: RecordedLogits) -> bool:
    """Whether a write to `x` is visible through no other tensor, and is recorded by autograd."""
    is_alone = all(other is x.state or other.storage is not x.state.storage for other in x.state.source.states)
    return is_alone and (needs_gradient(x) or not x.requires_grad)


def _snapshot(x: Tensor, axis: int) -> Operand:
    value = (x.read() if isinstance(x, RecordedLogits) else x).detach()
    value = value.clone() if needs_gradient(x) else unexpanded(value).clone().expand(x.shape)
    return Operand(x, value, axis, torch.is_grad_enabled())


def _result_layout(op: OpOverload, args: Args, kwargs: Kwargs, x: RecordedLogits, axis: int) -> Tensor | None:
    """The result as a meta tensor. None leaves the call to stock, which raises if the arguments do not fit."""
    tensors = [arg.value if isinstance(arg, Operand) else arg for arg in args]
    args = tuple(layout_of(arg) if isinstance(arg, Tensor) else arg for arg in tensors)
    if op is aten.stack.default:
        fits = all(is_deferred(each) and each.shape == x.shape for each in tensors) and x.ndim + axis > 0
        return torch.stack(args).contiguous() if fits else None
    if op in SOFTMAXES:
        fits = args[1] in (axis, x.ndim + axis) and x.is_floating_point()
        return torch.empty(x.shape, dtype=torch.float32 if args[2] else x.dtype, device="meta") if fits else None
    if op is _torch.aten_to_copy:
        moves = (kwargs.get("device") or x.device) != x.device or kwargs.get("pin_memory")
        return None if moves or kwargs.get("memory_format") else torch.empty_like(args[0], dtype=kwargs.get("dtype"))
    key = op, torch.get_default_dtype(), *kwargs, *map(_described, (*args, *kwargs.values()))
    if (layout := _layouts.get(key)) is None:
        try:
            layout = op(*args, **kwargs)
        except (RuntimeError, TypeError, ValueError, NotImplementedError):
            return None
        if len(_layouts) >= _MOST_LAYOUTS:
            _layouts.clear()
        _layouts[key] = layout
    return layout_of(layout.contiguous() if op in _OVER_A_STACK else layout)


def _described(arg: object) -> tuple[object, ...]:
    return (arg.shape, arg.stride(), arg.dtype) if isinstance(arg, Tensor) else (type(arg), repr(arg))


def _mapped(arg: object, axis: int, positions: torch.Size, device: torch.device) -> object:
    """An argument as the step records it, with the row of it that is broadcast to each of the result's positions."""

    def broadcast(rows: Tensor | None, own: torch.Size) -> Tensor | None:
        if own.numel() == positions.numel():
            return rows
        return (all_rows(own, device) if rows is None else rows).expand(positions)

    if is_deferred(arg) and (summary := arg.state.summary):
        rows = None if summary.stage is Stage.STACKED else broadcast(summary.rows, positions_of(arg.shape, axis))
        return RowMap(arg.state.step, rows, needs_gradient(arg))
    if isinstance(arg, Operand) and (own := positions_of(unexpanded(arg.value).shape, axis)).numel() != 1:
        return RowMap(arg, broadcast(None, own))
    return arg


def _step(
    op: OpOverload, args: Args, kwargs: Kwargs, deferred: Sequence[RecordedLogits], first: LogitsSummary,
    has_teacher: bool,
) -> LogitsStep | None:  # fmt: skip
    x, is_stack = deferred[0], op is aten.stack.default
    axis = first.axis - x.ndim  # Broadcasting counts axes from the end.
    if op in _OVER_A_STACK:  # The logarithm of a mixture is written `torch.stack([a, b]).logsumexp(0)`.
        fits = first.stage is Stage.STACKED and args[1:] in (([0],), ([0], False))
    else:
        fits = all(
            (own := each.state.summary) is not None
            and own.stage in ROW_STAGES
            and (own.axis - each.ndim, own.width) == (axis, first.width)
            and each.state.step.depth < DEEPEST
            for each in deferred
        )
    if not fits:
        return None
    args = tuple(_snapshot(arg, axis) if isinstance(arg, Tensor) and not is_deferred(arg) else arg for arg in args)
    layout = _result_layout(op, args, kwargs, x, axis)
    if layout is None or not layout.numel() or layout.is_complex() or layout.shape[axis] != first.width:
        return None
    rows = None if axis == -1 else all_rows(positions_of(layout.shape, axis), x.device)
    stage = Stage.STACKED if is_stack else Stage.OTHER
    summary = LogitsSummary(layout.ndim + axis, first.width, rows, stage=stage, has_teacher=has_teacher)
    positions = positions_of((x if is_stack else layout).shape, axis)
    function = _stack if is_stack else _on_a_copy(op) if is_in_place(op) else op
    return LogitsStep(summary, function, tuple(_mapped(arg, axis, positions, x.device) for arg in args), kwargs, layout)


def defer(op: OpOverload, args: Args, kwargs: Kwargs) -> RecordedLogits | None:
    if op is aten.stack.default:
        if args[1:] not in ((), (0,)):
            return None
        args = tuple(args[0])
    deferred = [arg for arg in args if is_deferred(arg)]
    others = [arg for arg in args if isinstance(arg, Tensor) and not is_deferred(arg)]
    if not deferred or any(isinstance(value, Tensor) for value in kwargs.values()):
        return None
    x, heads = deferred[0], _joined_heads(deferred)
    summaries = [each.state.summary for each in deferred if each.state.summary is not None]
    if len(summaries) < len(deferred) or (is_in_place(op) and not (x is args[0] and _may_be_replaced(x))):
        return None
    if not all(_can_combine(each, x) for each in (*deferred, *others)):
        return None
    is_captured = x.state.source.origin.is_captured
    if not all(source.has_head and source.can_defer() and source.origin.is_captured == is_captured for source in heads):
        return None
    dense = [other for other in others if is_dense_teacher(other, summaries[0].axis - x.ndim)]
    if any(map(needs_gradient, dense)):  # A dense student's copy and gradient would take more memory than these logits.
        return None
    has_teacher = len(heads) > 1 or bool(dense) or any(summary.has_teacher for summary in summaries)
    if has_teacher and all(source.distillation is None for source in heads):
        return None
    step = _step(op, tuple(args), kwargs, deferred, summaries[0], has_teacher)
    if step is None or step.layout is None or len(step.dense) > MOST_DENSE:
        return None
    if is_in_place(op):
        x.state.become(heads, step)
        return x
    return x.of(LogitsState(heads, step, Storage(step.layout.nbytes)), step.layout, x.device)
