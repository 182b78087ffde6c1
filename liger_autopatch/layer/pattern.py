"""Finds each layer's plan, and tells the report which layers have none."""

from __future__ import annotations

import contextlib
import weakref
from typing import cast

from torch import nn

from liger_autopatch import reporting
from liger_autopatch.core import _torch, recompute
from liger_autopatch.core.dispatch import exposure, selective
from liger_autopatch.core.dispatch.dispatcher import DISPATCHERS
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern, Plan, Proceed, Wrapper
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.runtime import Unsupported, require_eager
from liger_autopatch.core.selection import Kernels
from .plan import LayerPlan, LayerPlans, NoPlan, is_layer
from .program import LayerProgram, PlannedLayer, returns_what_it_reads
from .residual import could_be_pre_norm

_AS_IT_IS = contextlib.nullcontext()


def _is_tree_unhooked(module: nn.Module) -> bool:
    children = module._modules.values()
    return all([child is None or (_torch.is_unhooked(child) and _is_tree_unhooked(child)) for child in children])


class _UnplannedLayer(Wrapper):
    """With no hook inside a layer, kernels may save its inner tensors without copying them, as in a planned one."""

    def is_selected(self, kernels: Kernels) -> bool:
        return True

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        is_unhooked = recompute.decide(self, _is_tree_unhooked(args[0]))
        exposure.LAYER_ARGUMENTS.set((*args, *kwargs.values()) if is_unhooked else None)
        return proceed(args, kwargs)


_UNPLANNED = _UnplannedLayer()


class LayerFinder:
    def __init__(self, patched: PatchedFunction, pattern: Pattern) -> None:
        self.patched, self.pattern = patched, pattern
        self.plans, self.entry = LayerPlans(patched.stock), reporting.layer_entry(patched.module, patched.name)
        self._programs: dict[LayerPlan, LayerProgram | None] = {}
        self._layers: dict[tuple[int, LayerPlan], PlannedLayer] = {}  # The int is the layer's id.
        self._is_pre_norm: bool | None = None

    def __len__(self) -> int:
        return self.plans.recordings

    def find(self, args: Args, kwargs: Kwargs) -> Plan | None:
        try:
            with selective.hidden() if selective.is_in_view() else _AS_IT_IS:
                require_eager()  # This one check serves every kernel in the layer.
            plan = self.plans.find(args, kwargs)
        except Unsupported as reason:
            plan = NoPlan(str(reason))
        if isinstance(plan, NoPlan):
            self.entry.count_unplanned(plan.reason)
            if self._is_pre_norm is None:
                self._is_pre_norm = could_be_pre_norm(self.patched, args[0])
            return _UNPLANNED if self._is_pre_norm else None
        self.entry.planned_calls += 1
        return self.planned(plan, args, kwargs)

    def planned(self, plan: LayerPlan, args: Args, kwargs: Kwargs) -> PlannedLayer | None:
        """The way to run a call that has this plan, or None if its stock code must run."""
        known = self._layers.get((id(args[0]), plan))
        return known if known is not None and known.is_current() else self._bind(plan, args, kwargs)

    def _bind(self, plan: LayerPlan, args: Args, kwargs: Kwargs) -> PlannedLayer | None:
        layer = args[0]
        if plan not in self._programs:
            is_usable, is_pre_norm = not returns_what_it_reads(plan.recording), could_be_pre_norm(self.patched, layer)
            self._programs[plan] = LayerProgram(self.patched, plan, args, is_pre_norm) if is_usable else None
        program, key = self._programs[plan], (id(layer), plan)
        if program is None:
            return None
        if key not in self._layers:
            weakref.finalize(layer, self._layers.pop, key, None)
        self._layers[key] = planned = PlannedLayer(program, args, kwargs)
        return planned


class LayerPattern(Pattern):
    kernels = ("residual_norm", "qk_norm_rope")
    needs_gradients = True

    def claims(self, patched: PatchedFunction, module: nn.Module) -> bool:
        return is_layer(module)

    def finder(self, patched: PatchedFunction) -> LayerFinder:
        return LayerFinder(patched, self)

    def finder_at(self, patched: PatchedFunction) -> LayerFinder:
        """Lets replay and unpadding use the same plans."""
        return cast(LayerFinder, DISPATCHERS[patched].finder(self))


class SharingPlans(Pattern):
    """The base of the other patterns that work from layer plans."""

    helps_decoding = False

    def __init__(self, layers: LayerPattern) -> None:
        self.layers = layers

    def claims(self, patched: PatchedFunction, module: nn.Module) -> bool:
        return is_layer(module)
