"""Puts off an ATen operation on deferred logits, if a recipe can describe its result."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .. import _torch
from .._torch import OpOverload
from ..dispatch.scope import Args, Kwargs
from ..kernels.losses import by_row
from .recipe import RULES, WRITES, Call, Outcome, Recipe, aten, multiply
from .source import State, Storage
from .steps import Step

if TYPE_CHECKING:
    from .tensor import DeferredLogits


def layout_of(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _outcome(op: OpOverload, args: Args, kwargs: Kwargs) -> Outcome | list[Outcome] | tuple[None, Tensor] | None:
    x, source = args[0], args[0].state.source
    if x.state.recipe is None:  # after a write to a view, autograd takes that view of its base again
        layouts = op(layout_of(x), *args[1:], **kwargs) if op.is_view else None
        return (None, layouts) if isinstance(layouts, Tensor) else None
    call = Call(
        op, x.state.recipe, layout_of(x), args[1:], kwargs, x.device, by_row(source.operands).dtype, source.has_head
    )
    if not any(isinstance(leaf, type(x)) for leaf in _torch.tree_leaves(args[1:])):
        return RULES[op](call)
    other = args[1]
    if op is not aten.mul.Tensor or other.state.source is not source or other.state.recipe is None:
        return None
    is_alike = other.shape == x.shape and other.requires_grad == x.requires_grad
    return multiply(call, other.state.recipe, other.dtype) if is_alike else None


def put_off(op: OpOverload, args: Args, kwargs: Kwargs) -> DeferredLogits | list[DeferredLogits] | None:
    """The deferred result of `op`, or None."""
    x, outcome = args[0], _outcome(op, args, kwargs) if op in RULES else None
    if outcome is None:
        return None
    # Other tensors are kept as they are now.
    held = _torch.tree_map_only(
        Tensor, lambda t: t.state.step if type(t) is type(x) else t.detach().clone(), tuple(args)
    )
    is_view = op.is_view or op is _torch.aten_unsafe_view
    layout = None if is_view or isinstance(outcome, list) else outcome[1]
    step = Step(op, held, kwargs, layout)
    storage = x.state.storage if layout is None else Storage(layout.nbytes)
    if layout is not None:
        x.state.source.expect_to_be_kept(layout.nbytes)
    # In a custom Function's forward, where forward-mode AD is off, a detached tensor is about to rejoin the graph.
    head = None if op is aten.detach.default and _torch.is_forward_ad_enabled() else x.state.head

    def deferred(step: Step, recipe: Recipe | None, layout: Tensor) -> DeferredLogits:
        state = State(x.state.source, step, recipe, storage, head)
        return type(x)(state, layout, x.device, x.storage_offset() if is_view else 0)

    # A view of an ordinary tensor is an ordinary tensor, even in inference mode.
    with torch.inference_mode(x.is_inference() if op.is_view else torch.is_inference_mode_enabled()):
        if isinstance(outcome, list):
            return [deferred(Step(operator.getitem, (step, index)), *part) for index, part in enumerate(outcome)]
        return deferred(step, *outcome)


def put_off_write(op: OpOverload, args: Args, kwargs: Kwargs) -> DeferredLogits | None:
    """The tensor that `op` scales in place, still deferred, or None."""
    x, state = args[0], args[0].state
    hidden_from_autograd = x.requires_grad and not torch.is_grad_enabled()
    if not state.source.has_head or hidden_from_autograd or isinstance(args[1], Tensor):
        return None
    outcome = _outcome(WRITES[op], args, kwargs)
    if outcome is None or isinstance(outcome, list):
        return None
    state.source.writes += (Step(op, (state.step, *args[1:]), kwargs),)
    for other in state.source.states:
        if other.storage is state.storage:
            other.recipe = None
    state.recipe = outcome[0]
    return x
