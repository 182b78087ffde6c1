"""Calls that stay stock give stock's bits, and the report gives the reason."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from liger_autopatch import reporting
from liger_autopatch.core import runtime
from tests.ops.attention.pattern.harness import (
    EAGER,
    LENGTH,
    assert_only_the_kernel_ran,
    assert_same_bits,
    assert_stock_because,
    batches,
    build,
    calls,
    inside_a_model,
    masks_given_to,
    padding,
    reasons,
    small,
)
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE
from tests.support.models import tiny_batch
from tests.support.steps import run_step


def test_holes_stay_stock():
    model = small()
    assert_same_bits(model, batches("middle")(model))
    assert_stock_because("holes")


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_custom_mask_stays_stock(dtype):
    model, mask = small(), torch.rand(2, 1, LENGTH, LENGTH, device=DEVICE)
    assert_same_bits(model, batches("dense", attention_mask=mask > 0.2 if dtype == torch.bool else mask)(model))
    assert_stock_because("did not make it")


def test_a_hook_that_edits_the_mask_is_obeyed():
    def hide_a_key(module, args, kwargs):
        kwargs["attention_mask"][..., 2] = False

    model = small()
    model.model.layers[0].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    assert_same_bits(model, batches("right")(model))
    assert_stock_because("edit")


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_dropout_draws_stocks_numbers(backend):
    model = small(attention_dropout=0.3, attn_implementation=backend)
    assert_same_bits(model, batches("right")(model))
    assert_stock_because("dropout")
    run_step(model.eval(), batches("right")(model))
    assert calls()[0] == 1


def test_where_padding_is_skipped_dropout_uses_the_kernel():
    model = small(attention_dropout=0.3)
    activate_afresh("attention,unpad")
    model.model(tiny_batch(model)["input_ids"], attention_mask=padding("right"))
    assert_only_the_kernel_ran()


def test_rows_with_no_key_in_fp16_eager_stay_stock():
    model = small(dtype=torch.float16, **EAGER)
    assert_same_bits(model, batches("left")(model))
    assert_stock_because("sees no key")


def test_a_chosen_sdpa_backend_is_kept():
    model = small()
    with sdpa_kernel(SDPBackend.MATH):
        assert_same_bits(model, batches("right")(model))
    assert_stock_because("was chosen")


def test_a_replaced_sdpa_is_kept(monkeypatch):
    model, stock = small(), F.scaled_dot_product_attention
    run_step(model, batches("right")(model))
    reporting.reset()
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *args, **kwargs: 2 * stock(*args, **kwargs))
    assert_same_bits(model, batches("right")(model))
    assert_stock_because("replaced")


def test_another_backend_is_named_in_the_report():
    with inside_a_model():
        build(kind="flex_attention")
    assert "flex attention backend was chosen" in reasons()


def test_small_sizes_stay_stock(monkeypatch):
    monkeypatch.setattr(runtime, "THRESHOLDS", True)
    model = small()
    masks = masks_given_to(model.model.layers[0])
    assert_same_bits(model, batches("right")(model))
    assert_stock_because("at this size")
    assert type(masks[-1]) is torch.Tensor
