"""Walks trees of tuples, named tuples, lists and dicts. torch's pytree takes ten times as long on a layer's call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_USUAL_LEAVES = frozenset({Tensor, type(None), bool, int})  # These need no recursive call.


def leaves_of(tree: Any) -> list[Any]:
    kind = type(tree)
    if kind is not list and kind is not dict and not issubclass(kind, tuple):
        return [tree]
    leaves = []
    for item in tree.values() if kind is dict else tree:
        if type(item) in _USUAL_LEAVES:
            leaves.append(item)
        else:
            leaves += leaves_of(item)
    return leaves


def map_leaves(tree: Any, replace: Callable[[Any], object]) -> Any:
    """A tree of the same form, with `replace(leaf)` for each leaf. A `torch.Size` counts as one leaf here."""
    kind = type(tree)
    if kind is dict:
        return {key: map_leaves(item, replace) for key, item in tree.items()}
    if kind is not list and (not issubclass(kind, tuple) or kind is torch.Size):
        return replace(tree)
    items = [map_leaves(item, replace) for item in tree]
    return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, Tensor)]


def map_tensors(tree: Any, replace: Callable[[Tensor], object]) -> Any:
    kind = type(tree)
    if kind is not tuple and kind is not list and kind is not dict:
        if not issubclass(kind, tuple):
            return replace(tree) if isinstance(tree, Tensor) else tree
        return map_leaves(tree, lambda leaf: replace(leaf) if isinstance(leaf, Tensor) else leaf)
    items = []  # A layer's arguments are mapped on every call, so the usual ones avoid a recursive call.
    for item in tree.values() if kind is dict else tree:
        if type(item) is Tensor:
            items.append(replace(item))
        else:
            items.append(item if type(item) in _USUAL_LEAVES else map_tensors(item, replace))
    return dict(zip(tree, items, strict=True)) if kind is dict else kind(items)
