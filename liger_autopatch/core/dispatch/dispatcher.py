"""Decides how each call of a patched function runs: by an override, by its patterns' plans, or as stock code."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from liger_autopatch import reporting
from liger_autopatch.core import _torch
from liger_autopatch.core.selection import NOTHING, Kernels, selection
from liger_autopatch.reporting import announcing
from . import checking
from .cache import MOST_PLANS, PlanCache
from .patched import PatchedFunction
from .plans import Finder, Pattern, Plan, Proceed, Replacement, Wrapper
from .scope import DECODING_GRAPH, OUTSIDE, Args, Callee, Kwargs, Scope, running

DISPATCHERS: dict[PatchedFunction, Dispatcher] = {}


class Route(NamedTuple):
    """All that a dispatcher decides about one call."""

    kernels: Kernels
    replacement: Replacement | None
    proceed: Proceed  # It runs the wrappers, and then the replacement or the stock code.
    needs_scope: bool

    def run_in_scope(self, outer: Scope, args: Args, kwargs: Kwargs) -> object:
        scope = Scope(self.kernels, outer)
        try:
            running.scope = scope
            return self.proceed(args, kwargs)
        finally:
            running.scope = outer
            scope.overrides.clear()  # They form a cycle with the scope, which would keep their tensors alive.
            if not outer.kernels:
                announcing.model_ran(_is_training_pass())


class _Claims(NamedTuple):
    """The patterns that one class of module could be, for each kind of call."""

    training: tuple[Finder, ...]
    inference: tuple[Finder, ...]
    decoding: tuple[Finder, ...]


class Dispatcher:
    def __init__(self, patched: PatchedFunction, patterns: Sequence[Pattern]) -> None:
        self.patched, self._patterns = patched, patterns
        self.finders: dict[Pattern, Finder] = {}
        self._claims: dict[type, _Claims] = {}
        self._routes: dict[tuple, Route] = {}
        self._forcing_keywords = {x.forced_by for x in patterns if x.forced_by and not patched.is_method}

    def __call__(self, args: Args, kwargs: Kwargs) -> object:
        patched, outer = self.patched, running.scope
        module = args[0] if patched.is_method else None
        callee = patched, id(module)
        override = running.after_body.get(patched) if outer is OUTSIDE else outer.overrides.get(callee)

        # Dynamo must see the stock code.
        if (override is None and self._is_idle(module, outer)) or _torch.dynamo_callback():
            return patched.stock(*args, **kwargs)

        result = None if override is None or checking.is_on() else override.result_for(args, kwargs)
        if result is not None:
            return result

        route = self._route(outer, callee, args, kwargs) or self._route_of(outer.kernels, ())
        if route.needs_scope or route.kernels != outer.kernels:
            return route.run_in_scope(outer, args, kwargs)
        return route.proceed(args, kwargs)

    def _is_idle(self, module: nn.Module | None, outer: Scope) -> bool:
        """Whether no pattern could fit, and the calls inside get the same selection. That holds for most calls."""
        claims, site = self._claims.get(type(module)), self.patched.site
        if claims is None or (module is None and not outer.is_decoding):
            return False
        if claims.training if _asks_all_patterns() else claims.decoding if outer.is_decoding else claims.inference:
            return False
        return site.is_torch or selection.for_call(site, module, outer.kernels) is outer.kernels

    def _route(self, outer: Scope, callee: Callee, args: Args, kwargs: Kwargs) -> Route | None:
        is_checking = checking.is_on()
        if kwargs and not self._forcing_keywords.isdisjoint(kwargs):
            for finder in self.claims(None):
                if finder.pattern.forced_by in kwargs and (plan := finder.find(args, kwargs)):
                    kernels = NOTHING if is_checking else selection.for_call(self.patched.site, None, outer.kernels)
                    return self._route_of(kernels, (plan,))
        if is_checking:
            substitute = (checking.mode.substitutes or {}).get(self.patched)
            return None if substitute is None else Route(outer.kernels, None, substitute, False)
        return outer.decide(self, callee, self.choose, args, kwargs, outer.kernels)

    def choose(self, args: Args, kwargs: Kwargs, enclosing: Kernels) -> Route | None:
        """Asks each selected pattern for a plan. Returns None if neither this call nor its caller has kernels."""
        module = args[0] if self.patched.is_method else None
        kernels = selection.for_call(self.patched.site, module, enclosing)
        if selection.disabled or not (kernels or enclosing):
            return None
        plans: tuple[Plan, ...] = ()
        for finder in self.claims(module, _asks_all_patterns()):
            if not kernels.isdisjoint(finder.pattern.kernels) and not (plans and _is_left_out(finder.pattern, plans)):
                plan = finder.find(args, kwargs)
                if plan is not None and plan.is_selected(kernels):
                    plans += (plan,)
        if module is not None and _torch.has_node_hooks(module):
            plans = tuple(plan for plan in plans if isinstance(plan, Wrapper))
        return self._route_of(kernels, plans)

    def _route_of(self, kernels: Kernels, plans: tuple[Plan, ...]) -> Route:
        if route := self._routes.get((kernels, plans)):
            return route
        replacement = next((plan for plan in plans if isinstance(plan, Replacement)), None)
        wrappers = [plan for plan in plans if isinstance(plan, Wrapper)]
        proceed = self._call_stock if replacement is None else functools.partial(replacement.call, self.patched)
        for wrapper in reversed(wrappers):
            proceed = functools.partial(wrapper.call, proceed)
        route = Route(kernels, replacement, proceed, bool(wrappers or (replacement and replacement.opens_scope)))
        if len(self._routes) >= MOST_PLANS:  # Old plans must not pile up here, nor the layers that some belong to.
            self._routes.clear()
        self._routes[kernels, plans] = route
        return route

    def _call_stock(self, args: Args, kwargs: Kwargs) -> object:
        return self.patched.stock(*args, **kwargs)

    def claims(self, module: nn.Module | None, with_gradients: bool = True) -> tuple[Finder, ...]:
        """The finders of the patterns that this function, or this class of module, could be."""
        claims = self._claims.get(type(module))
        if claims is None:
            if len(self._claims) >= MOST_PLANS:  # Each parametrisation makes a new class.
                self._claims.clear()
            training = tuple(self.finder(pattern) for pattern in self._patterns if self._is_claimed(pattern, module))
            inference = tuple(finder for finder in training if not finder.pattern.needs_gradients)
            decoding = tuple(finder for finder in inference if finder.pattern.helps_decoding)
            claims = self._claims[type(module)] = _Claims(training, inference, decoding)
        return claims.training if with_gradients else claims.inference

    def _is_claimed(self, pattern: Pattern, module: object) -> bool:
        try:
            if not self.patched.is_method:
                return pattern.nominates(self.patched.stock)
            return isinstance(module, nn.Module) and pattern.claims(self.patched, module)
        except Exception as error:
            reporting.debug(f"{self.patched.name} is passed over: it cannot be inspected ({error!r})")
            return False

    def finder(self, pattern: Pattern) -> Finder:
        if pattern not in self.finders:
            own = pattern.finder(self.patched)
            self.finders.setdefault(pattern, PlanCache(self.patched, pattern) if own is None else own)
        return self.finders[pattern]


def _is_training_pass() -> bool:
    """A checkpoint's recomputation has gradients too, but runs inside backward."""
    return torch.is_grad_enabled() and (_torch.Feature.REPLAY in _torch.missing or _torch.current_backward() == -1)


def _asks_all_patterns() -> bool:
    return torch.is_grad_enabled() or DECODING_GRAPH.get() is not None


def _is_left_out(pattern: Pattern, plans: tuple[Plan, ...]) -> bool:
    """A replacement leaves no room for another, nor for a wrapper whose work it does."""
    replacements = [plan for plan in plans if isinstance(plan, Replacement)]
    return bool(replacements) and (pattern.replaces or pattern.kernels[0] in replacements[0].includes)
