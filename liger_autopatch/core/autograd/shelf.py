"""A shelf carries an operation's saved tensors from a checkpoint's recomputation to backward, bypassing torch.

Each tensor that torch carries passes three hooks and a check, all in Python, and a LoRA layer saves nearly fifty. On
a checkpointed LoRA step of Qwen3 1.7B that waits for the CPU, the shelf saves 3% (250 ms against 258, on an H100).
Torch still gets the tensors that are part of the graph, and at least one, since fetching it starts the recomputation.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from liger_autopatch.core import recompute

Kept = Sequence[Tensor | None]


class Shelf:
    """The shelf of one call. The first run and its recomputation get the same one, through the region's journal."""

    __slots__ = ("places", "tensors")

    def __init__(self, places: list[int] | None = None, tensors: Kept = ()) -> None:
        self.places, self.tensors = places, tensors  # The first run chooses `places`, as indices of saved tensors.

    def put(self, kept: Kept, outputs: Kept) -> tuple[Shelf, Kept]:
        """The shelf for this run's node, and what is left for torch. A first run's tensors are dropped."""
        own, left = self, list(kept)
        if self.places is None:
            returned, saved = {*map(id, outputs)}, [(at, x) for at, x in enumerate(kept) if x is not None]
            places = [at for at, x in saved if not x.requires_grad and id(x) not in returned]
            self.places = places[1:] if len(places) == len(saved) else places
        else:
            self.tensors = [kept[at] for at in self.places]
            own = Shelf(self.places, self.tensors)  # The region's own code may differentiate what it recomputes.
        for at in self.places:
            left[at] = None
        return own, left

    def take(self, left: Kept) -> Kept:
        kept, tensors, self.tensors = list(left), self.tensors, ()
        for at, x in zip(self.places or (), tensors, strict=True):
            kept[at] = x
        return kept


def shelf_for(operation: Hashable) -> Shelf | None:
    """Returns None outside a checkpointed region."""
    region = recompute.current_region()
    if region is None or not torch.is_grad_enabled():
        return None
    return region.recall(operation, None) if region.is_recomputing else region.note(operation, Shelf())
