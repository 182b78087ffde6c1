"""`apply`: kernels for one model object, and a survey of what they will replace in it."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

from . import patcher
from .dispatch import scope
from .dispatch.symbol import Refusal, Symbol, with_defaults
from .recognisers import others
from .recognisers.model import ModelPlan
from .reporting import Entry, Report

_LOSSES = "transformers.loss.loss_utils"


def _survey(symbol: Symbol, module: Any, kernels: frozenset[str]) -> tuple[Entry, bool] | None:
    recogniser = symbol.role(module)
    for inputs in recogniser.examples(symbol, module) if recogniser else ():
        plan = symbol.plan(with_defaults(symbol, (*([] if module is None else [module]), *inputs)), {}, kernels)
        if isinstance(plan, ModelPlan) and plan.kernel not in kernels:  # its head also stands for the other losses
            losses = [kernel for kernel in ("cross_entropy", "fused_logprobs") if kernel in kernels]
            return (symbol.entry(losses[0]), True) if losses else None
        if plan is None or plan.kernel not in kernels:
            continue
        if isinstance(plan, Refusal) and module is None:  # a function may want other arguments
            continue
        if isinstance(plan, Refusal):
            plan.entry.note(plan.reason)
        return plan.entry, not isinstance(plan, Refusal)
    return None


def apply(model: nn.Module, kernels: frozenset[str]) -> Report:
    patcher.read_settings(kernels)
    for module in model.modules():
        scope.apply_to(module, kernels)
    if not kernels:
        return Report((), kernels)
    if _LOSSES in sys.modules:
        patcher.patch_module(sys.modules[_LOSSES])
    found = [_survey(symbol, module, kernels) for symbol, module in dict.fromkeys(patcher.patch_model(model))]
    entries = [outcome[0] for outcome in found if outcome] + others.note_instances(model)
    return Report(dict.fromkeys(entries), kernels, matched=any(outcome[1] for outcome in found if outcome))
