"""Keeps a head's operands for later: for an autograd node, and as one copy of the weight that several calls share."""

from __future__ import annotations

import collections
import weakref

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core.autograd.adapter import SECOND_BACKWARD
from liger_autopatch.ops.loss.launchers import Dense, Operands
from .streams import Origin

MOST_HEADS = 8  # Several heads may take turns, as a student and its teachers do.
_recent: collections.deque[tuple[weakref.ref[Tensor], Origin]] = collections.deque(maxlen=MOST_HEADS)


def largest(operands: Operands[Tensor]) -> Tensor:
    """The dense logits or the head's weight: the one operand that may be the script's own memory, and not a copy."""
    return operands.logits if isinstance(operands, Dense) else operands.terms[0].weight


class Held:
    """Operands that an autograd node holds without saving them, since the usual backward pass never reads them.

    Saved tensors would go through the script's hooks, and an offloader would copy them for nothing. Like saved tensors,
    these are checked for changes when used, and released after backward.
    """

    def __init__(self, operands: Operands[Tensor], in_graph: tuple, is_checked: bool) -> None:
        self._operands: Operands[Tensor] | None = operands
        self.is_checked = is_checked and not largest(operands).is_inference()
        self._version = _torch.version_of(largest(operands)) if self.is_checked else None
        self.in_graph = in_graph  # A second derivative reaches the node's inputs through these tensors.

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


def shared_copy(copy: Tensor, origin: Origin) -> Tensor:
    """An equal copy of a weight that is still in use, or else this one. The caller holds the sources' lock.

    A weight can change without a trace, so the values are compared, which waits for the GPU.
    """
    if origin.is_captured:
        return copy
    form = copy.shape, copy.dtype, copy.device, copy.is_inference()
    for at, (reference, made) in reversed(list(enumerate(_recent))):
        x = reference()
        if x is None:
            del _recent[at]
        elif (x.shape, x.dtype, x.device, x.is_inference()) == form and made.is_current() and torch.equal(x, copy):
            return x
    _recent.append((weakref.ref(copy), origin))
    return copy
