"""Tells a layer's adapters that it runs on a flat row, and where its tokens were in the batch."""

from __future__ import annotations

from torch import Tensor, nn

from liger_autopatch.batch.mask import recipe_of
from liger_autopatch.core import recompute
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import OwnPlan, Proceed, Wrapper
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.layer.plan import is_layer
from liger_autopatch.ops.linear.flat_dropout import LAYER_MASKS, LayerMasks


def _places(args: Args, kwargs: Kwargs) -> Tensor | None:
    """Each token's index in the batch. Attention's mask carries them, since a rerun has only the layer's arguments."""
    for value in (*args[2:], *kwargs.values()):
        if (recipe := recipe_of(value)) is not None and recipe.structure.places is not None:
            return recipe.structure.places
    return None


class FlatDropoutPattern(OwnPlan, Wrapper):
    kernel, kernels, replaces, helps_decoding = "lora", ("lora",), False, False

    def claims(self, patched: PatchedFunction, module: nn.Module) -> bool:
        return is_layer(module)

    def find(self, args: Args, kwargs: Kwargs) -> FlatDropoutPattern | None:
        return None if _places(args, kwargs) is None else self

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        places = recompute.decide_by(self, _places, args, kwargs)  # An offloaded mask comes back as a plain tensor.
        assert places is not None
        LAYER_MASKS.set(LayerMasks(places))
        return proceed(args, kwargs)
