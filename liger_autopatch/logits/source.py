"""One call of an output head, and the tensors derived from it, which all become real together."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..dispatch.attempt import count_stock
from ..kernels.products import product
from ..reporting import Entry
from .steps import Step, replay


class Buffer:
    """The memory that a deferred tensor and its views would share."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class Graph:
    """The head in the autograd graph. A detached tensor lets go of it, and so of the model's activations."""

    def __init__(self) -> None:
        self.node: Any = None
        self.ports: tuple[Any, ...] = ()  # where the fused losses send their gradients
        self.statistics: list[Any] = []


class Cell:
    """What a deferred tensor holds: how to compute it, what that amounts to, and its value once it has one.

    It has no recipe after a write through another view of its buffer.
    """

    def __init__(self, source: Source, step: Step, recipe: Any, buffer: Buffer, graph: Graph | None) -> None:
        self.source, self.step, self.recipe, self.buffer, self.graph = source, step, recipe, buffer, graph
        self.value: Any = None
        source.cells.add(self)

    @classmethod
    def holding(cls, value: Tensor) -> Cell:
        source = Source(Entry("", "", ""), (), [], value.shape)
        cell = cls(source, Step(), None, Buffer(0), None)
        source.is_dense, source.is_example, cell.value = True, True, value
        return cell


class Watchers:
    """Whether anyone has asked for the gradient of the logits themselves. The autograd graph holds this too."""

    any = False


def checkpointed_region() -> Any:
    """What identifies the region being run, if backward will run it again and expect it to save the same tensors."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint" else None


def head_logits(values: Sequence[Any], shape: torch.Size) -> Tensor:
    if len(values) == 1:
        return values[0].view(shape)
    logits = torch.nn.functional.linear(values[1], values[2], values[0])
    for hidden, weight in zip(values[3::2], values[4::2], strict=True):
        product(logits, hidden, weight.t(), accumulate=True)
    return logits.view(shape)


class Loan(NamedTuple):
    """An operand that is the user's own memory."""

    index: int  # type: ignore[assignment]
    is_frozen: bool


class Source:
    def __init__(self, entry: Entry, values: tuple[Any, ...], loans: list[Loan], shape: torch.Size) -> None:
        self.entry, self._values, self._loans, self.shape = entry, values, loans, shape
        self.has_head = len(values) > 1  # rather than logits that exist
        self.cells: weakref.WeakSet[Cell] = weakref.WeakSet()
        self.writes: tuple[Step, ...] = ()
        self.watchers = Watchers()
        self.statistics: list[Any] = []  # kept, so that several reductions of the same rows take one pass
        self.is_dense = False
        self.is_example = False  # no head stands behind it
        self.on_outcome: Callable[[bool, bool], None] | None = None
        self.region = id(checkpointed_region())
        self._versions: dict[int, int] = {}
        self._has_outcome = False
        self._with_gradients = torch.is_grad_enabled()

    @property
    def values(self) -> tuple[Any, ...]:
        if any(self._values[index]._version != version for index, version in self._versions.items()):
            raise RuntimeError(
                "The frozen output head was changed in place after the forward pass whose logits are now being read. "
                "Read them first, or add -fused_linear_cross_entropy,-fused_logprobs to LIGER_KERNELS."
            )
        return self._values

    def take_copies(self, of_frozen: bool) -> None:
        """The logits must stay the same if they are read after an optimizer step, which leaves no trace to check."""
        if self.is_dense or not self.cells:
            return
        values = list(self._values)
        for index, is_frozen in self._loans:
            if is_frozen and not of_frozen:
                self._versions[index] = values[index]._version
            else:
                values[index] = values[index].clone()
        self._values, self._loans = tuple(values), []

    def shrink(self) -> None:
        """A few rows that the user keeps from every batch must not each keep a copy of the head."""
        if not self.cells or self._loans:  # the loans' forward pass is still running
            return
        held = [value for index, value in enumerate(self._values) if value is not None and index not in self._versions]
        if sum(buffer.nbytes for buffer in {cell.buffer for cell in self.cells}) < sum(value.nbytes for value in held):
            self.make_dense("keeping them")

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
        cells = list(self.cells)
        with _disable_current_modes(), torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
            found = replay(lambda: head_logits(self.values, self.shape), [cell.step for cell in cells], self.writes)
            for cell, value in zip(cells, found, strict=True):
                cell.value, cell.recipe, cell.graph = value.detach(), None, None
        self.is_dense, self._values, self._versions, self.writes, self.statistics = True, (), {}, (), []
        self.conclude(False, f"the full logits were needed for {reader}")
