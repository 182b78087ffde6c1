"""Patches torch's `checkpoint`, so that a layer's replacement can do its own checkpointing.

A region is one call of `checkpoint`. A replayed layer needs none, since its backward graph recomputes forward. A layer
that skips its padding in backward needs one only around the real tokens.

Some releases of transformers put the region around a layer's hooks too. FSDP's hooks must run in any case, so the
region is first moved inside them, where later releases have it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Container
from typing import cast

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
from liger_autopatch.integrations.sharding import has_only_fsdp_hooks

_MODULE, _MODULE_CALL = "torch.utils.checkpoint", nn.Module.__call__
_DECORATORS = ("transformers.utils.deprecation", "transformers.modeling_layers")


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


def _beneath_decorators(function: object, layer: object, keywords: Container[str]) -> PatchedFunction | None:
    """Unwraps those of transformers' decorators that would only pass this call on, to find a patched function.

    One decorator renames a keyword, and so passes on a call without it. The other checkpoints, but only if it is the
    `forward` of the layer's own class. FSDP 2 gives each layer a subclass, which has a `forward` of its own.
    """
    while type(function) is types.FunctionType and home(function) in _DECORATORS:
        cells = closure_of(function)
        if "old_name" in cells and cells["old_name"].cell_contents not in keywords:
            function = cells["func"].cell_contents
        elif "forward_with_checkpointing" in cells and function is not getattr(type(layer), "forward", function):
            function = cells["forward"].cell_contents
        else:
            break
    is_patched = type(function) is types.FunctionType and function in PATCHED and stock_of(function) is not function
    return PATCHED[function] if is_patched else None  # type: ignore[index]


def _inside_hooks(checkpoint: PatchedFunction, function: functools.partial, layer: nn.Module, args: Args) -> object:
    """Calls a layer whose only hooks are FSDP's, with a region around its `forward` alone. Otherwise returns None."""
    scope, patched = running.scope, _beneath_decorators(type(layer).forward, layer, function.keywords)
    if patched is None or not scope.kernels or not has_only_fsdp_hooks(layer) or _torch.saved_tensors_hooks(True):
        return None

    def in_region(given: Args, named: Kwargs) -> object:
        del running.scope.overrides[patched, id(layer)]
        forward = functools.partial(patched.function, layer, **named)
        return checkpoint.function(forward, *given[1:], use_reentrant=False)

    try:
        scope.override(patched, layer, in_region, takes_keywords=True)
        return function(*args)
    finally:
        scope.overrides.pop((patched, id(layer)), None)


def _without_region(checkpoint: PatchedFunction, function: object, args: Args) -> object:
    """The result, if `function` only calls a layer whose replacement can do without the region. Otherwise None."""
    if type(function) is not functools.partial:
        return None
    callee: object = function.func
    if type(callee) is types.MethodType and callee.__func__ is _MODULE_CALL:
        layer = cast(nn.Module, callee.__self__)
        if not _torch.is_unhooked(layer):
            return _inside_hooks(checkpoint, function, layer, args)
        callee, args = type(layer).forward, (layer, *function.args, *args)
    else:
        args = (*function.args, *args)
    patched = _beneath_decorators(callee, args[0] if args else None, function.keywords)
    return patched and in_place_of_region(patched, *install.bind(patched, args, function.keywords))


def in_place_of_region(patched: PatchedFunction, args: Args, kwargs: Kwargs) -> object:
    """The result, if the call's replacement can do without the region around it. Otherwise None."""
    kernels = running.scope.kernels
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
        result = _without_region(patched, args[0], args[1:])
        return patched.stock(*args, **kwargs) if result is None else result


wrappers: list[Pattern] = []  # `UnpadPattern` adds its own, which run around `_Shortcut`.


def install_dispatcher() -> None:
    """Call this only when a feature needs it, since it slows every checkpointed call a little."""
    function = inspect.unwrap(torch.utils.checkpoint.checkpoint, stop=PATCHED.__contains__)
    if function not in PATCHED and install.can_patch(function) and home(function) == _MODULE:
        install.install(function, _MODULE, "checkpoint", False, [_Shortcut(function), *wrappers])
