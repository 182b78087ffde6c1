"""Decides which SDPA calls without a mask get the kernel.

cuDNN's kernel is about 15% faster than ours, but it builds a plan for each new shape, which can take longer than a
training step. So it keeps the first few shapes of each kind of call, and any further shape gets our kernel.
"""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor

from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.runtime import describe_device

SHAPES_LEFT_TO_CUDNN = 3  # These cover a job of one length, with an epoch's last batch and another batch size.


def goes_to_cudnn(q: Tensor) -> bool:
    """On other GPUs, SDPA's usual backend needs no plan. Under deterministic algorithms it is not cuDNN either."""
    if not q.is_cuda or q.dtype == torch.float32 or torch.are_deterministic_algorithms_enabled():
        return False
    return torch.backends.cuda.cudnn_sdp_enabled() and describe_device(q.device).major == 9


def is_causal(names: tuple[str, ...], args: Args, kwargs: Kwargs) -> bool:
    """As transformers' SDPA function decides it, given its parameters' names."""
    chosen = args[names.index("is_causal")] if "is_causal" in names else kwargs.get("is_causal")
    return bool(getattr(args[0], "is_causal", True) if chosen is None else chosen)


class SeenShapes:
    def __init__(self) -> None:
        self._by_kind: dict[Hashable, set[Hashable]] = {}

    def is_one_too_many(self, q: Tensor, k: Tensor, causal: bool) -> bool:
        """A shape always gets the same answer, as a checkpoint's recomputation and a CUDA graph's capture need."""
        (batch, heads, queries, size), keys = q.shape, k.shape[2]
        known = self._by_kind.setdefault((heads, size, causal, queries == keys), set())
        if len(known) < SHAPES_LEFT_TO_CUDNN:
            known.add((batch, queries, keys))
        return (batch, queries, keys) not in known
