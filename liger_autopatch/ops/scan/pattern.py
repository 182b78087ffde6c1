"""Recognises scans and causal convolutions that a modeling file defines as PyTorch functions."""

from __future__ import annotations

import dis
import functools
import logging
import threading
import types
from typing import Any

from torch import Tensor

from liger_autopatch.batch.layout import DOCUMENTS
from liger_autopatch.core import _torch, runtime
from liger_autopatch.core.dispatch import checking, modes
from liger_autopatch.core.dispatch.attempt import attempt
from liger_autopatch.core.dispatch.cache import PlanCache
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern, Plan, Refusal, Replacement
from liger_autopatch.core.dispatch.scope import Args, Kwargs, running
from liger_autopatch.core.tracing.fallbacks import CHOOSER_MODULE, chosen_package, fallback_of, package_to_install
from liger_autopatch.core.tracing.graph import Mismatch
from liger_autopatch.core.tracing.probe import Probe
from .calls import Binding, is_nominated
from .formulas import ScanFormula, ScanRequest
from .proof import Proven, prove


def _is_not_from_a_check(record: logging.LogRecord) -> bool:
    """Our checks run stock code, and transformers would then warn the user that training uses its slow fallback."""
    return not (checking.is_on() and "is falling back" in str(record.msg))


logging.getLogger(CHOOSER_MODULE).addFilter(_is_not_from_a_check)


class _Separated(threading.local):
    calls = 0  # This counts the scans and convolutions that have honoured DOCUMENTS.


separated = _Separated()


class ScanPlan(Replacement):
    def __init__(self, binding: Binding, proven: Proven) -> None:
        self.binding, self.proven = binding, proven
        self.kernel, self.formula = binding.formula.kernel, binding.formula.text

    def _on_kernel(self, documents: Tensor | None, *values: Any) -> object:
        binding, (variant, dtypes, is_contiguous) = self.binding, self.proven
        named = dict(zip(binding.parameters, values, strict=True))
        runtime.require_launchable(*[named[name] for name in binding.axes])
        try:
            binding.sizes(named)
        except Mismatch as problem:  # Stock may broadcast rows or tokens, which the kernels do not.
            raise runtime.Unsupported(str(problem)) from None
        assert dtypes[0] is not None
        request = ScanRequest(variant, documents, dtypes[0], len(dtypes) == 2 and dtypes[1] is not None, True)
        out, final = binding.formula.compute(binding.by_role(named), request)
        # A chooser's caller accepts any package's layout. Other callers may rely on stock's layout to take a view.
        out = out.contiguous() if is_contiguous and not binding.has_chooser else out
        return out if len(dtypes) == 1 else (out, final if final is None else final.to(dtypes[1]))

    def _on_stock(self, documents: Tensor | None, *values: Any) -> object:
        return self.binding.run_stock(dict(zip(self.binding.parameters, values, strict=True)), documents)

    def call(self, patched: PatchedFunction, args: Args, kwargs: Kwargs) -> object:
        if self.binding.cannot_obey(kwargs):
            self.health.count_stock("this model does not hand a packed batch's boundaries on to its scan")
            return patched.stock(*args, **kwargs)
        named = self.binding.bind(args, kwargs)
        documents, result = self.binding.documents(named, kwargs), None
        if DOCUMENTS in kwargs and documents is not None:
            separated.calls += 1
        if self.kernel in running.scope.kernels:
            on_kernel, on_stock = (functools.partial(run, documents) for run in (self._on_kernel, self._on_stock))
            result = attempt(self.health, on_kernel, on_stock, tuple(named.values()), is_scan=True)
        if result is not None:
            return result
        return patched.stock(*args, **kwargs) if documents is None else self.binding.run_stock(named, documents)


class _ByDocument(Replacement):
    """Runs stock code on one document at a time, for a packed call that has no kernel."""

    def __init__(self, binding: Binding, refusal: Refusal) -> None:
        self.binding, self.refusal, self.kernel = binding, refusal, refusal.kernel

    def call(self, patched: PatchedFunction, args: Args, kwargs: Kwargs) -> object:
        self.refusal.health.count_stock(self.refusal.reason)
        named = self.binding.bind(args, kwargs)
        return self.binding.run_stock(named, self.binding.documents(named, kwargs))


class _ScanFinder(PlanCache):
    def __init__(self, patched: PatchedFunction, pattern: ScanPattern) -> None:
        super().__init__(patched, pattern)
        self.binding = Binding(pattern.formula, patched.stock)
        package = chosen_package(patched.stock) if self.binding.has_chooser else None
        self.left_alone = package and Refusal(patched.health(pattern.kernels[0]), f"left alone: {package} is installed")

    def find(self, args: Args, kwargs: Kwargs) -> Plan | None:
        if self.left_alone:
            return self.left_alone
        if len(args) > len(self.binding.parameters):
            return None
        plan = super().find((self.binding,), self.binding.bind(args, kwargs))
        is_packed = DOCUMENTS in kwargs or self.binding.given_boundaries(kwargs)
        return _ByDocument(self.binding, plan) if isinstance(plan, Refusal) and is_packed else plan

    def _refuse(self, probe: Probe, reason: str) -> Refusal | None:
        advice = f"; {package_to_install(self.patched.stock)} has a kernel for it" if self.binding.has_chooser else ""
        return super()._refuse(probe, reason + advice)


class ScanPattern(Pattern):
    helps_decoding = False
    forced_by = DOCUMENTS
    lookalike = "delta|scan|causal"

    def __init__(self, formula: ScanFormula) -> None:
        self.formula, self.kernels = formula, (formula.kernel,)

    def nominates(self, function: types.FunctionType) -> bool:
        return is_nominated(self.formula, fallback_of(function) or function)

    def finder(self, patched: PatchedFunction) -> _ScanFinder:
        return _ScanFinder(patched, self)

    def signature(self, args: Args, kwargs: Kwargs) -> object:
        return args[0].signature(kwargs), _torch.is_any_autocast_enabled() and modes.autocast_state()

    def recognise(self, patched: PatchedFunction, probe: Probe) -> ScanPlan:
        [binding] = probe.args
        if binding.reads_other_keywords or binding.function.__code__.co_posonlyargcount:
            raise Mismatch("it takes positional-only arguments or reads **kwargs")
        return ScanPlan(binding, prove(binding, probe))


class _AbsentKernel(Replacement):
    kernel = "ssm_scan"
    formula = "nothing, so that the model goes on to its own scan"

    def call(self, patched: PatchedFunction, args: Args, kwargs: Kwargs) -> None:
        return None


class WholeMixerPattern(Pattern):
    """Handles an optional fused mixer kernel, whose fallback returns None. Its chooser would reject packed batches."""

    kernels = ("ssm_scan",)
    probes = helps_decoding = False

    def nominates(self, function: types.FunctionType) -> bool:
        if (fallback := fallback_of(function)) is None:
            return False
        steps = [step for step in dis.get_instructions(fallback) if step.opname != "RESUME"]
        return len(steps) <= 2 and steps[0].opname.endswith("_CONST") and steps[0].argval is None

    def signature(self, args: Args, kwargs: Kwargs) -> None:
        return None

    def recognise(self, patched: PatchedFunction, probe: Probe) -> Plan:
        if package := chosen_package(patched.stock):
            raise Mismatch(f"it is left to {package}, which is installed")
        return _AbsentKernel()

    def resembles(self, patched: PatchedFunction, module: object) -> str:
        return self.kernels[0]
