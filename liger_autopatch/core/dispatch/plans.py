"""A pattern recognises code. Its plan says how to run a recognised call: as a Replacement, or as a Wrapper."""

from __future__ import annotations

import re
import types
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor, nn

from liger_autopatch.core import _torch
from liger_autopatch.core.selection import Kernels
from liger_autopatch.core.tracing.guards import summarise
from liger_autopatch.core.tracing.probe import Probe
from . import modes
from .attempt import attempt
from .health import Health
from .patched import PatchedFunction
from .scope import Args, Kwargs

Proceed: TypeAlias = Callable[[Args, Kwargs], object]


class Plan:
    kernel: str
    formula: str  # The report shows this.
    health: Health  # This is set when the plan is cached.

    def is_selected(self, kernels: Kernels) -> bool:
        return self.kernel in kernels


class Replacement(Plan):
    """Computes the call in the place of the stock code. A call has at most one."""

    includes: tuple[str, ...] = ()  # It does these kernels' work too, so their wrappers are left out.
    opens_scope = False  # Set this if the plan changes `running.scope`, as wrappers do.

    def run(self, *args: Any) -> object:
        """Computes the result with the kernel, or raises Unsupported before it has any effect."""
        raise NotImplementedError

    def call(self, patched: PatchedFunction, args: Args, kwargs: Kwargs) -> object:
        result = attempt(self.health, self.run, None if kwargs else patched.stock, args)
        return patched.stock(*args, **kwargs) if result is None else result


class Wrapper(Plan):
    """Works around a call, mostly by overriding calls inside it. A call may have several wrappers."""

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        """`proceed` runs the next wrapper, and at last the replacement or the stock code."""
        raise NotImplementedError


class Refusal(Wrapper):
    """For code that resembles a pattern but does not match. It only tells the report why stock code runs."""

    def __init__(self, health: Health, reason: str) -> None:
        self.health, self.kernel, self.reason = health, health.entry.kernel, reason

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        self.health.count_stock(self.reason)
        return proceed(args, kwargs)


class Finder(Protocol):
    """Finds one pattern's plan for each call of one patched function."""

    pattern: Pattern

    def find(self, args: Args, kwargs: Kwargs) -> Plan | None: ...


class Pattern:
    """Names may decide what is tried, and whether a failed match is reported. A match rests on the computation."""

    kernels: tuple[str, ...]  # A failed match is reported under the first.
    replaces = True  # Set this to False if its plans are wrappers.
    lookalike = "(?!)"  # A failed match is reported only if the name fits this regular expression.
    needs_gradients = False  # Set this if it gains nothing in calls without gradients.
    helps_decoding = True  # Set this to False if, on one token a row, it saves less than dispatching costs.
    forced_by: str | None = None  # Stock ignores this keyword, so a call with it gets the plan even if unselected.
    probes = True  # If `recognise` runs model code, it gets a thread of its own.

    def nominates(self, function: types.FunctionType) -> bool:
        """Whether a module-level function could be this pattern, and so gets a dispatcher."""
        return False

    def claims(self, patched: PatchedFunction, module: nn.Module) -> bool:
        """Whether a module of this class could be this pattern, and so is worth a probe."""
        return False

    def recognise(self, patched: PatchedFunction, probe: Probe) -> Plan | None:
        """Returns the plan, or None if there is nothing to gain or report. Raises Mismatch with the reason."""
        raise NotImplementedError

    def finder(self, patched: PatchedFunction) -> Finder | None:
        """A pattern that keeps its decisions itself returns its finder. The others get a PlanCache."""
        return None

    def examples(self, patched: PatchedFunction, module: nn.Module | None) -> list[list[Tensor]]:
        """Plausible tensors to call it with, for a survey of a model that has not run."""
        return []

    def resembles(self, patched: PatchedFunction, module: nn.Module | None) -> str | None:
        """The kernel under which a failed match is reported, if it is."""
        return self.kernels[0] if re.search(self.lookalike, patched.name, re.IGNORECASE) else None

    def signature(self, args: Args, kwargs: Kwargs) -> object:
        """What the decision depends on, besides what the probe reads from the module."""
        autocast = _torch.is_any_autocast_enabled() and modes.autocast_state()
        if len(args) == 2 and not kwargs and type(x := args[1]) is Tensor and x.is_floating_point():
            shape = x.shape  # Most calls are of a module on one tensor, so that case has a faster path.
            return (
                torch.is_grad_enabled(),
                autocast,
                type(args[0]),
                x.dtype,
                len(shape),
                shape and shape[-1],
                x.get_device(),
            )
        key: list[object] = [autocast, torch.is_grad_enabled(), summarise(kwargs) if kwargs else None]
        for value in args:
            if isinstance(value, nn.Module):
                key.append(type(value))
            elif isinstance(value, Tensor):
                shape, dtype = value.shape, value.dtype
                width = shape and (dtype.is_floating_point or dtype.is_complex) and shape[-1]
                key += (dtype, len(shape), width, value.get_device())
            else:
                key.append(summarise(value))
        return tuple(key)


class OwnPlan(Pattern):
    """A pattern that has nothing to remember about a function, and so is its own finder and its own plan."""

    def __init__(self) -> None:
        self.pattern: Pattern = self

    def finder(self, patched: PatchedFunction) -> Finder:
        return self

    def find(self, args: Args, kwargs: Kwargs) -> Plan | None:
        raise NotImplementedError
