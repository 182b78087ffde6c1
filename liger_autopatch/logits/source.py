"""One call of an output head, and the tensors derived from it, which all become real together."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch.attempt import count_stock
from ..kernels.products import product
from ..reporting import Entry
from ..tracing.graph import substitute


class Step:
    """An ATen operation whose arguments include earlier steps. The first step, with no operation, is the head."""

    def __init__(self, op: Any = None, args: Any = (), kwargs: Any = None) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs or {}

    def compute(self, known: dict[Step, Any]) -> Any:
        if self not in known:
            args = substitute(self.args, lambda leaf: leaf.compute(known) if isinstance(leaf, Step) else leaf)
            known[self] = self.op(*args, **self.kwargs)
        return known[self]


class Cell:
    """What a deferred tensor holds: how to compute it, what that amounts to, and its value once it has one."""

    def __init__(self, source: Source, step: Step, recipe: Any) -> None:
        self.source, self.step, self.recipe = source, step, recipe
        self.value: Any = None
        source.cells.add(self)


class Watchers:
    """Whether anyone has asked for the gradient of the logits themselves. The autograd graph holds this too."""

    any = False


class Head(NamedTuple):
    """Enough to compute the logits, apart from the values."""

    step: Step
    shape: torch.Size

    def compute(self, values: Sequence[Any]) -> Tensor:
        if len(values) == 1:
            return values[0].view(self.shape)
        logits = torch.nn.functional.linear(values[1], values[2], values[0])
        for hidden, weight in zip(values[3::2], values[4::2], strict=True):
            product(logits, hidden, weight.t(), accumulate=True)
        return logits.view(self.shape)


class Source:
    def __init__(self, entry: Entry, values: tuple[Any, ...], borrowed: list[bool], shape: torch.Size) -> None:
        self.entry, self.values, self._borrowed = entry, values, borrowed
        self.head = Head(Step(), shape)
        self.ports: tuple[Any, ...] = (None,) * len(values)  # where the fused losses send their gradients
        self.node: Any = None  # the head in the autograd graph
        self.cells: weakref.WeakSet[Cell] = weakref.WeakSet()
        self.watchers = Watchers()
        self.statistics: list[Any] = []  # kept, so that several reductions of the same rows take one pass
        self.is_dense = False
        self.on_outcome: Callable[[bool, bool], None] | None = None
        self._has_outcome = False
        self._with_gradients, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def take_copies(self) -> None:
        """The logits must stay the same if they are read after an optimizer step, which leaves no trace to check."""
        if self.cells and not self.is_dense:
            self.values = tuple(
                value.clone() if borrowed else value
                for value, borrowed in zip(self.values, self._borrowed, strict=True)
            )
            self._borrowed = [False] * len(self.values)

    def conclude(self, fused: bool, reason: str | None = None) -> None:
        """The first thing that happens to the logits is what the report counts."""
        if not self._has_outcome:
            self._has_outcome = True
            if reason is not None:
                count_stock(self.entry, reason)
            if self.on_outcome is not None:
                self.on_outcome(self._with_gradients, fused)

    def make_dense(self, reader: str) -> None:
        """Compute every live tensor now: after this the user may write to one, and copies must not see that."""
        if self.is_dense:
            return
        with torch.inference_mode(self._inference), torch.no_grad(), torch._C._DisableAutocast():
            known = {self.head.step: self.head.compute(self.values)}
            for cell in list(self.cells):
                cell.value = cell.step.compute(known)
        self.is_dense, self.values, self.ports, self.statistics = True, (), (), []
        self.conclude(False, f"the full logits were needed for {reader}")
