"""Implements `apply`: selects kernels for one model object, and finds what they will replace in it."""

from __future__ import annotations

import sys

from torch import nn

from . import patcher
from .core.dispatch.dispatcher import DISPATCHERS
from .core.dispatch.patched import PatchedFunction
from .core.dispatch.plans import Finder, Refusal
from .core.selection import Kernels, selection
from .integrations import replaced
from .integrations.zero import optimizers
from .ops.loss.head.pattern import HeadPlan
from .reporting import Entry, Report

_LOSSES = "transformers.loss.loss_utils"


def _survey(
    patched: PatchedFunction, finder: Finder, module: nn.Module | None, kernels: Kernels
) -> tuple[Entry, bool] | None:
    """The report's entry for one pattern at one patched function, if it has one, and whether the pattern matches."""
    for inputs in () if kernels.isdisjoint(finder.pattern.kernels) else finder.pattern.examples(patched, module):
        plan = finder.find(patched.with_defaults((*([] if module is None else [module]), *inputs)), {})
        if isinstance(plan, HeadPlan) and plan.kernel not in kernels:  # The other losses also use this plan.
            losses = [kernel for kernel in ("cross_entropy", "fused_logprobs") if kernel in kernels]
            return (patched.health(losses[0]).entry, True) if losses else None
        if plan is None or plan.kernel not in kernels:
            continue
        if isinstance(plan, Refusal) and module is None:  # The function may match with the next example's arguments.
            continue
        if isinstance(plan, Refusal):
            plan.health.entry.note(plan.reason, calls=0)
        return plan.health.entry, not isinstance(plan, Refusal)
    return None


def apply(model: nn.Module, kernels: Kernels) -> Report:
    patcher.read_settings()
    for module in model.modules():
        selection.choose_for(module, kernels)
    if not kernels:
        return Report((), kernels)
    optimizers.watch()
    for name in (_LOSSES, *patcher.SHARED_MODULES):
        if name in sys.modules:
            patcher.patch_module(sys.modules[name])
    found = [
        _survey(patched, finder, module, kernels)
        for patched, module in dict.fromkeys(patcher.patch_model(model))
        for finder in DISPATCHERS[patched].claims(module)
    ]
    entries = [outcome[0] for outcome in found if outcome] + replaced.note_instances(model)
    return Report(dict.fromkeys(entries), kernels, matched=any(outcome[1] for outcome in found if outcome))
