"""Records an ATen operation on deferred logits as a step, and returns its deferred result."""

from __future__ import annotations

import operator

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core._torch import OpOverload
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.lazy import aten
from liger_autopatch.core.trees import leaves_of, map_tensors
from . import columns, elementwise
from .recorded import RecordedLogits, is_deferred, layout_of
from .rules import MOVES, RULES, WRITES, RuleCall, RuleResult, RuleResults, multiply
from .source import Heads, LogitsState, Storage
from .steps import LogitsStep, Stage


def _apply_rule(op: OpOverload, args: Args, kwargs: Kwargs) -> RuleResults:
    x, summary = args[0], args[0].state.summary
    if summary is None:  # After a write to a view, autograd takes that view of its base again.
        layout = op(layout_of(x), *args[1:], **kwargs) if op.is_view else None
        return RuleResult(None, layout) if isinstance(layout, Tensor) else None
    call = RuleCall(op, x, summary, layout_of(x), args[1:], kwargs)
    if any(isinstance(leaf, RecordedLogits) for leaf in leaves_of(call.args)):
        return multiply(call) if op is aten.mul.Tensor else None
    if summary.stage in (Stage.COLUMNS, Stage.STACKED) and op in (aten.detach.default, aten.alias.default):
        return RuleResult(summary, call.layout)
    if summary.stage is Stage.COLUMNS:
        return columns.rearrange(call)
    has_rule = summary.stage is not Stage.STACKED and (summary.stage is not Stage.OTHER or op in MOVES)
    return (columns.choose(call) or RULES[op](call)) if has_rule else None


def _recorded(arg: Tensor) -> LogitsStep | Tensor:
    """A plain tensor, such as an index, is copied because the script may change it later."""
    return arg.state.step if isinstance(arg, RecordedLogits) else arg.detach().clone()


def _defer_by_rule(op: OpOverload, args: Args, kwargs: Kwargs) -> RecordedLogits | list[RecordedLogits] | None:
    x, result = args[0], _apply_rule(op, args, kwargs)
    if result is None:
        return None
    # In a custom Function's forward, where forward-mode AD is off, a detached tensor is about to rejoin the graph.
    is_detached = op is aten.detach.default and _torch.is_forward_ad_enabled()
    heads: Heads = dict.fromkeys(x.state.heads) if is_detached else x.state.heads
    if isinstance(result, list):
        parts = LogitsStep(None, op, map_tensors(args, _recorded), kwargs, only_moves_rows=True)
        return [
            _view(x, op, heads, LogitsStep(summary, operator.getitem, (parts, at), only_moves_rows=True), layout)
            for at, (summary, layout, _) in enumerate(result)
        ]
    summary, layout, recorded = result
    recorded = recorded or map_tensors(args, _recorded)
    only_moves = op in MOVES and layout.dtype == x.dtype and (summary is None or summary.width == x.state.summary.width)
    if op.is_view or op is _torch.aten_unsafe_view:
        return _view(x, op, heads, LogitsStep(summary, op, recorded, kwargs, None, only_moves), layout)
    step = LogitsStep(summary, op, recorded, kwargs, layout, only_moves)
    return x.of(LogitsState(heads, step, Storage(layout.nbytes)), layout, x.device)


def _view(x: RecordedLogits, op: OpOverload, heads: Heads, step: LogitsStep, layout: Tensor) -> RecordedLogits:
    # A view is an inference tensor only if its base is one, even in inference mode.
    with torch.inference_mode(x.is_inference() if op.is_view else torch.is_inference_mode_enabled()):
        return x.of(LogitsState(heads, step, x.state.storage), layout, x.device, int(x.storage_offset()))


def _defer_scaling(op: OpOverload, args: Args, kwargs: Kwargs) -> RecordedLogits | None:
    """The tensor that `op` scales in place, still deferred, or None."""
    x, state = args[0], args[0].state
    hidden_from_autograd = x.requires_grad and not torch.is_grad_enabled()
    if not state.source.has_head or len(state.heads) > 1 or hidden_from_autograd or isinstance(args[1], Tensor):
        return None
    result = _apply_rule(WRITES[op], args, kwargs)
    if not isinstance(result, RuleResult):
        return None
    for other in state.source.states:
        if other.storage is state.storage:
            other.summary = None
    state.become(state.heads, LogitsStep(result.summary, op, (state.step, *args[1:]), kwargs))
    state.source.writes += (state.step,)
    return x


def defer(op: OpOverload, args: Args, kwargs: Kwargs) -> RecordedLogits | list[RecordedLogits] | None:
    """The deferred result of `op`, or None."""
    if op is aten.mul.Tensor and not is_deferred(args[0]):
        args = args[::-1]
    if op is aten.add.Tensor and type(args[1]) is int and args[1] == 0:
        return None  # Users are told that `+ 0` gives a plain tensor.
    if (op in RULES or op in WRITES) and is_deferred(args[0]) and args[0].state.can_defer():
        result = (_defer_scaling if op in WRITES else _defer_by_rule)(op, args, kwargs)
        if result is not None:
            return result
    return elementwise.defer(op, args, kwargs) if elementwise.covers(op) else None
