"""The reductions that follow from a row's statistics, which one kernel finds. Each has torch's signature."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_autopatch.core.runtime import Declined
from liger_autopatch.ops.loss import cross_entropy as losses
from liger_autopatch.ops.loss.cross_entropy import LossOptions
from .recipe import NO_FUSED_FORM, SOFTMAX_STAGES, Stage
from .rows import Rows, result_dtype

Fused: TypeAlias = Callable[[Rows], Tensor]
_UNWEIGHTED = (Stage.LOGITS, Stage.LOG_PROBABILITIES, Stage.PROBABILITIES)


def _loss(stage: Stage, function: Callable[..., Tensor], target: Tensor, options: LossOptions) -> Fused:
    def fused(rows: Rows) -> Tensor:
        rows.require(min(1, len(rows.shape) - 1), stage, Stage.LOG_PROBABILITIES)
        if rows.recipe.factor != 1 or rows.offset is not None:
            raise Declined(NO_FUSED_FORM)
        if target.shape != rows.positions:
            raise Declined("the targets are not one class index for each position")
        targets = target.reshape(-1)
        losses.require_fit(targets, len(targets), rows.recipe.width, options)
        rows.verify(targets, options)
        is_early = rows.may_save_gradients()
        loss = losses.run(*rows.operands(), targets, options, is_deferred=True, is_early=is_early)
        dtype = result_dtype(rows, lambda z: function(z, z.new_zeros(1, dtype=torch.int64)))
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
            raise Declined(NO_FUSED_FORM)
        found = rows.statistics()
        value = torch.where(found.peak.isinf(), found.peak, found.peak + found.log_sum)
        value = value if rows.offset is None else value - rows.offset
        return rows.shaped(value.to(result_dtype(rows, lambda z: z.logsumexp(-1))), keepdim)

    return fused


def _summing(name: str) -> Callable[..., Fused]:
    def bind(input: object, dim: object = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Fused:
        def fused(rows: Rows) -> Tensor:
            rows.require(rows.recipe.axis if dim is None and not keepdim else dim, *SOFTMAX_STAGES)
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
            return value.to(dtype or result_dtype(rows, lambda z: getattr(z, name)(-1)))

        return fused

    return bind


BY_NAME: dict[str, Callable[..., Fused | None]] = {
    **{bind.__name__: bind for bind in (cross_entropy, nll_loss, gather, take_along_dim, logsumexp)},  # type: ignore[misc]
    "sum": _summing("sum"),
    "mean": _summing("mean"),
}
