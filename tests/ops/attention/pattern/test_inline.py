"""Models that write their attention out in the module, with ALiBi as its bias."""

import dataclasses

import pytest
import torch

import liger_autopatch as la
from liger_autopatch import reporting
from tests.ops.attention.pattern.harness import (
    assert_only_the_kernel_ran,
    assert_same_bits,
    assert_stock_because,
    batches,
    calls,
)
from tests.support.activation import activate_afresh
from tests.support.models import tiny_model
from tests.support.steps import step_differences

bloom = pytest.importorskip("transformers.models.bloom.modeling_bloom")
pytestmark = pytest.mark.skipif(not hasattr(bloom, "create_causal_mask"), reason="its Bloom builds a mask of its own")
SIZES = {"bloom": {"n_layer": 1, "n_head": 2}, "mpt": {"n_layers": 1, "n_heads": 2}}


def alibi_model(model_type="bloom", dtype=torch.float32, **config):
    activate_afresh("attention")
    return tiny_model(model_type, dtype=dtype, **SIZES[model_type], **config)


@pytest.mark.parametrize(
    ("model_type", "layout", "dtype"),
    [
        ("bloom", "right", torch.float32),
        ("bloom", "left", torch.float32),
        ("bloom", "dense", torch.bfloat16),
        ("mpt", "right", torch.float32),
        ("mpt", "dense", torch.bfloat16),
    ],
)
def test_alibi_goes_to_the_kernel(model_type, layout, dtype, launches):
    assert not step_differences(alibi_model(model_type, dtype), batches(layout))
    assert_only_the_kernel_ran()
    assert "attention_backward_keys" in launches


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_under_checkpointing(is_reentrant):
    model = alibi_model()
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert not step_differences(model, batches("right"))
    assert_only_the_kernel_ran()


def test_verification_compares_it_with_the_modules_own_steps(monkeypatch):
    model = alibi_model()
    monkeypatch.setattr(reporting, "settings", dataclasses.replace(reporting.settings, verify=1))
    model(**batches("left")(model)).loss.backward()
    assert_only_the_kernel_ran()
    assert any(entry.verified_calls for entry in la.report().symbols if entry.name == "BloomAttention")


def test_dropout_draws_stocks_numbers():
    model = alibi_model(attention_dropout=0.3)
    assert_same_bits(model, batches("right")(model))
    assert_stock_because("dropout")


def test_a_query_that_masked_fill_leaves_no_key_stays_stock():
    model = alibi_model("mpt")
    assert_same_bits(model, batches("left")(model))
    assert_stock_because("sees no key")


@pytest.mark.parametrize("path", ["self_attention", "self_attention.attention_dropout"])
def test_a_hook_gets_stocks_weights(path):
    model, seen = alibi_model(), []
    model.transformer.h[0].get_submodule(path).register_forward_hook(lambda _, x, y: seen.append(y))
    assert_same_bits(model, batches("right")(model))
    assert_stock_because("hook")
    torch.testing.assert_close(*seen, rtol=0, atol=0)


def test_a_hook_on_the_layer_can_read_the_weights():
    model, seen = alibi_model(), []
    model.transformer.h[0].register_forward_hook(lambda _, x, y: seen.append(y[1] + 0))
    batch = batches("right")(model)
    model(**batch)
    with la.disabled():
        model(**batch)
    assert calls()[0] == 1
    torch.testing.assert_close(*seen)
