"""Models whose attention function takes a bias."""

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

import liger_autopatch as la
from tests.ops.attention.pattern.harness import assert_only_the_kernel_ran, calls, padding, reasons
from tests.support.activation import activate_afresh
from tests.support.models import tiny_batch, tiny_model
from tests.support.seq2seq import needs_t5_interface
from tests.support.steps import step_differences

pytestmark = needs_t5_interface


def t5(**config):
    return tiny_model("t5", AutoModelForSeq2SeqLM, num_layers=2, num_decoder_layers=1, num_heads=2, **config)


def batches(**more):
    def make_batch(model, seed=0):
        labels = tiny_batch(model, length=7, seed=seed)["labels"]
        return tiny_batch(model, seed=seed) | {"attention_mask": padding("right"), "labels": labels} | more

    return make_batch


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_t5_learns_its_bias_through_the_kernel(backend, launches):
    activate_afresh("attention")
    assert not step_differences(t5(attn_implementation=backend), batches())
    assert_only_the_kernel_ran()
    assert "attention_backward_bias" in launches


def test_a_query_that_sees_no_key_stays_stock():
    activate_afresh("attention")
    assert not step_differences(t5(), batches(decoder_attention_mask=padding("left")[:, :7]))
    assert calls()[0] and calls()[1] and "sees no key" in reasons()


def test_weights_that_a_script_reads_have_the_bias():
    model, kept = t5(attn_implementation="eager"), []
    attention = model.encoder.block[0].layer[0].SelfAttention
    hidden = torch.randn(2, 12, model.config.d_model, device=model.device)
    for kernels in ("attention", "rms_norm"):
        activate_afresh(kernels)
        weights = attention(hidden)[2]
        table = attention.relative_attention_bias.weight
        kept.append((weights + 0, *torch.autograd.grad(weights.square().sum(), table)))
        assert bool(calls()[0]) == (kernels == "attention"), la.report()
    torch.testing.assert_close(*kept)
