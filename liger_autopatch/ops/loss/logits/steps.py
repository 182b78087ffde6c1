"""The one record of each deferred operation on logits.

`run_steps` replays the records on whole tensors, which gives stock's exact values. `program.py` replays them on a few
rows. Each record also has a summary of its result, from which a loss kernel can work without replaying anything.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.ops.loss.softmax_kernel import Transform
from .operand import Operand, is_dense_teacher

_order = itertools.count()


class Stage(enum.Enum):
    """What a deferred tensor holds, in terms of the logits z and their softmax p."""

    LOGITS = "z"
    LOG_PROBABILITIES = "log p"
    PROBABILITIES = "p"
    WEIGHTED_LOGITS = "p z"
    WEIGHTED_LOG_PROBABILITIES = "p log p"
    OTHER = "any function of each row"
    STACKED = "several tensors, which wait for a reduction over the stack"
    COLUMNS = "a few tokens of the vocabulary"


SOFTMAX_STAGES = tuple(Stage)[:5]  # The sum of each follows from a row's statistics.
ROW_STAGES = (*SOFTMAX_STAGES, Stage.OTHER)  # These are whole rows, each of which can be computed alone.


class Offset(NamedTuple):
    """One number a row that was subtracted, as a logsumexp is. After it, a summary counts this operand's rows."""

    operand: Operand
    rows: Tensor | None  # the head's row for each of the operand's


class Columns(NamedTuple):
    """A few columns that were taken from a deferred tensor."""

    tokens: Tensor
    shape: torch.Size  # the shape of the tensor that they were taken from
    args: Args  # the arguments that make the same call on a tensor with only these columns


class LogitsSummary(NamedTuple):
    """What a chain of steps amounts to: some of the head's rows, transformed, perhaps through a softmax."""

    axis: int  # the vocabulary's axis
    width: int
    rows: Tensor | None = None  # the row of the step's base at each position, with size 1 along `axis`; None for all
    shift: Operand | None = None  # a bias added after the head
    transform: Transform = Transform()
    stage: Stage = Stage.LOGITS
    factor: float = 1.0  # a scale applied after the softmax
    offset: Offset | None = None
    has_teacher: bool = False  # whether another head, or a tensor as large as the logits, is involved
    columns: Columns | None = None

    def is_vocabulary(self, dim: object, ndim: int) -> bool:
        dims = list(dim) if isinstance(dim, (tuple, list)) else [dim]
        return len(dims) == 1 and type(dims[0]) is int and dims[0] in (self.axis, self.axis - ndim)

    def has_same_logits(self, other: LogitsSummary) -> bool:
        same = self.rows is other.rows and self.shift is other.shift and self.offset is other.offset
        return same and (self.axis, self.width, self.transform) == (other.axis, other.width, other.transform)


class RowMap(NamedTuple):
    """An argument of a step, with the row of it that each of the step's rows reads. Bare arguments match row by row."""

    value: LogitsStep | Operand
    rows: Tensor | None  # any shape; None for all, in order
    flows: bool = True  # whether gradients pass


class LogitsStep:
    """An ATen call whose arguments include earlier steps. A root has no call, and stands for a head's logits."""

    def __init__(
        self, summary: LogitsSummary | None, op: Callable[..., Tensor] | None = None, args: Args = (),
        kwargs: Kwargs | None = None, layout: Tensor | None = None, only_moves_rows: bool = False,
    ) -> None:  # fmt: skip
        self.summary, self.op, self.args, self.kwargs, self.layout = summary, op, args, kwargs or {}, layout
        self.order = next(_order)
        self.inputs: list[LogitsStep] = []
        self.depth = 0  # the longest chain of arithmetic that leads here
        self.dense: frozenset[Operand] = frozenset()  # the operands in that chain that are as large as the logits
        for arg in map(_unmapped, args):
            if isinstance(arg, LogitsStep):
                self.inputs.append(arg)
                self.depth = max(self.depth, arg.depth + (not only_moves_rows))
                self.dense |= arg.dense
            elif isinstance(arg, Operand) and is_dense_teacher(arg.value, arg.axis):
                self.dense |= {arg}
        self._base = self.inputs[0].base if only_moves_rows else None

    @property
    def base(self) -> LogitsStep:
        """The step that computed these rows: this one, unless it is a view, an index or a copy."""
        return self._base or self

    def run(self, known: dict[LogitsStep, Tensor]) -> Tensor:
        assert self.op is not None
        args = [known[x] if isinstance(x, LogitsStep) else x for x in map(_unmapped, self.args)]
        value = self.op(*[x.value if isinstance(x, Operand) else x for x in args], **self.kwargs)
        if self.layout is None or _strides(value) == _strides(self.layout):
            return value
        # The deferred tensor stated these strides, and views of it have relied on them.
        return torch.empty_like(self.layout, device=value.device).copy_(value)


def _unmapped(arg: object) -> object:
    return arg.value if isinstance(arg, RowMap) else arg


def _strides(tensor: Tensor) -> list[int]:
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def run_steps(
    head: Callable[[LogitsStep], Tensor], wanted: Sequence[LogitsStep], writes: Sequence[LogitsStep]
) -> list[Tensor]:
    """The values of `wanted`. Steps run in the script's order, so a write reaches only views and later copies."""
    needed, pending = set(), [*wanted, *writes]
    while pending:
        if (step := pending.pop()) not in needed:
            needed.add(step)
            pending += step.inputs
    steps = sorted(needed, key=lambda step: step.order)
    last_reader = {source: step for step in steps for source in step.inputs}
    known: dict[LogitsStep, Tensor] = {}
    for step in steps:
        known[step] = head(step) if step.op is None else step.run(known)
        for source in step.inputs:
            if last_reader[source] is step and source not in wanted:
                known.pop(source, None)
    return [known[step] for step in wanted]
