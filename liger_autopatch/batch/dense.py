"""A tensor with an entry for each query and key, such as a dense mask, which is computed only if some code reads it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor
from typing_extensions import Self

from liger_autopatch.core import _torch
from liger_autopatch.core._torch import OpOverload
from liger_autopatch.core.lazy import NEED_MEMORY, LazyState, LazyTensor, aten


class DenseRecipe(Protocol):
    def compute(self, like: Tensor) -> Tensor: ...


R = TypeVar("R", bound=DenseRecipe)


class DenseState(LazyState, Generic[R]):
    """What a deferred tensor shares with its aliases."""

    def __init__(self, recipe: R | None, value: Tensor | None = None) -> None:
        self.recipe = recipe  # None once the value could have been edited
        self.value = value


class DeferredDense(LazyTensor):
    state: DenseState
    __torch_function__ = _torch.no_torch_function  # This keeps its shape and dtype as cheap to read as any tensor's.

    @classmethod
    def around(cls, value: Tensor, strides: Sequence[int] | None = None) -> Self:
        return cls(DenseState(None, value), value.shape, value.stride(), value.dtype, value.device)

    def read(self, reader: str = "") -> Tensor:
        recipe, value = self.state.recipe, self.state.value
        if value is None:
            assert recipe is not None
            with torch.inference_mode(self.is_inference()), torch.no_grad(), _torch.disable_dispatch_modes():
                value = recipe.compute(self)
                if value.stride() != self.stride():  # They can differ only along axes of size one.
                    value = value.contiguous().as_strided(self.shape, self.stride())
            # A value computed during a CUDA graph's capture is empty until the graph is replayed.
            if not (self.is_cuda and torch.cuda.is_current_stream_capturing()):
                self.state.value = value
        return value

    def expose(self, reader: str = "") -> Tensor:
        self.state.value = value = self.read()
        self.state.recipe = None
        return value

    @classmethod
    def defer(cls, op: OpOverload, args: tuple, kwargs: dict) -> DeferredDense | None:
        if not args or not isinstance(x := args[0], cls):
            return None
        if op is aten.detach.default or (x.state.recipe is not None and _changes_nothing(op, args, kwargs)):
            return cls(x.state, x.shape, x.stride(), x.dtype, x.device)
        return None

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.expose().data

    @data.setter
    def data(self, value: Tensor) -> None:
        other = self.around(value.expose() if isinstance(value, DeferredDense) else value.detach())
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.state = other.state

    @property
    def __cuda_array_interface__(self) -> object:
        return self.expose().__cuda_array_interface__

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.read())


def _through_value(name: str) -> Callable[..., object]:
    def method(x: DeferredDense, *args: object, **kwargs: object) -> object:
        if _torch.compile_context() is not None:  # The compiler tells aliases apart by the wrapper's own storage.
            return getattr(Tensor, name)(x, *args, **kwargs)
        return getattr(x.expose(), name)(*args, **kwargs)

    return method


for _name in NEED_MEMORY:
    setattr(DeferredDense, _name, _through_value(_name))


def _is_whole(x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> bool:
    return not start and step == 1 and (end is None or end >= x.shape[dim])


def _changes_nothing(op: OpOverload, args: tuple, kwargs: dict) -> bool:
    if op in (aten.view.default, aten.expand.default):
        return tuple(args[1]) == args[0].shape
    return op is aten.alias.default or (op is aten.slice.Tensor and _is_whole(*args, **kwargs))


def why_unavailable() -> str | None:
    return _torch.lacks(_torch.Feature.DEFERRED_LOGITS) or _torch.lacks(_torch.Feature.LAYERS)
