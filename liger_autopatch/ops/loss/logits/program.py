"""Replays recorded steps on a few rows of the logits. Every value is (rows, vocabulary), or has 1 for either."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.lazy import aten
from liger_autopatch.core.runtime import Declined
from .operand import Operand
from .rules import SOFTMAXES, WRITES
from .steps import LogitsStep, RowMap

DEEPEST = 100  # the longest chain of operations that is replayed


class RowFinder:
    """Follows rows from step to step. The same path gives the same tensor, so rows can be compared by identity."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], Tensor] = {}

    def within(self, chosen: Tensor | None, wanted: Tensor | None) -> Tensor | None:
        """`chosen[wanted]`, flat. The caller keeps both alive."""
        if chosen is None:
            return wanted
        if (key := (id(chosen), id(wanted))) not in self._known:
            self._known[key] = chosen.reshape(-1) if wanted is None else chosen.reshape(-1)[wanted]
        return self._known[key]


class _Slot(NamedTuple):
    at: int  # the number of an earlier result


class _Line(NamedTuple):
    op: Callable[..., Tensor]
    args: Args
    kwargs: Kwargs


def _on_matrices(step: LogitsStep, args: Args) -> _Line:
    """The step's call, changed to work out of place and with the vocabulary as the last axis."""
    op, kwargs = step.op, step.kwargs
    assert op is not None
    if op in SOFTMAXES or op is aten.slice.Tensor:
        args = (args[0], -1, *args[2:])
    elif op is _torch.aten_to_copy:
        kwargs = {"dtype": kwargs.get("dtype")}
    return _Line(WRITES.get(op, op), args, kwargs)


class RowProgram:
    """The calls that compute `rows` of a step's base, in order. Each step or input that they need has a number."""

    def __init__(self, step: LogitsStep, rows: Tensor | None) -> None:
        if step.depth > DEEPEST:
            raise Declined(f"the logits went through over {DEEPEST} operations")
        self.inputs: dict[int, RowMap] = {}  # roots and operands
        self._lines: dict[int, _Line] = {}
        self._finder, self._slots = RowFinder(), dict[tuple[int, int], _Slot]()
        self._reaches: list[frozenset[int]] = []  # for each number, the inputs that its gradient goes to
        self._result = self._place(step, self._finder.within(rows, None)).at
        self.differentiated = self._reaches[self._result]

    def __len__(self) -> int:
        return len(self._reaches)

    def _place(self, value: LogitsStep | Operand | RowMap, rows: Tensor | None) -> _Slot:
        value = value.base if isinstance(value, LogitsStep) else value
        if (key := (id(value), id(rows))) not in self._slots:
            self._slots[key] = self._place_anew(value, rows)
        return self._slots[key]

    def _place_anew(self, value: LogitsStep | Operand | RowMap, rows: Tensor | None) -> _Slot:
        reaches = frozenset[int]()
        if isinstance(value, RowMap):
            slot = self._place(value.value, self._finder.within(value.rows, rows))
            if value.flows:
                return slot
            self._lines[len(self)] = _Line(Tensor.detach, (slot,), {})
        elif isinstance(value, LogitsStep) and value.op is not None:
            args = [self._place(x, rows) if isinstance(x, (LogitsStep, Operand, RowMap)) else x for x in value.args]
            reaches = reaches.union(*[self._reaches[x.at] for x in args if isinstance(x, _Slot)])
            self._lines[len(self)] = _on_matrices(value, tuple(args))
        else:
            self.inputs[len(self)], reaches = RowMap(value, rows), frozenset({len(self)})
        self._reaches.append(reaches)
        return _Slot(len(self) - 1)

    def run(self, inputs: dict[int, Tensor]) -> Tensor:
        """`inputs` has the same few rows of each input, by its number."""
        known = dict(inputs)
        for at, (op, args, kwargs) in self._lines.items():
            known[at] = op(*[known[x.at] if isinstance(x, _Slot) else x for x in args], **kwargs)
        return known[self._result]
