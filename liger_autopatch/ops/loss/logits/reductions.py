"""The reductions that follow from a row's statistics, which one kernel computes.

Each has torch's signature, with the rows in place of the input. It raises `Declined` to leave the call to
`chunked_reductions.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_autopatch.core.runtime import Declined
from liger_autopatch.ops.loss import cross_entropy
from liger_autopatch.ops.loss.cross_entropy import LossOptions
from .rows import NO_FUSED_FORM, DeferredRows, KernelRows, may_save_gradients
from .steps import SOFTMAX_STAGES, Stage


def _class_loss(
    function: Callable[..., Tensor], rows: KernelRows, target: Tensor, weight: Tensor | None = None,
    size_average: None = None, ignore_index: int = -100, reduce: None = None, reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:  # fmt: skip
    stages = (Stage.LOGITS, Stage.LOG_PROBABILITIES) if function is F.cross_entropy else (Stage.LOG_PROBABILITIES,)
    rows.require(min(1, len(rows.shape) - 1), stages)
    if rows.summary.factor != 1 or rows.offset is not None:
        raise Declined(NO_FUSED_FORM)
    if target.shape != rows.positions:
        raise Declined("the targets are not one class index for each position")
    targets, options = target.reshape(-1), LossOptions(weight, ignore_index, reduction, label_smoothing)
    cross_entropy.require_fit(targets, len(targets), rows.summary.width, options)
    rows.verify(targets, options)
    is_early = may_save_gradients(rows.source, rows.head if rows.trains else None, rows.shape.numel())
    loss = cross_entropy.run(*rows.operands(), targets, options, is_deferred=True, is_early=is_early)
    dtype = rows.result_dtype(lambda z: function(z, z.new_zeros(1, dtype=torch.int64)))
    return (loss.reshape(target.shape) if reduction == "none" else loss).to(dtype)


def gather(rows: KernelRows, dim: int, index: Tensor) -> Tensor:
    rows.require(dim, (Stage.LOGITS, Stage.LOG_PROBABILITIES, Stage.PROBABILITIES))
    if not rows.is_index(index) or index.shape != rows.kept_shape:
        raise Declined("the index is not one token for each position")
    found, stage = rows.statistics(index.reshape(-1)), rows.summary.stage
    if stage is Stage.LOGITS:
        value = found.picked.clone()  # The caller may change it in place.
    else:
        value = (found.picked - found.peak) - found.log_sum if rows.offset is None else found.picked - rows.offset
        value = (value.exp() if stage is Stage.PROBABILITIES else value) * rows.summary.factor
    return value.to(rows.dtype).view(index.shape)


def take_along_dim(gather: Callable[..., Tensor], rows: DeferredRows, indices: Tensor, dim: int) -> Tensor:
    return gather(rows, dim, indices.where(indices >= 0, indices + rows.summary.width))


def logsumexp(rows: KernelRows, dim: object, keepdim: bool = False) -> Tensor:
    rows.require(dim, (Stage.LOGITS,) if rows.offset is None else (Stage.LOGITS, Stage.LOG_PROBABILITIES))
    if rows.summary.factor != 1:
        raise Declined(NO_FUSED_FORM)
    found = rows.statistics()
    value = torch.where(found.peak.isinf(), found.peak, found.peak + found.log_sum)
    value = value if rows.offset is None else value - rows.offset
    return rows.shaped(value.to(rows.result_dtype(lambda z: z.logsumexp(-1))), keepdim)


def _sum(
    name: str, rows: KernelRows, dim: object = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    rows.require(rows.summary.axis if dim is None and not keepdim else dim, SOFTMAX_STAGES)
    found, width = rows.statistics(), rows.summary.width
    # If the script subtracted something other than the logsumexp, its log-probabilities are too large by this much.
    excess = torch.zeros_like(found.peak) if rows.offset is None else (found.peak - rows.offset) + found.log_sum
    value = {
        Stage.LOGITS: lambda: found.total,
        Stage.LOG_PROBABILITIES: lambda: found.total - width * (found.peak + found.log_sum - excess),
        Stage.PROBABILITIES: lambda: excess.exp() + 0 * found.log_sum,
        Stage.WEIGHTED_LOGITS: lambda: found.expected + found.peak,
        Stage.WEIGHTED_LOG_PROBABILITIES: lambda: excess.exp() * (found.expected - found.log_sum + excess),
    }[rows.summary.stage]() * (rows.summary.factor / (width if name == "mean" else 1))
    value = getattr(value, name)() if dim is None else rows.shaped(value, keepdim)
    return value.to(dtype or rows.result_dtype(lambda z: getattr(z, name)(-1)))


BY_NAME: dict[str, Callable[..., Tensor]] = {
    **{name: partial(_class_loss, getattr(F, name)) for name in ("cross_entropy", "nll_loss")},
    **{name: partial(_sum, name) for name in ("sum", "mean")},
    **{"gather": gather, "take_along_dim": partial(take_along_dim, gather), "logsumexp": logsumexp},
}
