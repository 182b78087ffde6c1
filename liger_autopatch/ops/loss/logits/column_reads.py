"""Gives calls that only read a few deferred columns a plain tensor in their place."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeGuard

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.trees import leaves_of, map_leaves
from liger_autopatch.integrations.sharding import is_sharding_code
from . import fusing
from .recorded import RecordedLogits, is_deferred

# These calls describe their first argument, return a view of it or write to it. Any other call is tried on a copy.
_NEEDS_THE_TENSOR = re.compile(
    r"__[gs]et__.*|__[gs]etitem__|__len__|__hash__|__i(add|sub|mul|truediv|pow)__|.*[a-z]_|size|dim|stride|numel|is_\w+"
    "|storage_offset|detach|view|reshape|flatten|contiguous|(un)?squeeze|transpose|t|permute|unbind|split|chunk|narrow"
)


def _are_columns(x: object) -> TypeGuard[RecordedLogits]:
    return is_deferred(x) and x.state.summary is not None and x.state.summary.columns is not None


def answer(name: str, func: Callable, args: Args, kwargs: Kwargs) -> list[object]:
    """The call's result, in a list. Empty if it has no such columns, writes to them or returns a view of them."""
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


def computed_if_copied(result: object, args: Args) -> object:
    """Columns that share no memory with the logits they were taken from need not stay deferred."""
    if not (_are_columns(result) and args and is_deferred(args[0])):
        return result
    values = None if result.state.storage is args[0].state.storage else fusing.columns_of(result)
    return result if values is None else values
