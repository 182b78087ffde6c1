"""Reductions over the vocabulary that are taken of deferred logits without computing them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _torch, recompute
from ..dispatch.attempt import attempt
from ..dispatch.scope import Args, Kwargs
from ..kernels.losses import Head, chunks
from ..kernels.runtime import Declined
from ..ops import cross_entropy as losses
from ..ops.cross_entropy import LossOptions
from ..selection import selection
from . import routes
from .recipe import Stage
from .rows import Rows
from .source import State

Result: TypeAlias = Tensor | torch.return_types.max | torch.return_types.topk
Fused: TypeAlias = Callable[[Rows], Result]
_UNWEIGHTED = (Stage.LOGITS, Stage.LOG_PROBABILITIES, Stage.PROBABILITIES)


def _result_dtype(rows: Rows, operation: Callable[[Tensor], Tensor]) -> torch.dtype:
    """Autocast widens some of these, by rules that differ between devices and releases."""
    if rows.dtype == torch.float32 or not _torch.is_any_autocast_enabled():
        return rows.dtype
    return operation(torch.zeros((1, 1), dtype=rows.dtype, device=rows.device)).dtype


def _loss(stage: Stage, function: Callable[..., Tensor], target: Tensor, options: LossOptions) -> Fused:
    def fused(rows: Rows) -> Tensor:
        rows.require(min(1, len(rows.shape) - 1), stage, Stage.LOG_PROBABILITIES)
        if rows.recipe.factor != 1 or rows.offset is not None:
            raise Declined("the logits are reduced in a way that has no fused form")
        if target.shape != rows.positions:
            raise Declined("the targets are not one class index for each position")
        targets = target.reshape(-1)
        losses.require_fit(targets, len(targets), rows.recipe.width, options)
        rows.verify(targets, options)
        loss = losses.run(*rows.operands(), targets, options, is_deferred=True, is_early=rows.may_save_gradients())
        dtype = _result_dtype(rows, lambda z: function(z, z.new_zeros(1, dtype=torch.int64)))
        return (loss.reshape(target.shape) if options.reduction == "none" else loss).to(dtype)

    return fused


def cross_entropy(
    input: object, target: Tensor, weight: Tensor | None = None, size_average: object = None, ignore_index: int = -100,
    reduce: object = None, reduction: str = "mean", label_smoothing: float = 0.0,
) -> Fused | None:  # fmt: skip
    options = LossOptions(weight, ignore_index, reduction, label_smoothing)
    return _loss(Stage.LOGITS, F.cross_entropy, target, options) if size_average is reduce is None else None


def nll_loss(
    input: object, target: Tensor, weight: Tensor | None = None, size_average: object = None, ignore_index: int = -100,
    reduce: object = None, reduction: str = "mean",
) -> Fused | None:  # fmt: skip
    options = LossOptions(weight, ignore_index, reduction)
    return _loss(Stage.LOG_PROBABILITIES, F.nll_loss, target, options) if size_average is reduce is None else None


def _picked(rows: Rows, index: Tensor) -> Tensor:
    found, stage = rows.statistics(index.reshape(-1)), rows.recipe.stage
    if stage is Stage.LOGITS:
        value = found.picked.clone()  # the caller may change it in place
    else:
        value = (found.picked - found.peak) - found.log_sum if rows.offset is None else found.picked - rows.offset
        value = (value.exp() if stage is Stage.PROBABILITIES else value) * rows.recipe.factor
    return value.to(rows.dtype).view(index.shape)


def gather(input: object, dim: int, index: Tensor) -> Fused:
    def fused(rows: Rows) -> Tensor:
        rows.require(dim, *_UNWEIGHTED)
        is_index = type(index) is Tensor and index.dtype in losses.INDEX_DTYPES and index.device == rows.device
        if not is_index or index.shape != rows.kept_shape:
            raise Declined("the index is not one token for each position")
        return _picked(rows, index)

    return fused


def take_along_dim(input: object, indices: Tensor, dim: int) -> Fused:
    return lambda rows: gather(input, dim, indices.where(indices >= 0, indices + rows.recipe.width))(rows)


def logsumexp(input: object, dim: object, keepdim: bool = False) -> Fused:
    def fused(rows: Rows) -> Tensor:
        rows.require(dim, Stage.LOGITS, *[Stage.LOG_PROBABILITIES] * (rows.offset is not None))
        if rows.recipe.factor != 1:
            raise Declined("the logits are reduced in a way that has no fused form")
        found = rows.statistics()
        value = torch.where(found.peak.isinf(), found.peak, found.peak + found.log_sum)
        value = value if rows.offset is None else value - rows.offset
        return rows.shaped(value.to(_result_dtype(rows, lambda z: z.logsumexp(-1))), keepdim)

    return fused


def _summing(name: str) -> Callable[..., Fused]:
    def bind(input: object, dim: object = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Fused:
        def fused(rows: Rows) -> Tensor:
            rows.require(rows.recipe.axis if dim is None and not keepdim else dim, *Stage)
            found, width = rows.statistics(), rows.recipe.width
            excess = rows.excess(found)
            value = {
                Stage.LOGITS: lambda: found.total,
                Stage.LOG_PROBABILITIES: lambda: found.total - width * (found.peak + found.log_sum - excess),
                Stage.PROBABILITIES: lambda: excess.exp() + 0 * found.log_sum,
                Stage.WEIGHTED_LOGITS: lambda: found.expected + found.peak,
                Stage.WEIGHTED_LOG_PROBABILITIES: lambda: excess.exp() * (found.expected - found.log_sum + excess),
            }[rows.recipe.stage]() * (rows.recipe.factor / (width if name == "mean" else 1))
            value = getattr(value, name)() if dim is None else rows.shaped(value, keepdim)
            return value.to(dtype or _result_dtype(rows, lambda z: getattr(z, name)(-1)))

        return fused

    return bind


def _by_stock(rows: Rows, dim: object, reduce: Callable[[Tensor], Sequence[Tensor]]) -> list[Tensor]:
    """The results of `reduce`, a few rows at a time by stock's own operations, so that ties fall as they do there."""
    rows.require(dim, *_UNWEIGHTED)
    logits, _ = rows.operands(shifted=False)
    if not isinstance(logits.operands, Head) or rows.offset is not None:
        raise Declined("the logits are reduced in a way that has no fused form")
    found = []
    with torch.no_grad(), _torch.disable_autocast():
        for chunk in chunks(logits.operands, logits.rows):
            for part in chunk.logits.chunk(8):
                for op, args, kwargs in rows.recipe.pointwise:
                    part = op(part, *args, **kwargs)
                found.append(reduce(part))
    return [torch.cat(parts) for parts in zip(*found, strict=True)]


def _require_no_gradient(rows: Rows) -> None:
    if rows.trains:
        raise Declined("only the gradient of one logit a row is fused")


def argmax(input: object, dim: int, keepdim: bool = False) -> Fused:
    return lambda rows: rows.shaped(_by_stock(rows, dim, lambda z: [z.argmax(-1)])[0], keepdim)


def maximum(input: object, dim: int, keepdim: bool = False) -> Fused:
    def fused(rows: Rows) -> Result:
        values, indices = (rows.shaped(found, keepdim) for found in _by_stock(rows, dim, lambda z: z.max(-1)))
        if rows.trains:
            values = routes.with_value(_picked(rows, indices.clone()), values)
        return torch.return_types.max((values, indices))

    return fused


def amax(input: object, dim: object, keepdim: bool = False) -> Fused:
    def fused(rows: Rows) -> Tensor:
        _require_no_gradient(rows)
        return rows.shaped(_by_stock(rows, dim, lambda z: [z.amax(-1)])[0], keepdim)

    return fused


def topk(input: object, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Fused:
    def fused(rows: Rows) -> Result:
        _require_no_gradient(rows)
        found = _by_stock(rows, dim, lambda z: z.topk(k, -1, largest, sorted))
        values, indices = (x.view(*rows.positions, k).movedim(-1, dim).contiguous() for x in found)
        return torch.return_types.topk((values, indices))

    return fused


BY_NAME: dict[str, Callable[..., Fused | None]] = {
    **{bind.__name__: bind for bind in (cross_entropy, nll_loss, gather, take_along_dim, logsumexp)},  # type: ignore[misc]
    **{"argmax": argmax, "max": maximum, "amax": amax, "topk": topk},
    "sum": _summing("sum"),
    "mean": _summing("mean"),
}
_SIGNATURES = {name: inspect.signature(bind) for name, bind in BY_NAME.items()}


def fuse(name: str, func: Callable[..., Result], args: Args, kwargs: Kwargs) -> Result | None:
    """The result of `func`, or None if it must be computed from the real logits."""
    named = {"dim" if key == "axis" else key: value for key, value in kwargs.items()}
    logits = args[0] if args else kwargs.get("input")
    if logits is None or not isinstance(getattr(logits, "state", None), State):
        return None
    try:
        _SIGNATURES[name].bind(*args, **named)
    except TypeError:
        return None
    fused, source = BY_NAME[name](*args, **named), logits.state.source
    if fused is None:
        return None
    others, other_kwargs = args[1:], {key: value for key, value in kwargs.items() if key != "input"}

    def stock(dense: Tensor) -> Tensor:
        result = func(dense, *others, **other_kwargs)
        return result if isinstance(result, Tensor) else result.values

    def kernel() -> Result:
        result = fused(Rows(logits))
        if isinstance(result, Tensor):
            return routes.through_switch(result, logits, stock)
        return type(result)((routes.through_switch(result.values, logits, stock), result.indices))

    with source.lock:
        if not source.can_defer() or recompute.decide(fuse, selection.disabled):
            return None
        result = attempt(source.health, kernel, None, ())
    source.conclude(fused=result is not None)
    return result
