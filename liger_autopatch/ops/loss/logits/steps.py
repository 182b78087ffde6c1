"""The operations that were put off, and how to run them after all."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from liger_autopatch.core.dispatch.scope import Args, Kwargs

_order = itertools.count()


class Step:
    """An ATen operation whose arguments include earlier steps. A root, with no operation, is a head."""

    def __init__(
        self,
        op: Callable[..., Tensor] | None = None,
        args: Args = (),
        kwargs: Kwargs | None = None,
        layout: Tensor | None = None,
    ) -> None:
        self.op, self.args, self.kwargs, self.layout = op, args, kwargs or {}, layout
        self.inputs = [arg for arg in args if isinstance(arg, Step)]
        self.order = next(_order)

    def run(self, known: dict[Step, Tensor]) -> Tensor:
        assert self.op is not None
        value = self.op(*[known[arg] if isinstance(arg, Step) else arg for arg in self.args], **self.kwargs)
        if self.layout is None or _strides(value) == _strides(self.layout):
            return value
        # The deferred tensor stated these strides, and views of it have relied on them.
        return torch.empty_like(self.layout, device=value.device).copy_(value)


def _strides(tensor: Tensor) -> list[int]:
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def run_steps(head: Callable[[Step], Tensor], wanted: Sequence[Step], writes: Sequence[Step]) -> list[Tensor]:
    """The values of `wanted`. Steps run in the user's order, so a write reaches the views and later copies only."""
    needed, pending = set(), [*wanted, *writes]
    while pending:
        if (step := pending.pop()) not in needed:
            needed.add(step)
            pending += step.inputs
    steps = sorted(needed, key=lambda step: step.order)
    last_reader = {source: step for step in steps for source in step.inputs}
    known: dict[Step, Tensor] = {}
    for step in steps:
        known[step] = head(step) if step.op is None else step.run(known)
        for source in step.inputs:
            if last_reader[source] is step and source not in wanted:
                known.pop(source, None)
    return [known[step] for step in wanted]
