"""Collects the classes and functions that may match a pattern, installs their dispatchers, and restores them."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from . import reporting
from .batch.segments import loop
from .config import Settings
from .core import _torch, recompute
from .core.dispatch import install
from .core.dispatch.patched import PATCHED, PatchedFunction
from .core.selection import Kernels, selection
from .core.tracing import quantised
from .core.tracing.fallbacks import fallback_of, function_in
from .graphs.captures import free_graphs
from .graphs.decoding.pattern import free_decoding_graphs
from .integrations import attention, experts, flash, masks, replaced, trainer
from .integrations.models import is_model_class
from .integrations.patchers import patcher_of
from .integrations.trainer_step import shortcuts
from .integrations.zero import optimizers
from .ops.vision import indexing, positions
from .registry import PATTERNS

# torch's own layers get their kernels only from an enclosing model.
SHARED_LAYERS = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Conv3d, nn.CrossEntropyLoss)
# So do the functions that all of transformers' models share, since a script may also call them directly.
SHARED_MODULES = (masks.MODULE, attention.SDPA_MODULE, flash.MODULE)


def read_settings() -> None:
    reporting.settings = Settings.from_environment()


def start_from_environment() -> None:
    select(Settings.from_environment().kernels)


def select(kernels: Kernels, package: str | None = None) -> None:
    """Use `kernels` in every watched module, or in those of one package, in place of the last such choice."""
    read_settings()  # This comes first, so that a bad variable changes nothing.
    selection.choose(kernels, package)
    optimizers.watch()


def restore() -> None:
    replaced.note_all()
    # Rewrites are undone first, since the stock code behind a dispatcher may have been rewritten too.
    shortcuts.restore()
    if not recompute.take_pending():  # A recomputation needs the dispatchers. Other calls then run stock code.
        loop.rewrites.restore()
        install.restore_all()
    experts.forget_choices()
    trainer.forget()
    optimizers.forget()
    selection.clear()
    free_graphs()
    free_decoding_graphs()


def _patch(function: FunctionType, module: str, name: str, is_method: bool, is_watched: bool) -> PatchedFunction | None:
    if not install.can_patch(function) or _torch.lacks(_torch.Feature.KERNELS):
        return None
    if patcher := patcher_of(function):
        replaced.note_replaced(module, name, patcher)
        return None
    patched = install.install(function, module, name, is_method, PATTERNS)
    if is_watched and module not in SHARED_MODULES:
        selection.watch(patched.site)
    return patched


def _innermost(function: FunctionType) -> FunctionType:
    """The function under the decorators. Patching that one makes checkpointing rerun the dispatcher too."""
    return inspect.unwrap(function, stop=lambda f: f in PATCHED or patcher_of(f) is not None or _is_wanted_chooser(f))


def _is_wanted_chooser(function: Any) -> bool:
    """Whether this is transformers' wrapper that picks an optional package's function or its own PyTorch fallback.

    The wrapper itself is patched, because the fallback is not passed the boundaries of packed documents.
    """
    return fallback_of(function) is not None and any(pattern.nominates(function) for pattern in PATTERNS)


def _patch_class(cls: type, is_watched: bool) -> PatchedFunction | None:
    function = vars(cls).get("forward")
    if not inspect.isfunction(function):
        return None
    # transformers chooses an experts implementation in a decorator, which is what the kernel replaces.
    function = function if experts.has_implementations(function) else _innermost(function)
    if function in PATCHED and not is_watched:
        return PATCHED[function]
    owner = function.__qualname__.rpartition(".")[0].rpartition(".")[2]
    if any(owner == base.__name__ for base in cls.__mro__[1:] if "forward" in vars(base)) and owner != cls.__name__:
        return None  # The class only wraps an inherited `forward`, which is patched at its base.
    patched = _patch(function, cls.__module__, cls.__name__, True, is_watched)
    if patched is not None:
        patched.site.is_model = is_model_class(cls)
        for name, method in list(vars(cls).items()):
            if name == positions.METHOD or (patched.site.is_model and indexing.writes_by_mask(method)):
                _patch_function(cls.__module__, f"{cls.__name__}.{name}", method, is_watched)
    return patched


def _patch_function(module: str, name: str, value: object, is_watched: bool) -> PatchedFunction | None:
    value = function_in(value, name)
    if not inspect.isfunction(value):
        return None
    function = _innermost(value)
    if function in PATCHED or any(pattern.nominates(function) for pattern in PATTERNS):
        if patcher_of(function) is None and function.__module__ != module:
            if is_watched or (function.__module__ or "").partition(".")[0] in ("torch", *sys.stdlib_module_names):
                return None
            module, name = function.__module__, function.__name__
        return _patch(function, module, name, False, is_watched)
    return None


def _patch_shared_layers() -> None:
    for layer in filter(None, (*SHARED_LAYERS, quantised.layer_class())):
        if vars(layer)["forward"].__module__ == layer.__module__:
            _patch_class(layer, False)


def patch_module(module: ModuleType) -> None:
    """Install dispatchers on what a watched module defines. They are inert until a kernel is selected for them."""
    try:
        _patch_shared_layers()
        experts.watch_choices(module)
        trainer.watch(shortcuts.install)
        if module.__name__ == trainer.MODULE:
            return
        for name, value in list(vars(module).items()):
            if not isinstance(value, type):
                _patch_function(module.__name__, name, value, True)
            elif issubclass(value, nn.Module) or ("forward" in vars(value) and not hasattr(value, "backward")):
                if value.__module__ == module.__name__:
                    _patch_class(value, True)
                elif patcher := patcher_of(value):
                    replaced.note_replaced(module.__name__, name, patcher)
    except Exception as error:
        reporting.warn_once("layout", f"{module.__name__} is left as it is ({type(error).__name__}: {error})")


def patch_model(model: nn.Module) -> Iterator[tuple[PatchedFunction, nn.Module | None]]:
    """Install dispatchers on a live model's classes and the functions they name, wherever those are defined."""
    _patch_shared_layers()
    trainer.watch(shortcuts.install)
    by_class: dict[type, PatchedFunction | None] = {}
    for module in model.modules():
        for cls in type(module).__mro__:
            if "forward" not in vars(cls) or (cls.__module__.startswith("torch.") and cls not in SHARED_LAYERS):
                continue
            if cls not in by_class:
                by_class[cls] = _patch_class(cls, False)
                if by_class[cls] is not None and cls not in SHARED_LAYERS:
                    yield from ((function, None) for function in _patch_functions_named_by(cls))
            if (patched := by_class[cls]) is not None:
                yield patched, module


def _patch_functions_named_by(cls: type) -> Iterator[PatchedFunction]:
    for method in [inspect.unwrap(value) for value in vars(cls).values() if inspect.isfunction(value)]:
        for name in method.__code__.co_names if inspect.isfunction(method) else ():
            if function := _patch_function(cls.__module__, name, method.__globals__.get(name), False):
                yield function
