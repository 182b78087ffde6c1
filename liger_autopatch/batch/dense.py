"""A tensor with an entry for each query and key, which is computed only if some code reads it.

All this lies below autograd, so graphs, views and version counters are those of an ordinary tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core._torch import OpOverload

aten = torch.ops.aten
# These reach for the memory without going through an operator.
_NEED_MEMORY = (
    "numpy __array__ tolist data_ptr untyped_storage storage _typed_storage __dlpack__ __reduce_ex__ __deepcopy__ "
    "share_memory_ is_shared apply_ map_ as_subclass"
).split()


class Recipe(Protocol):
    def compute(self, like: Tensor) -> Tensor: ...


R = TypeVar("R", bound=Recipe)


class Contents(Generic[R]):
    """What a square shares with its aliases."""

    def __init__(self, recipe: R | None, value: Tensor | None = None) -> None:
        self.recipe = recipe  # None once the value could have been edited
        self.value = value


class DeferredSquare(Tensor):
    contents: Contents
    __torch_function__ = _torch.no_torch_function  # so that its shape and dtype cost what any tensor's do

    @staticmethod
    def __new__(  # type: ignore[misc]
        cls, contents: Contents, shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype,
        device: torch.device,
    ) -> DeferredSquare:  # fmt: skip
        square = _torch.make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
        _torch.forbid_data_ptr(square)  # a C++ extension would otherwise read from address zero
        square.contents = contents
        return square

    def __init__(self, *args: object) -> None:
        pass

    @classmethod
    def around(cls, value: Tensor) -> DeferredSquare:
        return cls(Contents(None, value), value.shape, value.stride(), value.dtype, value.device)

    def read(self) -> Tensor:
        """The value, for code that will not change it."""
        recipe, value = self.contents.recipe, self.contents.value
        if value is None:
            assert recipe is not None
            with torch.inference_mode(self.is_inference()), torch.no_grad(), _torch.disable_dispatch_modes():
                value = recipe.compute(self)
                if value.stride() != self.stride():  # they differ only along sizes of one
                    value = value.contiguous().as_strided(self.shape, self.stride())
            if not (self.is_cuda and torch.cuda.is_current_stream_capturing()):  # there it is empty until a replay
                self.contents.value = value
        return value

    def expose(self) -> Tensor:
        """The value, for code that may change it."""
        self.contents.value = value = self.read()
        self.contents.recipe = None
        return value

    def put_off(self, op: OpOverload, args: tuple, kwargs: dict) -> DeferredSquare | None:
        """The result of an operation on this, if that needs no value."""
        if op is aten.detach.default or (self.contents.recipe is not None and _changes_nothing(op, args, kwargs)):
            return type(self)(self.contents, self.shape, self.stride(), self.dtype, self.device)
        return None

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        return _dispatch(op, args, kwargs or {})

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.expose().data

    @data.setter
    def data(self, value: Tensor) -> None:
        other = self.around(value.expose() if isinstance(value, DeferredSquare) else value.detach())
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.contents = other.contents

    @property
    def __cuda_array_interface__(self) -> object:
        return self.expose().__cuda_array_interface__

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.read())

    # To torch.compile, this is a wrapper around its value.

    @property
    def dense(self) -> Tensor:
        return self.expose()

    @dense.setter
    def dense(self, value: Tensor) -> None:
        self.contents.value = value

    def __tensor_flatten__(self) -> tuple[list[str], type]:
        return ["dense"], type(self)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], kind: type[DeferredSquare], *layout: object) -> Tensor:
        return kind.around(inner["dense"])

    def _stable_hash_for_caching(self) -> str:
        return repr((type(self).__name__, self.shape, self.stride(), self.dtype, self.device, self.is_inference()))


def _through_value(name: str) -> Callable[..., object]:
    def method(square: DeferredSquare, *args: object, **kwargs: object) -> object:
        if _torch.compile_context() is not None:  # the compiler tells aliases apart by the wrapper's own storage
            return getattr(Tensor, name)(square, *args, **kwargs)
        return getattr(square.expose(), name)(*args, **kwargs)

    return method


for _name in _NEED_MEMORY:
    setattr(DeferredSquare, _name, _through_value(_name))


def _is_whole(x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> bool:
    return not start and step == 1 and (end is None or end >= x.shape[dim])


def _changes_nothing(op: OpOverload, args: tuple, kwargs: dict) -> bool:
    if op in (aten.view.default, aten.expand.default):
        return tuple(args[1]) == args[0].shape
    return op is aten.alias.default or (op is aten.slice.Tensor and _is_whole(*args, **kwargs))


@torch.compiler.disable
def _dispatch(op: OpOverload, args: tuple, kwargs: dict) -> object:
    is_first = bool(args) and isinstance(args[0], DeferredSquare)
    if is_first and (result := args[0].put_off(op, args, kwargs)) is not None:
        return result
    is_composite = _torch.has_kernel_for_key(op.name(), "CompositeImplicitAutograd")
    if is_composite and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result  # in inference mode, autograd has not taken it apart
    is_first_at_risk = op.is_view or op.overloadpacket.__name__.endswith("_")
    at_risk = args if op.overloadpacket is aten.set_ else args[:is_first_at_risk]
    _torch.tree_map_only(DeferredSquare, DeferredSquare.expose, (at_risk, kwargs))  # outputs are always keywords
    dense = _torch.tree_map_only(DeferredSquare, DeferredSquare.read, (args, kwargs))
    result = op(*dense[0], **dense[1])
    if is_first and torch.Tag.inplace_view in op.tags:
        with _torch.disable_subclass_dispatch():  # the wrapper's own shape must follow
            op(args[0], *dense[0][1:], **dense[1])
    return result


def why_unavailable() -> str | None:
    return _torch.lacks(_torch.Feature.DEFERRED_LOGITS) or _torch.lacks(_torch.Feature.LAYERS)
