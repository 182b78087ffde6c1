"""Puts off an ATen operation on deferred logits, if a recipe can describe its result."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core._torch import OpOverload
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.runtime import PLAIN_TYPES
from liger_autopatch.ops.loss.launchers import by_row
from . import columns, elementwise
from .elementwise import Deferred
from .expression import Operand
from .recipe import MOVES, RULES, WRITES, Call, Outcome, Recipe, Stage, aten, layout_of, multiply
from .source import Heads, State, Storage
from .steps import Step

if TYPE_CHECKING:
    from .tensor import DeferredLogits


def is_deferred(value: object) -> TypeGuard[DeferredLogits]:
    state = getattr(value, "state", None)
    return isinstance(state, State) and not state.source.is_dense


def _flows(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def _outcome(op: OpOverload, args: Args, kwargs: Kwargs) -> Outcome | list[Outcome] | tuple[None, Tensor] | None:
    x, source = args[0], args[0].state.source
    recipe = x.state.recipe
    if recipe is None:  # after a write to a view, autograd takes that view of its base again
        layouts = op(layout_of(x), *args[1:], **kwargs) if op.is_view else None
        return (None, layouts) if isinstance(layouts, Tensor) else None
    head_dtype = by_row(source.operands).dtype
    call = Call(op, recipe, layout_of(x), args[1:], kwargs, x.device, head_dtype, source.has_head, _flows(x))
    if not any(isinstance(leaf, type(x)) for leaf in _torch.tree_leaves(args[1:])):
        if recipe.stage in (Stage.COLUMNS, Stage.STACKED) and op in (aten.detach.default, aten.alias.default):
            return recipe, call.layout
        if recipe.stage is Stage.COLUMNS:
            return columns.rearrange(call)
        is_known = recipe.stage is not Stage.STACKED and (recipe.stage is not Stage.OTHER or op in MOVES)
        return (columns.choose(call) or RULES[op](call)) if is_known else None
    other = args[1]
    if op is not aten.mul.Tensor or other.state.source is not source or other.state.recipe is None:
        return None
    is_alike = other.shape == x.shape and other.requires_grad == x.requires_grad
    return multiply(call, other.state.recipe, other.dtype) if is_alike else None


def _deferred(like: DeferredLogits, heads: Heads, step: Step, recipe: Recipe | None, layout: Tensor) -> DeferredLogits:
    return type(like)(State(heads, step, recipe, Storage(layout.nbytes)), layout, like.device)


def _put_off_by_rule(op: OpOverload, args: Args, kwargs: Kwargs) -> DeferredLogits | list[DeferredLogits] | None:
    x, outcome = args[0], _outcome(op, args, kwargs)
    if outcome is None:
        return None
    # Other tensors are kept as they are now.
    held = _torch.tree_map_only(
        Tensor, lambda t: t.state.step if type(t) is type(x) else t.detach().clone(), tuple(args)
    )
    # In a custom Function's forward, where forward-mode AD is off, a detached tensor is about to rejoin the graph.
    is_detached = op is aten.detach.default and _torch.is_forward_ad_enabled()
    heads: Heads = dict.fromkeys(x.state.heads) if is_detached else x.state.heads
    if not (op.is_view or op is _torch.aten_unsafe_view or isinstance(outcome, list)):
        return _deferred(x, heads, Step(op, held, kwargs, outcome[1]), *outcome)

    def view(step: Step, recipe: Recipe | None, layout: Tensor) -> DeferredLogits:
        return type(x)(State(heads, step, recipe, x.state.storage), layout, x.device, x.storage_offset())

    step = Step(op, held, kwargs)
    # A view of an ordinary tensor is an ordinary tensor, even in inference mode.
    with torch.inference_mode(x.is_inference() if op.is_view else torch.is_inference_mode_enabled()):
        if isinstance(outcome, list):
            return [view(Step(operator.getitem, (step, index)), *part) for index, part in enumerate(outcome)]
        return view(step, *outcome)


def _put_off_scaling(op: OpOverload, args: Args, kwargs: Kwargs) -> DeferredLogits | None:
    """The tensor that `op` scales in place, still deferred, or None."""
    x, state = args[0], args[0].state
    hidden_from_autograd = x.requires_grad and not torch.is_grad_enabled()
    if not state.source.has_head or len(state.heads) > 1 or hidden_from_autograd or isinstance(args[1], Tensor):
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


def _snapshot(x: Tensor) -> Operand:
    value = (x if type(x) in PLAIN_TYPES else x.value("")).detach()  # type: ignore[attr-defined]
    value = value.clone() if _flows(x) else elementwise.unexpanded(value).clone().expand(x.shape)
    return Operand.of(x, value, torch.is_grad_enabled())


def _joined_heads(deferred: Sequence[DeferredLogits]) -> Heads:
    heads: Heads = {}
    for x in deferred:
        for source, head in x.state.heads.items():
            heads[source] = heads.get(source) or (head if _flows(x) else None)
    return heads


def _is_plain_beside(x: Tensor, logits: DeferredLogits) -> bool:
    is_readable = type(x) in (*PLAIN_TYPES, type(logits)) and x.layout is torch.strided and not x.is_nested
    return is_readable and (x.device == logits.device or (x.ndim == 0 and x.is_cpu))


def _may_be_replaced(x: DeferredLogits) -> bool:
    """Whether a write to it can be seen through nothing else, and is recorded by autograd."""
    is_alone = all(other is x.state or other.storage is not x.state.storage for other in x.state.source.states)
    return is_alone and (_flows(x) or not x.requires_grad)


def _put_off_elementwise(op: OpOverload, args: Args, kwargs: Kwargs) -> DeferredLogits | None:
    if op is aten.stack.default:
        if args[1:] not in ((), (0,)):
            return None
        args = tuple(args[0])
    deferred = [arg for arg in args if is_deferred(arg)]
    others = [arg for arg in args if isinstance(arg, Tensor) and not is_deferred(arg)]
    if not deferred or any(isinstance(value, Tensor) for value in kwargs.values()):
        return None
    x, heads, is_in_place = deferred[0], _joined_heads(deferred), elementwise.is_in_place(op)
    recipes = [each.state.recipe for each in deferred if each.state.recipe is not None]
    if len(recipes) < len(deferred) or (is_in_place and not (x is args[0] and _may_be_replaced(x))):
        return None
    if not all(_is_plain_beside(each, x) for each in (*deferred, *others)):
        return None
    if not all(
        s.has_head and s.can_defer() and s.origin.is_captured == x.state.source.origin.is_captured for s in heads
    ):
        return None
    dense = [other for other in others if elementwise.is_dense_teacher(other, recipes[0].axis - x.ndim)]
    if any(map(_flows, dense)):  # a dense student: its copy and gradient would take more than these logits
        return None
    has_teacher = len(heads) > 1 or bool(dense) or any(recipe.has_teacher for recipe in recipes)
    if has_teacher and all(source.distillation is None for source in heads):
        return None

    described: list[object] = []
    held: list[object] = []
    for arg in args:
        if is_deferred(arg) and arg.state.recipe is not None:
            described.append(Deferred(arg.state.recipe, layout_of(arg), _flows(arg)))
            held.append(arg.state.step)
        elif isinstance(arg, Tensor):
            described.append(operand := _snapshot(arg))
            held.append(operand.value)
        else:
            described.append(arg)
            held.append(arg)
    outcome = elementwise.describe(op, described, kwargs, has_teacher, x.device)
    if outcome is None:
        return None
    recipe, layout = outcome
    function = elementwise.stack if op is aten.stack.default else elementwise.on_a_copy(op) if is_in_place else op
    step = Step(function, tuple(held), kwargs, layout)
    if not is_in_place:
        return _deferred(x, heads, step, recipe, layout)
    x.state.become(heads, step, recipe)
    return x


def put_off(op: OpOverload, args: Args, kwargs: Kwargs) -> DeferredLogits | list[DeferredLogits] | None:
    """The deferred result of `op`, or None."""
    if op is aten.mul.Tensor and not is_deferred(args[0]):
        args = args[::-1]
    if op is aten.add.Tensor and type(args[1]) is int and args[1] == 0:  # the documented way to get a plain tensor
        return None
    if (op in RULES or op in WRITES) and is_deferred(args[0]) and args[0].state.can_defer():
        result = (_put_off_scaling if op in WRITES else _put_off_by_rule)(op, args, kwargs)
        if result is not None:
            return result
    return _put_off_elementwise(op, args, kwargs) if elementwise.covers(op) else None
