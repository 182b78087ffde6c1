"""Trains one sequence-to-sequence type on padded batches, and notes how its padding and its layers are treated."""

import functools

from transformers import AutoModelForSeq2SeqLM

from tests.support.layouts import left_padded_batch, right_padded_batch
from tests.support.models import tiny_model
from tests.support.seq2seq import seq2seq_batch
from tests.sweep.one_model import require_tiny
from tests.sweep.outcome import (
    PLANS_IN_SEQ2SEQ,
    SKIPPED_IN_SEQ2SEQ,
    UNCOMPUTED_IN_SEQ2SEQ,
)
from tests.sweep.padded import sweep_padded


def _batch(model, side, seed=0):
    """Models differ in how they would shift the labels, so the decoder's ids are given."""
    batch = seq2seq_batch((12, 3, 7), (6, 4, 2), seed, side, getattr(model.config, "pad_token_id", None) or 0)
    return batch | {"decoder_input_ids": batch["labels"].clamp(min=4).roll(1, 1)}


def _layouts(model):
    if not model.config.is_encoder_decoder:  # transformers lists some decoders with an audio tower here too.
        return {"right-padded": right_padded_batch, "left-padded": left_padded_batch}
    return {f"{side}-padded": functools.partial(_batch, side=side) for side in ("right", "left")}


def sweep_seq2seq(model_type, dtype):
    def build():
        require_tiny(model_type, AutoModelForSeq2SeqLM)
        model = tiny_model(model_type, AutoModelForSeq2SeqLM, dtype)
        return model, _layouts(model)

    kinds = SKIPPED_IN_SEQ2SEQ, UNCOMPUTED_IN_SEQ2SEQ, PLANS_IN_SEQ2SEQ
    return sweep_padded(model_type, build, kinds, lacks_plan=lambda layer: layer.unplanned_calls)
