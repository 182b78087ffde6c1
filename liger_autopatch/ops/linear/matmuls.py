"""The forward and backward matmuls of linear layers that share one input, each with an optional LoRA adapter.

The matmuls accumulate in place, so neither an adapter's output nor one layer's part of the input gradient is ever
materialized. The adapters' A matrices are stacked and applied together. Small models are CPU-bound here, so this code
creates as few tensors and views as it can. Under dropout each adapter has a mask of its own, and `masked.py` does their
matmuls.

These matmuls use cuBLAS. A Triton matmul with the gated activation as its epilogue was 0.77 to 0.85 x as fast, or
1.02 to 1.10 x with gate and up in one weight, which few models have.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Generic, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core.autograd.records import T
from liger_autopatch.core.quantised.four_bit import Packed
from liger_autopatch.core.runtime import cast, matmul_dtype
from liger_autopatch.ops.common.matmul import gemm, low_rank_gemm, new_gemm
from . import masked
from .own_matmul import OwnMatmul

# Quantised weights are not among an operation's inputs: its Spec holds them, and their layers have no weight. Each pass
# dequantises them for its own matmuls, so a dequantised weight is never saved for backward. During a pass, an
# `OwnMatmul` may stand in the weight's place.
Weights: TypeAlias = tuple[Packed | None, ...]  # It has an entry for each layer, or is empty if none is quantised.
_ALL = slice(None)


class Layer(NamedTuple, Generic[T]):
    weight: T | None  # (out, in), or None if the caller has applied the base layer
    bias: T | None = None  # (out,)
    lora_a: T | None = None  # (rank, in)
    lora_b: T | None = None  # (out, rank)
    # It is true where the adapter's dropout keeps a value: (..., in) booleans, or `bit_masks`. The caller rescales.
    mask: T | None = None


class Projected(NamedTuple):
    outputs: tuple[Tensor, ...]
    layers: tuple[Layer[Tensor], ...]  # the matrices to save, each a cast or an alias of the given tensor
    low_rank: Tensor | None  # scale * x A', (rows, sum of the ranks)


def _for_a_pass(packed: Packed) -> Tensor | OwnMatmul:
    return OwnMatmul(packed) if packed.is_apart else packed.unpack()


def unpacked(layers: Sequence[Layer], weights: Weights) -> tuple[Layer, ...]:
    if not weights:
        return tuple(layers)
    pairs = zip(layers, weights, strict=True)
    return tuple([layer if packed is None else layer._replace(weight=_for_a_pass(packed)) for layer, packed in pairs])


def matrix(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]


def _as_read(weight: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Returns what `F.linear` saves: a tensor that keeps this memory even if the parameter's `.data` is replaced."""
    if weight is None or type(weight) is OwnMatmul:
        return weight
    return weight.detach() if weight.dtype is dtype else weight.to(dtype)


def _in_dtype(weight: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return weight if type(weight) is OwnMatmul else cast(weight, dtype)


def _linear(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    assert weight is not None
    # With a bias the output is a view, and autograd forbids in-place changes to a view that a Function returns.
    if type(weight) is OwnMatmul:
        return weight.output(x, bias).detach()
    return F.linear(x, weight) if bias is None else F.linear(x, weight, cast(bias, x.dtype)).detach()


def _stacked(layers: Sequence[Layer[Tensor]]) -> Tensor | None:
    matrices = [layer.lora_a for layer in layers if layer.lora_a is not None]
    return torch.cat(matrices) if len(matrices) > 1 else matrices[0] if matrices else None


def _split(stacked: Tensor, layers: Sequence[Layer[Tensor]], axis: int) -> Sequence[Tensor]:
    """Splits a tensor that has all the adapters' ranks along `axis` into one part for each layer."""
    if len(layers) == 1:
        return (stacked,)
    return stacked.split_with_sizes([0 if layer.lora_b is None else layer.lora_b.shape[1] for layer in layers], axis)


def _has_masks(layers: Sequence[Layer[Tensor]]) -> bool:
    return bool([layer for layer in layers if layer.mask is not None])


class _Group(NamedTuple):
    """Adapters under dropout that one call of `masked.py` serves."""

    masks: masked.Masks
    matrices: list[Tensor]  # their A matrices
    ranks: slice  # their part of all the adapters' ranks


def _groups(layers: Sequence[Layer[Tensor]], wide: Tensor, narrow: Tensor) -> list[_Group]:
    """All the adapters together if they are alike, and otherwise each by itself."""
    masks = [layer.mask for layer in layers if layer.lora_a is not None]
    matrices = [layer.lora_a for layer in layers if layer.lora_a is not None]
    ranks = [a.shape[0] for a in matrices]
    if len(ranks) == 1 or masked.can_share(masks, ranks, wide, narrow):
        return [_Group(masks, matrices, _ALL)]
    spans = itertools.pairwise(itertools.accumulate(ranks, initial=0))
    return [_Group([mask], [a], slice(*span)) for mask, a, span in zip(masks, matrices, spans, strict=True)]


def _part(stacked: Tensor, group: _Group, axis: int) -> Tensor:
    return stacked if group.ranks is _ALL else stacked[:, group.ranks] if axis else stacked[group.ranks]


def _low_rank(rows: Tensor, layers: Sequence[Layer[Tensor]], stacked: Tensor, scale: float) -> Tensor:
    found = stacked.new_empty((rows.shape[0], stacked.shape[0]))
    if not _has_masks(layers):
        return low_rank_gemm(found, rows, stacked.t(), scale)
    for group in _groups(layers, rows, stacked):
        masked.low_rank(_part(found, group, 1), rows, group.masks, _part(stacked, group, 0), scale)
    return found


def forward(x: Tensor, layers: Sequence[Layer[Tensor]], scale: float, base: Tensor | None = None) -> Projected:
    """`x` is (..., in), already in the matmul dtype. For a single layer with no weight, `base` is `x W' + bias`."""
    dtype, outputs, kept = x.dtype, [], []
    if (given := _stacked(layers)) is None:
        for weight, bias, _, _, _ in layers:
            weight = _as_read(weight, dtype)
            outputs.append(_linear(x, weight, bias))
            kept.append(Layer(weight))
        return Projected(tuple(outputs), tuple(kept), None)

    rows, adapter_dtype = matrix(x), matmul_dtype(given)
    stacked = cast(given, adapter_dtype)
    low_rank = _low_rank(rows, layers, stacked, scale)
    casts = _split(stacked, layers, 0) if stacked is not given else None
    leading = x.shape[:-1]
    for index, (layer, part) in enumerate(zip(layers, _split(cast(low_rank, dtype), layers, 1), strict=True)):
        weight, lora_b = _as_read(layer.weight, dtype), _as_read(layer.lora_b, adapter_dtype)
        if lora_b is None:
            outputs.append(_linear(x, weight, layer.bias))
            kept.append(Layer(weight))
            continue
        if type(weight) is OwnMatmul:
            y = gemm(weight.output(rows, layer.bias), part, cast(lora_b, dtype).t(), True)
        elif weight is not None:
            # The large matmul goes last, because its arithmetic hides the cost of reading the running sum.
            y = F.linear(part, cast(lora_b, dtype), cast(layer.bias, dtype)).addmm_(rows, weight.t())
        else:
            assert base is not None
            y = gemm(matrix(base).clone(memory_format=torch.contiguous_format), part, cast(lora_b, dtype).t(), True)
        outputs.append(y.view(*leading, y.shape[1]).detach())
        lora_a = casts[index] if casts else _as_read(layer.lora_a, adapter_dtype)
        kept.append(Layer(weight, None, lora_a, lora_b, layer.mask))
    return Projected(tuple(outputs), tuple(kept), low_rank)


def saved_without_outputs(x: Tensor, layers: Sequence[Layer[Tensor]], scale: float) -> Projected:
    """Computes only what `forward` saves, and leaves the outputs empty. Only an adapter reads `x`."""
    given, low_rank = _stacked(layers), None
    adapter_dtype = x.dtype if given is None else matmul_dtype(given)
    if given is not None:
        low_rank = _low_rank(matrix(x), layers, cast(given, adapter_dtype), scale)
    kept = [
        Layer(_as_read(weight, x.dtype), None, _as_read(lora_a, adapter_dtype), _as_read(lora_b, adapter_dtype), mask)
        for weight, _, lora_a, lora_b, mask in layers
    ]
    return Projected(tuple([x.new_empty(0) for _ in layers]), tuple(kept), low_rank)


def outputs_of(
    x: Tensor, layers: Sequence[Layer[Tensor]], scale: float, base: Tensor | None = None
) -> Sequence[Tensor]:
    """Computes only the outputs, for calls that have no backward pass, as in decoding."""
    if [layer for layer in layers if layer.lora_a is not None]:
        return forward(x, layers, scale, base).outputs
    return [_linear(x, _in_dtype(layer.weight, x.dtype), layer.bias) for layer in layers]


def low_rank_gradient(
    layers: Sequence[Layer[Tensor]], low_rank: Tensor | None, grads: Sequence[Tensor | None], scale: float
) -> Tensor | None:
    """The gradient of `x A'`. Here and below, `grads` are the outputs' gradients, each (rows, out)."""
    if low_rank is None:
        return None
    found = torch.empty_like(low_rank)
    for grad, layer, part in zip(grads, layers, _split(found, layers, 1), strict=True):
        if grad is None:
            part.zero_()
        elif layer.lora_b is not None:
            low_rank_gemm(part, grad, layer.lora_b, scale)
    return found


def _gradient_through_masks(layers: Sequence[Layer[Tensor]], grad_low_rank: Tensor, dtype: torch.dtype) -> Tensor:
    total, grad = None, cast(grad_low_rank, dtype)
    for group in _groups(layers, grad, grad):
        matrices = [cast(a, dtype) for a in group.matrices]
        total = masked.add_gradient_of_x(total, _part(grad, group, 1), matrices, group.masks)
    assert total is not None
    return total


def input_gradient(
    layers: Sequence[Layer[Tensor]], grads: Sequence[Tensor | None], grad_low_rank: Tensor | None, dtype: torch.dtype
) -> Tensor:
    total = None
    if grad_low_rank is not None and _has_masks(layers):
        total = _gradient_through_masks(layers, grad_low_rank, dtype)
    elif grad_low_rank is not None and (stacked := _stacked(layers)) is not None:
        total = torch.mm(cast(grad_low_rank, dtype), cast(stacked, dtype))
    for grad, layer in zip(grads, layers, strict=True):
        if grad is not None and type(layer.weight) is OwnMatmul:
            term = layer.weight.input_gradient(grad)
            total = cast(term, dtype) if total is None else total.add_(term)
        elif grad is not None and layer.weight is not None:
            total = torch.mm(grad, layer.weight) if total is None else total.addmm_(grad, layer.weight)
    assert total is not None
    return total


def reads_input(needs: Sequence[Layer[torch.dtype | None]]) -> bool:
    """Whether `parameter_gradients` needs the input's rows."""
    return any([need.weight or need.lora_a for need in needs])


def _stacked_gradient(rows: Tensor, grad_low_rank: Tensor, dtype: torch.dtype, masks: masked.Masks) -> Tensor:
    if (fused := masked.gradient_of_a(rows, masks, grad_low_rank)) is not None:
        return cast(fused, dtype)
    rows = masked.apply(rows, masks[0])
    if rows.dtype == grad_low_rank.dtype:
        return new_gemm(grad_low_rank.t(), rows, dtype)
    found = grad_low_rank.new_empty((grad_low_rank.shape[1], rows.shape[1]))
    return low_rank_gemm(found.t(), rows.t(), grad_low_rank).t()


def parameter_gradients(
    rows: Tensor | None, layers: Sequence[Layer[Tensor]], low_rank: Tensor | None, grads: Sequence[Tensor | None],
    grad_low_rank: Tensor | None, needs: Sequence[Layer[torch.dtype | None]],
) -> tuple[Layer[Tensor], ...]:  # fmt: skip
    """Writes each gradient directly in the dtype that `needs` gives for it."""
    grads_of_a: Sequence[Tensor | None] = (None,) * len(layers)
    parts: Sequence[Tensor | None] = grads_of_a
    if low_rank is not None and grad_low_rank is not None:
        parts, dtypes = _split(low_rank, layers, 1), [need.lora_a for need in needs if need.lora_a]
        groups = _groups(layers, rows, grad_low_rank) if dtypes and rows is not None and _has_masks(layers) else []
        if rows is not None and len(groups) > 1:
            grads_of_a = [
                _stacked_gradient(rows, part, need.lora_a, [layer.mask]) if need.lora_a else None
                for layer, need, part in zip(layers, needs, _split(grad_low_rank, layers, 1), strict=True)
            ]
        elif dtypes and rows is not None:
            masks = groups[0].masks if groups else [None]
            grads_of_a = _split(_stacked_gradient(rows, grad_low_rank, dtypes[0], masks), layers, 0)
    found: list[Layer[Tensor]] = []
    for grad, need, grad_a, part in zip(grads, needs, grads_of_a, parts, strict=True):
        if grad is None:
            found.append(Layer(None))
            continue
        weight = new_gemm(grad.t(), rows, need.weight) if need.weight and rows is not None else None
        bias = grad.sum(0, dtype=torch.float32) if need.bias else None
        grad_b = None
        if need.lora_b and part is not None:
            grad_b = low_rank_gemm(part.new_empty((grad.shape[1], part.shape[1]), dtype=need.lora_b), grad.t(), part)
        found.append(Layer(weight, bias, grad_a if need.lora_a else None, grad_b))
    return tuple(found)
