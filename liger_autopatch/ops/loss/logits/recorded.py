"""What a deferred logits tensor holds. Its subclass in `tensor.py` adds how each operation on it is handled."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import Tensor
from typing_extensions import Self

from liger_autopatch.core.lazy import LazyTensor
from .source import LogitsState


class RecordedLogits(LazyTensor):
    state: LogitsState

    @classmethod
    def of(cls, state: LogitsState, layout: Tensor, device: torch.device, offset: int = 0) -> Self:
        """`layout` is a meta tensor. `offset` is added to its storage offset."""
        tensor = cls(state, layout.shape, layout.stride(), layout.dtype, device, offset + int(layout.storage_offset()))
        if any(state.heads.values()):
            state.source.watchers.tensors.append(weakref.ref(tensor))
        return tensor

    @classmethod
    def around(cls, value: Tensor, strides: Sequence[int] | None = None) -> Self:
        strides, offset = value.stride() if strides is None else strides, int(value.storage_offset())
        return cls(LogitsState.holding(value), value.shape, strides, value.dtype, value.device, offset)

    def read(self, reader: str = "") -> Tensor:
        self.state.source.materialize(reader)
        assert self.state.value is not None
        self.state.source.origin.make_readable(self.state.value)
        return self.state.value


def is_deferred(value: object) -> TypeGuard[RecordedLogits]:
    return isinstance(value, RecordedLogits) and not value.state.source.is_dense


def needs_gradient(x: Tensor) -> bool:
    """Whether an operation that is called now passes gradients to `x`."""
    return x.requires_grad and torch.is_grad_enabled()


def layout_of(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
