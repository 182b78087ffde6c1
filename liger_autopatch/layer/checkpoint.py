"""Patches torch's `checkpoint`, so that a layer's replacement can do its own checkpointing.

A region is one call of `checkpoint`. A replayed layer needs none, since its backward graph recomputes forward. A layer
that skips its padding in backward needs one only around the real tokens.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Container

import torch
import torch.utils.checkpoint
from torch import nn

from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch import install
from liger_autopatch.core.dispatch.dispatcher import DISPATCHERS
from liger_autopatch.core.dispatch.patched import PATCHED, PatchedFunction
from liger_autopatch.core.dispatch.plans import OwnPlan, Pattern, Replacement
from liger_autopatch.core.dispatch.scope import Args, Kwargs, running
from liger_autopatch.core.tracing.library import closure_of, home, stock_of

_MODULE, _MODULE_CALL = "torch.utils.checkpoint", nn.Module.__call__


def outside_region() -> contextlib.ExitStack:
    """Suspends the current region's hooks for saved tensors. A region that saves nothing is never recomputed."""
    hooks = torch.autograd.graph.saved_tensors_hooks(*_torch.saved_tensors_hooks(True))
    restoring = contextlib.ExitStack()
    restoring.callback(hooks.__enter__)
    hooks.__exit__()
    return restoring


class Checkpointing(Replacement):
    """A replacement that may be able to do without the region around it, or with a smaller one."""

    def in_place_of_region(self, args: Args, kwargs: Kwargs) -> object:
        """The result, or None if the call has to go through torch's checkpoint after all."""
        raise NotImplementedError


def _beneath_renaming(function: object, keywords: Container[str]) -> object:
    """Unwraps transformers' decorators that rename a keyword, if they would leave these keywords unchanged."""
    while type(function) is types.FunctionType and home(function) == "transformers.utils.deprecation":
        cells = closure_of(function)
        if "old_name" not in cells or cells["old_name"].cell_contents in keywords:
            break
        function = cells["func"].cell_contents
    return function


def _without_region(function: object, args: Args) -> object:
    """The result, if `function` only calls a layer whose replacement can do without the region. Otherwise None."""
    if type(function) is not functools.partial:
        return None
    callee: object = function.func
    args = (*function.args, *args)
    if type(callee) is types.MethodType and callee.__func__ is _MODULE_CALL and _torch.is_unhooked(callee.__self__):  # type: ignore[arg-type]
        callee, args = type(callee.__self__).forward, (callee.__self__, *args)  # type: ignore[attr-defined]
    callee = _beneath_renaming(callee, function.keywords)
    if type(callee) is not types.FunctionType or callee not in PATCHED or stock_of(callee) is callee:
        return None
    patched, kernels = PATCHED[callee], running.scope.kernels
    args, kwargs = install.bind(patched, args, function.keywords)
    route = DISPATCHERS[patched].choose(args, kwargs, kernels) if patched.is_method else None
    if route is None or route.needs_scope or route.kernels != kernels:
        return None
    return route.replacement.in_place_of_region(args, kwargs) if isinstance(route.replacement, Checkpointing) else None


class _Shortcut(OwnPlan, Replacement):
    """Opening a region costs the CPU more time than replaying the layer inside it."""

    kernel, kernels = "replay", ("replay",)

    def __init__(self, function: types.FunctionType) -> None:
        super().__init__()
        self.usual = {**(function.__kwdefaults__ or {}), "use_reentrant": False}

    def nominates(self, function: types.FunctionType) -> bool:
        return True

    def find(self, args: Args, kwargs: Kwargs) -> _Shortcut | None:
        return self if kwargs == self.usual else None

    def call(self, patched: PatchedFunction, args: Args, kwargs: Kwargs) -> object:
        result = _without_region(args[0], args[1:])
        return patched.stock(*args, **kwargs) if result is None else result


wrappers: list[Pattern] = []  # `UnpadPattern` adds its own, which run around `_Shortcut`.


def install_dispatcher() -> None:
    """Call this only when a feature needs it, since it slows every checkpointed call a little."""
    function = inspect.unwrap(torch.utils.checkpoint.checkpoint, stop=PATCHED.__contains__)
    if function not in PATCHED and install.can_patch(function) and home(function) == _MODULE:
        install.install(function, _MODULE, "checkpoint", False, [_Shortcut(function), *wrappers])
