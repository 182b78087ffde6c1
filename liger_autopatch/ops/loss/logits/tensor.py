"""The deferred logits tensor.

Operations are put off below autograd, so the graph, the views and the version counters are exactly stock's. Reductions
over the vocabulary are caught above it, and fused. Anything else computes the real logits, once.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from liger_autopatch.core import _torch, recompute
from liger_autopatch.core._torch import OpOverload
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.integrations.sharding import is_sharding_code
from . import building, column_reads, elementwise, fusing, printing, soft_targets
from .deferral import is_deferred, put_off
from .recipe import Stage, aten, layout_of
from .routes import with_value
from .source import State, lock

# These reach for the memory without going through an operator.
_NEED_MEMORY = frozenset(
    "numpy __array__ tolist data_ptr untyped_storage storage _typed_storage __dlpack__ __get____cuda_array_interface__ "
    "__reduce_ex__ __deepcopy__ __format__ share_memory_ is_shared apply_ map_ as_subclass".split()
)
_WATCH_GRADIENT = frozenset({"retain_grad", "register_hook", "grad", "backward"})
# These can be put off, and autograd saves their input or result.
_SAVE_LOGITS = frozenset(
    [
        *elementwise.NAMES,
        *"softmax log_softmax logsumexp kl_div square multiply rmul imul divide truediv itruediv".split(),
    ]
)
_MAKERS = "new_empty new_empty_strided new_zeros new_ones new_full empty_like zeros_like ones_like full_like"
_NEED_LAYOUT_ONLY = frozenset(getattr(aten, name).default for name in _MAKERS.split())


class DeferredLogits(Tensor):
    state: State

    @staticmethod
    def __new__(  # type: ignore[misc]
        cls, state: State, layout: Tensor, device: torch.device, offset: int = 0, strides: Sequence[int] | None = None
    ) -> DeferredLogits:
        strides, offset = layout.stride() if strides is None else strides, offset + int(layout.storage_offset())
        tensor = _torch.make_wrapper_subclass(cls, layout.shape, strides, offset, dtype=layout.dtype, device=device)
        _torch.forbid_data_ptr(tensor)  # a C++ extension would otherwise read from address zero
        tensor.state = state
        if any(state.heads.values()):
            state.source.watchers.tensors.append(weakref.ref(tensor))
        return tensor

    def __init__(self, *args: object) -> None:
        pass

    def value(self, reader: str) -> Tensor:
        self.state.source.materialize(reader)
        assert self.state.value is not None
        self.state.source.origin.make_readable(self.state.value)
        return self.state.value

    def __repr__(self) -> str:  # type: ignore[override]
        with _torch.disable_subclass_functions():
            return repr(_for_printing(self))

    @property
    def dense(self) -> Tensor:
        return self.value(building.COMPILED)

    @dense.setter
    def dense(self, value: Tensor) -> None:
        self.state.value = value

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
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: None, shape: torch.Size, strides: Sequence[int]
    ) -> DeferredLogits:
        return _around(inner["dense"], strides)

    @classmethod
    def __torch_function__(cls, func: Callable, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:
        if torch.compiler.is_compiling():
            with _torch.disable_subclass_functions():
                return func(*args, **(kwargs or {}))
        return _call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:  # type: ignore[override]
        with _torch.disable_subclass_functions():
            return _dispatch(op, args, kwargs or {})


def _around(value: Tensor, strides: Sequence[int] | None = None) -> DeferredLogits:
    return DeferredLogits(State.holding(value), value, value.device, 0, strides)


def _keeping_deferred(pack: Callable, unpack: Callable) -> torch.autograd.graph.saved_tensors_hooks:
    """The script's saved-tensor hooks, for all but deferred logits: an offloader would compute them, to copy them."""

    def pack_others(x: Tensor) -> tuple[bool, object]:
        is_kept = isinstance(x, DeferredLogits) and not x.state.source.is_dense
        return is_kept, x.detach().clone() if is_kept else pack(x)

    return torch.autograd.graph.saved_tensors_hooks(pack_others, lambda held: held[1] if held[0] else unpack(held[1]))


def _for_printing(logits: DeferredLogits) -> Tensor:
    recipe = logits.state.recipe
    values = fusing.columns_of(logits)
    if recipe is not None and logits.state.source.has_head and recipe.stage not in (Stage.STACKED, Stage.COLUMNS):
        part = printing.shown_part(logits, recipe.axis)
        values = fusing.values_of(part) if is_deferred(part) else None
    if values is None:
        return _stand_in(logits, "printing")
    return with_value(logits, values) if logits.requires_grad else values


@torch.compiler.disable
def _call(func: Callable, args: Args, kwargs: Kwargs) -> object:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = func.__self__  # type: ignore[attr-defined]
        name = f"{name}{getattr(getattr(attribute, 'fget', attribute), '__name__', '')}"
    if _torch.compile_context() is not None:  # in torch 2.11, `is_compiling` is false in the compiler's own code
        with _torch.disable_subclass_functions():
            return func(*args, **kwargs)
    needs_the_tensor = name in _WATCH_GRADIENT or (name in _NEED_MEMORY and name not in ("tolist", "__format__"))
    if not needs_the_tensor and (found := column_reads.answer(name, func, args, kwargs)):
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
            args[0].value("a change of their data")
            args = (args[0], _around(_torch.tree_map_only(DeferredLogits, lambda x: x.value(name), args[1]).detach()))
            args[0].state.value = args[1].state.value
        elif name in _NEED_MEMORY or is_sharding_code(func):
            args, kwargs = _torch.tree_map_only(DeferredLogits, lambda x: _stand_in(x, name), (args, kwargs))
        elif (
            name.strip("_") in _SAVE_LOGITS
            and (hooks := _torch.saved_tensors_hooks(True))
            and not recompute.current_region()
        ):
            with _keeping_deferred(*hooks):
                return func(*args, **kwargs)
        elif name in _WATCH_GRADIENT and not (name == "register_hook" and is_sharding_code(args[1])):
            _torch.tree_map_only(
                DeferredLogits, lambda x: setattr(x.state.source.watchers, "has_asked", True), (args, kwargs)
            )
        made = column_reads.computed_if_copied(func(*args, **kwargs), args)
        is_copy = is_deferred(made) and all(made.state.storage is not x.state.storage for x in args if is_deferred(x))
        return fusing.computed_if_few_rows(made) if is_copy else made


@torch.compiler.disable
def _dispatch(op: OpOverload, args: Args, kwargs: Kwargs) -> object:
    if op in _NEED_LAYOUT_ONLY and is_deferred(x := args[0]):
        return op(layout_of(x), *args[1:], **{**kwargs, "device": kwargs.get("device") or x.device})
    with lock:
        if (result := put_off(op, args, kwargs)) is not None:
            return result
    if op is aten.detach.default and args[0].state.source.is_example:  # the compiler's example must stay a wrapper
        return _around(args[0].state.value.detach())
    is_composite = _torch.has_kernel_for_key(op.name(), "CompositeImplicitAutograd")
    if is_composite and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result  # in inference mode, autograd has not taken it apart
    dense = _torch.tree_map_only(DeferredLogits, lambda x: x.value(op.overloadpacket.__name__), (args, kwargs))
    result = op(*dense[0], **dense[1])
    if torch.Tag.inplace_view in op.tags and isinstance(args[0], DeferredLogits):
        with _torch.disable_subclass_dispatch():  # the wrapper's own shape must follow
            op(args[0], *dense[0][1:], **dense[1])
    return result


def _stand_in(logits: DeferredLogits, reader: str) -> Tensor:
    """A plain tensor with the same memory and the same gradient."""
    value = logits.value(reader)
    if logits.requires_grad and logits.is_leaf:
        return value.detach().requires_grad_()
    return with_value(logits, value) if logits.requires_grad else value


def dense_if_read(value: object) -> object:
    return _stand_in(value, "") if type(value) is DeferredLogits and value.state.source.is_dense else value
