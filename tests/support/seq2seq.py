"""Encoder-decoder models, and padded batches for them."""

import inspect

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tests.support.compare import DEVICE
from tests.support.configs import FIRST_SPECIAL_TOKEN
from tests.support.models import tiny_model

needs_t5_interface = pytest.mark.skipif(
    "position_bias" not in inspect.signature(sdpa_attention_forward).parameters,
    reason="in this transformers, T5 does not call an attention function",
)


def tiny_seq2seq(model_type, encoder_layers=2, decoder_layers=2, **config):
    """Two heads, since attention in Triton's interpreter is what these tests spend their time on."""
    sizes = {"encoder_layers": encoder_layers, "decoder_layers": decoder_layers}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    if "t5" in model_type:
        sizes = {"num_layers": encoder_layers, "num_decoder_layers": decoder_layers, "num_heads": 2}
    return tiny_model(model_type, AutoModelForSeq2SeqLM, **sizes, decoder_start_token_id=0, **config)


def seq2seq_batch(sources=(9, 3, 5), targets=(6, 4, 2), seed=0, side="right", pad=0):
    """Rows of these lengths, as `DataCollatorForSeq2Seq` pads them: the decoder gets no mask."""
    generator = torch.Generator().manual_seed(seed)
    mask, has_label = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None] for lengths in (sources, targets))
    mask = mask if side == "right" else mask.flip(1)
    ids, labels = (torch.randint(4, FIRST_SPECIAL_TOKEN, x.shape, generator=generator) for x in (mask, has_label))
    batch = {
        "input_ids": ids.masked_fill(~mask, pad),
        "attention_mask": mask.long(),
        "labels": labels.masked_fill(~has_label, -100),
    }
    return {name: x.to(DEVICE) for name, x in batch.items()}
