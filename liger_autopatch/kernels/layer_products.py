"""The products of linear layers that read one input, each with an optional LoRA adapter, and of their gradients.

Sums accumulate inside the products, so neither an adapter's output nor a layer's share of the input gradient is ever a
tensor of its own. The adapters' first halves are stacked and applied together. Small models wait for this code, so it
makes as few tensors and views as it can.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .products import new_product, product, thin_product
from .runtime import matmul_dtype

FIELDS = 4  # `tensors` holds, for each layer in turn: weight, bias, lora_a, lora_b


def cast(tensor: Any, dtype: torch.dtype) -> Any:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def matrix(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # With a bias the result is a view, which the caller of an autograd function could not change in place.
    return F.linear(x, weight) if bias is None else F.linear(x, weight, cast(bias, x.dtype)).detach()


def forward(x: Tensor, tensors: Sequence[Any], scale: float, base: Tensor | None = None) -> tuple[list[Any], list[Any]]:
    """The outputs, and what backward reuses: each weight as it was read, then `scale * x A'`, `A` and each `B`."""
    dtype = x.dtype
    if len(tensors) == FIELDS and tensors[1] is None and tensors[2] is None:  # the usual down projection
        weight = cast(tensors[0], dtype)
        return [F.linear(x, weight)], [weight]
    weights = [w if w is None or w.dtype is dtype else w.to(dtype) for w in tensors[0::FIELDS]]
    firsts = [lora_a for lora_a in tensors[2::FIELDS] if lora_a is not None]
    if not firsts:
        layers = zip(weights, tensors[1::FIELDS], strict=True)
        return [F.linear(x, weight) if bias is None else _linear(x, weight, bias) for weight, bias in layers], weights

    rows, adapter_dtype = matrix(x), matmul_dtype(firsts[0])
    stacked = cast(torch.cat(firsts) if len(firsts) > 1 else firsts[0], adapter_dtype)
    low_rank = thin_product(stacked.new_empty((rows.shape[0], stacked.shape[0])), rows, stacked.t(), scale)
    seconds = [cast(lora_b, adapter_dtype) for lora_b in tensors[3::FIELDS]]
    outputs, leading = [], x.shape[:-1]
    for weight, bias, second, part in zip(
        weights, tensors[1::FIELDS], seconds, _parts(cast(low_rank, dtype), seconds), strict=True
    ):
        if second is None:
            outputs.append(_linear(x, weight, bias))
            continue
        if base is None:
            # The large product goes last, where reading the sum so far hides behind its arithmetic.
            y = F.linear(part, cast(second, dtype), cast(bias, dtype)).addmm_(rows, weight.t())
        else:
            y = product(matrix(base).clone(memory_format=torch.contiguous_format), part, cast(second, dtype).t(), True)
        outputs.append(y.view(*leading, y.shape[1]).detach())
    return outputs, [*weights, low_rank, stacked, *seconds]


def _parts(low_rank: Tensor, seconds: Sequence[Any]) -> Sequence[Tensor]:
    """Each layer's columns."""
    if len(seconds) == 1:
        return (low_rank,)
    return low_rank.split_with_sizes([0 if second is None else second.shape[1] for second in seconds], 1)


def input_gradient(reused: Sequence[Any], grads: Sequence[Any], scale: float, needed: bool) -> tuple[Any, Any]:
    """From the outputs' gradients, as matrices: that of the input's rows, if needed, and that of `x A'`."""
    count, grad_x, grad_low_rank = len(grads), None, None
    if len(reused) > count:
        low_rank, stacked, *seconds = reused[count:]
        grad_low_rank = torch.empty_like(low_rank)
        for grad, second, part in zip(grads, seconds, _parts(grad_low_rank, seconds), strict=True):
            if grad is None:
                part.zero_()
            elif second is not None:
                thin_product(part, grad, second, scale)
        if needed:
            dtype = next(grad.dtype for grad in grads if grad is not None)
            grad_x = torch.mm(cast(grad_low_rank, dtype), cast(stacked, dtype))
    for grad, weight in zip(grads, reused, strict=False) if needed else ():
        if grad is not None and weight is not None:
            grad_x = torch.mm(grad, weight) if grad_x is None else grad_x.addmm_(grad, weight)
    return grad_x, grad_low_rank


def reads_input(needed: Sequence[bool]) -> bool:
    return True in needed[0::FIELDS] or True in needed[2::FIELDS]


def parameter_gradients(
    rows: Any, tensors: Sequence[Any], reused: Sequence[Any], grads: Sequence[Any], grad_low_rank: Any,
    needed: Sequence[bool],
) -> list[Tensor | None]:  # fmt: skip
    """The gradients of `tensors`, each written in its parameter's dtype."""
    found: list[Tensor | None] = [None] * len(tensors)
    for at, grad in zip(range(0, len(tensors), FIELDS), grads, strict=True):
        if grad is not None and needed[at]:
            found[at] = new_product(grad.t(), rows, tensors[at].dtype)
        if grad is not None and needed[at + 1]:
            found[at + 1] = grad.sum(0, dtype=torch.float32)
    if grad_low_rank is None:
        return found

    low_rank, _, *seconds = reused[len(grads) :]
    grad_firsts: Any = None
    if True in needed[2::FIELDS]:
        dtype = tensors[2 + FIELDS * needed[2::FIELDS].index(True)].dtype
        if rows.dtype == grad_low_rank.dtype:
            grad_stacked = new_product(grad_low_rank.t(), rows, dtype)
        else:
            grad_stacked = thin_product(
                low_rank.new_empty((low_rank.shape[1], rows.shape[1])).t(), rows.t(), grad_low_rank
            ).t()
        ranks = [0 if second is None else second.shape[1] for second in seconds]
        grad_firsts = grad_stacked.split_with_sizes(ranks) if len(ranks) > 1 else (grad_stacked,)
    for index, (grad, part) in enumerate(zip(grads, _parts(low_rank, seconds), strict=True)):
        at = FIELDS * index
        if grad is not None and needed[at + 2]:
            found[at + 2] = grad_firsts[index]
        if grad is not None and needed[at + 3]:
            found[at + 3] = thin_product(tensors[at + 3].new_empty(tensors[at + 3].shape), grad.t(), part)
    return found
