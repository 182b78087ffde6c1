"""Plain tensors that were combined with deferred logits, such as a bias, a mask or a stored teacher's logits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core.runtime import Declined


class _WithValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, target: Tensor, held: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return held[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


def with_value(target: Tensor, value: Tensor) -> Tensor:
    """`value`, whose gradient goes to `target`."""
    with torch.enable_grad():
        return _WithValue.apply(target, [value])


def unexpanded(x: Tensor) -> Tensor:
    """`x` with one entry along each axis that only repeats it, so that an expanded mask stays small."""
    for axis in range(x.ndim):
        x = x.narrow(axis, 0, 1) if x.stride(axis) == 0 and x.shape[axis] > 1 else x
    return x


def positions_of(shape: Sequence[int], axis: int) -> torch.Size:
    """`shape` with size 1 along the vocabulary. `axis` counts from the end, and may lie before the first axis."""
    padded = [*[1] * (-axis - len(shape)), *shape]
    padded[axis] = 1
    return torch.Size(padded)


def is_dense_teacher(x: Tensor, axis: int) -> bool:
    """Whether `x` has a value for each token of the vocabulary in several rows."""
    shape = torch.Size(size if stride else min(size, 1) for size, stride in zip(x.shape, x.stride(), strict=True))
    return 1 < positions_of(shape, axis).numel() < shape.numel()


class Operand:
    """A tensor, and a copy of the value that it had when it met the logits."""

    def __init__(self, tensor: Tensor, value: Tensor | None = None, axis: int = -1, flows: bool = True) -> None:
        self.value = tensor.detach().clone() if value is None else value
        self.axis = axis  # the logits' vocabulary axis, counted from the end
        self.tensor = tensor if tensor.requires_grad and flows else None  # None if it gets no gradient
        self._version = None if self.tensor is None else _torch.version_of(tensor)

    def current(self, trains: bool) -> Tensor:
        """The value, joined to the autograd graph if it needs a gradient."""
        if not trains or self.tensor is None:
            return self.value
        if _torch.version_of(self.tensor) != self._version:
            raise Declined("a tensor was changed in place after it was combined with the logits")
        return with_value(self.tensor, self.value)

    def as_matrix(self, trains: bool) -> Tensor:
        """The value as (rows or 1, vocabulary or 1). A scalar stays one, for its own rules on dtypes and devices."""
        x = unexpanded(self.current(trains))
        if x.ndim == 0:
            return x
        x = x[(None,) * (-self.axis - x.ndim)].movedim(self.axis, -1)
        return x.reshape(-1, x.shape[-1])
