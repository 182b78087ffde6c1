"""Operands that an autograd node holds for a rare route, without saving them.

The usual backward pass of a fused loss never reads the head. Saved tensors would all go through the script's hooks,
and an offloader would copy them for nothing.
"""

from __future__ import annotations

from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core.autograd.adapter import SECOND_BACKWARD
from liger_autopatch.ops.loss.launchers import Dense, Operands


def largest(operands: Operands[Tensor]) -> Tensor:
    """The dense logits or the head's weight: the one operand that may be the script's own memory, and not a copy."""
    return operands.logits if isinstance(operands, Dense) else operands.terms[0].weight


class Held:
    """Like saved tensors, they are checked for changes when they are used, and let go when backward has passed."""

    def __init__(self, operands: Operands[Tensor], in_graph: tuple, is_checked: bool) -> None:
        self._operands: Operands[Tensor] | None = operands
        self.is_checked = is_checked and not largest(operands).is_inference()
        self._version = _torch.version_of(largest(operands)) if self.is_checked else None
        self.in_graph = in_graph  # tensors by which the node can reach its inputs, for a second derivative

    def operands(self) -> Operands[Tensor]:
        if self._operands is None:
            raise RuntimeError(SECOND_BACKWARD)
        if self.is_checked and self._version != _torch.version_of(largest(self._operands)):
            name = "the logits" if isinstance(self._operands, Dense) else "the output head's weight"
            raise RuntimeError(f"{name}, needed for gradient computation, has been modified by an inplace operation")
        return self._operands

    @property
    def is_released(self) -> bool:
        return self._operands is None

    def use_copies(self, copies: Operands[Tensor]) -> None:
        if self._operands is not None:
            self._operands, self.is_checked = copies, False

    def release(self) -> None:
        if not _torch.is_graph_kept():
            self._operands, self.in_graph = None, ()
