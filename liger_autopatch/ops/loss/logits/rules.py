"""The rules that summarise an operation's result as some of the head's rows, transformed, perhaps through a softmax.

A rule returns None if it cannot. The operation may then still be deferred by `elementwise.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core._torch import OpOverload
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.lazy import aten
from liger_autopatch.ops.loss.launchers import by_row
from liger_autopatch.ops.loss.softmax_kernel import Transform
from .operand import Operand
from .recorded import RecordedLogits, needs_gradient
from .steps import LogitsSummary, Offset, RowMap, Stage

SOFTMAXES = (_torch.aten_softmax, _torch.aten_log_softmax)


def all_rows(positions: torch.Size, device: torch.device) -> Tensor:
    return torch.arange(positions.numel(), device=device).view(positions)


class RuleResult(NamedTuple):
    summary: LogitsSummary | None
    layout: Tensor  # the result as a meta tensor
    args: Args | None = None  # the step's arguments, if the rule has recorded them itself


RuleResults: TypeAlias = RuleResult | list[RuleResult] | None


class RuleCall(NamedTuple):
    """An ATen call whose first argument, `x`, is deferred."""

    op: OpOverload
    x: RecordedLogits
    summary: LogitsSummary
    layout: Tensor  # `x` as a meta tensor
    args: Args  # the other arguments
    kwargs: Kwargs

    @property
    def has_head(self) -> bool:
        return self.x.state.source.has_head

    @property
    def head_dtype(self) -> torch.dtype:
        return by_row(self.x.state.source.operands).dtype

    def is_vocabulary(self, axis: int) -> bool:
        return axis % self.layout.ndim == self.summary.axis

    def like_input(self, summary: LogitsSummary, dtype: torch.dtype | None = None) -> RuleResult:
        memory_format = self.kwargs.get("memory_format") or torch.preserve_format
        return RuleResult(summary, torch.empty_like(self.layout, dtype=dtype, memory_format=memory_format))

    def combined(self, summary: LogitsSummary, operand: Operand, rows: Tensor | None = None) -> RuleResult:
        """The result of a call on these rows of `x` and on an operand, which may have a gradient of its own."""
        result = self.like_input(summary, torch.promote_types(self.layout.dtype, operand.value.dtype))
        return result._replace(args=(RowMap(self.x.state.step, rows, needs_gradient(self.x)), operand))

    def rows(self) -> Tensor:
        if self.summary.rows is not None:
            return self.summary.rows
        return all_rows(torch.Size((*self.layout.shape[:-1], 1)), self.x.device)


def _same(call: RuleCall) -> RuleResult:
    return RuleResult(call.summary, call.layout)


def _copy(call: RuleCall) -> RuleResult | None:
    own = call.x.device
    dtype, device = call.kwargs.get("dtype") or call.layout.dtype, call.kwargs.get("device") or own
    stays = device == own or (device.type == own.type == "cpu" and device.index is None)
    if not stays or dtype not in (call.layout.dtype, call.head_dtype, torch.float32) or call.kwargs.get("pin_memory"):
        return None
    if dtype != call.layout.dtype and call.summary.stage is Stage.OTHER:
        return None
    return call.like_input(call.summary, dtype)


def _reshape(call: RuleCall) -> RuleResult | None:
    summary, layout = call.summary, call.op(call.layout, *call.args)
    if summary.axis != call.layout.ndim - 1 or layout.ndim == 0 or layout.shape[-1] != summary.width:
        return None
    rows = None if summary.rows is None else summary.rows.reshape(*layout.shape[:-1], 1)
    return RuleResult(summary._replace(axis=layout.ndim - 1, rows=rows), layout)


def _rearrange(call: RuleCall) -> RuleResults:
    """A view that leaves the vocabulary whole. The same view of the row numbers says which rows it has."""
    layouts = call.op(call.layout, *call.args, **call.kwargs)
    is_list = isinstance(layouts, (list, tuple))
    if not is_list and (layouts.shape, layouts.stride()) == (call.layout.shape, call.layout.stride()):
        return RuleResult(call.summary, layouts)
    spread = call.op(call.rows().expand(call.layout.shape), *call.args, **call.kwargs)
    results = []
    for layout, rows in zip(layouts, spread, strict=True) if is_list else [(layouts, spread)]:
        axes = [axis for axis in range(rows.ndim) if rows.stride(axis) == 0 and rows.shape[axis] == call.summary.width]
        if len(axes) != 1 or not rows.numel():
            return None
        results.append(RuleResult(call.summary._replace(axis=axes[0], rows=rows.narrow(axes[0], 0, 1)), layout))
    return results if is_list else results[0]


def _slice(call: RuleCall) -> RuleResults:
    defaults: Args = (0, None, None, 1)
    axis, start, _, step = [*call.args, *defaults[len(call.args) :]]
    layout = call.op(call.layout, *call.args)
    if not call.is_vocabulary(axis) or layout.shape == call.layout.shape:
        return _rearrange(call)
    # Dropping the padding at a vocabulary's end is dropping rows of the weight.
    summary = call.summary
    if start or step != 1 or summary.stage is not Stage.LOGITS or summary.shift or layout.shape[axis] < 2:
        return None
    return RuleResult(summary._replace(width=layout.shape[axis]), layout)


def _index(call: RuleCall) -> RuleResult | None:
    summary = call.summary
    indices = (
        call.args[0] if call.op is aten.index.Tensor else [*[None] * (call.args[0] % call.layout.ndim), call.args[1]]
    )
    given = [index for index in indices if index is not None]
    reach = len(indices) + sum(index.ndim - 1 for index in given if index.dtype == torch.bool)
    only_rows = summary.axis == call.layout.ndim - 1 and reach <= summary.axis
    if not only_rows or any(type(index) is not Tensor for index in given):
        return None
    if not call.has_head and any(index.dtype != torch.bool for index in given):  # A row could come twice.
        return None
    rows = call.op(call.rows(), *call.args)
    if not rows.numel() or not (call.layout.is_contiguous() or (len(given) == len(indices) == 1 and rows.ndim == 2)):
        return None
    layout = torch.empty((*rows.shape[:-1], summary.width), dtype=call.layout.dtype, device="meta")
    return RuleResult(summary._replace(axis=rows.ndim - 1, rows=rows), layout)


def _scale(call: RuleCall) -> RuleResult | None:
    number = call.args[0] if call.args else -1
    if type(number) not in (int, float) or number == 0 or not math.isfinite(number) or call.kwargs:
        return None
    factor, summary = 1 / number if call.op.overloadpacket is aten.div else number, call.summary
    if summary.stage is not Stage.LOGITS:
        return call.like_input(call.summary._replace(factor=summary.factor * factor))
    scale, cap = summary.transform
    transform = Transform(scale * factor) if cap is None else Transform(scale, cap * factor)
    return call.like_input(summary._replace(transform=transform))


def _tanh(call: RuleCall) -> RuleResult | None:
    scale, cap = call.summary.transform
    if call.summary.stage is not Stage.LOGITS or cap is not None:
        return None
    return call.like_input(call.summary._replace(transform=Transform(scale, 1.0)))


def _add_bias(call: RuleCall) -> RuleResult | None:
    bias, summary = call.args[0], call.summary
    is_untouched = summary.stage is Stage.LOGITS and summary.transform == Transform() and summary.shift is None
    if type(bias) not in (Tensor, torch.nn.Parameter) or call.kwargs or not is_untouched or not call.has_head:
        return None
    is_row = 0 < bias.ndim <= call.layout.ndim and bias.numel() == bias.shape[-1] == summary.width
    fits = is_row and call.is_vocabulary(-1) and bias.device == call.x.device
    if not fits or bias.dtype not in (call.head_dtype, torch.float32):
        return None
    shift = Operand(bias)
    return call.combined(summary._replace(shift=shift), shift)


def _subtract(call: RuleCall) -> RuleResult | None:
    """A log-softmax written out: the logits minus their logsumexp, or minus any other number for each row."""
    other, summary = call.args[0], call.summary
    if type(other) is not Tensor or call.kwargs or summary.stage is not Stage.LOGITS or not call.is_vocabulary(-1):
        return None
    fits = other.shape == (*call.layout.shape[:-1], 1) and other.device == call.x.device
    if not fits or other.dtype not in (call.layout.dtype, torch.float32):
        return None
    offset = Offset(Operand(other), summary.rows)
    return call.combined(summary._replace(stage=Stage.LOG_PROBABILITIES, rows=None, offset=offset), *offset)


def _softmax(call: RuleCall) -> RuleResult | None:
    axis, widens = call.args
    if call.summary.stage is not Stage.LOGITS or not call.is_vocabulary(axis):
        return None
    stage = Stage.LOG_PROBABILITIES if call.op is _torch.aten_log_softmax else Stage.PROBABILITIES
    layout = torch.empty(call.layout.shape, dtype=torch.float32 if widens else call.layout.dtype, device="meta")
    return RuleResult(call.summary._replace(stage=stage), layout)


def _exp(call: RuleCall) -> RuleResult | None:
    if call.summary.stage is not Stage.LOG_PROBABILITIES or call.summary.factor != 1:
        return None
    return call.like_input(call.summary._replace(stage=Stage.PROBABILITIES))


def multiply(call: RuleCall) -> RuleResult | None:
    """The elementwise product of two deferred tensors, as in an entropy."""
    x, y, summary, other = call.x, call.args[0], call.summary, call.args[0].state.summary
    is_alike = (y.shape, y.requires_grad) == (x.shape, x.requires_grad)
    if other is None or y.state.source is not x.state.source or not is_alike:
        return None
    stage = {
        frozenset({Stage.PROBABILITIES, Stage.LOGITS}): Stage.WEIGHTED_LOGITS,
        frozenset({Stage.PROBABILITIES, Stage.LOG_PROBABILITIES}): Stage.WEIGHTED_LOG_PROBABILITIES,
    }.get(frozenset({summary.stage, other.stage}))
    if stage is None or not summary.has_same_logits(other):
        return None
    summary = summary._replace(stage=stage, factor=summary.factor * other.factor)
    return call.like_input(summary, torch.promote_types(x.dtype, y.dtype))


Rule: TypeAlias = Callable[[RuleCall], RuleResults]
# These select or rearrange rows, so they apply whatever the rows hold.
MOVES: dict[OpOverload, Rule] = {
    **dict.fromkeys((aten.detach.default, aten.alias.default), _same),
    **dict.fromkeys((_torch.aten_to_copy, aten.clone.default), _copy),
    **dict.fromkeys((aten.view.default, _torch.aten_unsafe_view), _reshape),
    **dict.fromkeys((aten.select.int, aten.unbind.int, aten.split.Tensor, aten.split_with_sizes.default), _rearrange),
    **dict.fromkeys((aten.transpose.int, aten.t.default, aten.permute.default), _rearrange),
    **dict.fromkeys((aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.default), _rearrange),
    **dict.fromkeys((aten.index.Tensor, aten.index_select.default), _index),
    aten.slice.Tensor: _slice,
}
RULES: dict[OpOverload, Rule] = {
    **MOVES,
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar, aten.neg.default), _scale),
    **dict.fromkeys(SOFTMAXES, _softmax),
    aten.tanh.default: _tanh,
    aten.add.Tensor: _add_bias,
    aten.sub.Tensor: _subtract,
    aten.exp.default: _exp,
}
# These in-place operations are deferred by the rules of their out-of-place forms.
WRITES: dict[Callable[..., Tensor], OpOverload] = {aten.mul_.Tensor: aten.mul.Tensor, aten.div_.Tensor: aten.div.Tensor}
