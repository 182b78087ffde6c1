"""The masks of adapters in a layer that skips its padding, where dropout need not draw stock's numbers.

One call of the layer draws one seed, and numbers its adapters in stock's order. So a mask does not depend on which
adapters are computed together, nor on which other tokens are in the flat row.
"""

from __future__ import annotations

from torch import Tensor

from liger_autopatch.core import recompute
from liger_autopatch.core.dispatch.scope import ScopeVar
from liger_autopatch.core.runtime import KernelError
from liger_autopatch.ops.common.dropout import draw_seed
from . import bit_masks


class LayerMasks:
    def __init__(self, places: Tensor) -> None:
        self.places = places  # (1, tokens), each token's index in the flattened batch
        self.seed: Tensor | None = None
        self.count = 0

    def draw(self, like: Tensor, width: int, rate: float) -> Tensor:
        """The next adapter's bit mask, with a row for each row of `like`."""
        if self.seed is None:
            # Selective checkpointing may skip an earlier draw in the recomputation, which then gets another seed.
            self.seed = recompute.decide(LayerMasks, draw_seed(like.device))
        self.count += 1
        given = self.seed, self.places, self.count, width, rate
        try:
            bits = bit_masks.draw(*given)
        except KernelError:  # A checkpoint's other run may have used this mask, so stock's cannot replace it.
            bits = bit_masks.draw_in_pytorch(*given)
        return bits.view(*like.shape[:-1], -1)


LAYER_MASKS = ScopeVar[LayerMasks | None](None)


def masks_for(x: Tensor) -> LayerMasks | None:
    """Returns None unless `x` has one row for each token of a flat row."""
    masks = LAYER_MASKS.get()
    if masks is None or x.shape[:-1].numel() != masks.places.numel() or x.device != masks.places.device:
        return None
    return masks if bit_masks.can_draw(x.device) else None
