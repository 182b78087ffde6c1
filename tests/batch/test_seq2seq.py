"""Encoder-decoders skip their encoder's padding, which the decoder's cross attention is shown not to read."""

import dataclasses
import functools

import pytest
import torch

import liger_autopatch as la
from liger_autopatch import reporting
from liger_autopatch.ops.attention import operation as attention
from tests.batch.harness import BACKWARD, KEPT, KERNELS, NEVER, assert_stocks, expecting, reasons, step, trainers_loss
from tests.support.activation import activate_afresh
from tests.support.seq2seq import needs_t5_interface, seq2seq_batch, tiny_seq2seq

pytestmark = [needs_t5_interface, pytest.mark.usefixtures("quick_attention")]


def everything(model, batch):
    outputs = model(**batch)
    return {"loss": outputs.loss, "logits": outputs.logits + 0, "encoded": outputs.encoder_last_hidden_state}


def check(model, script, mode, reason="", change=lambda batch: batch, **shape):
    __tracebackhide__ = True
    activate_afresh(KERNELS)
    assert_stocks(model, lambda seed: change(seq2seq_batch(seed=seed, **shape)), script, mode, reason)


@pytest.mark.parametrize(
    ("model_type", "backend", "side"),
    [("t5", "sdpa", "right"), ("t5", "sdpa", "left"), ("t5", "eager", "right"), ("bart", "sdpa", "right")],
)
def test_both_ways_of_skipping(model_type, backend, side):
    model = tiny_seq2seq(model_type, 3, 1, attn_implementation=backend)
    check(model, trainers_loss, NEVER, side=side)
    check(model, everything, BACKWARD, side=side)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_under_checkpointing(is_reentrant):
    model = tiny_seq2seq("t5", 3, 1)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    check(model, trainers_loss, NEVER)
    check(model, everything, BACKWARD)


def test_verification_compares_the_flat_row_and_its_attention(monkeypatch):
    activate_afresh(KERNELS)
    monkeypatch.setattr(reporting, "settings", dataclasses.replace(reporting.settings, verify=9))
    with expecting(NEVER):
        step(tiny_seq2seq("t5", 2, 1), seq2seq_batch(), trainers_loss)
    assert {entry.kernel for entry in la.report().symbols if entry.verified_calls} == {"unpad", "attention"}
    assert reporting.NOT_VERIFIED not in str(la.report())


def test_rows_with_one_task_prefix_share_nothing():
    def with_prefix(seed):
        batch = seq2seq_batch((9, 6, 7), seed=seed)
        batch["input_ids"][:, :5] = batch["input_ids"][0, :5]
        return batch

    activate_afresh(f"{KERNELS},shared_prefix")
    for script, mode in ((trainers_loss, NEVER), (everything, BACKWARD)):
        assert_stocks(tiny_seq2seq("t5", 2, 1), with_prefix, script, mode)
    assert not any(entry.shared_tokens for entry in la.report().symbols)


def test_with_lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules=["q", "k", "v"], init_lora_weights=False)
    check(peft.get_peft_model(tiny_seq2seq("t5"), config), trainers_loss, NEVER)


def test_a_decoder_that_may_drop_its_layers_proves_nothing():
    activate_afresh(KERNELS)
    with expecting(BACKWARD):
        step(tiny_seq2seq("bart", 1, 1, decoder_layerdrop=1e-9), seq2seq_batch(), trainers_loss)
    assert "does not always run all of its layers" in reasons()


@pytest.mark.parametrize(("model_type", "backend"), [("t5", "sdpa"), ("bart", "eager")])
def test_a_row_with_no_source_lets_the_decoder_read_the_padding(model_type, backend):
    model = tiny_seq2seq(model_type, 2, 1, attn_implementation=backend)
    # Whether a gradient then reaches the padding depends on SDPA's backend.
    check(model, trainers_loss, {KEPT, BACKWARD}, "one row is all padding", sources=(9, 0, 5))


def test_a_decoder_with_a_mask_and_the_encoders_length():
    def with_mask(batch):
        return batch | {"decoder_attention_mask": batch["attention_mask"].clone()}

    check(tiny_seq2seq("t5"), trainers_loss, NEVER, change=with_mask, targets=(9, 3, 5))


def test_a_loss_on_the_encoders_padding_reaches_the_bias():
    def script(model, batch):
        found = everything(model, batch)
        return found | {"loss": found["loss"] + found["encoded"].square().mean()}

    check(tiny_seq2seq("t5", 2, 1), script, KEPT, "a gradient reaches")


def test_a_hook_in_the_decoder_gets_stocks_padding():
    model, seen = tiny_seq2seq("t5", 2, 1), []
    model.decoder.block[0].layer[1].EncDecAttention.k.register_forward_hook(lambda _, x, y: seen.append(y.detach()))
    activate_afresh(KERNELS)
    with expecting(BACKWARD):
        step(model, seq2seq_batch(), trainers_loss)
    with la.disabled():
        step(model, seq2seq_batch(), trainers_loss)
    torch.testing.assert_close(*seen)


def test_a_decoder_that_is_not_told_of_the_padding_gets_it():
    model = tiny_seq2seq("bart", 1, 1)
    decoder = model.model.decoder
    decoder.forward = functools.partial(_without_encoder_mask, decoder)
    check(model, trainers_loss, KEPT)


def _without_encoder_mask(decoder, *args, **kwargs):
    return type(decoder).forward(decoder, *args, **kwargs | {"encoder_attention_mask": None})


def test_all_attention_draws_its_own_dropout_and_the_same_in_both_ways(monkeypatch):
    model, rates, run = tiny_seq2seq("t5", dropout_rate=0.2), [], attention.run
    monkeypatch.setattr(attention, "run", lambda options, *rest: rates.append(options.dropout) or run(options, *rest))
    activate_afresh(KERNELS)
    found = []
    for mode, script in ((NEVER, trainers_loss), (BACKWARD, everything)):
        torch.manual_seed(3)
        with expecting(mode):
            results = step(model, seq2seq_batch(), script)
        found.append({name: x for name, x in results.items() if name not in ("logits", "encoded")})
        assert rates[:6] == [0.2] * 6 and not any(x.stock_calls for x in la.report().symbols if x.kernel == "attention")
    torch.testing.assert_close(*found)
