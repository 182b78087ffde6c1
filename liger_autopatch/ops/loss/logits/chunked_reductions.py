"""The reductions that `chunked.py` runs. Each has torch's signature, with the rows in place of the input."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_autopatch.core.runtime import Declined
from liger_autopatch.ops.loss import cross_entropy
from liger_autopatch.ops.loss.cross_entropy import LossOptions
from . import divergence
from .chunked import ChunkedRows
from .columns import FEWER_BY
from .reductions import take_along_dim
from .rows import NO_FUSED_FORM

Result: TypeAlias = Tensor | torch.return_types.max | torch.return_types.min | torch.return_types.topk


def _axes(rows: ChunkedRows, dim: object) -> list[int]:
    """The axes that `dim` names, which must include the vocabulary."""
    count = len(rows.shape)
    dims = range(count) if dim is None else dim if isinstance(dim, (tuple, list)) else [dim]
    axes = [axis % count for axis in dims if type(axis) is int and -count <= axis < count]
    if len(set(axes)) < len(dims) or rows.summary.axis not in axes:
        raise Declined(NO_FUSED_FORM)
    return axes


def _sum(
    name: str, rows: ChunkedRows, dim: object = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    axes = _axes(rows, dim)
    final = rows.result_dtype(lambda z: getattr(z, name)(-1, dtype=dtype), always=True)
    wide = torch.promote_types(final, torch.float32) if final.is_floating_point else final
    add = torch.nansum if name == "nansum" else torch.sum
    may_be_divergence = name != "nansum" and final.is_floating_point
    sums = divergence.sums(rows, len(axes) == len(rows.shape)) if may_be_divergence else None
    if sums is None:
        (sums,) = rows.run(lambda z: [add(z.to(dtype or z.dtype), -1, dtype=wide)])
    total = (rows.shaped(sums) if sums.ndim else sums.view([1] * len(axes))).sum(axes, keepdim)
    return (total / (rows.shape.numel() // total.numel()) if name == "mean" else total).to(final)


def _twice(name: str, rows: ChunkedRows, dim: object = None, keepdim: bool = False) -> Tensor:
    """A reduction that is taken of each row, and then of those results."""
    axes, reduce = _axes(rows, dim), getattr(torch, name)
    if len(axes) > 1 and rows.trains and name in ("amax", "amin"):
        raise Declined("ties between rows share a gradient")
    dtype = rows.result_dtype(lambda z: reduce(z, -1)) if name == "logsumexp" else rows.dtype
    (found,) = rows.run(lambda z: [reduce(z.to(dtype), -1)])
    return reduce(rows.shaped(found), axes, keepdim) if len(axes) > 1 else rows.shaped(found, keepdim)


def _extreme(name: str, rows: ChunkedRows, dim: object = None, keepdim: bool = False) -> Result:
    if dim is None:
        return _twice(f"a{name}", rows)
    rows.require(dim)
    found = rows.run(lambda z: getattr(z, name)(-1))
    return getattr(torch.return_types, name)([rows.shaped(x, keepdim) for x in found])


def argmax(rows: ChunkedRows, dim: int, keepdim: bool = False) -> Tensor:
    rows.require(dim)
    return rows.shaped(rows.run(lambda z: [z.argmax(-1)], is_constant=True)[0], keepdim)


def topk(rows: ChunkedRows, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Result:
    rows.require(dim)
    if k < 1:
        raise Declined("no token is asked for")
    values, indices = rows.run(lambda z: z.topk(k, -1, largest, sorted))
    return torch.return_types.topk((rows.shaped(values), rows.shaped(indices)))


def gather(rows: ChunkedRows, dim: int, index: Tensor) -> Tensor:
    rows.require(dim)
    axis = rows.summary.axis
    fits = rows.is_index(index) and index.ndim == len(rows.shape)
    if not fits or index.shape[:axis] + index.shape[axis + 1 :] != rows.positions:
        raise Declined("the index does not have the positions of the logits")
    if not 0 < index.shape[axis] <= max(rows.summary.width // FEWER_BY, 1):
        raise Declined("the index is nearly as large as the logits")
    by_row = index.movedim(axis, -1).clone(memory_format=torch.contiguous_format).view(-1, index.shape[axis])
    return rows.shaped(rows.run(lambda z, at: [z.gather(-1, at)], by_row)[0])


def _class_loss(
    function: Callable[..., Tensor], rows: ChunkedRows, target: Tensor, weight: Tensor | None = None,
    size_average: None = None, ignore_index: int = -100, reduce: None = None, reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:  # fmt: skip
    rows.require(min(1, len(rows.shape) - 1))
    if target.shape != rows.positions or target.device != rows.device:
        raise Declined("the targets are not one class index for each position")
    targets, options = target.reshape(-1).long().clone(), LossOptions(weight, ignore_index, reduction, label_smoothing)
    cross_entropy.require_fit(target.reshape(-1), len(targets), rows.summary.width, options)
    weight = None if weight is None else weight.to(torch.float32, copy=True)
    each = options._replace(weight=weight, reduction="none")

    def of_rows(z: Tensor, y: Tensor) -> list[Tensor]:
        if function is F.cross_entropy:
            return [cross_entropy.cross_entropy(z, y, **each._asdict())]
        z = z.to(torch.promote_types(z.dtype, torch.float32))
        cast = None if weight is None else weight.to(z.dtype)
        return [F.nll_loss(z, y, cast, ignore_index=ignore_index, reduction="none")]

    (found,) = rows.run(of_rows, targets)
    dtype = rows.result_dtype(lambda z: function(z, z.new_zeros(1, dtype=torch.int64)))
    if reduction != "mean":
        return (found.sum() if reduction == "sum" else found.view(target.shape)).to(dtype)
    is_labelled = targets != ignore_index
    shares = is_labelled if weight is None else weight[targets * is_labelled] * is_labelled
    return (found.where(is_labelled, 0).sum() / shares.sum()).to(dtype)


BY_NAME: dict[str, Callable[..., Result]] = {
    **{name: partial(_sum, name) for name in ("sum", "mean", "nansum")},
    **{name: partial(_twice, name) for name in ("any", "all", "amax", "amin", "logsumexp")},
    **{name: partial(_extreme, name) for name in ("max", "min")},
    **{name: partial(_class_loss, getattr(F, name)) for name in ("cross_entropy", "nll_loss")},
    **{"argmax": argmax, "topk": topk, "gather": gather, "take_along_dim": partial(take_along_dim, gather)},
}
