"""Shows, layer by layer, that the nominated copies would get the results of their sources.

A layer's plan shows that tokens meet only in attention. It remains to show that a copy has its source's inputs, and
that it sees only the earlier tokens of its prefix. Once a layer fails, no later layer of that model call shares.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from liger_autopatch import reporting
from liger_autopatch.batch.mask import recipe_of
from liger_autopatch.batch.structure import Structure
from liger_autopatch.batch.unpadding.flat import FlatInput, FlatSpec, prove_call
from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch.health import Health
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.runtime import Declined, Unsupported
from liger_autopatch.core.trees import tensors_in
from liger_autopatch.layer.plan import LayerPlan, LayerPlans
from liger_autopatch.reporting import harmless
from . import observers
from .batch import SharedBatch

BIDIRECTIONAL = harmless("its attention is not causal, so a prefix's values depend on the rest of its row")
SCANS = "its scans would need a state for each row that continues a prefix"


class ModelCall(NamedTuple):
    model: nn.Module
    arguments: Kwargs
    with_gradients: bool
    drops_inner_results: bool  # The script gets no KV cache, hidden states or router logits.
    unread: Sequence[str]  # the names of the tensors that the nomination has not compared, such as images


def _has_equal_values(x: Tensor, use: FlatInput, batch: SharedBatch) -> Tensor | None:
    if not (use.is_read and use.token_dims):
        return None
    x = (x.detach() if use.has_rows else x.detach()[None]).transpose(1, use.token_dims[0] + (not use.has_rows))
    if len(x) == 1 and not batch.is_shifted:
        return None
    pairs = batch.pairs.to(x.device)
    copies, sources = x.flatten(0, 1)[pairs % batch.length if len(x) == 1 else pairs]
    return (copies == sources).all()


def _sees_only_its_prefix(structure: Structure, batch: SharedBatch) -> Tensor | None:
    """Whether each copy sees the keys at the same distances as its source, and a real one only earlier real tokens."""
    if structure.reach is not None and structure.reach.after != 0:
        raise Declined(BIDIRECTIONAL)
    if structure.reach is not None and batch.unshared is not None:  # Only distances and the padding limit a query.
        return None
    ranges, pairs = structure.ranges, batch.pairs
    bounds = torch.stack((ranges.first, ranges.end)).to(pairs.device).flatten(1)[:, pairs]
    (first, end), columns = bounds[:, 0], pairs % batch.length
    real, distances = batch.real.flatten(), bounds - columns
    starts_real = real[pairs[0] - columns[0] + first.clamp(max=batch.length - 1)]
    is_inside = starts_real & (first < end) & (end <= columns[0] + 1)
    return (distances[:, 0] == distances[:, 1]).all() & (is_inside | ~real[pairs[0]]).all()


def _memory_of(x: Tensor) -> object:
    """Sharding hands the next layer an alias of a result, and not the tensor itself."""
    is_plain = type(x) is Tensor and _torch.has_storage(x) and not x.is_inference()
    return (x.data_ptr(), x.shape, x.stride(), x.dtype, _torch.version_of(x)) if is_plain else object()


class Sharing:
    """The shared prefixes of one model call. Afterwards it only remembers which layers have used them."""

    def __init__(self, call: ModelCall, health: Health, make_batch: Callable[[], SharedBatch]) -> None:
        self.call: ModelCall | None = call  # It is None once no further layer may share.
        self.health, self._make_batch = health, make_batch
        self.reason: str | None = None  # why it stopped early
        self.is_used = False
        self._latest: tuple[Tensor, object] | None = None  # the last layer's result, and its memory at that time
        self._compared: dict[int, Tensor] = {}  # Holding the tensors keeps their ids taken.
        self._layers: set[int] = set()  # the ids of the layers that are proven
        self._is_splitting = self._is_over = False

    @functools.cached_property
    def batch(self) -> SharedBatch:
        """It is made only when a layer's plan allows sharing."""
        return self._make_batch()

    @property
    def has_begun(self) -> bool:
        return self._latest is not None

    def stop(self, reason: str | None = None) -> None:
        self.reason = self.reason or reason
        self.call = self._latest = None
        self._compared.clear()
        self._make_batch = _no_batch

    def finish(self) -> None:
        self.stop()
        self._is_over = True

    def note_result(self, hidden: Tensor) -> None:
        self._latest = hidden, _memory_of(hidden)

    def count_use(self) -> None:
        if not self.is_used:
            self.is_used = True
            self.health.entry.shared_tokens += self.batch.pairs.shape[1]

    def require_continued(self, hidden: Tensor) -> None:
        """Hidden states that come straight from a layer that shared are known to be alike."""
        if self._latest is not None and _memory_of(hidden) != self._latest[1]:
            raise Declined("its hidden states are changed between two layers, and may then differ between the rows")

    def admit(
        self, patched: PatchedFunction, plans: LayerPlans, plan: LayerPlan, args: Args, kwargs: Kwargs, *lengths: int
    ) -> None:
        """Raises Unsupported unless this call can run on the batch's flat row, and on flat rows of these lengths."""
        call, spec, tensors = self.call, FlatSpec.of(plan, args[0]), tensors_in((args, kwargs))
        assert call is not None
        if spec.scans:
            raise Declined(SCANS)
        if spec.may_drop:
            reaches = [recipe.structure.reach for x in tensors if (recipe := recipe_of(x)) is not None]
            if any(reach is not None and reach.after != 0 for reach in reaches):  # Without dropout it would not share.
                raise Declined(BIDIRECTIONAL)
            raise Declined("it has dropout, which draws other masks in each row")
        may_show_gradients = call.with_gradients and not call.drops_inner_results
        if spec.store is not None and may_show_gradients:
            raise Declined("the script gets its KV cache, with each row's own gradient (pass use_cache=False)")
        observers.require_unreturned(call.model, call.arguments, may_show_gradients)
        if call.with_gradients and call.unread and any(x.requires_grad for x in tensors[self.has_begun :]):
            raise Declined(harmless(f"it is given {call.unread[0]}, for which each row may need its own gradient"))
        if not self._layers:  # This walks the model and builds the batch, so the cheap tests come first.
            self._require_unobserved(call, args[0])
        self._require_alike(spec, tensors)
        if (unshared := self.batch.unshared) is not None and unshared.health.verified < reporting.settings.verify:
            prove_call(patched, plans, plan, unshared, args, kwargs)
        prove_call(patched, plans, plan, self.batch, args, kwargs, len(self.batch.needed), *lengths)
        self._layers.add(id(args[0]))

    def _require_unobserved(self, call: ModelCall, layer: nn.Module) -> None:
        found = observers.require_unobserved(call.model, call.with_gradients)
        if call.with_gradients and id(layer) not in found.first_layers:
            raise Declined("its first layer cannot share, and so needs each row's own gradient")
        if call.with_gradients and found.embeddings > 1 and self.batch.is_shifted:
            raise Declined("a prefix lies in different columns, whose position embeddings may need their own gradients")

    def _require_alike(self, spec: FlatSpec, tensors: Sequence[Tensor]) -> None:
        """This waits for the GPU once for the tensors that are new, and so usually only in the first layer."""
        batch, tests = self.batch, dict[Tensor, str]()
        if tensors[0].shape[:2] != (batch.rows, batch.length):
            raise Declined("its layers get other tokens than its ids describe")
        for x, use in list(zip(tensors, spec.inputs, strict=True))[self.has_begun :]:
            if id(x) in self._compared or not use.is_read:
                continue
            self._compared[id(x)] = x
            if not use.is_mask:
                test, reason = _has_equal_values(x, use, batch), "its embeddings or positions differ between the rows"
            elif (recipe := recipe_of(x)) is not None and batch.fits(recipe.structure):
                test, reason = _sees_only_its_prefix(recipe.structure, batch), "its mask shows a prefix other tokens"
                batch.has_empty_rows |= (batch.unshared or recipe.structure).has_empty_rows
            else:
                raise Declined("its mask is not one that transformers built for the batch, or has been edited")
            if test is not None:
                tests[test.to(batch.pairs.device)] = reason
        for holds, reason in zip(torch.stack(list(tests)).tolist() if tests else (), tests.values(), strict=True):
            if not holds:
                raise Declined(reason)

    def batch_for_split(
        self, patched: PatchedFunction, plans: LayerPlans, plan: LayerPlan, args: Args, kwargs: Kwargs
    ) -> SharedBatch | None:
        """The shared batch for a layer that skips its padding in backward alone, or None if the layer cannot share.

        A reentrant checkpoint asks again in backward, after the model's call is over.
        """
        try:
            if self.call is not None:
                self.require_continued(args[1])
                self.admit(patched, plans, plan, args, kwargs, len(self.batch.skipped))
                self._is_splitting = True
                return self.batch
            if self._is_over and id(args[0]) in self._layers:
                prove_call(
                    patched, plans, plan, self.batch, args, kwargs, len(self.batch.needed), len(self.batch.skipped)
                )
                return None if FlatSpec.of(plan, args[0]).may_drop else self.batch
        except Unsupported as reason:
            self.stop(str(reason))
        return None

    def note_split(self, layer: nn.Module, result: object, reason: str | None) -> None:
        """Records the result of a layer that has shared. After any other layer, sharing stops for this `reason`."""
        is_proven, self._is_splitting = self._is_splitting, False
        if is_proven and self.call is not None:
            self.note_result(tensors_in(result)[0])
        elif not self._is_over:
            self._layers.discard(id(layer))  # A model may call one layer several times.
            self.stop(reason)


def _no_batch() -> SharedBatch:
    raise Declined("its model's call is over")
