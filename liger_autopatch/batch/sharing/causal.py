"""Gives a layer a causal mask where transformers has left it out, since a flat row cannot do without one."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor, nn

from liger_autopatch.batch.mask import MaskRecipe, defer
from liger_autopatch.batch.structure import Structure, without_mask
from liger_autopatch.batch.terms import Reach
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.tracing.graph import Node
from liger_autopatch.layer.plan import LayerPlan
from liger_autopatch.layer.spec import LayerSpec
from liger_autopatch.layer.tokens import NO_MASK, read_by_attention
from .proof import BIDIRECTIONAL

_NAME = "attention_mask"
_spelled: weakref.WeakKeyDictionary[LayerPlan, list[object]] = weakref.WeakKeyDictionary()


def causal_mask(rows: int, length: int, device: torch.device) -> Tensor:
    ranges = without_mask(rows, length, length, device, is_causal=True)
    return defer(MaskRecipe(Structure(ranges, False, True, Reach(None, 0)), None), torch.bool)


def lacks_mask(plan: LayerPlan, layer: nn.Module) -> bool:
    """Raises Declined if attention with no mask would not be causal."""
    spec = LayerSpec.of(plan, layer)
    if spec.why_mixing is not None:
        raise Declined(BIDIRECTIONAL if spec.why_mixing == NO_MASK else spec.why_mixing)
    return bool(spec.attentions) and not any(spec.is_mask)


def with_mask(patched: PatchedFunction, mask: Tensor, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """`args` begin with the hidden states."""
    names = patched.names[1 : 1 + len(args)]
    if (args[names.index(_NAME)] if _NAME in names else kwargs.get(_NAME)) is not None:
        raise Declined("its attention is not given the layer's mask")
    if _NAME not in patched.names:
        raise Declined(f"its layers take no {_NAME}")
    if _NAME in names:
        return (*args[: names.index(_NAME)], mask, *args[names.index(_NAME) + 1 :]), kwargs
    return args, kwargs | {_NAME: mask}


def _operations(plan: LayerPlan) -> list[object]:
    """The recording without attention's mask. Sizes are left out too, since each recording has its own."""
    if plan not in _spelled:
        masks = {read_by_attention(node)[4] for node in plan.recording.nodes if node.op == "attention"}
        numbers = {node: at for at, node in enumerate(x for x in plan.recording.nodes if x not in masks)}

        def spell(node: Node) -> object:
            constants = [] if node.sized else [x for x in node.leaves() if isinstance(x, int | float | str)]
            return node.op, node.owner, [numbers[x] for x in node.inputs if x in numbers], constants

        _spelled[plan] = [spell(node) for node in numbers]
    return _spelled[plan]


def does_the_same(unmasked: LayerPlan, masked: LayerPlan) -> bool:
    """A layer's code could take another path when it is given a mask."""
    return _operations(unmasked) == _operations(masked)
