"""Defers a selection of a few columns of the logits, such as a reranker reads.

A copy of them is computed at once. A view stays deferred, because the script can write through it. `tensor.py`
gives any call that only reads such a view a small plain tensor in its place.
"""

from __future__ import annotations

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch.scope import Args
from liger_autopatch.core.lazy import aten
from liger_autopatch.core.trees import map_tensors
from .chunked import ChunkedRows
from .recorded import RecordedLogits, layout_of
from .rules import RuleCall, RuleResult, RuleResults
from .steps import Columns, Stage

FEWER_BY = 8  # Columns count as few if the vocabulary is at least this many times as large.
MOST_READS = 16  # Each read of a head's columns reads its whole weight, so after this many the logits are computed.
_RESHAPES = (aten.view.default, _torch.aten_unsafe_view)


def _chosen(call: RuleCall, tokens: Tensor, args: Args) -> RuleResult | None:
    """`args` make the same call on a tensor that has only the columns `tokens`."""
    if not call.has_head or not 0 < len(tokens) <= call.summary.width // FEWER_BY:
        return None
    columns = Columns(tokens, call.layout.shape, args)
    layout = call.op(call.layout, *map_tensors(call.args, lambda index: index.to("meta")))
    return RuleResult(call.summary._replace(width=len(tokens), stage=Stage.COLUMNS, columns=columns), layout)


def _are_positions(indices: list[Tensor | None]) -> bool:
    return all(index is None or (type(index) is Tensor and index.dtype == torch.int64) for index in indices)


def choose(call: RuleCall) -> RuleResult | None:
    """The rule for a call that selects a few columns."""
    axis, width, device = call.summary.axis, call.summary.width, call.x.device
    if call.op is aten.select.int and call.is_vocabulary(call.args[0]) and -width <= call.args[1] < width:
        return _chosen(call, torch.full((1,), call.args[1], device=device), (axis, 0))
    if call.op is aten.slice.Tensor and call.args and call.is_vocabulary(call.args[0]):
        span = range(width)[slice(*[*call.args[1:], None, None][:3])]
        return _chosen(call, torch.arange(span.start, span.stop, span.step, device=device), (axis,)) if span else None
    if call.op is aten.index.Tensor and len(indices := list(call.args[0])) > axis and _are_positions(indices):
        indices = [index if index is None else index.to(device, copy=True) for index in indices]
        if (index := indices[axis]) is not None:
            indices[axis] = torch.arange(index.numel(), device=device).view(index.shape)
            return _chosen(call, index.flatten(), (indices,))
    if call.op is aten.index_select.default and call.is_vocabulary(call.args[0]) and _are_positions([call.args[1]]):
        index = call.args[1].flatten().clone()
        return _chosen(call, index, (axis, torch.arange(len(index), device=device)))
    return None


def rearrange(call: RuleCall) -> RuleResults:
    """The rule for a view or a copy of such columns."""
    if call.op is aten.index.Tensor:  # A mask's values decide the shape, which a meta tensor cannot know.
        layouts = layout_of(call.op(torch.empty_like(call.layout, device=call.x.device), *call.args))
    elif call.op.is_view or call.op in (*_RESHAPES, aten.clone.default):
        layouts = call.op(call.layout, *call.args, **call.kwargs)
    else:
        return None
    if isinstance(layouts, Tensor):
        return RuleResult(call.summary, layouts)
    return [RuleResult(call.summary, layout) for layout in layouts]


def compute(logits: RecordedLogits, columns: Columns) -> Tensor:
    """Computes the columns in chunks, and replays on that small tensor every step since they were selected."""
    steps = [logits.state.step]
    while steps[-1] is not steps[0].base:
        steps += steps[-1].inputs
    rows = ChunkedRows(logits, steps[-1].inputs[0], columns.shape)
    x = rows.shaped(rows.run(lambda z: [z[:, columns.tokens]])[0])
    for step in reversed(steps):
        assert step.op is not None
        if step.op in _RESHAPES:  # The small tensor has other strides, so a view might not be possible.
            x = x.reshape(*step.args[1:])
        elif step.op is not aten.detach.default:  # `rows` has already decided whether there is a gradient.
            x = step.op(x, *(columns.args if step is steps[-1] else step.args[1:]))
    return x.contiguous()
