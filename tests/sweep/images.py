"""Trains one image-text type on padded batches with images, and notes how its padding and its tower are treated."""

import traceback

from transformers import AutoModelForImageTextToText

import liger_autopatch as la
from tests.support.activation import activate_afresh
from tests.support.compare import kernel_calls
from tests.support.image_text import image_layouts, tiny_image_model
from tests.sweep.batches import compare_layouts, copies_for, why_padding_stays
from tests.sweep.census import Symbol
from tests.sweep.one_model import require_tiny
from tests.sweep.outcome import (
    CRASHED,
    DIFFERS,
    NO_STOCK,
    PLANS_WITH_IMAGES,
    SAME,
    SKIPPED_WITH_IMAGES,
    UNCOMPUTED_WITH_IMAGES,
    Outcome,
)


def sweep_images(model_type, dtype):
    la.deactivate()
    try:
        require_tiny(model_type, AutoModelForImageTextToText)
        model = tiny_image_model(model_type, dtype)
        layouts = image_layouts(model)
        copies, failing = copies_for(model, layouts)
    except Exception as error:
        return Outcome(model_type, NO_STOCK, " ".join(f"{type(error).__name__}: {error}".split())[:160])
    try:
        activate_afresh()
        differences, skipped, uncomputed = compare_layouts(copies, {x: layouts[x] for x in layouts if x not in failing})
    except Exception:
        return Outcome(model_type, CRASHED, traceback.format_exc(limit=-8))
    report = la.report()
    reasons = {
        SKIPPED_WITH_IMAGES: why_padding_stays(skipped, failing),
        UNCOMPUTED_WITH_IMAGES: why_padding_stays(uncomputed, failing),
        PLANS_WITH_IMAGES: "; ".join(f"{x.name}: {x.reason}" for x in report.layers if not x.planned_calls) or None,
    }
    misses = {Symbol(kind, type(model).__module__, type(model).__name__): why for kind, why in reasons.items()}
    lines = [f"{name}: {problem}" for name, problem in differences.items()]
    lines += [f"(stock cannot be compared when {', '.join(failing)})"] * bool(failing)
    return Outcome(model_type, DIFFERS if differences else SAME, "\n".join(lines), set(kernel_calls(report)), misses)
