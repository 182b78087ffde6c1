"""Records of tensors: named tuples, which may nest. Autograd wants them as flat lists."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

T = TypeVar("T", covariant=True)
R = TypeVar("R", bound=tuple)
Need: TypeAlias = torch.dtype | None  # the dtype in which an input's gradient is wanted, or None if it is not
Gradient: TypeAlias = Tensor | None
Layout: TypeAlias = tuple[type, "list[Layout | None] | int"]  # a record's type, and its fields' layouts or their number


def flatten(record: tuple, leaves: list) -> Layout:
    """Append the record's leaves to `leaves`, and return how to put them together again."""
    parts: list[Layout | None] = []
    start = len(leaves)
    for value in record:
        if isinstance(value, tuple):
            parts.append(flatten(value, leaves))
        else:
            leaves.append(value)
            parts.append(None)
    return type(record), parts if any(parts) else len(leaves) - start


def leaves_of(record: tuple) -> list:
    leaves: list = []
    flatten(record, leaves)
    return leaves


def unflatten(layout: Layout, leaves: Iterator[object]) -> Any:
    kind, parts = layout
    if isinstance(parts, int):
        return tuple.__new__(kind, [next(leaves) for _ in range(parts)])
    return tuple.__new__(kind, [next(leaves) if part is None else unflatten(part, leaves) for part in parts])


def map_tensors(function: Callable[[Tensor], object], record: R) -> R:
    leaves: list[Tensor | None] = []
    layout = flatten(record, leaves)
    return unflatten(layout, (None if leaf is None else function(leaf) for leaf in leaves))


def need_of(tensor: Tensor | None) -> Need:
    return tensor.dtype if tensor is not None and tensor.requires_grad else None
