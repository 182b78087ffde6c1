"""One pattern's plans for one symbol. Each is made once, and found again by the call's signature and the guards."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import nn

from liger_autopatch import reporting
from liger_autopatch.core.tracing.graph import Mismatch
from liger_autopatch.core.tracing.probe import Probe, in_fresh_thread
from .patched import PatchedFunction
from .plans import Pattern, Plan, Refusal
from .scope import Args, Kwargs

MOST_PLANS = 256  # code whose settings change at every call is left alone
_UNREADABLE = (LookupError, AttributeError, TypeError)  # what a guard raises on a module that lacks what it reads
_storing = threading.Lock()


class _Guarded(NamedTuple):
    """The plans of the probes that read the same things."""

    guard: Callable[[nn.Module | None], Hashable]
    plans: dict[Hashable, Plan | None]  # by signature and by the guard's result


class PlanCache:
    def __init__(self, patched: PatchedFunction, pattern: Pattern) -> None:
        self.patched, self.pattern = patched, pattern
        self._by_reads: dict[tuple[str, ...], _Guarded] = {}
        self._is_unguardable = False

    def __len__(self) -> int:
        return sum(len(guarded.plans) for guarded in tuple(self._by_reads.values()))

    def find(self, args: Args, kwargs: Kwargs) -> Plan | None:
        module = args[0] if args and isinstance(args[0], nn.Module) else None
        try:
            signature = self.pattern.signature(args, kwargs)
        except (*_UNREADABLE, RuntimeError, ValueError):  # such as a tensor with no ordinary shape
            return None
        for guard, plans in tuple(self._by_reads.values()):
            try:
                return plans[signature, guard(module)]
            except _UNREADABLE:
                continue
        return None if self._is_unguardable else self._decide(signature, Probe(self.patched.stock, args, kwargs))

    def _decide(self, signature: object, probe: Probe) -> Plan | None:
        if probe.device.type == "cuda" and self.pattern.probes and torch.cuda.is_current_stream_capturing():
            return self._refuse(probe, "its first call came while a CUDA graph was being captured")
        if len(self) >= MOST_PLANS:
            return self._refuse(probe, "its settings keep changing")
        plan = self._recognise(probe)
        with _storing:
            guard, plans = self._by_reads.setdefault(
                tuple(probe.reads.expressions), _Guarded(probe.reads.compile(), {})
            )
            try:
                plans[signature, guard(probe.module)] = plan
            except _UNREADABLE:
                self._is_unguardable = True
        return plan

    def _recognise(self, probe: Probe) -> Plan | None:
        patched, pattern = self.patched, self.pattern
        try:
            if pattern.probes:
                plan = in_fresh_thread(lambda: pattern.recognise(patched, probe))
            else:
                plan = pattern.recognise(patched, probe)
        except Mismatch as mismatch:
            return self._refuse(probe, f"no match: {mismatch}")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # code unlike any that was foreseen must still train
            return self._refuse(probe, reporting.with_cause("recognition cannot follow its code", error))
        if plan is not None:
            plan.health = patched.health(plan.kernel)
            plan.health.entry.formula = plan.formula
            reporting.debug(f"{patched.name} is {plan.formula}")
        return plan

    def _refuse(self, probe: Probe, reason: str) -> Refusal | None:
        kernel = self.pattern.resembles(self.patched, probe.module)
        if kernel is None:
            reporting.debug(f"{self.patched.name} is passed over: {reason}")
            return None
        return Refusal(self.patched.health(kernel), reason)
