"""Learns when a script reads the values of a model's logits, other than to differentiate them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..dispatch.scope import Args, Kwargs
from ..logits import DeferredLogits
from ..tracing.graph import flatten

_EXPORTS = frozenset(
    "numpy __array__ tolist item data_ptr untyped_storage __dlpack__ __reduce_ex__ __deepcopy__ __repr__ __format__ "
    "__bool__ __float__".split()
)
_CASTS = frozenset({"float", "to", "contiguous"})  # as accelerate makes of every output


class WatchedLogits(Tensor):
    """Logits that exist. What autograd follows from them is judged by its gradient, and anything else is a read."""

    on_read: Callable[[str], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:
        if torch.compiler.is_compiling():
            with _torch.disable_subclass_functions():
                return func(*args, **(kwargs or {}))
        return _call(func, args, kwargs or {})


def _watched(x: Tensor, on_read: Callable[[str], None]) -> Tensor:
    """The same object: an alias would not be the tensor that the model's loss was computed from."""
    x.__class__, vars(x)["on_read"] = WatchedLogits, on_read
    return x


@torch.compiler.disable
def _call(func: Any, args: Args, kwargs: Kwargs) -> object:
    name, given = getattr(func, "__name__", ""), flatten([args, list(kwargs.values())])
    logits = next((x for x in given if isinstance(x, WatchedLogits) and "on_read" in vars(x)), None)
    with _torch.disable_subclass_functions():
        if name in _EXPORTS and args and isinstance(args[0], WatchedLogits):
            plain = args[0].detach().requires_grad_(args[0].requires_grad)
            args = (plain, *args[1:])
        result = func(*args, **kwargs)
        if logits is None or result is logits:
            return result
        made = [x for x in flatten(result) if isinstance(x, Tensor)]
        if name in _EXPORTS or (name not in _CASTS and not all(x.requires_grad for x in made)):
            logits.on_read("their values" if name.startswith("__") else name)
        elif type(result) is Tensor and logits.ndim and logits.shape[-1] in result.shape:
            return _watched(result, logits.on_read)
        return result


def watch_logits(value: object, on_read: Callable[[str], None]) -> object:
    """`value`, or what to return in its place. `on_read` is told what first needed it."""
    if type(value) is DeferredLogits:
        source = value.state.source
        if source.is_dense:
            on_read("the model's own code")
        source.on_read = on_read
    elif type(value) is Tensor:
        return _watched(value, on_read)
    return value
