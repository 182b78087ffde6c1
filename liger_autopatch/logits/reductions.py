"""Reductions over the vocabulary that are taken of deferred logits without computing them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch import scope
from ..dispatch.attempt import attempt
from ..kernels import logit_chunks, losses
from ..kernels.losses import LossOptions
from ..kernels.runtime import Declined
from . import routes
from .recipe import Stage
from .rows import Rows

Fused = Callable[[Rows], Tensor]


def _result_dtype(rows: Rows, operation: Callable[[Tensor], Tensor]) -> torch.dtype:
    """Autocast widens some of these, by rules that differ between devices and releases."""
    if rows.dtype == torch.float32 or not torch._C._is_any_autocast_enabled():
        return rows.dtype
    return operation(torch.zeros((1, 1), dtype=rows.dtype, device=rows.device)).dtype


def _loss(stage: Stage, function: Callable[..., Tensor], target: Tensor, options: LossOptions) -> Fused:
    def fused(rows: Rows) -> Tensor:
        rows.require(min(1, len(rows.shape) - 1), stage, Stage.LOG_PROBABILITIES)
        if rows.recipe.factor != 1 or target.shape != rows.positions:
            raise Declined("the targets are not one class index for each position")
        targets = target.reshape(-1)
        losses.require_fit(targets, len(targets), rows.recipe.width, options)
        rows.verify(targets, options)
        loss = losses.run(rows.operands(), targets, options)
        dtype = _result_dtype(rows, lambda z: function(z, z.new_zeros(1, dtype=torch.int64)))
        return (loss.reshape(target.shape) if options.reduction == "none" else loss).to(dtype)

    return fused


def cross_entropy(
    input: Any, target: Tensor, weight: Tensor | None = None, size_average: Any = None, ignore_index: int = -100,
    reduce: Any = None, reduction: str = "mean", label_smoothing: float = 0.0,
) -> Fused | None:  # fmt: skip
    options = LossOptions(weight, ignore_index, reduction, label_smoothing)
    return _loss(Stage.LOGITS, F.cross_entropy, target, options) if size_average is reduce is None else None


def nll_loss(
    input: Any, target: Tensor, weight: Tensor | None = None, size_average: Any = None, ignore_index: int = -100,
    reduce: Any = None, reduction: str = "mean",
) -> Fused | None:  # fmt: skip
    options = LossOptions(weight, ignore_index, reduction)
    return _loss(Stage.LOG_PROBABILITIES, F.nll_loss, target, options) if size_average is reduce is None else None


def gather(input: Any, dim: int, index: Tensor) -> Fused:
    def fused(rows: Rows) -> Tensor:
        rows.require(dim, Stage.LOGITS, Stage.LOG_PROBABILITIES, Stage.PROBABILITIES)
        is_index = type(index) is Tensor and index.dtype in losses.INDEX_DTYPES and index.device == rows.device
        if not is_index or index.shape != rows.kept_shape:
            raise Declined("the index is not one token for each position")
        found, stage = rows.statistics(index.reshape(-1)), rows.recipe.stage
        value = found.picked if stage is Stage.LOGITS else (found.picked - found.peak) - found.log_sum
        value = value.exp() if stage is Stage.PROBABILITIES else value
        return (value * rows.recipe.factor).to(rows.dtype).view(index.shape)

    return fused


def take_along_dim(input: Any, indices: Tensor, dim: int) -> Fused:
    return gather(input, dim, indices)


def logsumexp(input: Any, dim: Any, keepdim: bool = False) -> Fused:
    def fused(rows: Rows) -> Tensor:
        rows.require(dim, Stage.LOGITS)
        found = rows.statistics()
        value = torch.where(found.peak.isinf(), found.peak, found.peak + found.log_sum)
        return rows.shaped(value.to(_result_dtype(rows, lambda z: z.logsumexp(-1))), keepdim)

    return fused


def _summing(name: str) -> Callable[..., Fused]:
    def bind(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Fused:
        def fused(rows: Rows) -> Tensor:
            rows.require(rows.recipe.axis if dim is None and not keepdim else dim, *Stage)
            found, width = rows.statistics(), rows.recipe.width
            value = {
                Stage.LOGITS: lambda: found.total,
                Stage.LOG_PROBABILITIES: lambda: found.total - width * (found.peak + found.log_sum),
                Stage.PROBABILITIES: lambda: 1 + 0 * found.log_sum,
                Stage.WEIGHTED_LOGITS: lambda: found.expected + found.peak,
                Stage.WEIGHTED_LOG_PROBABILITIES: lambda: found.expected - found.log_sum,
            }[rows.recipe.stage]() * (rows.recipe.factor / (width if name == "mean" else 1))
            value = getattr(value, name)() if dim is None else rows.shaped(value, keepdim)
            return value.to(dtype or _result_dtype(rows, lambda z: getattr(z, name)(-1)))

        return fused

    return bind


def argmax(input: Any, dim: int, keepdim: bool = False) -> Fused:
    def fused(rows: Rows) -> Tensor:
        rows.require(dim, Stage.LOGITS)
        operands = rows.operands(shifted=False)
        if operands.is_dense:
            raise Declined("the logits exist already")
        found = []
        with torch.no_grad(), torch._C._DisableAutocast():
            for _, chunk, _ in logit_chunks.chunks(operands):
                for part in chunk.chunk(8):  # by stock's own operations, so that ties fall as they do there
                    for op, args, kwargs in rows.recipe.pointwise:
                        part = op(part, *args, **kwargs)
                    found.append(part.argmax(-1))
        return rows.shaped(torch.cat(found), keepdim)

    return fused


BY_NAME: dict[str, Callable[..., Fused | None]] = {
    **{bind.__name__: bind for bind in (cross_entropy, nll_loss, gather, take_along_dim, logsumexp, argmax)},  # type: ignore[misc]
    "sum": _summing("sum"),
    "mean": _summing("mean"),
}
_SIGNATURES = {name: inspect.signature(bind) for name, bind in BY_NAME.items()}


def fuse(name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The result of `func`, or None if it must be computed from the real logits."""
    named = {"dim" if key == "axis" else key: value for key, value in kwargs.items()}
    logits = args[0] if args else named.get("input")
    if not hasattr(logits, "cell") or logits.cell.source.is_dense or scope.disabled_depth:
        return None
    try:
        _SIGNATURES[name].bind(*args, **named)
    except TypeError:
        return None
    fused, source = BY_NAME[name](*args, **named), logits.cell.source
    if fused is None:
        return None
    others, other_kwargs = args[1:], {key: value for key, value in kwargs.items() if key != "input"}

    def kernel() -> Tensor:
        rows = Rows(logits)
        result = fused(rows)
        if not result.requires_grad:
            return result
        return routes.through_switch(result, logits, lambda dense: func(dense, *others, **other_kwargs))

    result = attempt(source.entry, kernel, None, ())
    source.conclude(fused=result is not None)
    return result
