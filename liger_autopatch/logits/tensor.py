"""The deferred logits tensor.

Operations are put off below autograd, so the graph, the views and the version counters are exactly stock's. Reductions
over the vocabulary are caught above it, and fused. Anything else computes the real logits, once.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import reductions
from .recipe import RULES, Call, aten, multiply
from .routes import with_value
from .source import Cell, Step

# These reach for the memory without going through an operator.
_NEED_MEMORY = frozenset(
    "numpy __array__ tolist data_ptr untyped_storage storage _typed_storage __dlpack__ __cuda_array_interface__ "
    "__reduce_ex__ __deepcopy__ __repr__ __format__ share_memory_ is_shared apply_ map_ as_subclass".split()
)
_WATCH_GRADIENT = frozenset({"retain_grad", "register_hook", "grad", "backward"})
_SHARDING = ("torch.distributed", "deepspeed")


def _is_sharding_hook(hook: Any) -> bool:
    """Those hooks only want to know that backward has begun."""
    while isinstance(hook, functools.partial):
        hook = hook.func
    return (getattr(hook, "__module__", None) or "").startswith(_SHARDING)


def _layout(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class DeferredLogits(Tensor):
    cell: Cell

    @staticmethod
    def __new__(cls, cell: Cell, layout: Tensor, device: torch.device, offset: int = 0) -> DeferredLogits:  # type: ignore[misc]
        tensor = Tensor._make_wrapper_subclass(
            cls, layout.shape, layout.stride(), offset + layout.storage_offset(), dtype=layout.dtype, device=device
        )
        tensor.cell = cell
        return tensor

    def __init__(self, *args: Any) -> None:
        pass

    def value(self, reader: str) -> Tensor:
        self.cell.source.make_dense(reader)
        return self.cell.value

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" and "interface" in repr(func) else name  # type: ignore[attr-defined]
        with torch._C.DisableTorchFunctionSubclass():
            if name in reductions.BY_NAME and (result := reductions.fuse(name, func, args, kwargs)) is not None:
                return result
            if name in _NEED_MEMORY or (getattr(func, "__module__", None) or "").startswith(_SHARDING):
                args, kwargs = tree_map_only(DeferredLogits, lambda x: _stand_in(x, name), (args, kwargs))
            elif name in _WATCH_GRADIENT and not (name == "register_hook" and _is_sharding_hook(args[1])):
                tree_map_only(DeferredLogits, lambda x: setattr(x.cell.source.watchers, "any", True), (args, kwargs))
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if op is aten.mul.Tensor and not isinstance(args[0], DeferredLogits):
                args = args[::-1]
            if (result := _put_off(op, args, kwargs)) is not None:
                return result
            is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")
            if is_composite and torch.is_inference_mode_enabled():  # there, autograd has not taken it apart
                return op.decompose(*args, **kwargs)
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


def _put_off(op: Any, args: Any, kwargs: Any) -> Any:
    x = args[0] if args else None
    if op not in RULES or not isinstance(x, DeferredLogits) or x.cell.source.is_dense:
        return None
    source, other = x.cell.source, args[1] if len(args) > 1 else None
    call = Call(
        op, x.cell.recipe, _layout(x), args[1:], kwargs, x.device, source.values[-1].dtype, len(source.values) > 1
    )
    if not isinstance(other, DeferredLogits):
        outcome = RULES[op](call)
    elif op is aten.mul.Tensor and other.cell.source is source and other.requires_grad == x.requires_grad:
        outcome = multiply(call, other.cell.recipe, other.dtype) if other.shape == x.shape else None
    else:
        outcome = None
    if outcome is None:
        return None

    # Other tensors are kept as they are now.
    held = tree_map_only(
        Tensor, lambda t: t.cell.step if isinstance(t, DeferredLogits) else t.detach().clone(), tuple(args)
    )
    step = Step(op, held, kwargs)
    offset = x.storage_offset() if op.is_view or op is aten._unsafe_view.default else 0
    # A view of an ordinary tensor is an ordinary tensor, even in inference mode.
    with torch.inference_mode(x.is_inference() if op.is_view else torch.is_inference_mode_enabled()):
        if isinstance(outcome, list):
            return [
                DeferredLogits(Cell(source, Step(operator.getitem, (step, index)), recipe), layout, x.device, offset)
                for index, (recipe, layout) in enumerate(outcome)
            ]
        return DeferredLogits(Cell(source, step, outcome[0]), outcome[1], x.device, offset)
