"""Links each tensor in a recording to its node."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from liger_autopatch.core.trees import map_leaves
from .graph import Node
from .recording import Abort
from .shapes import Shape

_TRACE = "_liger_autopatch_trace"


@dataclass
class Trace:
    """What is known of a stand-in. It is kept on the tensor, so that the tensor is freed as the real one would be."""

    node: Node
    step: Node | None
    shape: Shape
    alias_of: str | None = None  # the argument or state whose memory it may share


def mark(tensor: Tensor, trace: Trace) -> None:
    tensor.__dict__[_TRACE] = trace


def trace_of(tensor: Tensor) -> Trace:
    if _TRACE not in tensor.__dict__:
        raise Abort("it uses a tensor that is neither an argument nor its own")
    if extra := tensor.__dict__.keys() - {_TRACE, "_source"}:
        raise Abort(f"it writes to a tensor's attribute {min(extra)}")
    return tensor.__dict__[_TRACE]


def node_of(value: object) -> Node | None:
    """The node of a tensor, or None for any other value. `isinstance` would read a proxy's `__class__`."""
    return trace_of(value).node if issubclass(type(value), Tensor) else None  # type: ignore[arg-type]


def map_scalars(value: object, replace: Callable[[Any], object]) -> Any:
    """`map_leaves`, which also reaches into slices and shapes."""

    def visit(leaf: object) -> object:
        if type(leaf) is slice:
            return slice(replace(leaf.start), replace(leaf.stop), replace(leaf.step))
        return tuple(map(replace, leaf)) if type(leaf) is torch.Size else replace(leaf)

    return map_leaves(value, visit)


def described(value: object) -> object:
    """The dtypes and shapes of a result, without its memory."""

    def describe(leaf: object) -> object:
        if not issubclass(type(leaf), Tensor):
            return None
        return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")  # type: ignore[attr-defined]

    return map_leaves(tuple(value) if issubclass(type(value), tuple) else value, describe)  # type: ignore[arg-type]
