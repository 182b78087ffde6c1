"""transformers' mask builders. Inside a model they return a deferred mask, which attention reads by its structure."""

from __future__ import annotations

import types

import torch
from torch import Tensor

from liger_autopatch import reporting
from liger_autopatch.batch import dense
from liger_autopatch.batch.mask import MaskRecipe, defer
from liger_autopatch.batch.padding import Padding
from liger_autopatch.batch.structure import Structure, Unstructured, learn
from liger_autopatch.core import runtime
from liger_autopatch.core.dispatch import exposure, verify
from liger_autopatch.core.dispatch.attempt import attempt
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern, Proceed, Refusal, Wrapper
from liger_autopatch.core.dispatch.scope import Args, Kwargs, ScopeVar, running
from liger_autopatch.core.selection import NOTHING
from liger_autopatch.core.tracing.graph import Mismatch
from liger_autopatch.core.tracing.probe import Probe
from liger_autopatch.integrations import masks
from .pattern import why_attention_is_small

CURRENT_PADDING = ScopeVar[Padding | None](None)  # A model sets this if its layers may skip its batch's padding.


def _deferred(structure: Structure, dtype: torch.dtype | None) -> Tensor:
    """`dtype` is an additive mask's, or None for a boolean mask."""
    if dtype is None:
        return defer(MaskRecipe(structure, None), torch.bool, structure.is_same_for_all_rows)
    return defer(MaskRecipe(structure, torch.finfo(dtype).min), dtype)


class MaskPlan(Wrapper):
    """It counts only the masks that stay stock: the kernel's calls are counted where attention runs."""

    kernel = "attention"
    formula = "one interval of keys for each query"

    def __init__(self, patched: PatchedFunction, is_additive: bool) -> None:
        self.build, self.is_additive = patched.stock, is_additive
        self.names = patched.names

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        named, scope = dict(zip(self.names, args, strict=True), **kwargs), running.scope
        scope.kernels = NOTHING  # One builder calls another, which must stay stock.
        if scope.is_decoding and not self.is_additive and (padding := masks.padding_as_mask(named)) is not None:
            return None if masks.is_skipped_in_decoding(self.build, named) else padding.clone()
        if not self._could_gain(named):
            return self.build(**named)
        # A decoder's attention may draw its own dropout once the encoder has, and learns that from its mask.
        follows_flat_rows = (batch := CURRENT_PADDING.get()) is not None and batch.redraws_in_decoder
        if not follows_flat_rows and masks.is_skipped(self.build, named):
            return None
        mask = attempt(self.health, self._defer, None, (named, follows_flat_rows), counts=False)
        return self.build(**{**named, **masks.NO_SKIP}) if mask is None else mask

    def _could_gain(self, named: masks.Named) -> bool:
        """No reason is reported here, because each attention call will report its own."""
        kind = masks.device_of(named).type
        if kind != "cuda" and not (runtime.INTERPRETED and kind == "cpu"):
            return False
        try:
            runtime.require_eager()
        except runtime.Unsupported:
            return False
        return not why_attention_is_small(named["batch_size"], masks.query_count(named), named["kv_length"])

    def _defer(self, named: masks.Named, follows_flat_rows: bool) -> Tensor:
        if reason := dense.why_unavailable():
            raise runtime.Declined(reason)
        if exposure.IS_IN_GRAPH.get():  # Backward reads the ranges, and a graph keeps only those that it was given.
            raise runtime.Declined("it is built inside a replayed layer")
        request = masks.request_for(self.build, named)
        try:
            structure = (
                learn(request)._replace(is_unpadded=True)
                if follows_flat_rows
                else learn(request, CURRENT_PADDING.get())
            )
        except Unstructured as reason:
            raise runtime.Declined(str(reason)) from None
        is_capturing = request.queries.is_cuda and torch.cuda.is_current_stream_capturing()
        if reporting.settings.verify and not is_capturing and verify.is_due(self.health):
            self.health.verified += 1
            self.health.verified_with_gradients += torch.is_grad_enabled()
            if (structure.allowed() != request.evaluate(0, len(request.queries))).any():
                raise verify.WrongResult("verification failed: the mask's structure differs from stock's mask")
        return _deferred(structure, named["dtype"] if self.is_additive else None)


class PackingPlan(Wrapper):
    """transformers' search for documents in `position_ids`."""

    kernel = "attention"
    formula = "documents by their positions"

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        ids = proceed(args, kwargs)
        if type(ids) is Tensor:
            masks.found_by_positions[id(ids)] = ids
        return ids


class _ChosenBackend(Refusal):
    formula = ""


class MaskPattern(Pattern):
    kernels = ("attention",)
    replaces = False
    lookalike = ""

    def nominates(self, function: types.FunctionType) -> bool:
        return masks.is_builder(function) or masks.finds_packing(function) or bool(masks.backend_of(function))

    def signature(self, args: Args, kwargs: Kwargs) -> None:
        return None

    def recognise(self, patched: PatchedFunction, probe: Probe) -> Wrapper:
        if backend := masks.backend_of(patched.stock):
            return _ChosenBackend(patched.health("attention"), f"the {backend} attention backend was chosen")
        if masks.finds_packing(patched.stock):
            if patched.stock(torch.tensor([[3, 4, 0, 1, 1, 3, 4]])).tolist() != [[0, 0, 1, 1, 2, 3, 3]]:
                raise Mismatch("it does not start a document wherever positions do not rise by one")
            return PackingPlan()
        is_additive = "dtype" in patched.names
        for named in masks.examples(patched.stock):
            stock = patched.stock(**named, **masks.NO_SKIP)
            ours = _deferred(learn(masks.request_for(patched.stock, named)), torch.float32 if is_additive else None)
            if ours.dtype != stock.dtype or not torch.equal(ours, stock):
                raise Mismatch("its masks differ from those that their terms describe")
        return MaskPlan(patched, is_additive)
