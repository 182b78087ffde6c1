"""Runs a script that generates, with `decode` and as stock, and compares all that it returns."""

import copy
import inspect

import pytest
import torch
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

import liger_autopatch as la
from tests.batch.harness import small
from tests.graphs.harness import assert_close
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE
from tests.support.decoding import decoded, prompts, reasons


def require(family, is_hybrid=False):
    from transformers import cache_utils

    if family not in CONFIG_MAPPING_NAMES or (is_hybrid and not hasattr(cache_utils, "LinearAttentionLayer")):
        pytest.skip("this transformers lacks the model, or gives it a cache of its own")


def model_of(family="llama", layers=2, **options):
    return small(family, **{"num_hidden_layers": layers, **options}).eval()


def with_lora(model, **options):
    from peft import LoraConfig, get_peft_model

    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return get_peft_model(model, LoraConfig(**settings | options))


def cache_keyword(model):
    inner = model.get_base_model() if hasattr(model, "peft_config") else model
    return "cache" if "cache" in inspect.signature(inner.forward).parameters else "past_key_values"


def cache_of(outputs):
    return outputs["cache"] if "cache" in outputs else outputs["past_key_values"]


def contents(cache):
    """Copies of the cache's tensors, and its length."""
    names = ("keys", "values", "conv_states", "recurrent_states")
    has_keys = any(hasattr(layer, "keys") for layer in cache.layers)
    return [
        has_keys and cache.get_seq_length(),
        *[copy.deepcopy(getattr(x, name, None)) for x in cache.layers for name in names],
    ]


class Loop:
    """A hand-written loop over the cache, which feeds the model fixed tokens."""

    def __init__(self, model, batch=None, **options):
        batch = batch or prompts()
        self.model, self.mask, self.options = model, batch["attention_mask"], options
        with torch.no_grad():
            self.cache = cache_of(model(**batch, use_cache=True))

    def call(self, **options):
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        tokens = (torch.arange(len(self.mask), device=DEVICE)[:, None] + 3 * self.mask.shape[1]) % 20 + 4
        given = {"attention_mask": self.mask, "position_ids": self.mask.sum(1, keepdim=True) - 1, "use_cache": True}
        with torch.no_grad():
            return self.model(tokens, **given | {cache_keyword(self.model): self.cache} | self.options | options)

    def logits(self, count=3):
        return [self.call().logits for _ in range(count)]


def assert_like_stock(script, model, served=None, reason=None, kernels="decode"):
    """`script(model)` returns tensors in lists and dicts. `served` layer calls, or else some, must come from graphs."""
    __tracebackhide__ = True
    la.deactivate()
    found = []
    for is_ours in (False, True):
        if is_ours:
            activate_afresh(kernels)
        torch.manual_seed(1)
        found.append([script(own := copy.deepcopy(model)), torch.rand(4, device=DEVICE)])
    assert_close(found[1], found[0], 2e-5)
    assert decoded() if served is None else decoded() == served, f"{decoded()} calls served: {reasons()}"
    assert reason is None or reason in reasons(), reasons()
    return own
