"""The deferred logits tensor, which decides what happens to each operation on it.

Reductions over the vocabulary are caught above autograd, and fused. Other operations are deferred below autograd if
possible. Anything else computes the real logits, once.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeGuard

import torch
from torch import Tensor

from liger_autopatch.core import _torch, lazy, recompute
from liger_autopatch.core._torch import OpOverload
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.lazy import aten, map_lazy
from liger_autopatch.core.trees import leaves_of, map_leaves
from liger_autopatch.integrations.sharding import is_sharding_code
from . import deferral, elementwise, fusing, soft_targets
from .operand import with_value
from .recorded import RecordedLogits, is_deferred, layout_of
from .source import lock
from .steps import ROW_STAGES

_PRINTED_EDGE = 3  # By default torch prints this many values at each end of an axis.
_NEED_MEMORY = frozenset([*lazy.NEED_MEMORY, "__get____cuda_array_interface__", "__format__"])
_WATCH_GRADIENT = frozenset({"retain_grad", "register_hook", "grad", "backward"})
# These can be deferred, and autograd saves their input or result.
_SAVE_LOGITS = frozenset(
    elementwise.NAMES + "softmax log_softmax logsumexp kl_div square multiply rmul imul divide truediv itruediv".split()
)
_MAKERS = "new_empty new_empty_strided new_zeros new_ones new_full empty_like zeros_like ones_like full_like"
_NEED_LAYOUT_ONLY = frozenset(getattr(aten, name).default for name in _MAKERS.split())
# These calls describe their first argument, view it or write to it. Others are tried on a copy of deferred columns.
_NEEDS_THE_TENSOR = re.compile(
    r"__[gs]et__.*|__[gs]etitem__|__len__|__hash__|__i(add|sub|mul|truediv|pow)__|.*[a-z]_|size|dim|stride|numel|is_\w+"
    "|storage_offset|detach|view|reshape|flatten|contiguous|(un)?squeeze|transpose|t|permute|unbind|split|chunk|narrow"
)


class DeferredLogits(RecordedLogits):
    # torch.compile cannot give dynamic sizes to the base of a wrapper, and has no need of it.
    _base = None

    def _is_view(self) -> bool:
        return False

    def __repr__(self) -> str:  # type: ignore[override]
        with _torch.disable_subclass_functions():
            return repr(_for_printing(self))

    @classmethod
    def __torch_function__(cls, func: Callable, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:
        if torch.compiler.is_compiling():
            with _torch.disable_subclass_functions():
                return func(*args, **(kwargs or {}))
        return _call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:  # type: ignore[override]
        with _torch.disable_subclass_functions():
            return lazy.dispatch(cls, op, args, kwargs or {})

    @classmethod
    def defer(cls, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        if op in _NEED_LAYOUT_ONLY and is_deferred(x := args[0]):
            return op(layout_of(x), *args[1:], **{**kwargs, "device": kwargs.get("device") or x.device})
        if op is aten.detach.default and args[0].state.source.is_example:  # The compiler's example must stay a wrapper.
            return cls.around(args[0].state.value.detach())
        with lock:
            return deferral.defer(op, args, kwargs)


def _keeping_deferred(pack: Callable, unpack: Callable) -> torch.autograd.graph.saved_tensors_hooks:
    """The script's saved-tensor hooks, skipping deferred logits, which an offloader would compute to copy."""

    def pack_others(x: Tensor) -> tuple[bool, object]:
        is_kept = isinstance(x, DeferredLogits) and not x.state.source.is_dense
        return is_kept, x.detach().clone() if is_kept else pack(x)

    return torch.autograd.graph.saved_tensors_hooks(pack_others, lambda held: held[1] if held[0] else unpack(held[1]))


def _printed_part(logits: Tensor, vocabulary_axis: int) -> Tensor | None:
    """A few rows that print as `logits` does, or None. Each axis keeps its ends, and one row between them."""
    part = logits.detach()
    for axis, size in enumerate(logits.shape):
        if axis != vocabulary_axis and size > 2 * _PRINTED_EDGE + 1:
            kept = torch.arange(-_PRINTED_EDGE, _PRINTED_EDGE + 1, device=logits.device).roll(-_PRINTED_EDGE) % size
            part = part.index_select(axis, kept)
    whole, cut = (repr(torch.zeros(()).expand(x.shape)) for x in (logits, part))
    return part if whole == cut and "..." in whole else None


def _for_printing(logits: DeferredLogits) -> Tensor:
    summary, values = logits.state.summary, fusing.columns_of(logits)
    if summary is not None and logits.state.source.has_head and summary.stage in ROW_STAGES:
        part = _printed_part(logits, summary.axis)
        values = fusing.values_of(part) if is_deferred(part) else None
    if values is None:
        return _stand_in(logits, "printing")
    return with_value(logits, values) if logits.requires_grad else values


def _are_columns(x: object) -> TypeGuard[RecordedLogits]:
    return is_deferred(x) and x.state.summary is not None and x.state.summary.columns is not None


def _on_copied_columns(name: str, func: Callable, args: Args, kwargs: Kwargs) -> list[object]:
    """Runs a call that only reads a few deferred columns on plain tensors, and returns its result in a list.

    The list is empty if the call has no such columns, writes to them or returns a view of them.
    """
    chosen = {id(x): x for x in leaves_of([args, list(kwargs.values())]) if _are_columns(x)}
    if not chosen or is_sharding_code(func) or kwargs.get("inplace") or kwargs.get("out") is not None:
        return []
    if args and id(args[0]) in chosen and _NEEDS_THE_TENSOR.fullmatch(name):
        return []
    with _torch.disable_subclass_functions():
        copies = {key: values for key, x in chosen.items() if (values := fusing.columns_of(x)) is not None}
    if len(copies) < len(chosen):
        return []
    before, memory = _torch.versions_of(copies.values()), {x.untyped_storage().data_ptr() for x in copies.values()}
    args, kwargs = map_leaves((args, kwargs), lambda x: copies.get(id(x), x))
    result = func(*args, **kwargs)
    made = [x for x in leaves_of(result) if type(x) is Tensor and x.layout is torch.strided]
    is_view = not memory.isdisjoint(x.untyped_storage().data_ptr() for x in made)
    return [] if is_view or _torch.versions_of(copies.values()) != before else [result]


def _computed_if_copied(result: object, args: Args) -> object:
    """Columns that share no memory with the logits they were taken from need not stay deferred."""
    if not (_are_columns(result) and args and is_deferred(args[0])):
        return result
    values = None if result.state.storage is args[0].state.storage else fusing.columns_of(result)
    return result if values is None else values


@torch.compiler.disable
def _call(func: Callable, args: Args, kwargs: Kwargs) -> object:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = func.__self__  # type: ignore[attr-defined]
        name = f"{name}{getattr(getattr(attribute, 'fget', attribute), '__name__', '')}"
    if _torch.compile_context() is not None:  # In torch 2.11, `is_compiling` is false in the compiler's own code.
        with _torch.disable_subclass_functions():
            return func(*args, **kwargs)
    needs_the_tensor = name in _WATCH_GRADIENT or (name in _NEED_MEMORY and name not in ("tolist", "__format__"))
    if not needs_the_tensor and (found := _on_copied_columns(name, func, args, kwargs)):
        return found[0]
    has_soft_form = func in soft_targets.BY_FUNCTION and any(is_deferred(x) and x.state.distillation for x in args[:2])
    if has_soft_form and (loss := soft_targets.BY_FUNCTION[func](*args, **kwargs)) is not None:
        return loss
    with _torch.disable_subclass_functions():
        if name in fusing.SIGNATURES and (result := fusing.fuse(name, func, args, kwargs)) is not None:
            return result
        if name == "__format__" and args[1:] == ("",) and args[0].ndim:
            return repr(args[0])
        if name == "__set__data" and isinstance(args[0], DeferredLogits):
            args[0].read("a change of their data")
            args = (args[0], args[0].around(map_lazy(args[1], DeferredLogits, lambda x: x.read(name)).detach()))
            args[0].state.value = args[1].state.value
        elif name in _NEED_MEMORY or is_sharding_code(func):
            args, kwargs = map_lazy((args, kwargs), DeferredLogits, lambda x: _stand_in(x, name))
        elif (
            name.strip("_") in _SAVE_LOGITS
            and (hooks := _torch.saved_tensors_hooks(True))
            and not recompute.current_region()
        ):
            with _keeping_deferred(*hooks):
                return func(*args, **kwargs)
        elif name in _WATCH_GRADIENT and not (name == "register_hook" and is_sharding_code(args[1])):
            map_lazy((args, kwargs), DeferredLogits, lambda x: setattr(x.state.source.watchers, "has_asked", True))
        made = _computed_if_copied(func(*args, **kwargs), args)
        is_copy = is_deferred(made) and all(made.state.storage is not x.state.storage for x in args if is_deferred(x))
        return fusing.computed_if_few_rows(made) if is_copy else made


def _stand_in(logits: DeferredLogits, reader: str) -> Tensor:
    """A plain tensor with the same memory and the same gradient."""
    value = logits.read(reader)
    if logits.requires_grad and logits.is_leaf:
        return value.detach().requires_grad_()
    return with_value(logits, value) if logits.requires_grad else value


def dense_if_read(value: object) -> object:
    return _stand_in(value, "") if type(value) is DeferredLogits and value.state.source.is_dense else value
