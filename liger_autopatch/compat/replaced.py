"""Code that another library has replaced, or that a compiler has taken over. It is left alone, and reported."""

from __future__ import annotations

import re
import sys
import traceback

from torch import nn

from .. import reporting
from ..dispatch import install
from ..dispatch.symbol import SYMBOLS
from ..reporting import Entry
from .patchers import PATCHERS, package_of, patcher_of

_KERNEL_BY_NAME = (
    (r"RMSNorm", "rms_norm"),
    (r"LayerNorm$", "layer_norm"),
    (r"apply.*(rotary|rope)", "rope"),
    (r"GEGLU", "geglu"),
    (r"MLP$", "swiglu"),
    (r"Experts$", "moe"),
    (r"DeltaNet$|chunk.*delta", "delta_rule"),
    (r"(chunk|conv1d|selective)_scan|_inner_fn$", "ssm_scan"),
    (r"causal_conv1d_f", "causal_conv"),
    (r"For(Causal|Masked)LM$|LMHeadModel$|ForConditionalGeneration$", "fused_linear_cross_entropy"),
)


def _note(module: str, name: str, reason: str) -> Entry | None:
    kernel = next((kernel for pattern, kernel in _KERNEL_BY_NAME if re.search(pattern, name, re.IGNORECASE)), None)
    if kernel not in reporting.selected or kernel is None:
        return None
    entry = reporting.entry(module, name, kernel)
    entry.note(reason)
    return entry


def note_replaced(module: str, name: str, patcher: str) -> Entry | None:
    return _note(module, name, f"left alone: {patcher} has replaced it")


def _replacer_of(module: nn.Module) -> str | None:
    """Who gave it a `forward` of its own. accelerate's only wrap the class's."""
    usual, own = type(module).forward, vars(module).get("_old_forward") or vars(module).get("forward")
    if patcher := patcher_of(own) or patcher_of(usual):
        return patcher
    if own is None or hasattr(own, "__wrapped__") or package_of(own) in ("accelerate", "torch", package_of(usual)):
        return None
    return package_of(own) or None


def note_instances(model: nn.Module) -> list[Entry]:
    entries = []
    for module in model.modules():
        # `kernels` keeps a layer in the module for each function that a Hub kernel may replace.
        for name, part in [(type(module).__name__, module), *vars(module).get("_kernel_funcs", {}).items()]:
            if patcher := _replacer_of(part):
                entries.append(note_replaced(type(module).__module__, name, patcher))
    return [entry for entry in entries if entry]


def note_callers() -> None:
    """A patcher's own `forward` calls the body directly, so the task model around it is only seen on the stack."""
    for frame, _ in traceback.walk_stack(None):
        is_patcher = frame.f_globals.get("__name__", "").partition(".")[0] in PATCHERS
        if is_patcher and isinstance(caller := frame.f_locals.get("self"), nn.Module):
            note_instances(caller)


def note_all() -> None:
    """What has been replaced or compiled since its dispatcher was installed."""
    for symbol in list(SYMBOLS.values()):
        current = getattr(sys.modules.get(symbol.module), "__dict__", {}).get(symbol.name)
        if patcher := patcher_of(current) or (symbol.is_method and patcher_of(getattr(current, "forward", None))):
            note_replaced(symbol.module, symbol.name, patcher)
    for key in list(install.compiled):
        symbol = install.symbols[key]
        _note(symbol.module, symbol.name, "stock code is used under torch.compile and torch.export")


reporting.before_reading.append(note_all)
