"""Prints deferred logits from the few rows that a summary shows."""

from __future__ import annotations

import torch
from torch import Tensor

EDGE = 3  # values that torch prints at each end of an axis, unless the script has asked for others


def shown_part(logits: Tensor, vocabulary_axis: int) -> Tensor | None:
    """A deferred tensor that prints as `logits` does, or None. Each axis keeps its ends, and one row between them."""
    part = logits.detach()
    for axis, size in enumerate(logits.shape):
        if axis != vocabulary_axis and size > 2 * EDGE + 1:
            kept = torch.arange(-EDGE, EDGE + 1, device=logits.device).roll(-EDGE) % size
            part = part.index_select(axis, kept)
    whole, cut = (repr(torch.zeros(()).expand(x.shape)) for x in (logits, part))
    return part if whole == cut and "..." in whole else None
