"""The public functions. None imports torch before it is called."""

from __future__ import annotations

import contextlib
import difflib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from . import hook, reporting
from .config import KERNELS, parse_selection
from .reporting import Report

# These are liger-kernel's flags and defaults. Kernels that it has no flag for are off unless they are named.
_FLAG_DEFAULTS = {
    **dict.fromkeys(KERNELS, False),
    **dict.fromkeys(("rope", "rms_norm", "layer_norm", "swiglu", "geglu", "fused_linear_cross_entropy"), True),
}
_lock = threading.RLock()


def _select(kernels: frozenset[str], package: str | None = None) -> None:
    from . import patcher

    with _lock:
        patcher.select(kernels, package)
        hook.install()
        for name, module in list(sys.modules.items()):
            if hook.is_watched(name) and module is not None:
                patcher.patch_module(module)


def activate(kernels: str | Iterable[str] = "all") -> None:
    """Use these kernels, in place of the last choice, in every model: those already built, and those to come."""
    _select(parse_selection(kernels))


def deactivate() -> None:
    """Restore stock code everywhere, including in models given to `apply`. The report keeps its counts.

    If a checkpointed forward pass still awaits its backward, that pass ends on the kernels. The patches then stay in
    place, and run stock code, until the next call of this function.
    """
    with _lock:
        hook.uninstall()
        if f"{__package__}.patcher" in sys.modules:
            sys.modules[f"{__package__}.patcher"].restore()


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """Run stock code inside the block, in every thread."""
    from .core.selection import selection

    with selection.suspended():
        yield


def apply(model: Any, kernels: str | Iterable[str] = "all") -> Report:
    """Use these kernels in this model only, in place of its last choice; `apply(model, "none")` undoes it.

    They add to any that are active for the whole process. The report lists what was recognised, and is false if nothing
    was; attention and fusions across modules are decided when the model runs, and are not in it.
    """
    chosen = parse_selection(kernels)
    from torch import nn

    from . import live_model

    if not isinstance(model, nn.Module):
        raise TypeError(f"apply needs a torch.nn.Module, not {type(model).__name__}; for a type use apply_liger_kernel")
    with _lock:
        return live_model.apply(model, chosen)


def _package_of(model_type: str) -> str:
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

    spellings = {name.replace("-", "_"): name for name in CONFIG_MAPPING_NAMES}
    wanted = str(model_type).lower().replace("-", "_")
    if wanted not in spellings:
        close = difflib.get_close_matches(wanted, spellings, n=1)
        hint = f"did you mean {spellings[close[0]]!r}?" if close else "for a model of your own, use apply(model)."
        raise ValueError(f"the installed transformers has no model type {model_type!r}; {hint}")
    return f"transformers.models.{model_type_to_module_name(spellings[wanted])}"


def apply_liger_kernel(model_type: str, *, model: Any = None, **flags: bool) -> Report:
    """Use kernels in one model type, or in `model` alone if it is given. Takes liger-kernel's flags and defaults."""
    for flag, value in flags.items():
        if flag not in _FLAG_DEFAULTS:
            close = difflib.get_close_matches(flag, _FLAG_DEFAULTS, n=1)
            hint = f"did you mean {close[0]!r}? " if close else ""
            raise TypeError(f"unknown flag {flag!r}; {hint}The flags are: model, {', '.join(_FLAG_DEFAULTS)}")
        if value not in (True, False):
            raise TypeError(f"{flag} is {value!r}; it must be True or False")
    chosen = frozenset(kernel for kernel, wanted in {**_FLAG_DEFAULTS, **flags}.items() if wanted)
    own_type = getattr(getattr(model, "config", None), "model_type", None)
    package = _package_of(model_type) if model is None or own_type != model_type else ""
    if model is not None:
        return apply(model, chosen)
    _select(chosen, package)
    return report()


def for_model_type(model_type: str) -> Callable[..., Report]:
    """Builds the function `apply_liger_kernel_to_<type>`."""
    function = functools.wraps(apply_liger_kernel, updated=())(functools.partial(apply_liger_kernel, model_type))
    del function.__wrapped__
    function.__name__ = function.__qualname__ = f"apply_liger_kernel_to_{model_type}"
    return function


def report() -> Report:
    """Each class and function that has been called, with its counts and the reason for any stock call."""
    return reporting.current()
