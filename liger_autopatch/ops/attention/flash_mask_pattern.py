"""transformers' mask builder for flash attention. Inside a model it returns a deferred mask of the padding's shape.

That mask's ranges include the causality and window that the model asked the builder for, so that a flat row needs no
other description. Flash takes those two from each call instead, and `flash_pattern.py` checks that they agree.
"""

from __future__ import annotations

import types

import torch
from torch import Tensor

from liger_autopatch.batch import dense, varlen
from liger_autopatch.batch.mask import FlashMask, MaskRecipe, defer
from liger_autopatch.batch.terms import Both, Either, Reach, Repositioned, Term, tighter
from liger_autopatch.core import runtime
from liger_autopatch.core.dispatch import exposure
from liger_autopatch.core.dispatch.attempt import attempt
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern, Proceed, Wrapper
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.tracing.probe import Probe
from liger_autopatch.integrations import masks
from .mask_pattern import CURRENT_PADDING
from .pattern import DECODING, why_attention_is_small


def _reach_of(term: Term | None) -> Reach:
    """The causality and window in a mask's function. Flash ignores its other terms."""
    if isinstance(term, Repositioned):
        return _reach_of(term.term)
    if isinstance(term, Either):
        return _reach_of(term.terms[0])
    if isinstance(term, Both):
        before = after = None
        for part in map(_reach_of, term.terms):
            before, after = tighter(min, before, part.before), tighter(min, after, part.after)
        return Reach(before, after)
    return term if isinstance(term, Reach) else varlen.CAUSAL if term is None else varlen.EVERYTHING


class FlashMaskPlan(Wrapper):
    """It counts only the masks that stay stock: the kernel's calls are counted where attention runs."""

    kernel = "attention"
    formula = "one interval of keys for each query"

    def __init__(self, patched: PatchedFunction) -> None:
        self.build, self.names = patched.stock, patched.names

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        varlen.forget()
        mask, named = proceed(args, kwargs), dict(zip(self.names, args, strict=True), **kwargs)
        if type(mask) is not Tensor or (mask.dtype, mask.shape) != (
            torch.bool,
            (named["batch_size"], named["kv_length"]),
        ):
            return mask
        is_on_gpu = mask.is_cuda or (runtime.INTERPRETED and mask.is_cpu)
        if not is_on_gpu or why_attention_is_small(len(mask), masks.query_count(named), mask.shape[1]) == DECODING:
            return mask
        deferred = attempt(self.health, self._defer, None, (mask, named), counts=False)
        return mask if deferred is None else deferred

    def _defer(self, mask: Tensor, named: masks.Named) -> Tensor:
        if reason := dense.why_unavailable():
            raise Declined(reason)
        if exposure.IS_IN_GRAPH.get():
            raise Declined("it is built inside a replayed layer")
        reach = _reach_of(masks.request_for(self.build, {**named, "attention_mask": None}).term)
        structure = varlen.under_padding(mask, masks.query_count(named), reach, CURRENT_PADDING.get())
        return defer(MaskRecipe(structure, None, FlashMask(mask.clone(), reach)), torch.bool)


class FlashMaskPattern(Pattern):
    kernels = ("attention",)
    replaces = probes = helps_decoding = False

    def nominates(self, function: types.FunctionType) -> bool:
        return masks.is_flash_builder(function)

    def signature(self, args: Args, kwargs: Kwargs) -> None:
        return None

    def recognise(self, patched: PatchedFunction, probe: Probe) -> Wrapper:
        return FlashMaskPlan(patched)
