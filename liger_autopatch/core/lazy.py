"""The base of the tensor subclasses that are computed only when read: logits, attention masks and attention weights.

They intercept operations below autograd, so their graphs, views and version counters are those of a plain tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from typing_extensions import Self

from . import _torch
from ._torch import OpOverload
from .trees import map_leaves

aten = torch.ops.aten
COMPILED = "compiled code"
# These methods use a tensor's memory without dispatching an operator, so each subclass must intercept them itself.
NEED_MEMORY = (
    "numpy __array__ tolist data_ptr untyped_storage storage _typed_storage __dlpack__ __reduce_ex__ __deepcopy__ "
    "share_memory_ is_shared apply_ map_ as_subclass"
).split()


class LazyState:
    value: Tensor | None = None  # None until it has been computed


class LazyTensor(Tensor):
    """A subclass defines `around`, `read` and `defer`. A `reader` names what needs the value, for the report."""

    state: LazyState

    @staticmethod
    def __new__(  # type: ignore[misc]
        cls, state: LazyState, shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype,
        device: torch.device, offset: int | None = None,
    ) -> Self:  # fmt: skip
        tensor = _torch.make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=device)
        _torch.forbid_data_ptr(tensor)  # A C++ extension would otherwise read from address zero.
        tensor.state = state
        return tensor

    def __init__(self, *args: object) -> None:
        pass

    @classmethod
    def around(cls, value: Tensor, strides: Sequence[int] | None = None) -> Self:
        """Wraps a value that already exists."""
        raise NotImplementedError

    def read(self, reader: str = "") -> Tensor:
        """The value, for code that will not change it."""
        raise NotImplementedError

    def expose(self, reader: str = "") -> Tensor:
        """The value, for code that may change it."""
        return self.read(reader)

    @classmethod
    def defer(cls, op: OpOverload, args: tuple, kwargs: dict) -> object:
        """The result of an operation that needs no values, or None if it does need them."""
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        return dispatch(cls, op, args, kwargs or {})

    # torch.compile sees a wrapper around one inner tensor, `dense`.

    @property
    def dense(self) -> Tensor:
        return self.expose(COMPILED)

    @dense.setter
    def dense(self, value: Tensor) -> None:
        self.state.value = value

    def __tensor_flatten__(self) -> tuple[list[str], type]:
        return ["dense"], type(self)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], kind: type[LazyTensor], shape: torch.Size, strides: Sequence[int]
    ) -> Tensor:
        return kind.around(inner["dense"], strides)

    def _stable_hash_for_caching(self) -> str:
        layouts = [(x.shape, x.stride(), x.storage_offset()) for x in (self, self.dense)]
        return repr((type(self).__name__, layouts, self.dtype, self.device, self.requires_grad, self.is_inference()))


L = TypeVar("L", bound=LazyTensor)
Tree = TypeVar("Tree")


def map_lazy(tree: Tree, kind: type[L], replace: Callable[[L], object]) -> Tree:
    return map_leaves(tree, lambda leaf: replace(leaf) if isinstance(leaf, kind) else leaf)


@torch.compiler.disable
def dispatch(kind: type[LazyTensor], op: OpOverload, args: tuple, kwargs: dict) -> object:
    """Defers `op` if possible, and otherwise runs it on the values of the tensors of this kind."""
    if (result := kind.defer(op, args, kwargs)) is not None:
        return result
    # In inference mode composite operators arrive whole, because autograd has not decomposed them.
    is_composite = _torch.has_kernel_for_key(op.name(), "CompositeImplicitAutograd")
    if is_composite and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    name = op.overloadpacket.__name__
    may_change = args if name == "set_" else args[:1] if op.is_view or name.endswith("_") else ()
    map_lazy((may_change, kwargs), kind, lambda x: x.expose(name))  # An `out` argument is always a keyword.
    values, named = map_lazy((args, kwargs), kind, lambda x: x.read(name))
    result = op(*values, **named)
    if torch.Tag.inplace_view in op.tags and isinstance(args[0], kind):
        with _torch.disable_subclass_dispatch():  # The wrapper's own shape must change too.
            op(args[0], *values[1:], **named)
    return result
