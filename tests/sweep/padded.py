"""Trains one type that is no causal LM on padded batches, and notes how its padding and its layers are treated."""

import traceback

import liger_autopatch as la
from tests.support.activation import activate_afresh
from tests.support.compare import kernel_calls
from tests.sweep.batches import compare_layouts, copies_for, why_padding_stays
from tests.sweep.census import Symbol
from tests.sweep.outcome import CRASHED, DIFFERS, NO_STOCK, SAME, Outcome


def sweep_padded(model_type, build, kinds, lacks_plan):
    """`build` returns the model and its layouts. `kinds` names the counts: skipped, uncomputed and planned."""
    la.deactivate()
    try:
        model, layouts = build()
        copies, failing = copies_for(model, layouts)
    except Exception as error:
        return Outcome(model_type, NO_STOCK, " ".join(f"{type(error).__name__}: {error}".split())[:160])
    try:
        activate_afresh()
        differences, skipped, uncomputed = compare_layouts(copies, {x: layouts[x] for x in layouts if x not in failing})
    except Exception:
        return Outcome(model_type, CRASHED, traceback.format_exc(limit=-8))
    report, model_class = la.report(), type(model)
    reasons = (
        why_padding_stays(skipped, failing),
        why_padding_stays(uncomputed, failing),
        "; ".join(f"{x.name}: {x.reason}" for x in report.layers if lacks_plan(x)) or None,
    )
    symbols = [Symbol(kind, model_class.__module__, model_class.__name__) for kind in kinds]
    misses = dict(zip(symbols, reasons, strict=True))
    lines = [f"{name}: {problem}" for name, problem in differences.items()]
    lines += [f"(stock cannot be compared when {', '.join(failing)})"] * bool(failing)
    return Outcome(model_type, DIFFERS if differences else SAME, "\n".join(lines), set(kernel_calls(report)), misses)
