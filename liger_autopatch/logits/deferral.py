"""Puts off an ATen operation on deferred logits, if a recipe can describe its result."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .recipe import RULES, WRITES, Call, aten, multiply
from .source import Buffer, Cell
from .steps import Step


def layout_of(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _outcome(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    x, source = args[0], args[0].cell.source
    if x.cell.recipe is None:  # autograd takes a written view again from its base
        layouts = op(layout_of(x), *args[1:], **kwargs) if op.is_view else None
        return (None, layouts) if isinstance(layouts, Tensor) else None
    call = Call(op, x.cell.recipe, layout_of(x), args[1:], kwargs, x.device, source.values[-1].dtype, source.has_head)
    if not any(isinstance(leaf, type(x)) for leaf in tree_leaves(args[1:])):
        return RULES[op](call)
    other = args[1]
    if op is not aten.mul.Tensor or other.cell.source is not source or other.cell.recipe is None:
        return None
    is_alike = other.shape == x.shape and other.requires_grad == x.requires_grad
    return multiply(call, other.cell.recipe, other.dtype) if is_alike else None


def put_off(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The deferred result of `op`, or None."""
    x, outcome = args[0], _outcome(op, args, kwargs) if op in RULES else None
    if outcome is None:
        return None
    # Other tensors are kept as they are now.
    held = tree_map_only(Tensor, lambda t: t.cell.step if type(t) is type(x) else t.detach().clone(), tuple(args))
    is_view = op.is_view or op is aten._unsafe_view.default
    step = Step(op, held, kwargs, None if is_view else outcome[1])
    buffer = x.cell.buffer if is_view else Buffer(outcome[1].nbytes)
    # In a custom Function's forward, where forward-mode AD is off, a detached tensor is about to rejoin the graph.
    graph = None if op is aten.detach.default and torch._C._is_fwd_grad_enabled() else x.cell.graph

    def deferred(step: Step, recipe: Any, layout: Tensor) -> Tensor:
        cell = Cell(x.cell.source, step, recipe, buffer, graph)
        return type(x)(cell, layout, x.device, x.storage_offset() if is_view else 0)

    # A view of an ordinary tensor is an ordinary tensor, even in inference mode.
    with torch.inference_mode(x.is_inference() if op.is_view else torch.is_inference_mode_enabled()):
        if isinstance(outcome, list):
            return [deferred(Step(operator.getitem, (step, index)), *part) for index, part in enumerate(outcome)]
        return deferred(step, *outcome)


def put_off_write(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The tensor that `op` scales in place, still deferred, or None."""
    x, cell = args[0], args[0].cell
    hidden_from_autograd = x.requires_grad and not torch.is_grad_enabled()
    if not cell.source.has_head or hidden_from_autograd or isinstance(args[1], Tensor):
        return None
    if (outcome := _outcome(WRITES[op], args, kwargs)) is None:
        return None
    cell.source.writes += (Step(op, (cell.step, *args[1:]), kwargs),)
    for other in cell.source.cells:
        if other.buffer is cell.buffer:
            other.recipe = None
    cell.recipe = outcome[0]
    return x
