"""Takes a reduction of deferred logits without computing them: by a kernel if it has one, or else in chunks."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from liger_autopatch.core import recompute
from liger_autopatch.core.dispatch.attempt import attempt
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.runtime import Unsupported
from liger_autopatch.core.selection import selection
from . import chunked_reductions, columns, reductions, routes
from .chunked import Chunked
from .chunked_reductions import Result
from .deferral import is_deferred
from .held import largest
from .recipe import Stage
from .rows import Rows
from .source import lock

if TYPE_CHECKING:
    from .tensor import DeferredLogits

FEW_ROWS = 16  # A copy is computed at once if it is this many times smaller than the logits and than the head.
SIGNATURES = {name: inspect.signature(bind) for name, bind in chunked_reductions.BY_NAME.items()}


def _attempt(logits: DeferredLogits, compute: Callable[[], Result], stock: Callable[[Tensor], Tensor]) -> Result | None:
    def kernel() -> Result:
        result = compute()
        if isinstance(result, Tensor):
            return routes.through_switch(result, logits, stock)
        return type(result)((routes.through_switch(result[0], logits, stock), result[1].detach()))

    state = logits.state
    with lock:
        if not state.can_defer() or recompute.decide(fuse, selection.disabled):
            return None
        health = state.distillation if state.recipe and state.recipe.has_teacher else None
        result = attempt(health or state.source.health, kernel, None, ())
    for source in state.heads:
        source.conclude(fused=result is not None)
    return result


def fuse(name: str, func: Callable[..., Result], args: Args, kwargs: Kwargs) -> Result | None:
    """The result of `func`, or None if it is not to be had this way."""
    named = {"dim" if key == "axis" else key: value for key, value in kwargs.items()}
    logits = args[0] if args else kwargs.get("input")
    if not is_deferred(logits) or (logits.state.recipe and logits.state.recipe.stage is Stage.STACKED):
        return None
    try:
        SIGNATURES[name].bind(*args, **named)
    except TypeError:
        return None
    by_chunks = chunked_reductions.BY_NAME[name](*args, **named)
    by_statistics = reductions.BY_NAME[name](*args, **named) if name in reductions.BY_NAME else None
    if by_chunks is None:
        return None
    others, other_kwargs = args[1:], {key: value for key, value in kwargs.items() if key != "input"}

    def stock(dense: Tensor) -> Tensor:
        result = func(dense, *others, **other_kwargs)
        return result if isinstance(result, Tensor) else result[0]

    def compute() -> Result:
        try:
            if by_statistics is not None:
                return by_statistics(Rows(logits))
        except Unsupported:
            if not logits.state.source.has_head:
                raise
        return by_chunks(Chunked(logits))

    return _attempt(logits, compute, stock)


def columns_of(logits: DeferredLogits) -> Tensor | None:
    """A few columns that were put off, as an ordinary tensor with their gradient."""
    found = logits.state.recipe and logits.state.recipe.columns
    if not found or logits.state.source.column_reads >= columns.MOST_READS:
        return None
    logits.state.source.column_reads += 1
    result = _attempt(
        logits, lambda: chunked_reductions.columns(Chunked(logits, found.rows, found.shape)), Tensor.clone
    )
    return result if isinstance(result, Tensor) else None


def values_of(logits: DeferredLogits) -> Tensor | None:
    """A small tensor's values, without a gradient."""

    def compute() -> Tensor:
        rows = Chunked(logits)
        return rows.shaped(rows.run(lambda z: [z], is_constant=True)[0])

    result = _attempt(logits, compute, Tensor.clone)
    return result if isinstance(result, Tensor) else None


def computed_if_few_rows(copy: object) -> object:
    """A script copies a few rows in order to keep them without the rest, so they must not hold a copy of the head."""
    if not is_deferred(copy) or copy.requires_grad or copy.state.recipe is None or not copy.is_contiguous():
        return copy
    source = copy.state.source
    with lock:
        if not (source.has_head and source.can_defer()) or copy.state.recipe.stage in (Stage.STACKED, Stage.COLUMNS):
            return copy
        is_few = 0 < FEW_ROWS * copy.numel() <= min(source.shape.numel(), largest(source.operands).numel())
        values = values_of(copy) if is_few else None
    return copy if values is None else values
