"""What a chain of operations on logits amounts to: some of the head's rows, transformed, perhaps through a softmax."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core._torch import OpOverload
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.ops.loss.softmax_kernel import Transform
from .expression import Chosen, Given, Node, Operand, Value

aten = torch.ops.aten
NO_FUSED_FORM = "the logits are reduced in a way that has no fused form"
NO_RECIPE = "the logits were written to through another view"


class Stage(enum.Enum):
    LOGITS = "z"
    LOG_PROBABILITIES = "log p"
    PROBABILITIES = "p"
    WEIGHTED_LOGITS = "p z"
    WEIGHTED_LOG_PROBABILITIES = "p log p"
    OTHER = "any function of each row"
    STACKED = "several tensors, which wait for a reduction over the stack"
    COLUMNS = "a few tokens of the vocabulary"


SOFTMAX_STAGES = tuple(Stage)[:5]  # those whose sums are among a row's statistics


class Offset(NamedTuple):
    """One number a row that was subtracted, as a logsumexp is. After it, `Recipe.rows` counts this operand's rows."""

    operand: Operand
    rows: Tensor | None  # the head's row for each of them


class Columns(NamedTuple):
    rows: Recipe  # of a tensor that has only these columns
    shape: torch.Size  # of the one that they were taken from
    then: tuple[tuple[Callable[..., Tensor], Args], ...]  # the calls that lead from the former to the deferred tensor


class Recipe(NamedTuple):
    axis: int  # of the vocabulary
    width: int
    value: Value  # every operation so far, with its roundings
    rows: Tensor | None = None  # its row at each position, with one entry along `axis`; None for all in order
    shift: Operand | None = None  # a bias added after the head
    transform: Transform = Transform()
    stage: Stage = Stage.LOGITS
    factor: float = 1.0  # applied after the softmax
    offset: Offset | None = None
    has_teacher: bool = False  # another head, or a tensor as large as the logits, is part of the value
    columns: Columns | None = None

    def is_vocabulary(self, dim: object, ndim: int) -> bool:
        dims = list(dim) if isinstance(dim, (tuple, list)) else [dim]
        return len(dims) == 1 and type(dims[0]) is int and dims[0] in (self.axis, self.axis - ndim)

    def has_same_logits(self, other: Recipe) -> bool:
        same = self.rows is other.rows and self.shift is other.shift and self.offset is other.offset
        return same and (self.axis, self.width, self.transform) == (other.axis, other.width, other.transform)


def layout_of(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def all_rows(positions: torch.Size, device: torch.device) -> Tensor:
    return torch.arange(positions.numel(), device=device).view(positions)


class Call(NamedTuple):
    """An ATen call on a deferred tensor, its first argument."""

    op: OpOverload
    recipe: Recipe
    layout: Tensor  # of that tensor, on the meta device
    args: Args  # the others
    kwargs: Kwargs
    device: torch.device
    head_dtype: torch.dtype
    has_head: bool  # the logits come from a head, rather than exist
    flows: bool  # the call passes gradients to that tensor

    def is_vocabulary(self, axis: int) -> bool:
        return axis % self.layout.ndim == self.recipe.axis

    def like_input(self, recipe: Recipe, dtype: torch.dtype | None = None) -> Outcome:
        memory_format = self.kwargs.get("memory_format") or torch.preserve_format
        return recipe, torch.empty_like(self.layout, dtype=dtype, memory_format=memory_format)

    def pointwise(self) -> Recipe:
        """The recipe, with this call added to its operations on each row."""
        return self.recipe._replace(value=Node(self.op, (self.recipe.value, *self.args), self.kwargs))

    def combined(self, operand: Operand, rows: Tensor | None = None) -> Node:
        """This call, on these rows of the recipe's value and an operand that may have a gradient of its own."""
        return Node(self.op, (Chosen(self.recipe.value, rows, self.flows), Given(operand)))

    def rows(self) -> Tensor:
        if self.recipe.rows is not None:
            return self.recipe.rows
        return all_rows(torch.Size((*self.layout.shape[:-1], 1)), self.device)


Outcome = tuple[Recipe, Tensor]  # with the result's layout


def _same(call: Call) -> Outcome:
    return call.recipe, call.layout


def _copy(call: Call) -> Outcome | None:
    dtype, device = call.kwargs.get("dtype") or call.layout.dtype, call.kwargs.get("device") or call.device
    stays = device == call.device or (device.type == call.device.type and device.index is None and device.type == "cpu")
    if not stays or dtype not in (call.layout.dtype, call.head_dtype, torch.float32) or call.kwargs.get("pin_memory"):
        return None
    if dtype == call.layout.dtype:
        return call.like_input(call.recipe)
    if call.recipe.stage is Stage.OTHER:
        return None
    return call.like_input(call._replace(kwargs={"dtype": dtype}).pointwise(), dtype)


def _reshape(call: Call) -> Outcome | None:
    recipe, layout = call.recipe, call.op(call.layout, *call.args)
    if recipe.axis != call.layout.ndim - 1 or layout.ndim == 0 or layout.shape[-1] != recipe.width:
        return None
    rows = None if recipe.rows is None else recipe.rows.reshape(*layout.shape[:-1], 1)
    return recipe._replace(axis=layout.ndim - 1, rows=rows), layout


def _rearrange(call: Call) -> Outcome | list[Outcome] | None:
    """A view that leaves the vocabulary whole. The same view of the row numbers says which rows it has."""
    layouts = call.op(call.layout, *call.args, **call.kwargs)
    is_list = isinstance(layouts, (list, tuple))
    if not is_list and (layouts.shape, layouts.stride()) == (call.layout.shape, call.layout.stride()):
        return call.recipe, layouts
    spread = call.op(call.rows().expand(call.layout.shape), *call.args, **call.kwargs)
    outcomes = []
    for layout, rows in zip(layouts, spread, strict=True) if is_list else [(layouts, spread)]:
        axes = [axis for axis in range(rows.ndim) if rows.stride(axis) == 0 and rows.shape[axis] == call.recipe.width]
        if len(axes) != 1 or not rows.numel():
            return None
        outcomes.append((call.recipe._replace(axis=axes[0], rows=rows.narrow(axes[0], 0, 1)), layout))
    return outcomes if is_list else outcomes[0]


def _slice(call: Call) -> Outcome | list[Outcome] | None:
    defaults: Args = (0, None, None, 1)
    axis, start, _, step = [*call.args, *defaults[len(call.args) :]]
    layout = call.op(call.layout, *call.args)
    if not call.is_vocabulary(axis) or layout.shape == call.layout.shape:
        return _rearrange(call)
    # Dropping the padding at a vocabulary's end is dropping rows of the weight.
    recipe = call.recipe
    if start or step != 1 or recipe.stage is not Stage.LOGITS or recipe.shift or layout.shape[axis] < 2:
        return None
    return call._replace(args=(-1, 0, layout.shape[axis])).pointwise()._replace(width=layout.shape[axis]), layout


def _index(call: Call) -> Outcome | None:
    recipe = call.recipe
    indices = (
        call.args[0] if call.op is aten.index.Tensor else [*[None] * (call.args[0] % call.layout.ndim), call.args[1]]
    )
    given = [index for index in indices if index is not None]
    reach = len(indices) + sum(index.ndim - 1 for index in given if index.dtype == torch.bool)
    if recipe.axis != call.layout.ndim - 1 or reach > recipe.axis or any(type(index) is not Tensor for index in given):
        return None
    if not call.has_head and any(index.dtype != torch.bool for index in given):  # a row could come twice
        return None
    rows = call.op(call.rows(), *call.args)
    if not rows.numel() or not (call.layout.is_contiguous() or (len(given) == len(indices) == 1 and rows.ndim == 2)):
        return None
    layout = torch.empty((*rows.shape[:-1], recipe.width), dtype=call.layout.dtype, device="meta")
    return recipe._replace(axis=rows.ndim - 1, rows=rows), layout


def _scale(call: Call) -> Outcome | None:
    number = call.args[0] if call.args else -1
    if type(number) not in (int, float) or number == 0 or not math.isfinite(number) or call.kwargs:
        return None
    factor, recipe = 1 / number if call.op.overloadpacket is aten.div else number, call.recipe
    if recipe.stage is not Stage.LOGITS:
        return call.like_input(call.pointwise()._replace(factor=recipe.factor * factor))
    scale, cap = recipe.transform
    return call.like_input(
        call.pointwise()._replace(
            transform=Transform(scale * factor) if cap is None else Transform(scale, cap * factor)
        )
    )


def _tanh(call: Call) -> Outcome | None:
    scale, cap = call.recipe.transform
    if call.recipe.stage is not Stage.LOGITS or cap is not None:
        return None
    return call.like_input(call.pointwise()._replace(transform=Transform(scale, 1.0)))


def _add_bias(call: Call) -> Outcome | None:
    bias, recipe = call.args[0], call.recipe
    is_untouched = recipe.stage is Stage.LOGITS and recipe.transform == Transform() and recipe.shift is None
    if type(bias) not in (Tensor, torch.nn.Parameter) or call.kwargs or not is_untouched or not call.has_head:
        return None
    is_row = 0 < bias.ndim <= call.layout.ndim and bias.numel() == bias.shape[-1] == recipe.width
    if (
        not is_row
        or not call.is_vocabulary(-1)
        or bias.device != call.device
        or bias.dtype not in (call.head_dtype, torch.float32)
    ):
        return None
    shift = Operand.of(bias)
    recipe = recipe._replace(value=call.combined(shift), shift=shift)
    return call.like_input(recipe, torch.promote_types(call.layout.dtype, bias.dtype))


def _subtract(call: Call) -> Outcome | None:
    """A log-softmax written out: the logits less their logsumexp, or less any other number for each row."""
    other, recipe = call.args[0], call.recipe
    if type(other) is not Tensor or call.kwargs or recipe.stage is not Stage.LOGITS or not call.is_vocabulary(-1):
        return None
    fits = other.shape == (*call.layout.shape[:-1], 1) and other.device == call.device
    if not fits or other.dtype not in (call.layout.dtype, torch.float32):
        return None
    offset = Offset(Operand.of(other), recipe.rows)
    recipe = recipe._replace(value=call.combined(*offset), stage=Stage.LOG_PROBABILITIES, rows=None, offset=offset)
    return call.like_input(recipe, torch.promote_types(call.layout.dtype, other.dtype))


def _softmax(call: Call) -> Outcome | None:
    axis, widens = call.args
    if call.recipe.stage is not Stage.LOGITS or not call.is_vocabulary(axis):
        return None
    stage = Stage.LOG_PROBABILITIES if call.op is _torch.aten_log_softmax else Stage.PROBABILITIES
    layout = torch.empty(call.layout.shape, dtype=torch.float32 if widens else call.layout.dtype, device="meta")
    return call._replace(args=(-1, widens)).pointwise()._replace(stage=stage), layout


def _exp(call: Call) -> Outcome | None:
    if call.recipe.stage is not Stage.LOG_PROBABILITIES or call.recipe.factor != 1:
        return None
    return call.like_input(call.pointwise()._replace(stage=Stage.PROBABILITIES))


def multiply(call: Call, other: Recipe, other_dtype: torch.dtype) -> Outcome | None:
    """The product of two deferred tensors, as an entropy takes it."""
    recipe = call.recipe
    stage = {
        frozenset({Stage.PROBABILITIES, Stage.LOGITS}): Stage.WEIGHTED_LOGITS,
        frozenset({Stage.PROBABILITIES, Stage.LOG_PROBABILITIES}): Stage.WEIGHTED_LOG_PROBABILITIES,
    }.get(frozenset({recipe.stage, other.stage}))
    if stage is None or not recipe.has_same_logits(other):
        return None
    recipe = recipe._replace(
        value=Node(call.op, (recipe.value, other.value)), stage=stage, factor=recipe.factor * other.factor
    )
    return call.like_input(recipe, torch.promote_types(call.layout.dtype, other_dtype))


Rule: TypeAlias = Callable[[Call], Outcome | list[Outcome] | None]
# These move rows about, and so serve whatever the rows hold.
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
    **dict.fromkeys((_torch.aten_log_softmax, _torch.aten_softmax), _softmax),
    aten.tanh.default: _tanh,
    aten.add.Tensor: _add_bias,
    aten.sub.Tensor: _subtract,
    aten.exp.default: _exp,
}
# The in-place operations that are put off, and the rule that each follows.
WRITES = {aten.mul_.Tensor: aten.mul.Tensor, aten.div_.Tensor: aten.div.Tensor}
