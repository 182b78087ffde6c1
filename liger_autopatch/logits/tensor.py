"""The deferred logits tensor.

Operations are put off below autograd, so the graph, the views and the version counters are exactly stock's. Reductions
over the vocabulary are caught above it, and fused. Anything else computes the real logits, once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._guards import CompileContext
from torch.utils._pytree import tree_map_only

from . import reductions
from .deferral import layout_of, put_off, put_off_write
from .recipe import WRITES, aten
from .routes import with_value
from .source import Cell

# These reach for the memory without going through an operator.
_NEED_MEMORY = frozenset(
    "numpy __array__ tolist data_ptr untyped_storage storage _typed_storage __dlpack__ __get____cuda_array_interface__ "
    "__reduce_ex__ __deepcopy__ __format__ share_memory_ is_shared apply_ map_ as_subclass".split()
)
_WATCH_GRADIENT = frozenset({"retain_grad", "register_hook", "grad", "backward"})
_MAKERS = "new_empty new_empty_strided new_zeros new_ones new_full empty_like zeros_like ones_like full_like"
_NEED_LAYOUT_ONLY = frozenset(getattr(aten, name).default for name in _MAKERS.split())
_SHARDING = ("torch.distributed", "deepspeed")


def _is_sharding_hook(hook: Any) -> bool:
    """Those hooks only want to know that backward has begun."""
    while isinstance(hook, functools.partial):
        hook = hook.func
    return (getattr(hook, "__module__", None) or "").startswith(_SHARDING)


class DeferredLogits(Tensor):
    cell: Cell

    @staticmethod
    def __new__(  # type: ignore[misc]
        cls, cell: Cell, layout: Tensor, device: torch.device, offset: Any = 0, strides: Any = None
    ) -> DeferredLogits:
        strides, offset = layout.stride() if strides is None else strides, offset + layout.storage_offset()
        tensor = Tensor._make_wrapper_subclass(cls, layout.shape, strides, offset, dtype=layout.dtype, device=device)
        torch._C._set_throw_on_mutable_data_ptr(tensor)  # a C++ extension would otherwise read from address zero
        tensor.cell = cell
        return tensor

    def __init__(self, *args: Any) -> None:
        pass

    def value(self, reader: str) -> Tensor:
        self.cell.source.make_dense(reader)
        return self.cell.value

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_stand_in(self, "printing"))

    @property
    def dense(self) -> Tensor:
        return self.value("compiled code")

    @dense.setter
    def dense(self, value: Tensor) -> None:
        self.cell.value = value

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        """To torch.compile, this is a wrapper around the real logits."""
        return ["dense"], None

    def _stable_hash_for_caching(self) -> str:
        layouts = [(x.shape, x.stride(), x.storage_offset()) for x in (self, self.dense)]
        return repr((type(self).__name__, layouts, self.dtype, self.device, self.requires_grad, self.is_inference()))

    # The compiler cannot give dynamic sizes to the base of a wrapper, and has no need of it.
    _base = None

    def _is_view(self) -> bool:
        return False

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: None, shape: Any, strides: Any) -> DeferredLogits:
        return _around(inner["dense"], strides)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        return _call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch._C.DisableTorchFunctionSubclass():
            return _dispatch(op, args, kwargs or {})


def _around(value: Tensor, strides: Any = None) -> DeferredLogits:
    return DeferredLogits(Cell.holding(value), value, value.device, 0, strides)


@torch.compiler.disable
def _call(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = func.__self__  # type: ignore[attr-defined]
        name = f"{name}{getattr(getattr(attribute, 'fget', attribute), '__name__', '')}"
    with torch._C.DisableTorchFunctionSubclass():
        if CompileContext.try_get() is not None:  # in torch 2.11, `is_compiling` is false in the compiler's own code
            return func(*args, **kwargs)
        if name in reductions.BY_NAME and (result := reductions.fuse(name, func, args, kwargs)) is not None:
            return result
        if name == "__set__data" and isinstance(args[0], DeferredLogits):
            args[0].value("a change of their data")
            args = (args[0], _around(tree_map_only(DeferredLogits, lambda x: x.value(name), args[1]).detach()))
            args[0].cell.value = args[1].cell.value
        elif name in _NEED_MEMORY or (getattr(func, "__module__", None) or "").startswith(_SHARDING):
            args, kwargs = tree_map_only(DeferredLogits, lambda x: _stand_in(x, name), (args, kwargs))
        elif name in _WATCH_GRADIENT and not (name == "register_hook" and _is_sharding_hook(args[1])):
            tree_map_only(DeferredLogits, lambda x: setattr(x.cell.source.watchers, "any", True), (args, kwargs))
        return func(*args, **kwargs)


@torch.compiler.disable
def _dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    operands = args[::-1] if op is aten.mul.Tensor and not isinstance(args[0], DeferredLogits) else args
    if operands and isinstance(x := operands[0], DeferredLogits) and not x.cell.source.is_dense:
        if op in _NEED_LAYOUT_ONLY:
            return op(layout_of(x), *args[1:], **{**kwargs, "device": kwargs.get("device") or x.device})
        if (result := (put_off_write if op in WRITES else put_off)(op, operands, kwargs)) is not None:
            return result
    if (
        op is aten.detach.default and args[0].cell.source.is_example
    ):  # the compiler's example of a wrapper must stay one
        return _around(args[0].cell.value.detach())
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")
    if is_composite and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result  # in inference mode, autograd has not taken it apart
    dense = tree_map_only(DeferredLogits, lambda x: x.value(op.overloadpacket.__name__), (args, kwargs))
    result = op(*dense[0], **dense[1])
    if torch.Tag.inplace_view in op.tags and isinstance(args[0], DeferredLogits):
        with torch._C._DisableTorchDispatch():  # the wrapper's own shape must follow
            op(args[0], *dense[0][1:], **dense[1])
    return result


def _stand_in(logits: DeferredLogits, reader: str) -> Tensor:
    """A plain tensor with the same memory and the same gradient."""
    value = logits.value(reader)
    if logits.requires_grad and logits.is_leaf:
        return value.detach().requires_grad_()
    return with_value(logits, value) if logits.requires_grad else value


def dense_if_read(value: Any) -> Any:
    return _stand_in(value, "") if type(value) is DeferredLogits and value.cell.source.is_dense else value
