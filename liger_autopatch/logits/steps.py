"""The operations that were put off, and how to run them after all."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_order = itertools.count()


class Step:
    """An ATen operation whose arguments include earlier steps. The first step, with no operation, is the head."""

    def __init__(self, op: Any = None, args: Any = (), kwargs: Any = None, layout: Tensor | None = None) -> None:
        self.op, self.args, self.kwargs, self.layout = op, args, kwargs or {}, layout
        self.inputs = [arg for arg in args if isinstance(arg, Step)]
        self.order = next(_order)

    def run(self, known: dict[Step, Any]) -> Any:
        value = self.op(*[known[arg] if isinstance(arg, Step) else arg for arg in self.args], **self.kwargs)
        if self.layout is None or _strides(value) == _strides(self.layout):
            return value
        # Views have been taken on the promise of this layout.
        return torch.empty_like(self.layout, device=value.device).copy_(value)


def _strides(tensor: Tensor) -> list[int]:
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def replay(head: Callable[[], Tensor], wanted: Sequence[Step], writes: Sequence[Step]) -> list[Tensor]:
    """The values of `wanted`. Steps run in the user's order, so a write reaches the views and later copies only."""
    needed, pending = set(), [*wanted, *writes]
    while pending:
        if (step := pending.pop()) not in needed:
            needed.add(step)
            pending += step.inputs
    steps = sorted(needed, key=lambda step: step.order)
    last_reader = {source: step for step in steps for source in step.inputs}
    known: dict[Step, Any] = {}
    for step in steps:
        known[step] = head() if step.op is None else step.run(known)
        for source in step.inputs:
            if last_reader[source] is step and source not in wanted:
                known.pop(source, None)
    return [known[step] for step in wanted]
