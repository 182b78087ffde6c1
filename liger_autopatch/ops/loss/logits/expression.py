"""What a deferred tensor is, as operations on each row: a graph from which any of its rows can be computed alone.

Every value is a matrix of (rows, vocabulary), or has 1 for either. A root is the first `Step` of a source.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch.scope import Kwargs
from liger_autopatch.core.runtime import Declined
from .routes import with_value
from .steps import Step

if TYPE_CHECKING:
    from .recipe import Recipe

DEEPEST = 100  # operations in a chain
MOST_DENSE = 4  # copies of operands as large as the logits; `F.kl_div` takes two of a stored teacher's


class Operand(NamedTuple):
    """An ordinary tensor that met the logits, and what it was then."""

    tensor: Tensor | None  # None if it needed no gradient
    value: Tensor
    version: int | None = None

    @classmethod
    def of(cls, tensor: Tensor, value: Tensor | None = None, flows: bool = True) -> Operand:
        value = tensor.detach().clone() if value is None else value
        return cls(tensor, value, _torch.version_of(tensor)) if tensor.requires_grad and flows else cls(None, value)

    def current(self, trains: bool) -> Tensor:
        """Joined to the graph, if it needs a gradient."""
        if not trains or self.tensor is None:
            return self.value
        if _torch.version_of(self.tensor) != self.version:
            raise Declined("a tensor was changed in place after it was combined with the logits")
        return with_value(self.tensor, self.value)


class Given:
    """An operand as a value. `axis` counts from the end, and is where the logits have their vocabulary."""

    depth = 0

    def __init__(self, operand: Operand, axis: int = -1, is_dense: bool = False) -> None:
        self.operand, self.axis = operand, axis
        self.dense = frozenset([id(operand)] if is_dense else [])

    def as_matrix(self, x: Tensor) -> Tensor:
        if x.ndim == 0:  # it has its own rules for dtypes and devices
            return x
        x = x[(None,) * (-self.axis - x.ndim)].movedim(self.axis, -1)
        return x.reshape(-1, x.shape[-1])


class Node:
    """An ATen call. Its arguments are constants and other values, which have the same rows as it has."""

    def __init__(self, op: Callable[..., Tensor], args: Sequence[object], kwargs: Kwargs | None = None) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs or {}
        self.depth: int = 1 + max(getattr(arg, "depth", 0) for arg in args)
        self.dense: frozenset[int] = frozenset().union(*[getattr(arg, "dense", ()) for arg in args])


class Chosen:
    """Some rows of another value."""

    def __init__(self, value: Value, rows: Tensor | None, flows: bool = True, meaning: Recipe | None = None) -> None:
        self.value, self.rows = value, rows  # the latter has any shape; None is all of them, in order
        self.flows = flows  # whether gradients pass
        self.meaning = meaning  # of the deferred tensor that it stands for
        self.depth: int = getattr(value, "depth", 0)
        self.dense: frozenset[int] = getattr(value, "dense", frozenset())


Value: TypeAlias = Step | Given | Node | Chosen


class RowFinder:
    """Follows rows down a graph. The same path gives the same tensor, so that rows can be compared by identity."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], Tensor] = {}

    def within(self, chosen: Tensor | None, wanted: Tensor | None) -> Tensor | None:
        """`chosen[wanted]`, flat. The caller keeps both alive."""
        if chosen is None:
            return wanted
        if (key := (id(chosen), id(wanted))) not in self._known:
            self._known[key] = chosen.reshape(-1) if wanted is None else chosen.reshape(-1)[wanted]
        return self._known[key]


class Input(NamedTuple):
    value: Step | Given
    rows: Tensor | None


class _Slot(NamedTuple):
    at: int


class Program:
    """A graph in the order of its evaluation, for some of its rows."""

    def __init__(self, value: Value, rows: Tensor | None) -> None:
        if getattr(value, "depth", 0) > DEEPEST:
            raise Declined(f"the logits went through over {DEEPEST} operations")
        self.lines: list[Input | Node] = []  # a node's arguments are slots: the results of earlier lines
        self._finder, self._slots = RowFinder(), dict[tuple[int, int], _Slot]()
        self._reaches: list[frozenset[int]] = []  # for each line, the inputs that its gradient goes to
        self._result = self._place(value, self._finder.within(rows, None)).at
        self.inputs = {at: line for at, line in enumerate(self.lines) if isinstance(line, Input)}
        self.differentiated = self._reaches[self._result]

    def _add(self, line: Input | Node, reaches: frozenset[int]) -> _Slot:
        self.lines.append(line)
        self._reaches.append(reaches)
        return _Slot(len(self.lines) - 1)

    def _place(self, value: Value, rows: Tensor | None) -> _Slot:
        if (key := (id(value), id(rows))) not in self._slots:
            self._slots[key] = self._place_anew(value, rows)
        return self._slots[key]

    def _place_anew(self, value: Value, rows: Tensor | None) -> _Slot:
        if isinstance(value, Chosen):
            slot = self._place(value.value, self._finder.within(value.rows, rows))
            return slot if value.flows else self._add(Node(Tensor.detach, (slot,)), frozenset())
        if isinstance(value, Node):
            args = [self._place(arg, rows) if isinstance(arg, Value) else arg for arg in value.args]
            reaches = frozenset[int]().union(*[self._reaches[arg.at] for arg in args if isinstance(arg, _Slot)])
            return self._add(Node(value.op, args, value.kwargs), reaches)
        return self._add(Input(value, rows), frozenset({len(self.lines)}))

    def run(self, inputs: dict[int, Tensor]) -> Tensor:
        """`inputs` has the same few rows of each input, by its line."""
        known = dict(inputs)
        for at, line in enumerate(self.lines):
            if isinstance(line, Node):
                known[at] = line.op(*[known[x.at] if isinstance(x, _Slot) else x for x in line.args], **line.kwargs)
        return known[self._result]
