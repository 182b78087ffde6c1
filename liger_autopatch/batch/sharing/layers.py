"""Runs a model's layers on the flat row of a batch with shared prefixes.

Where the padding is never computed, this follows the steps of `unpad`'s dry run. If a layer cannot share, `unpad`
takes over. Otherwise the flat row holds the padding too, and each layer's result is put back into the batch's rows.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from liger_autopatch.batch.unpadding.backward import CHECKPOINTED_CACHE
from liger_autopatch.batch.unpadding.dry_run import layer_forward
from liger_autopatch.batch.unpadding.flat import FlatSpec, find_plan, flat_spec, takes_documents
from liger_autopatch.batch.unpadding.skipping import (
    FOREIGN_CHECKPOINT,
    FlatCall,
    PreparedCall,
    Skipping,
    is_flat,
    run_as_it_is,
)
from liger_autopatch.core import _torch, recompute
from liger_autopatch.core.dispatch import install
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Proceed
from liger_autopatch.core.dispatch.scope import Args, Kwargs, running
from liger_autopatch.core.parallelism import parallelism_of
from liger_autopatch.core.runtime import Declined, Unsupported, require_eager
from liger_autopatch.core.trees import map_leaves, map_tensors, tensors_in
from liger_autopatch.integrations.bodies import collected_outputs
from liger_autopatch.layer.pattern import LayerPattern
from liger_autopatch.layer.plan import LayerPlan
from . import causal
from .cache import FlatCache
from .proof import SCANS, Sharing


class _Proven(NamedTuple):
    """What holds for all the layers with one plan and the same tensors besides their hidden states."""

    given: list[Tensor]  # Holding these keeps their ids taken.
    flat: list[Tensor]
    add_mask: Callable[[Args, Kwargs], tuple[Args, Kwargs]] | None
    plan: LayerPlan  # the plan of the call with its mask
    spec: FlatSpec


class SharingLayers:
    def __init__(self, sharing: Sharing, skipping: Skipping | None, layers: LayerPattern, shape: Sequence[int]) -> None:
        self.sharing, self.skipping, self.layers, self.shape = sharing, skipping, layers, (shape[0], shape[1])
        self.is_inside = False
        self._proven: dict[tuple, _Proven] = {}
        self._latest: tuple[Tensor, Tensor] | None = None  # the last layer's hidden states, in rows and flat
        self._mask: Tensor | None = None
        self._cache: FlatCache | None = None

    def expects(self, layer: object) -> bool:
        if self.is_inside:
            return False
        if self.skipping is not None:
            return self.skipping.expects(layer)
        return self.sharing.call is not None and isinstance(layer, nn.Module)

    def next_call(self, layer: nn.Module, args: Args, kwargs: Kwargs) -> PreparedCall:
        """`args` begin with the hidden states."""
        sharing, skipping = self.sharing, self.skipping
        if sharing.call is not None:
            is_for_text = bool(args) and isinstance(args[0], Tensor) and args[0].shape[:2] == self.shape
            # A vision tower's layers may come first. `admit` declines later if a gradient would flow back into them.
            may_precede = sharing.call.unread or not sharing.call.with_gradients
            if may_precede and not (is_for_text or sharing.has_begun or skipping):
                return run_as_it_is
            try:
                return self._shared_call(layer, args, kwargs)
            except Unsupported as reason:
                sharing.stop(str(reason))
        if skipping is None:
            return run_as_it_is
        if not self._is_flat(args[0]):
            return skipping.next_call(layer, args, kwargs)
        hidden, self._latest = sharing.batch.fill(args[0]), None
        call = skipping.next_call(layer, (hidden, *args[1:]), kwargs)
        return lambda proceed, given, named: call(proceed, (hidden, *given[1:]), named)

    def _is_flat(self, hidden: Tensor) -> bool:
        return self.skipping is not None and self._latest is not None and is_flat(hidden, self.sharing.batch)

    def _shared_call(self, layer: nn.Module, args: Args, kwargs: Kwargs) -> PreparedCall:
        sharing, skipping = self.sharing, self.skipping
        assert sharing.call is not None
        require_eager()
        if torch.is_grad_enabled() != sharing.call.with_gradients:
            raise Declined(FOREIGN_CHECKPOINT)
        if not args or not isinstance(args[0], Tensor):
            raise Declined("its layers' first argument is not a tensor of hidden states")
        if not self._is_flat(args[0]):  # A flat row is passed on only where the dry run saw nothing touch it.
            sharing.require_continued(args[0])
        step = skipping.steps[skipping.at] if skipping else None
        if step is None and "forward" in vars(layer):
            under = parallelism_of(layer)
            raise Declined(f"a layer has a forward of its own, which may treat the rows differently{under}")
        patched = step.patched if step else layer_forward(layer, running.scope.kernels, "shared_prefix")
        try:
            proven = self._find(patched, step.group if step else None, layer, args, kwargs)
        except Declined:
            if takes_documents(patched, layer):
                raise Declined(SCANS) from None
            raise
        cache = None
        if skipping is None and proven.spec.store is not None:
            if recompute.current_region() is not None:
                raise Declined(CHECKPOINTED_CACHE)
            cache = self._cache_for(proven.spec, *install.bind(patched, (layer, *args), kwargs))
        sharing.count_use()
        if skipping is not None:
            skipping.at += 1
            skipping.batch.count_skipped(in_forward=True)
        # A checkpoint's recomputation repeats the call, which must then use nothing but its own arguments.
        latest = self._latest if recompute.current_region() is None else None
        flat = latest[1] if latest and args[0] is latest[0] and not _torch.gradient_hooks_of(args[0]) else None
        return functools.partial(self._run, proven, flat, cache, step is not None and step.stays_flat)

    def _find(
        self, patched: PatchedFunction, group: int | None, layer: nn.Module, args: Args, kwargs: Kwargs
    ) -> _Proven:
        """A dry run has already shown which layers have the same plan. They have the same `group`."""
        plans, others = self.layers.finder_at(patched).plans, tensors_in((args[1:], kwargs))
        if group is not None and (known := self._proven.get((group, *map(id, others)))):
            return known
        if self._is_flat(args[0]):
            args = (args[0][:, :1].expand(*self.shape, -1), *args[1:])

        def plan_for(given: Args, named: Kwargs) -> LayerPlan:
            return find_plan(plans, *install.bind(patched, (layer, *given), named))

        plan, add_mask = plan_for(args, kwargs), None
        key = (plan if group is None else group, *map(id, others))
        known = self._proven.get(key)
        if known is not None and (known.add_mask is None or plan_for(*known.add_mask(args, kwargs)) is known.plan):
            return known
        if causal.lacks_mask(plan, layer):
            self._mask = causal.causal_mask(*self.shape, args[0].device) if self._mask is None else self._mask
            add_mask = functools.partial(causal.with_mask, patched, self._mask)
            args, kwargs = add_mask(args, kwargs)
            if not causal.does_the_same(plan, plan := plan_for(args, kwargs)):
                raise Declined(f"its {type(layer).__name__} takes another path when it is given a mask")
        spec, bound = flat_spec(plan, layer), install.bind(patched, (layer, *args), kwargs)
        self.sharing.admit(patched, plans, plan, *bound)
        flat: dict[int, Tensor] = {}
        for x, use in zip(tensors_in(bound)[1:], spec.inputs[1:], strict=True):
            if use.is_read or id(x) not in flat:
                flat[id(x)] = use.parts(x, self.sharing.batch, with_skipped=False)[0]
        self._proven[key] = _Proven(others, [flat[id(x)] for x in tensors_in((args[1:], kwargs))], add_mask, plan, spec)
        return self._proven[key]

    def _cache_for(self, spec: FlatSpec, args: Args, kwargs: Kwargs) -> FlatCache:
        """All the layers get one stand-in, since replay compares their arguments by identity."""
        cache = spec.cache_in(args, kwargs)
        if self._cache is None or self._cache.stock is not cache:
            self._cache = FlatCache(cache, self.sharing.batch)
        self._cache.write_next_to(spec.cache_index(args[0]))
        return self._cache

    def _run(
        self, proven: _Proven, earlier: Tensor | None, cache: FlatCache | None, stays_flat: bool, proceed: Proceed,
        args: Args, kwargs: Kwargs,
    ) -> object:  # fmt: skip
        """`earlier` is the flat row from which the hidden states were just filled, if there is one."""
        batch, given, args = self.sharing.batch, args[0], args if earlier is None else (earlier, *args[1:])
        collected = collected_outputs().get("hidden_states", [])
        count = len(collected)
        if proven.add_mask is not None:
            args, kwargs = proven.add_mask(args, kwargs)
        if cache is not None:
            args, kwargs = map_leaves((args, kwargs), lambda x: cache.stand_in if x is cache.stock else x)
        result = FlatCall(batch, proven.flat, None, stays_flat=True)(proceed, args, kwargs)
        hidden = flat = tensors_in(result)[0]
        if not stays_flat:
            # An inference tensor has no version, which must show whether the model edits it before the next layer.
            with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
                hidden = batch.fill(flat)
            result = map_tensors(result, lambda x: hidden if x is flat else x)
            # A hook inside a checkpoint has collected the flat result, and in the first layer the flat input before it.
            for at in range(count, len(collected)):
                if collected[at] is not None:
                    collected[at] = hidden if at == len(collected) - 1 else given
        if self.sharing.call is not None:
            self._latest = hidden, flat
            self.sharing.note_result(hidden)
        return result

    def finish(self) -> None:
        """Lets go of the call's tensors, since a checkpoint may keep this object until backward."""
        self._proven.clear()
        self._latest = self._cache = None
