"""A patched function: it works out once for each configuration whether a kernel computes the same, then dispatches."""

from __future__ import annotations

import re
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback

from .. import reporting
from ..reporting import Entry
from ..tracing.graph import Mismatch
from ..tracing.guards import is_unhooked, summarise
from ..tracing.probe import Probe, in_fresh_thread, probing
from . import modes, scope
from .attempt import attempt, count_stock, is_retired
from .scope import NOTHING, running

Args = tuple[Any, ...]
MOST_PLANS = 256  # code whose settings change at every call is left alone

SYMBOLS: dict[Any, Symbol] = {}  # by the patched function
_deciding = threading.RLock()
_UNKNOWN: Any = object()


class Plan:
    """How to run a recognised call. Subclasses write `run`, or `call` if they work around the stock code."""

    kernel: str
    formula: str
    entry: Entry

    def run(self, *args: Any) -> Any:
        """The result, by the kernel. Raises Unsupported before it has any effect."""
        raise NotImplementedError

    def is_selected(self, kernels: frozenset[str]) -> bool:
        return self.kernel in kernels

    def call(self, symbol: Symbol, args: Args, kwargs: dict[str, Any]) -> Any:
        result = attempt(self.entry, self.run, None if kwargs else symbol.stock, args)
        return symbol.stock(*args, **kwargs) if result is None else result


class Refusal(Plan):
    """Code that resembles a pattern and is not it."""

    def __init__(self, kernel: str, reason: str) -> None:
        self.kernel, self.reason = kernel, reason

    def call(self, symbol: Symbol, args: Args, kwargs: dict[str, Any]) -> Any:
        count_stock(self.entry, self.reason)
        return symbol.stock(*args, **kwargs)


class Recogniser:
    """One pattern. Names only decide whether a failed match is worth reporting; a match rests on the computation."""

    kernels: tuple[str, ...]  # the first is the one a lookalike is reported under
    lookalike = "(?!)"  # names that suggest the pattern
    needs_gradients = False  # what it gains is in backward, and in what is saved for it
    probes = True  # whether `recognise` runs model code, and so needs a thread of its own

    def nominates(self, function: Any) -> bool:
        """Whether a module-level function should get a dispatcher. Every `forward` gets one."""
        return False

    def claims(self, symbol: Symbol, module: Any) -> bool:
        """Whether this is the pattern to test for. `module` is None for a function."""
        raise NotImplementedError

    def recognise(self, symbol: Symbol, probe: Probe) -> Plan | None:
        """The plan; None if there is nothing to gain or report; or raise Mismatch."""
        raise NotImplementedError

    def examples(self, symbol: Symbol, module: Any) -> list[list[Any]]:
        """Plausible tensors to call it with, for a survey of a model that has not run."""
        return []

    def resembles(self, symbol: Symbol, module: Any) -> str | None:
        return self.kernels[0] if re.search(self.lookalike, symbol.name, re.IGNORECASE) else None

    def signature(self, args: Args, kwargs: dict[str, Any]) -> Any:
        """What the decision depends on, besides the module's attributes."""
        key: list[Any] = [torch.is_grad_enabled(), summarise(kwargs) if kwargs else None]
        for value in args:
            if isinstance(value, nn.Module):
                key.append(type(value))
            elif isinstance(value, Tensor):
                shape, dtype = value.shape, value.dtype
                width = shape and (dtype.is_floating_point or dtype.is_complex) and shape[-1]
                key += (dtype, len(shape), width, value.get_device())
            else:
                key.append(summarise(value))
        if torch._C._is_any_autocast_enabled():
            key.append(modes.autocast_state())
        return tuple(key)


class Symbol:
    def __init__(
        self, module: str, name: str, function: Any, stock: Callable[..., Any], is_method: bool,
        recognisers: Sequence[Recogniser],
    ) -> None:  # fmt: skip
        self.module, self.name, self.function, self.stock, self.is_method = module, name, function, stock, is_method
        self.arity: int = function.__code__.co_argcount
        self.kernels = NOTHING  # switched on for all of its instances
        self.is_watched = False  # in a watched module, where a selection for the whole process applies
        self.is_leaf = module.startswith("torch.")  # one of torch's own layers, which calls no other symbol
        self.is_model = False  # a whole model: the kernels of an enclosing one do not reach it
        self._recognisers = recognisers
        self.lent: weakref.WeakKeyDictionary[Any, frozenset[str]] = weakref.WeakKeyDictionary()  # by a parent
        self._roles: dict[type, Recogniser | None] = {}
        self._plans: dict[Any, tuple[Callable[[Any], Any], dict[Any, Plan | None]]] = {}

    def entry(self, kernel: str) -> Entry:
        return reporting.entry(self.module, self.name, kernel)

    def __call__(self, args: Args, kwargs: dict[str, Any]) -> Any:
        # Most calls, and nearly all while decoding, have nothing to decide and no kernels to pass on.
        if (
            self.is_method
            and not running.offers
            and (self.is_leaf or (running.kernels is self.kernels and not scope.applied))
        ):
            role = self._roles.get(type(args[0]), _UNKNOWN)
            if role is None or (role is not _UNKNOWN and role.needs_gradients and not torch.is_grad_enabled()):
                return self.stock(*args, **kwargs)
        if probing.recorder is not None:
            if not self.is_method:
                probing.recorder.add("function", self, None, [x for x in args if isinstance(x, Tensor)])
            return self.stock(*args, **kwargs)
        # Where dynamo has given up on a frame it would go on to trace this code.
        if scope.disabled_depth or running.rehearsing or get_eval_frame_callback():
            return self.stock(*args, **kwargs)
        module = args[0] if self.is_method else None
        offers = running.offers
        offer = offers.get((self, id(module) if self.is_method else 0)) if offers else None
        if offer is not None and not kwargs and (result := offer(args)) is not None:
            return result
        enclosing = running.kernels
        is_usual = enclosing is self.kernels and not scope.applied
        kernels = enclosing if is_usual else self.kernels_for(module, enclosing)
        if kernels is enclosing and self._roles.get(type(module), _UNKNOWN) is None:  # nothing to decide or pass on
            return self.stock(*args, **kwargs)
        if not (kernels or enclosing):
            # A layer that is checkpointed by itself is repeated outside the parent that gave it its kernels.
            kernels = self.lent.get(module, NOTHING) if self.lent and modes.is_repeating() else NOTHING
            if not kernels:
                return self.stock(*args, **kwargs)
        running.kernels = kernels
        try:
            plan = self.plan(args, kwargs, kernels)
            if plan is None:
                return self.stock(*args, **kwargs)
            if kernels is enclosing and not self.kernels and module is not None and module.__hash__:
                self.lent[module] = kernels
            return plan.call(self, args, kwargs)
        finally:
            running.kernels = enclosing
            if not enclosing and reporting.summary_is_due:
                reporting.model_ran()

    def kernels_for(self, module: Any, enclosing: frozenset[str]) -> frozenset[str]:
        if scope.applied and module is not None and (own := scope.applied.get(scope.identity(module))) is not None:
            if enclosing is not own and self.module.startswith("torch."):  # the process's selection reaches it so
                return own | enclosing
            return own | self.kernels if self.kernels else own
        if self.is_model or enclosing is self.kernels or not enclosing:
            return self.kernels
        return self.kernels | enclosing if self.kernels else enclosing

    def role(self, module: Any) -> Recogniser | None:
        kind = type(module)
        if kind not in self._roles:
            usable = module is None or isinstance(module, nn.Module)
            try:
                self._roles[kind] = next((r for r in self._recognisers if usable and r.claims(self, module)), None)
            except Exception as error:
                reporting.debug(f"{self.name} is passed over: it cannot be inspected ({error!r})")
                self._roles[kind] = None
        return self._roles[kind]

    def plan(self, args: Args, kwargs: dict[str, Any], kernels: frozenset[str]) -> Plan | None:
        """What to do about this call, if any of `kernels` is concerned."""
        module = args[0] if self.is_method else None
        recogniser = self._roles.get(type(module), _UNKNOWN)
        if recogniser is _UNKNOWN:
            recogniser = self.role(module)
        if recogniser is None or kernels.isdisjoint(recogniser.kernels):
            return None
        if recogniser.needs_gradients and not torch.is_grad_enabled():
            return None
        try:
            signature = recogniser.signature(args, kwargs)
        except (TypeError, RuntimeError, AttributeError, LookupError):  # such as a tensor with no ordinary shape
            return None
        for guard, plans in tuple(self._plans.values()):
            try:
                plan = plans[signature, guard(module)]
                break
            except (LookupError, AttributeError, TypeError):
                continue
        else:
            plan = self._decide(recogniser, signature, args, kwargs)
        return plan if plan is not None and plan.is_selected(kernels) else None

    def _decide(self, recogniser: Recogniser, signature: Any, args: Args, kwargs: dict[str, Any]) -> Plan | None:
        probe = Probe(self.stock, args, kwargs)
        plan: Plan | None
        if probe.device.type == "cuda" and recogniser.probes and torch.cuda.is_current_stream_capturing():
            return self._refuse(recogniser, probe.module, "its first call came while a CUDA graph was being captured")
        if sum(len(plans) for _, plans in tuple(self._plans.values())) >= MOST_PLANS:
            return self._refuse(recogniser, probe.module, "its settings keep changing")
        try:
            if recogniser.probes:
                plan = in_fresh_thread(lambda: recogniser.recognise(self, probe))
            else:
                plan = recogniser.recognise(self, probe)
        except Mismatch as mismatch:
            plan = self._refuse(recogniser, probe.module, f"no match: {mismatch}")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # code unlike any that was foreseen must still train
            plan = self._refuse(recogniser, probe.module, f"recognition failed ({type(error).__name__}: {error})")
        if plan is not None and not isinstance(plan, Refusal):
            plan.entry = self.entry(plan.kernel)
            plan.entry.formula = plan.formula
            reporting.debug(f"{self.name} is {plan.formula}")
        with _deciding:
            guard, plans = self._plans.setdefault(tuple(probe.reads.expressions), (probe.reads.compile(), {}))
            try:
                plans[signature, guard(probe.module)] = plan
            except (LookupError, AttributeError, TypeError):
                self._roles[type(probe.module)] = None
        return plan

    def _refuse(self, recogniser: Recogniser, module: Any, reason: str) -> Refusal | None:
        kernel = recogniser.resembles(self, module)
        if kernel is None:
            reporting.debug(f"{self.name} is passed over: {reason}")
            return None
        refusal = Refusal(kernel, reason)
        refusal.entry = self.entry(kernel)
        return refusal


def symbol_of(module: nn.Module | None) -> Symbol | None:
    """The symbol that is the module's whole `forward`, with no decorator or other patch around it."""
    return SYMBOLS.get(getattr(type(module), "forward", None))


def with_defaults(symbol: Symbol, args: Args) -> Args:
    """The arguments as the dispatcher would pass them on."""
    missing = symbol.arity - len(args)
    return args + (symbol.function.__defaults__ or ())[-missing:] if missing > 0 else args


def plan_of_child(child: nn.Module, *inputs: Any) -> Plan | None:
    """The plan by which a parent may compute `child(*inputs)` without calling it."""
    symbol = symbol_of(child)
    if symbol is None or not is_unhooked(child):
        return None
    kernels = running.kernels
    if kernels is not symbol.kernels or scope.applied:
        kernels = symbol.kernels_for(child, kernels)
    plan = symbol.plan(with_defaults(symbol, (child, *inputs)), {}, kernels)
    if plan is None or is_retired(plan.entry, child):
        return None
    return plan
