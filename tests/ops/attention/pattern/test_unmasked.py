"""SDPA without a mask gets the kernel once its lengths turn out to vary."""

import pytest
import torch
from transformers import BartConfig, BartForConditionalGeneration

from liger_autopatch.ops.attention import unmasked
from tests.graphs.harness import replays
from tests.ops.attention.pattern.harness import assert_same_bits, calls, small
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE
from tests.support.graphs import forced_replay
from tests.support.steps import assert_step_matches_stock, run_step


@pytest.fixture
def cudnn(monkeypatch):
    """The tests keep cuDNN itself off, and a CPU has none."""
    monkeypatch.setattr(unmasked, "goes_to_cudnn", lambda q: True)


def batch(length, source=None):
    def make(model, seed=0):
        generator = torch.Generator().manual_seed(seed)
        ids, labels = (torch.randint(4, 50, (2, n), generator=generator).to(DEVICE) for n in (source or length, length))
        # Without a mask of ones, transformers 4 builds a dense mask in case the rows are packed.
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels, "use_cache": False}

    return make


def after_three_lengths(model, source=None):
    for length in (4, 5, 6):
        run_step(model, batch(length, source)(model))
    assert not calls()[0]
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_fourth_length_gets_the_kernel_and_the_first_three_stay_stock(cudnn, dtype, checkpointing):
    model = small(dtype=dtype)
    if checkpointing:
        model.gradient_checkpointing_enable()
    assert_step_matches_stock(after_three_lengths(model), batch(9))
    on_kernel = calls()[0]
    assert_same_bits(model, batch(5)(model))
    assert on_kernel and calls()[0] == on_kernel


def test_each_kind_of_call_is_judged_apart(cudnn):
    """The encoder's length is constant, as in speech models. Only the decoder's two kinds of attention vary."""
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = BartConfig(vocab_size=64, encoder_attention_heads=2, decoder_attention_heads=2, dropout=0.0, **sizes)
    model = after_three_lengths(BartForConditionalGeneration(config).to(DEVICE), source=11)
    stock_calls = calls()[1]
    run_step(model, batch(9, 11)(model))
    assert calls() == (2, stock_calls + 1)
    assert_step_matches_stock(model, batch(9, 11))


def test_a_module_that_stops_being_causal_is_followed(cudnn):
    model = after_three_lengths(small())
    model.model.layers[0].self_attn.is_causal = False
    for length in (4, 5, 6, 9):
        assert_step_matches_stock(model, batch(length))
    assert calls()[0]


def test_dropout_keeps_stocks_masks(cudnn):
    model = after_three_lengths(small(attention_dropout=0.5, keep_dropout=True))
    assert_same_bits(model, batch(9)(model))
    assert not calls()[0]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_replayed_layers(cudnn, checkpointing):
    activate_afresh("attention,replay")
    model = small(num_hidden_layers=2)
    if checkpointing:
        model.gradient_checkpointing_enable()
    with forced_replay():
        for length in (4, 20, 36, 52, 50, 51, 52):
            assert_step_matches_stock(model, batch(length))
    assert calls()[0] and replays()


@pytest.mark.gpu
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_only_cudnns_calls_are_taken(is_deterministic):
    q = torch.empty(1, 2, 8, 64, dtype=torch.bfloat16, device=DEVICE)
    assert not unmasked.goes_to_cudnn(q)
    try:
        torch.backends.cuda.enable_cudnn_sdp(True)
        torch.use_deterministic_algorithms(is_deterministic)
        is_hopper = torch.cuda.get_device_capability()[0] == 9
        assert unmasked.goes_to_cudnn(q) == (is_hopper and not is_deterministic)
        assert not unmasked.goes_to_cudnn(q.float())
    finally:
        torch.backends.cuda.enable_cudnn_sdp(False)
        torch.use_deterministic_algorithms(False)
