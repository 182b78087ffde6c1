"""What stock saves only a copy of may change before backward."""

import pytest
import torch
from transformers import StaticCache

from tests.habits.harness import assert_like_stock
from tests.ops.attention.pattern.harness import EAGER, small


@pytest.mark.parametrize("change", [lambda sinks: sinks.data.add_(1), lambda sinks: sinks.detach().add_(1)])
def test_the_sinks_change(change):
    def code(run):
        loss = run.model(**run.batch).loss
        change(run.model.model.layers[0].self_attn.sinks)
        loss.backward()
        return run.gradients()

    assert_like_stock(code, small("gpt_oss", **EAGER), {"attention"}, "attention")


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_training_in_chunks_through_a_static_cache(backend):
    def code(run):
        tokens, cache = run.batch["input_ids"], StaticCache(config=run.model.config, max_cache_len=16)
        mask = torch.ones_like(tokens)
        mask[0, :2] = 0
        for start, end in ((0, 4), (4, 7)):
            logits = run.model(tokens[:, start:end], attention_mask=mask[:, :end], past_key_values=cache).logits
        logits.square().sum().backward()
        return run.gradients()

    model = small(attn_implementation=backend, num_attention_heads=4, num_key_value_heads=2)
    assert_like_stock(code, model, {"attention"}, "attention")
