"""torch's losses between distributions, written as operations that can be deferred and a sum that can be fused."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .recorded import is_deferred


def _deferred_like(target: Tensor, input: Tensor) -> Tensor:
    """A dense target as a deferred tensor. That keeps one copy of it, where each operation would keep its own."""
    if is_deferred(target) or not is_deferred(input) or (target.shape, target.device) != (input.shape, input.device):
        return target
    return torch.where(torch.ones((), dtype=torch.bool, device=target.device), target, input.detach())


def kl_div(
    input: Tensor, target: Tensor, size_average: object = None, reduce: object = None, reduction: str = "mean",
    log_target: bool = False,
) -> Tensor | None:  # fmt: skip
    is_reduced = size_average is reduce is None and reduction in ("sum", "mean", "batchmean")
    if not (is_reduced and input.ndim and target.is_floating_point()):
        return None
    terms = torch.kl_div(input, _deferred_like(target, input), 0, log_target=log_target)
    if reduction == "batchmean":
        return terms.sum() / len(input)
    return terms.mean() if reduction == "mean" else terms.sum()


def cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, size_average: object = None, ignore_index: int = -100,
    reduce: object = None, reduction: str = "mean", label_smoothing: float = 0.0,
) -> Tensor | None:  # fmt: skip
    """Cross entropy with probabilities as targets."""
    is_soft = target.is_floating_point() and target.shape == input.shape and input.ndim > 1 and ignore_index < 0
    is_valid = reduction in ("none", "sum", "mean") and 0 <= label_smoothing <= 1
    has_valid_weight = weight is None or weight.shape == input.shape[1:2]
    if not (is_soft and is_valid and has_valid_weight and size_average is reduce is None):
        return None
    # Autocast widens the loss by rules that differ between devices and releases.
    zero = torch.zeros((1, 1), dtype=input.dtype, device=input.device)
    dtype = F.cross_entropy(zero, zero).dtype
    if label_smoothing:
        target = _deferred_like(target, input) * (1 - label_smoothing) + label_smoothing / input.shape[1]
    terms = input.to(dtype).log_softmax(1) * target
    if weight is not None:
        terms = terms * weight.view(-1, *[1] * (input.ndim - 2))
    if reduction == "none":
        return -terms.sum(1)
    return -terms.sum() / (input.numel() // input.shape[1] if reduction == "mean" else 1)


BY_FUNCTION: dict[Callable[..., Tensor], Callable[..., Tensor | None]] = {
    F.kl_div: kl_div,
    F.cross_entropy: cross_entropy,
}
