"""Trains one sequence-to-sequence type on padded batches, and notes how its padding and its layers are treated."""

import functools
import traceback

from transformers import AutoModelForSeq2SeqLM

import liger_autopatch as la
from tests.support.activation import activate_afresh
from tests.support.compare import kernel_calls
from tests.support.layouts import left_padded_batch, right_padded_batch
from tests.support.models import tiny_model
from tests.support.seq2seq import seq2seq_batch
from tests.sweep.batches import compare_layouts, copies_for, why_padding_stays
from tests.sweep.census import Symbol
from tests.sweep.one_model import require_tiny
from tests.sweep.outcome import (
    CRASHED,
    DIFFERS,
    NO_STOCK,
    PLANS_IN_SEQ2SEQ,
    SAME,
    SKIPPED_IN_SEQ2SEQ,
    UNCOMPUTED_IN_SEQ2SEQ,
    Outcome,
)


def _batch(model, side, seed=0):
    """Models differ in how they would shift the labels, so the decoder's ids are given."""
    batch = seq2seq_batch((12, 3, 7), (6, 4, 2), seed, side, getattr(model.config, "pad_token_id", None) or 0)
    return batch | {"decoder_input_ids": batch["labels"].clamp(min=4).roll(1, 1)}


def _layouts(model):
    if not model.config.is_encoder_decoder:  # transformers lists some decoders with an audio tower here too.
        return {"right-padded": right_padded_batch, "left-padded": left_padded_batch}
    return {f"{side}-padded": functools.partial(_batch, side=side) for side in ("right", "left")}


def sweep_seq2seq(model_type, dtype):
    la.deactivate()
    try:
        require_tiny(model_type, AutoModelForSeq2SeqLM)
        model = tiny_model(model_type, AutoModelForSeq2SeqLM, dtype)
        layouts = _layouts(model)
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
        SKIPPED_IN_SEQ2SEQ: why_padding_stays(skipped, failing),
        UNCOMPUTED_IN_SEQ2SEQ: why_padding_stays(uncomputed, failing),
        PLANS_IN_SEQ2SEQ: "; ".join(f"{x.name}: {x.reason}" for x in report.layers if x.unplanned_calls) or None,
    }
    misses = {Symbol(kind, type(model).__module__, type(model).__name__): why for kind, why in reasons.items()}
    lines = [f"{name}: {problem}" for name, problem in differences.items()]
    lines += [f"(stock cannot be compared when {', '.join(failing)})"] * bool(failing)
    return Outcome(model_type, DIFFERS if differences else SAME, "\n".join(lines), set(kernel_calls(report)), misses)
