"""A patched function. For each call it finds the plans of the patterns that claim it, and runs them."""

from __future__ import annotations

import functools
import types
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from liger_autopatch import reporting
from liger_autopatch.batch.layout import DOCUMENTS
from liger_autopatch.core import _torch, recompute
from liger_autopatch.core.selection import Kernels, Site, selection
from liger_autopatch.core.tracing.probe import probing
from liger_autopatch.reporting import announcing
from .cache import MOST_PLANS, PlanCache
from .health import Health, health_of
from .plans import Finder, Pattern, Plan, Proceed, Replacement, Wrapper
from .scope import OUTSIDE, Args, Kwargs, Scope, running

P = TypeVar("P", bound=Plan)
_DECODING = 2
SYMBOLS: dict[object, Symbol] = {}  # by the patched function


class Route(NamedTuple):
    """All that a dispatcher decides about one call."""

    kernels: Kernels
    replacement: Replacement | None
    proceed: Proceed  # through the wrappers, to the replacement or the stock code
    needs_scope: bool


def _is_left_out(pattern: Pattern, plans: tuple[Plan, ...]) -> bool:
    """A replacement leaves no room for another, nor for a wrapper whose work it does."""
    replacements = [plan for plan in plans if isinstance(plan, Replacement)]
    return bool(replacements) and (pattern.replaces or pattern.kernels[0] in replacements[0].includes)


class Symbol:
    def __init__(
        self, module: str, name: str, function: types.FunctionType, stock: types.FunctionType, is_method: bool,
        patterns: Sequence[Pattern],
    ) -> None:  # fmt: skip
        self.module, self.name, self.function, self.stock, self.is_method = module, name, function, stock, is_method
        self.arity = function.__code__.co_argcount
        self.site = Site(module.rpartition(".")[0], is_torch=module.startswith("torch."))
        self.caches: dict[Pattern, Finder] = {}
        self._patterns = patterns
        self._routes: dict[tuple, Route] = {}
        # The patterns that claim each class of module, for calls without gradients, with them, and while decoding.
        self._claims: tuple[dict[type, tuple[Finder, ...]], ...] = ({}, {}, {})

    def __call__(self, args: Args, kwargs: Kwargs) -> object:
        module, outer = args[0] if self.is_method else None, running.scope
        callee = self, id(module)
        offer = running.after_body.get(self) if outer is OUTSIDE else outer.offers.get(callee)

        # Most calls, and nearly all while decoding, have nothing to decide and no other kernels to pass on.
        claims = self._claims[torch.is_grad_enabled() or (outer.is_decoding and _DECODING)]
        is_idle = offer is None and claims.get(type(module)) == () and (self.is_method or outer.is_decoding)
        if is_idle and (self.site.is_torch or selection.for_call(self.site, module, outer.kernels) is outer.kernels):
            return self.stock(*args, **kwargs)

        # A probe, a verification and dynamo must each see the stock code.
        recorder = probing.recorder
        if recorder is not None and not self.is_method:
            recorder.add("function", self, None, [x for x in args if isinstance(x, Tensor)])
        if recorder is not None or _torch.dynamo_callback():
            return self.stock(*args, **kwargs)

        is_verifying = running.verifying is not None
        if offer is not None and not is_verifying and offer.region is recompute.current_region():
            result = offer.answer(args, kwargs) if offer.takes_keywords else None if kwargs else offer.answer(args)
            if result is not None:
                return result
        if (
            not self.is_method
            and DOCUMENTS in kwargs
            and (route := self._separating_route(args, kwargs, outer.kernels))
        ):
            return self._follow_in_scope(route, outer, args, kwargs)
        if is_verifying:
            return self.stock(*args, **kwargs)

        if outer.settled is None or callee not in outer.settled.callees:
            route = recompute.decide_by(self, self.choose, args, kwargs, outer.kernels)
        elif (route := outer.settled.routes.get(callee)) is None:
            route = outer.settled.routes[callee] = self.choose(args, kwargs, outer.kernels)
        if route is None:
            return self.stock(*args, **kwargs)
        if route.needs_scope or route.kernels != outer.kernels:
            return self._follow_in_scope(route, outer, args, kwargs)
        return route.proceed(args, kwargs)

    def choose(self, args: Args, kwargs: Kwargs, enclosing: Kernels) -> Route | None:
        """None if no kernel is selected here or around here."""
        module = args[0] if self.is_method else None
        kernels = selection.for_call(self.site, module, enclosing)
        if selection.disabled or not (kernels or enclosing):
            return None
        with_gradients = torch.is_grad_enabled()
        plans: tuple[Plan, ...] = ()
        for finder in self._claims[with_gradients].get(type(module)) or self.claims(module, with_gradients):
            if not kernels.isdisjoint(finder.pattern.kernels) and not (plans and _is_left_out(finder.pattern, plans)):
                plan = finder.find(args, kwargs)
                if plan is not None and plan.is_selected(kernels):
                    plans += (plan,)
        if module is not None and _torch.has_node_hooks(module):
            plans = tuple(plan for plan in plans if isinstance(plan, Wrapper))
        return self._routes.get((kernels, plans)) or self._make_route(kernels, plans)

    def _separating_route(self, args: Args, kwargs: Kwargs, enclosing: Kernels) -> Route | None:
        """Documents have to be kept apart whatever is selected, since the result is wrong otherwise."""
        kernels = selection.for_call(self.site, None, enclosing)
        for finder in self.claims(None):
            if finder.pattern.separates_documents and (plan := finder.find(args, kwargs)):
                return self._routes.get((kernels, (plan,))) or self._make_route(kernels, (plan,))
        return None

    def _make_route(self, kernels: Kernels, plans: tuple[Plan, ...]) -> Route:
        replacement = next((plan for plan in plans if isinstance(plan, Replacement)), None)
        wrappers = [plan for plan in plans if isinstance(plan, Wrapper)]
        proceed: Proceed = self._call_stock if replacement is None else functools.partial(replacement.call, self)
        for wrapper in reversed(wrappers):
            proceed = functools.partial(wrapper.call, proceed)
        route = Route(kernels, replacement, proceed, bool(wrappers or (replacement and replacement.opens_scope)))
        if len(self._routes) >= MOST_PLANS:  # plans come and go, as do the layers that some belong to
            self._routes.clear()
        self._routes[kernels, plans] = route
        return route

    def _follow_in_scope(self, route: Route, outer: Scope, args: Args, kwargs: Kwargs) -> object:
        scope = Scope(route.kernels, outer)
        try:
            running.scope = scope
            return route.proceed(args, kwargs)
        finally:
            running.scope = outer
            scope.offers.clear()  # they refer back to the scope, and hold tensors that must not wait for the collector
            if not outer.kernels:
                announcing.model_ran()

    def _call_stock(self, args: Args, kwargs: Kwargs) -> object:
        return self.stock(*args, **kwargs)

    def claims(self, module: nn.Module | None, with_gradients: bool = True) -> tuple[Finder, ...]:
        """The patterns that this function, or this class of module, could be."""
        kind = type(module)
        if kind not in self._claims[with_gradients]:
            if len(self._claims[True]) >= MOST_PLANS:  # a parametrisation makes a new class each time
                self._claims = ({}, {}, {})
            finders = [self.finder(pattern) for pattern in self._patterns if self._is_claimed(pattern, module)]
            self._claims[False][kind] = tuple(finder for finder in finders if not finder.pattern.needs_gradients)
            self._claims[_DECODING][kind] = tuple(x for x in self._claims[False][kind] if x.pattern.helps_decoding)
            self._claims[True][kind] = tuple(finders)
        return self._claims[with_gradients][kind]

    def _is_claimed(self, pattern: Pattern, module: object) -> bool:
        try:
            if not self.is_method:
                return pattern.nominates(self.stock)
            return isinstance(module, nn.Module) and pattern.claims(self, module)
        except Exception as error:
            reporting.debug(f"{self.name} is passed over: it cannot be inspected ({error!r})")
            return False

    def finder(self, pattern: Pattern) -> Finder:
        if pattern not in self.caches:
            own = pattern.finder(self)
            self.caches.setdefault(pattern, PlanCache(self, pattern) if own is None else own)
        return self.caches[pattern]

    def health(self, kernel: str) -> Health:
        return health_of(self.module, self.name, kernel)

    def adopt(self, plan: P) -> P:
        """Give a new plan its kernel's health at this symbol, and tell the report what was recognised."""
        plan.health = self.health(plan.kernel)
        plan.health.entry.formula = plan.formula
        reporting.debug(f"{self.name} is {plan.formula}")
        return plan

    def with_defaults(self, args: Args) -> Args:
        """The arguments as the dispatcher would pass them on."""
        missing = self.arity - len(args)
        return args + (self.function.__defaults__ or ())[-missing:] if missing > 0 else args
