"""The reductions that `chunked.py` serves, each with torch's signature.

`argmax` and `max` name no reader, so that a script which logs its accuracy still skips its padding.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_autopatch.core.runtime import Declined
from liger_autopatch.ops.loss import cross_entropy as losses
from liger_autopatch.ops.loss.cross_entropy import LossOptions
from . import divergence
from .chunked import Chunked
from .columns import FEWER_BY
from .recipe import NO_FUSED_FORM
from .rows import result_dtype

Result: TypeAlias = Tensor | torch.return_types.max | torch.return_types.min | torch.return_types.topk
ByChunks: TypeAlias = Callable[[Chunked], Result]


def _axes(rows: Chunked, dim: object) -> list[int]:
    """Those of a reduction that includes the vocabulary."""
    count = len(rows.shape)
    dims = range(count) if dim is None else dim if isinstance(dim, (tuple, list)) else [dim]
    axes = [axis % count for axis in dims if type(axis) is int and -count <= axis < count]
    if len(set(axes)) < len(dims) or rows.recipe.axis not in axes:
        raise Declined(NO_FUSED_FORM)
    return axes


def _summing(name: str) -> Callable[..., ByChunks]:
    def bind(input: object, dim: object = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> ByChunks:
        def by_chunks(rows: Chunked) -> Tensor:
            axes = _axes(rows, dim)
            final = result_dtype(rows, lambda z: getattr(z, name)(-1, dtype=dtype), always=True)
            wide = torch.promote_types(final, torch.float32) if final.is_floating_point else final
            add = torch.nansum if name == "nansum" else torch.sum
            sums = (
                None
                if name == "nansum" or not final.is_floating_point
                else divergence.sums(rows, len(axes) == len(rows.shape))
            )
            if sums is None:
                (sums,) = rows.run(lambda z: [add(z.to(dtype or z.dtype), -1, dtype=wide)])
            total = (rows.shaped(sums) if sums.ndim else sums.view([1] * len(axes))).sum(axes, keepdim)
            return (total / (rows.shape.numel() // total.numel()) if name == "mean" else total).to(final)

        return by_chunks

    return bind


def _twice(name: str) -> Callable[..., ByChunks]:
    """A reduction that is taken of each row, and then of those results."""
    reduce = getattr(torch, name)

    def bind(input: object, dim: object = None, keepdim: bool = False) -> ByChunks:
        def by_chunks(rows: Chunked) -> Tensor:
            axes = _axes(rows, dim)
            if len(axes) > 1 and rows.trains and name in ("amax", "amin"):
                raise Declined("ties between rows share a gradient")
            dtype = result_dtype(rows, lambda z: reduce(z, -1)) if name == "logsumexp" else rows.dtype
            (found,) = rows.run(lambda z: [reduce(z.to(dtype), -1)])
            return reduce(rows.shaped(found), axes, keepdim) if len(axes) > 1 else rows.shaped(found, keepdim)

        return by_chunks

    return bind


def _extreme(name: str) -> Callable[..., ByChunks | None]:
    def bind(input: object, dim: object = None, keepdim: bool = False) -> ByChunks | None:
        def by_chunks(rows: Chunked) -> Result:
            rows.require(dim)
            found = rows.run(lambda z: getattr(z, name)(-1))
            return getattr(torch.return_types, name)([rows.shaped(x, keepdim) for x in found])

        if dim is None:
            return _twice(f"a{name}")(input)
        return None if isinstance(dim, Tensor) else by_chunks

    return bind


def argmax(input: object, dim: int, keepdim: bool = False) -> ByChunks:
    def by_chunks(rows: Chunked) -> Tensor:
        rows.require(dim)
        return rows.shaped(rows.run(lambda z: [z.argmax(-1)], is_constant=True)[0], keepdim)

    return by_chunks


def topk(input: object, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> ByChunks:
    def by_chunks(rows: Chunked) -> Result:
        rows.require(dim)
        if k < 1:
            raise Declined("no token is asked for")
        values, indices = rows.run(lambda z: z.topk(k, -1, largest, sorted))
        return torch.return_types.topk((rows.shaped(values), rows.shaped(indices)))

    return by_chunks


def gather(input: object, dim: int, index: Tensor) -> ByChunks:
    def by_chunks(rows: Chunked) -> Tensor:
        rows.require(dim)
        axis = rows.recipe.axis
        is_index = type(index) is Tensor and index.dtype in losses.INDEX_DTYPES and index.device == rows.device
        if (
            not is_index
            or index.ndim != len(rows.shape)
            or index.shape[:axis] + index.shape[axis + 1 :] != rows.positions
        ):
            raise Declined("the index does not have the positions of the logits")
        if not 0 < index.shape[axis] <= max(rows.recipe.width // FEWER_BY, 1):
            raise Declined("the index is nearly as large as the logits")
        return rows.shaped(rows.run(lambda z, at: [z.gather(-1, at)], rows.by_position(index))[0])

    return by_chunks


def take_along_dim(input: object, indices: Tensor, dim: int) -> ByChunks:
    return lambda rows: gather(input, dim, indices.where(indices >= 0, indices + rows.recipe.width))(rows)


def _class_loss(function: Callable[..., Tensor], target: Tensor, options: LossOptions) -> ByChunks:
    def by_chunks(rows: Chunked) -> Tensor:
        rows.require(min(1, len(rows.shape) - 1))
        if target.shape != rows.positions or target.device != rows.device:
            raise Declined("the targets are not one class index for each position")
        targets = target.reshape(-1).long().clone()
        losses.require_fit(target.reshape(-1), len(targets), rows.recipe.width, options)
        weight = None if options.weight is None else options.weight.to(torch.float32, copy=True)
        each = options._replace(weight=weight, reduction="none")

        def of_rows(z: Tensor, y: Tensor) -> list[Tensor]:
            if function is F.cross_entropy:
                return [losses.cross_entropy(z, y, **each._asdict())]
            z = z.to(torch.promote_types(z.dtype, torch.float32))
            return [
                F.nll_loss(
                    z,
                    y,
                    weight if weight is None else weight.to(z.dtype),
                    ignore_index=each.ignore_index,
                    reduction="none",
                )
            ]

        (found,) = rows.run(of_rows, targets)
        dtype = result_dtype(rows, lambda z: function(z, z.new_zeros(1, dtype=torch.int64)))
        if options.reduction != "mean":
            return (found.sum() if options.reduction == "sum" else found.view(target.shape)).to(dtype)
        is_labelled = targets != options.ignore_index
        shares = is_labelled if weight is None else weight[targets * is_labelled] * is_labelled
        return (found.where(is_labelled, 0).sum() / shares.sum()).to(dtype)

    return by_chunks


def _with_options(function: Callable[..., Tensor]) -> Callable[..., ByChunks | None]:
    def bind(
        input: object, target: Tensor, weight: Tensor | None = None, size_average: object = None,
        ignore_index: int = -100, reduce: object = None, reduction: str = "mean", label_smoothing: float = 0.0,
    ) -> ByChunks | None:  # fmt: skip
        options = LossOptions(weight, ignore_index, reduction, label_smoothing)
        return _class_loss(function, target, options) if size_average is reduce is None else None

    return bind


def columns(rows: Chunked) -> Tensor:
    """The few that `columns.py` has put off."""
    assert rows.logits.state.recipe is not None and rows.logits.state.recipe.columns is not None
    found = rows.shaped(rows.run(lambda z: [z])[0])
    return functools.reduce(
        lambda x, call: call[0](x, *call[1]), rows.logits.state.recipe.columns.then, found
    ).contiguous()


BY_NAME: dict[str, Callable[..., ByChunks | None]] = {
    **{name: _summing(name) for name in ("sum", "mean", "nansum")},
    **{name: _twice(name) for name in ("any", "all", "amax", "amin", "logsumexp")},
    **{name: _extreme(name) for name in ("max", "min")},
    **{function.__name__: _with_options(function) for function in (F.cross_entropy, F.nll_loss)},  # type: ignore[misc]
    **{"argmax": argmax, "topk": topk, "gather": gather, "take_along_dim": take_along_dim},
}
