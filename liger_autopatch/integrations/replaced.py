"""Reports the code that no dispatcher reaches, as when another library has replaced it or it is compiled."""

from __future__ import annotations

import re
import sys
import traceback

import torch
from torch import nn

from liger_autopatch import reporting
from liger_autopatch.core.dispatch import install
from liger_autopatch.core.dispatch.patched import PATCHED, PatchedFunction
from liger_autopatch.core.selection import selection
from liger_autopatch.core.tracing.modules import output_width
from liger_autopatch.reporting import Entry, announcing
from .patchers import PATCHERS, package_of, patcher_of

_COMPILED = "stock code is used under torch.compile and torch.export"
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
    (r"attention_forward$", "attention"),
    (r"For(Causal|Masked)LM$|LMHeadModel$|ForConditionalGeneration$", "fused_linear_cross_entropy"),
)


def _note(module: str, name: str, reason: str) -> Entry | None:
    kernel = next((kernel for pattern, kernel in _KERNEL_BY_NAME if re.search(pattern, name, re.IGNORECASE)), None)
    if kernel not in reporting.selected or kernel is None:
        return None
    entry = reporting.entry(module, name, kernel)
    entry.note(reason, calls=0)
    return entry


def note_replaced(module: str, name: str, patcher: str) -> Entry | None:
    return _note(module, name, f"left alone: {patcher} has replaced it")


def replacer_of(module: nn.Module) -> str | None:
    """The library that replaced the module's `forward`. accelerate's hooks and autocast only wrap it."""
    usual, state = type(module).forward, vars(module)
    found = [state[name] for name in ("_original_forward", "_old_forward", "forward") if state.get(name)]
    own = next(filter(patcher_of, found), state.get("_old_forward") or state.get("forward"))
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
            if patcher := replacer_of(part):
                entries.append(note_replaced(type(module).__module__, name, patcher))
    return [entry for entry in entries if entry]


def note_own_attention(model: nn.Module) -> None:
    """Reports attention modules that bypass transformers' attention interface, and so get no dispatcher."""
    blocks = [module for module in model.modules() if type(module).__name__.endswith(("Attention", "Attn"))]
    for kind in {type(block) for block in blocks if any(map(output_width, block.children()))}:
        names = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        has_interface = "ALL_ATTENTION_FUNCTIONS" in names or "eager_attention_forward" in names
        if "attention" in reporting.selected and not has_interface and kind is not nn.MultiheadAttention:
            reason = "it is written in the module's own forward, not through transformers' attention interface"
            reporting.entry(kind.__module__, kind.__name__, "attention").note(reason, calls=0)


def note_callers() -> None:
    """Another patcher's `forward` calls the base model directly, so the model around it shows only on the stack."""
    for frame, _ in traceback.walk_stack(None):
        is_patcher = frame.f_globals.get("__name__", "").partition(".")[0] in PATCHERS
        if is_patcher and isinstance(caller := frame.f_locals.get("self"), nn.Module):
            note_instances(caller)


def note_all() -> None:
    """Reports each patched function that has been replaced or compiled since its dispatcher was installed."""
    for patched in list(PATCHED.values()):
        current = getattr(sys.modules.get(patched.module), "__dict__", {}).get(patched.name)
        if patcher := patcher_of(current) or (patched.is_method and patcher_of(getattr(current, "forward", None))):
            note_replaced(patched.module, patched.name, patcher)
    for key in list(install.compiled):
        patched = install.dispatchers[key].patched
        _note(patched.module, patched.name, _COMPILED)


def _warn_of_compiled_loss(patched: PatchedFunction) -> None:
    if not (patched.site.is_model and torch.is_grad_enabled()) or torch.compiler.is_exporting() or selection.disabled:
        return
    entry = _note(patched.module, patched.name, _COMPILED)
    if entry is not None:
        reporting.warn_once(
            "compiled loss",
            f"{patched.name} is compiled whole, so it builds its full logits and no kernel runs. To keep the fused "
            "loss, compile only its body, as in model.get_decoder().compile(), or each of its layers; under Trainer, "
            "also turn torch_compile off.",
        )
        announcing.model_ran()


reporting.before_reading.append(note_all)
reporting.before_summary.append(note_all)
install.on_compiled.append(_warn_of_compiled_loss)
