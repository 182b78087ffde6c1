"""Tiny random models of any architecture, and batches for them."""

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from tests.support.compare import DEVICE
from tests.support.configs import FIRST_SPECIAL_TOKEN, tiny_config

IS_STACKED = not transformers.__version__.startswith("4.")
stacked_only = pytest.mark.skipif(not IS_STACKED, reason="transformers 4 has no experts implementations")


def tiny_model(
    model_type, auto_class=AutoModelForCausalLM, dtype=torch.float32, device=DEVICE, seed=0, **config_overrides
):
    """A model in training mode. Dropout is off unless `keep_dropout=True` or an override sets it."""
    config = tiny_config(model_type, **config_overrides)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = build(config, auto_class, dtype)
        _randomise(model)
    return model.to(device).train()


def build(config, auto_class=AutoModelForCausalLM, dtype=torch.float32):
    model_class = auto_class._model_mapping.get(type(config), None)
    text_config = getattr(config, "text_config", None)
    # transformers 4 does not pick the text part itself for a class that takes nothing else.
    if text_config is not None and getattr(model_class, "config_class", None) is type(text_config):
        return model_class._from_config(text_config, dtype=dtype)
    return auto_class.from_config(config, dtype=dtype)


@torch.no_grad()
def _randomise(model):
    """Stock initialisation hides faults: norm weights of one, biases of zero, attention that is all but uniform."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            noise = 0.1 * torch.randn(parameter.shape)
            parameter.copy_(noise if parameter.dim() > 1 else parameter + noise)


def tiny_batch(model, batch_size=2, length=12, seed=0):
    """Random `input_ids`, and `labels` with the first two of each row ignored."""
    highest = min(FIRST_SPECIAL_TOKEN, model.config.get_text_config().vocab_size)
    input_ids = torch.randint(4, highest, (batch_size, length), generator=torch.Generator().manual_seed(seed))
    labels = input_ids.clone()
    labels[:, :2] = -100
    return {"input_ids": input_ids.to(model.device), "labels": labels.to(model.device)}
