"""Encoder-decoder models, and padded batches for them."""

import inspect

import pytest
from transformers.integrations.sdpa_attention import sdpa_attention_forward

needs_t5_interface = pytest.mark.skipif(
    "position_bias" not in inspect.signature(sdpa_attention_forward).parameters,
    reason="in this transformers, T5 does not call an attention function",
)
