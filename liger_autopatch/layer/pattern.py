"""Finds each layer's plan, and tells the report which layers have none."""

from __future__ import annotations

from torch import nn

from .. import reporting
from ..dispatch.plans import Pattern, Plan
from ..dispatch.scope import Args, Kwargs
from ..dispatch.symbol import Symbol
from .plan import LayerPlan, LayerPlans, NoPlan, is_layer
from .program import LayerProgram, use_plan
from .speculation import could_be_pre_norm


class _LayerFinder:
    def __init__(self, symbol: Symbol, pattern: Pattern) -> None:
        self.symbol, self.pattern = symbol, pattern
        self.plans, self.entry = LayerPlans(symbol.stock), reporting.layer_entry(symbol.module, symbol.name)
        self._uses: dict[LayerPlan, Plan | None] = {}

    def __len__(self) -> int:
        return self.plans.recordings

    def find(self, args: Args, kwargs: Kwargs) -> Plan | None:
        plan = self.plans.find(args, kwargs)
        if isinstance(plan, NoPlan):
            self.entry.count_unplanned(plan.reason)
            return None
        self.entry.planned_calls += 1
        if plan not in self._uses:
            use = use_plan(plan, args[0], could_be_pre_norm(self.symbol, args[0]))
            self._uses[plan] = self.symbol.adopt(use) if isinstance(use, LayerProgram) else use
        return self._uses[plan]


class LayerPattern(Pattern):
    kernels = ("residual_norm",)
    needs_gradients = True

    def claims(self, symbol: Symbol, module: nn.Module) -> bool:
        return is_layer(module)

    def finder(self, symbol: Symbol) -> _LayerFinder:
        return _LayerFinder(symbol, self)
