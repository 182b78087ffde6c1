"""Takes a reduction of deferred logits without computing them: by a kernel if it has one, or else in chunks."""

from __future__ import annotations

import inspect
from collections.abc import Callable

from torch import Tensor

from liger_autopatch.core import recompute
from liger_autopatch.core.dispatch.attempt import attempt
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.runtime import Unsupported
from liger_autopatch.core.selection import selection
from . import chunked_reductions, columns, reductions, routes
from .chunked import ChunkedRows
from .chunked_reductions import Result
from .held import largest
from .recorded import RecordedLogits, is_deferred
from .rows import KernelRows
from .source import lock
from .steps import ROW_STAGES, Stage

FEW_ROWS = 16  # A copy is computed at once if it is this many times smaller than the logits and than the head.
SIGNATURES = {name: inspect.signature(reduce) for name, reduce in chunked_reductions.BY_NAME.items()}


def _attempt(logits: RecordedLogits, compute: Callable[[], Result], stock: Callable[[Tensor], Tensor]) -> Result | None:
    def kernel() -> Result:
        result = compute()
        if isinstance(result, Tensor):
            return routes.through_switch(result, logits, stock)
        return type(result)((routes.through_switch(result[0], logits, stock), result[1].detach()))

    state = logits.state
    with lock:
        if not state.can_defer() or recompute.decide(fuse, selection.disabled):
            return None
        health = state.distillation if state.summary and state.summary.has_teacher else None
        result = attempt(health or state.source.health, kernel, None, ())
    for source in state.heads:
        source.conclude(fused=result is not None)
    return result


def fuse(name: str, func: Callable[..., Result], args: Args, kwargs: Kwargs) -> Result | None:
    """The result of the reduction `func`, or None if it cannot be fused."""
    logits = args[0] if args else kwargs.get("input")
    if not is_deferred(logits) or (logits.state.summary and logits.state.summary.stage is Stage.STACKED):
        return None
    args, kwargs = args[1:], {key: value for key, value in kwargs.items() if key != "input"}
    named = {"dim" if key == "axis" else key: value for key, value in kwargs.items()}
    try:
        given = SIGNATURES[name].bind(logits, *args, **named).arguments
    except TypeError:
        return None
    is_elementwise = name in ("max", "min") and isinstance(given.get("dim"), Tensor)
    if is_elementwise or given.get("size_average") is not None or given.get("reduce") is not None:
        return None

    def stock(dense: Tensor) -> Tensor:
        result = func(dense, *args, **kwargs)
        return result if isinstance(result, Tensor) else result[0]

    def compute() -> Result:
        try:
            if name in reductions.BY_NAME:
                return reductions.BY_NAME[name](KernelRows(logits), *args, **named)
        except Unsupported:
            if not logits.state.source.has_head:
                raise
        return chunked_reductions.BY_NAME[name](ChunkedRows(logits), *args, **named)

    return _attempt(logits, compute, stock)


def columns_of(logits: RecordedLogits) -> Tensor | None:
    """A few deferred columns, as a plain tensor with their gradient."""
    found = logits.state.summary and logits.state.summary.columns
    if not found or logits.state.source.column_reads >= columns.MOST_READS:
        return None
    logits.state.source.column_reads += 1
    result = _attempt(logits, lambda: columns.compute(logits, found), Tensor.clone)
    return result if isinstance(result, Tensor) else None


def values_of(logits: RecordedLogits) -> Tensor | None:
    """A small tensor's values, without a gradient."""

    def compute() -> Tensor:
        rows = ChunkedRows(logits)
        return rows.shaped(rows.run(lambda z: [z], is_constant=True)[0])

    result = _attempt(logits, compute, Tensor.clone)
    return result if isinstance(result, Tensor) else None


def computed_if_few_rows(copy: object) -> object:
    """A script copies a few rows in order to keep them without the rest, so they must not hold a copy of the head."""
    if not is_deferred(copy) or copy.requires_grad or copy.state.summary is None or not copy.is_contiguous():
        return copy
    source = copy.state.source
    with lock:
        if not (source.has_head and source.can_defer()) or copy.state.summary.stage not in ROW_STAGES:
            return copy
        is_few = 0 < FEW_ROWS * copy.numel() <= min(source.shape.numel(), largest(source.operands).numel())
        values = values_of(copy) if is_few else None
    return copy if values is None else values
