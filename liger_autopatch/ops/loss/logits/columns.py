"""A few columns of the logits, as a reranker reads them.

A copy of them is computed at once. A view stays deferred, because the script can write through it, and any call
that only reads it gets a small ordinary tensor in its place.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch.scope import Args
from .expression import Node
from .recipe import Call, Columns, Outcome, Recipe, Stage, aten, layout_of

FEWER_BY = 8  # times, than the vocabulary
MOST_READS = 16  # of one head's logits. Each reads the whole weight, so a script that goes on is better off with all.


def _chosen(call: Call, columns: Tensor, args: Args) -> Outcome | None:
    """`args` are the call's, for a tensor that has only `columns`."""
    recipe, count = call.recipe, len(columns)
    if not call.has_head or not 0 < count <= recipe.width // FEWER_BY:
        return None
    on_meta = _torch.tree_map_only(Tensor, lambda index: index.to("meta"), call.args)
    node = Node(aten.index.Tensor, (recipe.value, [None, columns]))
    rows = Recipe(recipe.axis, count, node, recipe.rows, stage=Stage.OTHER, has_teacher=recipe.has_teacher)
    found = Columns(rows, call.layout.shape, ((call.op, args),))
    return rows._replace(stage=Stage.COLUMNS, columns=found), call.op(call.layout, *on_meta)


def _are_positions(indices: list[Tensor | None]) -> bool:
    return all(index is None or (type(index) is Tensor and index.dtype == torch.int64) for index in indices)


def choose(call: Call) -> Outcome | None:
    axis, everything = call.recipe.axis, range(call.recipe.width)
    if (
        call.op is aten.select.int
        and call.is_vocabulary(call.args[0])
        and -len(everything) <= call.args[1] < len(everything)
    ):
        return _chosen(call, torch.full((1,), call.args[1], device=call.device), (axis, 0))
    if call.op is aten.slice.Tensor and call.args and call.is_vocabulary(call.args[0]):
        span = everything[slice(*[*call.args[1:], None, None][:3])]
        return (
            _chosen(call, torch.arange(span.start, span.stop, span.step, device=call.device), (axis,)) if span else None
        )
    if call.op is aten.index.Tensor and len(indices := list(call.args[0])) > axis and _are_positions(indices):
        indices = [index if index is None else index.to(call.device, copy=True) for index in indices]
        if (index := indices[axis]) is not None:
            indices[axis] = torch.arange(index.numel(), device=call.device).view(index.shape)
            return _chosen(call, index.flatten(), (indices,))
    if call.op is aten.index_select.default and call.is_vocabulary(call.args[0]) and _are_positions([call.args[1]]):
        index = call.args[1].flatten().clone()
        return _chosen(call, index, (axis, torch.arange(len(index), device=call.device)))
    return None


def rearrange(call: Call) -> Outcome | list[Outcome] | None:
    """A view or a copy of such columns."""
    found = call.recipe.columns
    is_reshape = call.op in (aten.view.default, _torch.aten_unsafe_view)
    is_index = call.op is aten.index.Tensor
    if found is None or not (call.op.is_view or is_reshape or is_index or call.op is aten.clone.default):
        return None

    def then(*calls: tuple[Callable[..., Tensor], Args]) -> Recipe:
        return call.recipe._replace(columns=found._replace(then=(*found.then, *calls)))

    if is_index:  # a mask's values decide the shape
        layouts = layout_of(call.op(torch.empty_like(call.layout, device=call.device), *call.args))
    else:
        layouts = call.op(call.layout, *call.args, **call.kwargs)
    own = (torch.reshape if is_reshape else call.op, call.args)  # the small tensor has other strides
    if isinstance(layouts, Tensor):
        return then(own), layouts
    return [(then(own, (operator.getitem, (at,))), layout) for at, layout in enumerate(layouts)]
