"""Hands a tower's layer a deferred mask in the place of its segments' boundaries, if the layer then has a plan.

The plan shows that only attention gets the mask, and that no hook sees it. The layer is then fused and replayed as any
other.
"""

from __future__ import annotations

import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from liger_autopatch import reporting
from liger_autopatch.batch import dense
from liger_autopatch.batch.layout import Band, Documents, KeyRanges
from liger_autopatch.batch.mask import DeferredMask, MaskRecipe, defer
from liger_autopatch.batch.structure import Structure
from liger_autopatch.core import _torch, recompute, runtime
from liger_autopatch.core.dispatch.children import patched_forward
from liger_autopatch.core.dispatch.dispatcher import DISPATCHERS
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.runtime import Declined, Unsupported
from liger_autopatch.integrations.attention import why_sdpa_is_chosen
from liger_autopatch.layer import eager
from liger_autopatch.layer.checkpoint import Checkpointing, in_place_of_region
from liger_autopatch.layer.pattern import SharingPlans
from liger_autopatch.layer.plan import LayerPlan, LayerPlans, NoPlan, is_layer
from liger_autopatch.layer.tokens import read_by_attention
from liger_autopatch.ops.attention.pattern import why_attention_is_small
from liger_autopatch.ops.attention.weights import ARE_ASKED_FOR, ASKED_FOR
from . import loop

_NOT_SERVED = "the kernel does not take its attention, and one stock call for all images would need a dense mask"


def _structure_of(boundaries: Tensor, tokens: int) -> Structure:
    lengths = np.diff(boundaries.cpu().numpy())  # This waits for the GPU once, where stock does so in every layer.
    if (lengths <= 0).any() or lengths.sum() != tokens:
        raise Declined("its segments are empty, or do not add up to its tokens")
    starts = np.append(0, lengths.cumsum())
    parts = starts[None, :-1].repeat(lengths, 1), starts[None, 1:].repeat(lengths, 1), starts
    first, end, documents = (torch.from_numpy(x).int().to(boundaries.device, non_blocking=True) for x in parts)
    band = Band(Documents(documents, int(lengths.max())), None, None)
    return Structure(KeyRanges(first, end, tokens, band), has_empty_rows=False, is_same_for_all_rows=True)


class _KnownMask(NamedTuple):
    mask: DeferredMask
    state: tuple[int, torch.dtype, int]  # the tokens, the mask's dtype and the boundaries' version
    first_layer: int  # its id; when that layer comes again, a new pass has begun


_masks = WeakTensorKeyDictionary()  # The key is a tensor of boundaries.


def _mask_for(boundaries: Tensor, layer: nn.Module, tokens: int, dtype: torch.dtype) -> DeferredMask:
    """One mask serves all the layers of a pass."""
    state = tokens, dtype, 0 if boundaries.is_inference() else _torch.version_of(boundaries)
    known = _masks.get(boundaries)
    if known is None or known.state != state or known.first_layer == id(layer):
        recipe = MaskRecipe(_structure_of(boundaries, tokens), None if dtype is torch.bool else torch.finfo(dtype).min)
        known = _masks[boundaries] = _KnownMask(defer(recipe, dtype), state, id(layer))
    return known.mask


def _looping_child(layer: nn.Module) -> tuple[str, PatchedFunction] | None:
    found = ((name, patched_forward(child)) for name, child in layer.named_children())
    return next(((name, patched) for name, patched in found if patched and loop.may_loop(patched.stock)), None)


def _why_unfit(plan: LayerPlan, key: int | str) -> str | None:
    """`key` is the mask's position among the layer's arguments, or its keyword."""
    recording = plan.recording
    [mask] = [node for node in recording.nodes if node.op == "input" and node.target == key]
    attentions = [node for node in recording.nodes if node.op == "attention"]
    readers = [node for node in recording.nodes if mask in node.inputs]
    if len(attentions) != 1 or readers != attentions or read_by_attention(attentions[0])[4] is not mask:
        return "more than its attention reads its segments' boundaries"
    if attentions[0].kwargs.get("dropout"):
        return "it has dropout, which must draw stock's random numbers"
    results = recording.output if isinstance(recording.output, tuple) else ()
    return "it returns attention's weights for each segment" if list in map(type, results) else None


class SegmentMasking(Checkpointing):
    """Serves all the layers that share a `forward`."""

    kernel = "attention"
    includes = ("residual_norm", "shared_input")  # The call that it makes gets these kernels.

    def __init__(self, patched: PatchedFunction, pattern: Pattern, plans: LayerPlans) -> None:
        self.patched, self.pattern, self.plans = patched, pattern, plans
        self.position = patched.names.index(loop.BOUNDARIES) if loop.BOUNDARIES in patched.names else None
        self._children: weakref.WeakKeyDictionary[type, tuple[str, str | None]] = weakref.WeakKeyDictionary()
        self._unfit: dict[LayerPlan, str | None] = {}
        self._is_served = True

    def _child_of(self, layer: nn.Module) -> tuple[str, str | None]:
        """The name of the layer's attention module, and why that cannot take a mask."""
        if type(layer) not in self._children:
            name, patched = _looping_child(layer) or ("", None)
            self._children[type(layer)] = name, loop.why_no_mask(patched.stock) if patched else None
        return self._children[type(layer)]

    def _backend(self, layer: nn.Module) -> str | None:
        config = getattr(layer._modules.get(self._child_of(layer)[0]), "config", None)
        return getattr(config, "_attn_implementation", None)

    def find(self, args: Args, kwargs: Kwargs) -> SegmentMasking | None:
        boundaries = self._boundaries(args, kwargs)
        if eager.inside.layer or type(boundaries) is not Tensor or boundaries.ndim != 1:
            return None
        return self if self._backend(args[0]) in ("sdpa", "eager") else None  # Flash attention has no such loop.

    def call(self, patched: PatchedFunction, args: Args, kwargs: Kwargs) -> object:
        mask = recompute.decide_by(self, self._decide, args, kwargs)
        if mask is None:
            return eager.run(patched, args, kwargs)
        result = DISPATCHERS[patched](*self._with_mask(args, kwargs, mask))
        # A dense mask means that the kernel refused the call, so the loop is cheaper. Verification builds one too.
        self._is_served &= mask.state.value is None or bool(reporting.settings.verify)
        return result

    def in_place_of_region(self, args: Args, kwargs: Kwargs) -> object:
        try:
            args, kwargs = self._with_mask(args, kwargs, self._proven_mask(args, kwargs))
        except Unsupported:  # The call will come again from inside the checkpoint, and be counted then.
            return None
        return in_place_of_region(self.patched, args, kwargs)

    def _boundaries(self, args: Args, kwargs: Kwargs) -> Tensor:
        return kwargs.get(loop.BOUNDARIES) if self.position is None else args[self.position]  # type: ignore[return-value]

    def _with_mask(self, args: Args, kwargs: Kwargs, mask: Tensor) -> tuple[Args, Kwargs]:
        if self.position is None:
            return args, kwargs | {loop.BOUNDARIES: mask}
        return (*args[: self.position], mask, *args[self.position + 1 :]), kwargs

    def _decide(self, args: Args, kwargs: Kwargs) -> DeferredMask | None:
        try:
            return self._proven_mask(args, kwargs)
        except Unsupported as reason:
            self.patched.health(self.kernel).count_stock(str(reason))
            return None

    def _proven_mask(self, args: Args, kwargs: Kwargs) -> DeferredMask:
        (layer, hidden), boundaries = args[:2], self._boundaries(args, kwargs)
        if hidden.shape[:-2].numel() != 1:
            raise Declined("its segments are not in a single row")
        is_sdpa, tokens = self._backend(layer) == "sdpa", hidden.shape[:-1].numel()
        runtime.require_eager()
        runtime.require_launchable(hidden)
        if reason := self._why_stock(layer, tokens, is_sdpa, kwargs):
            raise Declined(reason)
        if boundaries.device != hidden.device or (hidden.is_cuda and torch.cuda.is_current_stream_capturing()):
            raise Declined("its segments' boundaries are on another device, or a CUDA graph is being captured")
        mask = _mask_for(boundaries, layer, tokens, torch.bool if is_sdpa else hidden.dtype)
        plan = self.plans.find(*self._with_mask(args, kwargs, mask))
        if isinstance(plan, NoPlan):
            raise Declined(f"it has no plan: {plan.reason}")
        if plan not in self._unfit:
            self._unfit[plan] = _why_unfit(plan, self.position or loop.BOUNDARIES)
        if reason := self._unfit[plan]:
            raise Declined(reason)
        return mask

    def _why_stock(self, layer: nn.Module, tokens: int, is_sdpa: bool, kwargs: Kwargs) -> str | None:
        if not self._is_served:
            return _NOT_SERVED
        if ARE_ASKED_FOR.get() or kwargs.get("output_attentions"):
            return ASKED_FOR
        chosen = why_sdpa_is_chosen() if is_sdpa else None
        return (
            self._child_of(layer)[1] or chosen or why_attention_is_small(1, tokens, tokens) or dense.why_unavailable()
        )


class SegmentsPattern(SharingPlans):
    kernels = ("attention",)

    def claims(self, patched: PatchedFunction, module: nn.Module) -> bool:
        return _looping_child(module) is not None and is_layer(module)

    def finder(self, patched: PatchedFunction) -> SegmentMasking:
        return SegmentMasking(patched, self, self.layers.finder_at(patched).plans)
