"""A record is a named tuple of tensors, and its form is the way its tuples nest. Autograd needs it flattened."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from liger_autopatch.core.trees import map_leaves

T = TypeVar("T", covariant=True)
R = TypeVar("R", bound=tuple)
Need: TypeAlias = torch.dtype | None  # the dtype in which an input's gradient is wanted, or None if it is not
Gradient: TypeAlias = Tensor | None


def with_leaves(record: R, leaves: Sequence[object]) -> R:
    """A record of the same form that holds other values."""
    supply = iter(leaves)
    return map_leaves(record, lambda _: next(supply))


def map_record(function: Callable[[Tensor], object], record: R) -> R:
    """Applies `function` to each field that is not None."""
    return map_leaves(record, lambda leaf: None if leaf is None else function(leaf))


def emptied(record: R) -> R:
    """The same form, with None for every tensor."""
    return map_record(lambda _: None, record)


def need_of(tensor: Tensor) -> Need:
    return tensor.dtype if tensor.requires_grad else None


def gradients_of(
    outputs: Sequence[Tensor | None], inputs: Sequence[Tensor | None], grads: Sequence[Gradient],
    create_graph: bool = False,
) -> list[Gradient]:  # fmt: skip
    """`torch.autograd.grad`, where any tensor may be missing or need no gradient. Each input gets an entry."""
    pairs = zip(outputs, grads, strict=True)
    used = [(y, grad.to(y.dtype)) for y, grad in pairs if y is not None and grad is not None and y.requires_grad]
    if not used:
        return [None] * len(inputs)
    ends, seeds = zip(*used, strict=True)
    wanted = [x for x in inputs if x is not None and x.requires_grad]
    found = iter(torch.autograd.grad(ends, wanted, seeds, create_graph=create_graph, allow_unused=True))
    return [next(found) if x is not None and x.requires_grad else None for x in inputs]


class RecordLayout:
    """Generates loop-free versions of `leaves_of` and `with_leaves` for records of one form.

    A layer flattens and rebuilds some twenty records a step, and walking them would take a tenth of its CPU time.
    """

    flatten: Callable[[tuple], tuple]
    unflatten: Callable[[Sequence[object]], Any]

    def __init__(self, example: tuple) -> None:
        numbers = itertools.count()
        scope: dict[str, object] = {"new": tuple.__new__}

        def spell(value: object) -> tuple[str, str]:
            """The value's source text as the target of an assignment, and as an expression."""
            if not isinstance(value, tuple):
                return (name := f"x{next(numbers)}"), name
            scope[kind := f"kind{id(type(value))}"] = type(value)
            parts = [spell(field) for field in value]
            target, fields = ("".join(f"{part[side]}, " for part in parts) for side in (0, 1))
            return f"({target})", f"new({kind}, ({fields}))"

        target, expression = spell(example)
        leaves = "".join(f"x{number}, " for number in range(next(numbers)))
        exec(f"def flatten(record):\n {target} = record\n return ({leaves})", scope)
        exec(f"def unflatten(leaves):\n ({leaves}) = leaves\n return {expression}", scope)
        vars(self).update(flatten=scope["flatten"], unflatten=scope["unflatten"])
