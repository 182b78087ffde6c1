"""One pattern's plans for one patched function. Each is made once, and found again by signature and guards."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import NamedTuple

import torch

from liger_autopatch import reporting
from liger_autopatch.core.threads import in_fresh_thread
from liger_autopatch.core.tracing.graph import Mismatch
from liger_autopatch.core.tracing.guards import GuardFunction
from liger_autopatch.core.tracing.probe import Probe
from .patched import PatchedFunction
from .plans import Pattern, Plan, Refusal
from .scope import Args, Kwargs

MOST_PLANS = 256  # Code whose settings change at every call is left alone after this many.
_MOST_MODULES = 4096  # This many modules have their last plan remembered.
_UNREADABLE = (LookupError, AttributeError, TypeError, RuntimeError, ValueError)
_CHANGING = "its settings keep changing"
_storing = threading.Lock()


class _GuardedPlan(NamedTuple):
    holds: GuardFunction
    plan: Plan | None


class PlanCache:
    def __init__(self, patched: PatchedFunction, pattern: Pattern) -> None:
        self.patched, self.pattern = patched, pattern
        self._by_signature: dict[Hashable, tuple[_GuardedPlan, ...]] = {}
        # The key is a signature and a module's id. If another module takes the id over, the guards still decide.
        self._last: dict[tuple[Hashable, int], _GuardedPlan] = {}

    def __len__(self) -> int:
        return sum(map(len, tuple(self._by_signature.values())))

    def find(self, args: Args, kwargs: Kwargs) -> Plan | None:
        try:
            signature = self.pattern.signature(args, kwargs)
            key = signature, id(args[0]) if self.patched.is_method else 0
            last = self._last.get(key)
        except _UNREADABLE:  # The arguments are not what the pattern takes, such as a tensor with no ordinary shape.
            return None
        if last is not None and last.holds(args, kwargs):
            return last.plan
        found = next((x for x in self._by_signature.get(signature, ()) if x.holds(args, kwargs)), None)
        if found is None:
            probe = Probe(self.patched.stock, args, kwargs)
            if probe.device.type == "cuda" and self.pattern.probes and torch.cuda.is_current_stream_capturing():
                return self._refuse(probe, "its first call came while a CUDA graph was being captured")
            found = self._decide(signature, probe, args, kwargs)
        if len(self._last) >= _MOST_MODULES:
            self._last.clear()
        self._last[key] = found
        return found.plan

    def _decide(self, signature: Hashable, probe: Probe, args: Args, kwargs: Kwargs) -> _GuardedPlan:
        if len(self) < MOST_PLANS:
            plan = self._recognise(probe)
            found = _GuardedPlan(probe.guards.compile(), plan)
            with _storing:
                self._by_signature[signature] = (found, *self._by_signature.get(signature, ()))
            if found.holds(args, kwargs):
                return found
        # This refusal always holds, so that the module does not try every stale guard at each call.
        return _GuardedPlan(lambda args, kwargs: True, self._refuse(probe, _CHANGING))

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
        except Exception as error:  # Code unlike any that was foreseen must still train.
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
