"""When logits are too small to be worth deferring."""

from __future__ import annotations

from torch import Tensor

from ..kernels import runtime

STOCK_FASTER_BELOW = 2**22  # logits; under this the kernel's host time and synchronisation outweigh what it saves


def are_logits_small(rows: int, weight: Tensor) -> bool:
    """Deferring a head also costs a copy of its weight, which a few rows of logits do not repay."""
    return runtime.THRESHOLDS and (rows * weight.shape[0] < STOCK_FASTER_BELOW or 4 * rows < weight.shape[1])
