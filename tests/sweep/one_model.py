"""Builds one model type, takes its census, and compares it with stock."""

import traceback

import torch
from transformers import AutoModelForCausalLM

import liger_autopatch as la
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE, kernel_calls
from tests.support.configs import tiny_config
from tests.support.media import caption_batch
from tests.support.models import build, tiny_batch, tiny_model
from tests.support.steps import UselessReference, run_step, step_differences
from tests.sweep.census import KERNELS_BY_KIND, Symbol, called_symbols
from tests.sweep.outcome import CRASHED, DIFFERS, FUSED_LOSS, LAYER_PLANS, NO_STOCK, SAME, Outcome

# A fusion does the work of several symbols under its own name, which hides whether each of them has a kernel.
UNFUSED = "all,-residual_norm,-qk_norm_rope,-shared_input"
_MAX_PARAMETERS = 20_000_000


def sweep_model(model_type, dtype):
    make_batch = caption_batch if model_type == "git" else tiny_batch
    la.deactivate()
    try:
        require_tiny(model_type)
        model = tiny_model(model_type, dtype=dtype)
        symbols = called_symbols(model, make_batch(model))
        run_step(model, make_batch(model))
    except Exception as error:
        return Outcome(model_type, NO_STOCK, " ".join(f"{type(error).__name__}: {error}".split())[:160])
    try:
        activate_afresh(UNFUSED)
        model(**make_batch(model))
        misses = _misses(symbols, type(model), la.report().as_dict()["symbols"])
        la.deactivate()
        misses[Symbol(LAYER_PLANS, type(model).__module__, type(model).__name__)] = _why_unplanned(model, make_batch)
        note, differences = _compare(model_type, dtype, make_batch)
    except Exception:
        return Outcome(model_type, CRASHED, traceback.format_exc(limit=-6))
    detail = "\n".join([note, *(f"{name}: {problem}" for name, problem in differences.items())]).strip()
    return Outcome(model_type, DIFFERS if differences else SAME, detail, set(kernel_calls(la.report())), misses)


def require_tiny(model_type, auto_class=AutoModelForCausalLM):
    """A new type may have sizes under names that the builder does not know; building it could exhaust memory."""
    config = tiny_config(model_type)
    try:
        with torch.device("meta"):
            size = build(config, auto_class).num_parameters()
    except NotImplementedError:  # Its constructor reads a tensor's value.
        return
    if size > _MAX_PARAMETERS:
        raise ValueError(f"the tiny configuration still has {size:,} parameters")


def _why_unplanned(model, make_batch):
    """None if every layer has a plan. Training runs without a cache, as under Trainer or checkpointing."""
    activate_afresh("residual_norm")
    model(**make_batch(model), use_cache=False)
    layers = la.report().layers
    reasons = [f"{layer.name}: {layer.reason}" for layer in layers if layer.unplanned_calls]
    return "; ".join(reasons) or (None if layers else "it has no module that is a whole layer")


def _compare(model_type, dtype, make_batch):
    """Compares with as much of the model's randomness as the reference run can reproduce."""
    # On a GPU, dropout draws another mask for another dtype.
    if DEVICE.type == "cpu":
        # The attention kernel draws its own dropout masks. It is compared on the padded and packed batches.
        activate_afresh("all,-attention,-unpad")
        try:
            return "", step_differences(tiny_model(model_type, dtype=dtype, keep_dropout=True), make_batch)
        except UselessReference:
            pass
    activate_afresh()
    model = tiny_model(model_type, dtype=dtype)
    try:
        return "without dropout" if DEVICE.type == "cpu" else "", step_differences(model, make_batch)
    except UselessReference:
        return "in evaluation mode", step_differences(model.eval(), make_batch)


def _misses(symbols, model_class, rows):
    misses = {}
    for symbol in symbols:
        own = [row for row in rows if (row["module"], row["name"]) == (symbol.module, symbol.name)]
        misses[symbol] = _why_missed(own, KERNELS_BY_KIND[symbol.kind])
    loss = Symbol(FUSED_LOSS, model_class.__module__, model_class.__name__)
    loss_rows = [row for row in rows if row["kernel"] == "fused_linear_cross_entropy"]
    return misses | {loss: _why_missed(loss_rows, {"fused_linear_cross_entropy"})}


def _why_missed(rows, kernels):
    """None only if one of `kernels` served every call."""
    rows = [row for row in rows if row["kernel"] in kernels] or rows
    if any(row["kernel"] in kernels and row["kernel_calls"] and not row["stock_calls"] for row in rows):
        return None
    if not rows:
        return "not in the report"
    reason = "; ".join(dict.fromkeys(row["reason"] or "no reason given" for row in rows))
    return f"some calls: {reason}" if any(row["kernel_calls"] for row in rows) else reason
