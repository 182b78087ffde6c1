"""When logits are too small to be worth deferring, and attention to be worth a kernel."""

from __future__ import annotations

from torch import Tensor

from liger_autopatch.core import runtime
from liger_autopatch.reporting import harmless

STOCK_FASTER_BELOW = 2**22  # logits; under this the kernel's host time and synchronisation outweigh what it saves
DENSE_STOCK_FASTER_BELOW = 2**25  # logits that exist already, on which the kernel saves less
DECODING = harmless("it is a decoding step")
FEWEST_QUERIES = 16
FEWEST_SCORES = 2**14  # of one head


def are_logits_small(rows: int, weight: Tensor) -> bool:
    """Deferring a head also costs a copy of its weight, which a few rows of logits do not repay."""
    return runtime.THRESHOLDS and (rows * weight.shape[0] < STOCK_FASTER_BELOW or 4 * rows < weight.shape[1])


def why_attention_is_small(batch: int, queries: int, keys: int) -> str | None:
    """A few queries against many keys leave most of the GPU idle, since the kernels share out their work by query."""
    if queries == 1 or (runtime.THRESHOLDS and queries < FEWEST_QUERIES < keys):
        return DECODING
    if batch * queries * keys < (FEWEST_SCORES if runtime.THRESHOLDS else 1):
        return harmless("stock is as fast at this size")
    return None
