"""The sweep's own parts: it must count honestly, and notice a fault."""

import contextlib
import itertools
from dataclasses import replace

import pytest
import torch

import liger_autopatch as la
from tests.support.layouts import left_padded_batch, packed_batch
from tests.support.models import tiny_batch, tiny_model
from tests.support.steps import step_differences
from tests.sweep import journal
from tests.sweep.census import Symbol, called_symbols
from tests.sweep.coverage import failures
from tests.sweep.docs import MARKER, write_docs
from tests.sweep.images import sweep_images
from tests.sweep.one_model import sweep_model
from tests.sweep.outcome import (
    BATCHES,
    CRASHED,
    DENSE,
    FUSED_LOSS,
    IMAGES,
    NO_STOCK,
    SAME,
    SEQ2SEQ,
    SKIPPED_PADDING,
    Outcome,
)
from tests.sweep.seq2seq import sweep_seq2seq
from tests.sweep.training import Copies


@pytest.mark.parametrize(
    ("model_type", "names"),
    [
        ("llama", {"LlamaRMSNorm", "LlamaMLP", "apply_rotary_pos_emb"}),
        ("phi3", {"Phi3RMSNorm", "Phi3MLP", "apply_rotary_pos_emb"}),
        ("cohere", {"CohereMLP", "apply_rotary_pos_emb"}),
        ("gpt2", set()),
    ],
)
def test_census_finds_what_a_model_calls(model_type, names):
    model = tiny_model(model_type)
    assert {symbol.name for symbol in called_symbols(model, tiny_batch(model))} == names


def test_llama_has_no_miss():
    outcome = sweep_model("llama", torch.float32)
    assert outcome.status == SAME, outcome.detail
    assert list(outcome.misses.values()) == [None] * 5


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.0001), (torch.bfloat16, 1.1)], ids=str)
def test_comparison_notices_one_gradient_that_is_slightly_wrong(monkeypatch, dtype, factor):
    model, is_stock = tiny_model("llama", dtype=dtype), []
    model.model.norm.weight.register_hook(lambda gradient: gradient if is_stock else gradient * factor)

    @contextlib.contextmanager
    def stock():
        is_stock.append(True)
        yield
        is_stock.pop()

    monkeypatch.setattr(la, "disabled", stock)
    assert list(step_differences(model)) == ["gradient of model.norm.weight"]


@pytest.mark.parametrize("make_batch", [left_padded_batch, packed_batch])
def test_training_notices_a_model_that_loses_the_layout_at_a_later_step(make_batch):
    copies, calls = Copies(tiny_model("llama")), itertools.count(1)

    def forget(_model, args, batch):
        if next(calls) > 2:
            batch = {name: value for name, value in batch.items() if name not in ("attention_mask", "position_ids")}
        return args, batch

    copies.ours.register_forward_pre_hook(forget, with_kwargs=True)
    before = copies.ours.lm_head.weight.clone()
    assert "step 3, gradient of lm_head.weight" in copies.train(make_batch, steps=3)
    assert not torch.equal(before, copies.ours.lm_head.weight)


def test_logits_are_judged_at_padded_positions_too():
    copies = Copies(tiny_model("llama"))
    batch = left_padded_batch(copies.ours)
    for spoilt, expected in (
        (1 - batch["attention_mask"], ["padded positions' logits"]),
        (batch["attention_mask"], ["logits"]),
    ):
        with copies.ours.lm_head.register_forward_hook(lambda _, __, logits, s=spoilt: logits + 1e-3 * s[..., None]):
            assert list(copies.predict(batch)) == expected


def _padding_outcomes(kept):
    symbol = Symbol(SKIPPED_PADDING, "m", "Head")
    return [Outcome(f"m{n}", SAME, misses={symbol: "it mixes documents" if n < kept else None}) for n in range(10)]


def test_four_fifths_of_the_models_with_the_interface_must_skip_their_padding():
    without_interface = [Outcome("other", SAME)]
    assert failures(_padding_outcomes(kept=2) + without_interface, True, BATCHES) == []
    assert failures(_padding_outcomes(kept=3), True, BATCHES) == ["skipped padding: 7 of 10 (70.0%), under 80%"]


@pytest.mark.slow
def test_an_image_text_type_has_no_miss(tmp_path):
    outcome, page = sweep_images("qwen3_vl", torch.float32), tmp_path / "models.md"
    assert (outcome.status, *outcome.misses.values()) == (SAME, None, None, None), outcome
    page.write_text(MARKER)
    write_docs([outcome], "a test", page, IMAGES)
    write_docs(_padding_outcomes(kept=2), "a test", page, BATCHES)
    assert "| skipped padding, with images | 1 of 1 (100.0%) | 70% |" in page.read_text()


@pytest.mark.slow
def test_a_sequence_to_sequence_type_has_no_miss(tmp_path):
    outcome, page = sweep_seq2seq("bart", torch.float32), tmp_path / "models.md"
    assert (outcome.status, *outcome.misses.values()) == (SAME, None, None, None), outcome
    page.write_text(MARKER)
    write_docs([outcome], "a test", page, SEQ2SEQ)
    assert "| skipped padding, in sequence-to-sequence types | 1 of 1 (100.0%) | 70% |" in page.read_text()


def test_each_check_rewrites_only_its_own_part_of_the_docs(tmp_path):
    page = tmp_path / "models.md"
    page.write_text(f"Introduction\n{MARKER}\n")
    write_docs(_outcomes(missed=1), "the first run", page)
    write_docs(_padding_outcomes(kept=2), "the second run", page, BATCHES)
    assert "the first run" in page.read_text()
    write_docs(_outcomes(missed=1), "the third run", page)
    text = page.read_text()
    assert "the first run" not in text and text.index("the third run") < text.index("the second run")
    assert "| it mixes documents | m0, m1 |" in text


def test_a_journal_returns_the_outcomes_of_the_same_check_and_setting(tmp_path):
    path, outcome = tmp_path / "journal", replace(_padding_outcomes(kept=1)[0], kernels={"rope"})
    assert journal.read(path, BATCHES, "here") == {}
    journal.append(path, BATCHES, "here", outcome)
    assert journal.read(path, BATCHES, "here") == {"m0": outcome}
    assert journal.read(path, BATCHES, "elsewhere") == journal.read(path, DENSE, "here") == {}


def _outcomes(missed):
    return [
        Outcome(f"m{n}", SAME, misses={Symbol(FUSED_LOSS, "m", "Head"): "a | b" if n < missed else None})
        for n in range(20)
    ]


def test_a_shortfall_a_crash_or_too_few_models_fail_the_sweep():
    assert failures(_outcomes(missed=1), complete=True) == []
    assert failures(_outcomes(missed=2), complete=True) == ["fused loss: 18 of 20 (90.0%), under 95%"]
    assert failures([*_outcomes(0), Outcome("x", CRASHED)], complete=True) == ["x crashed"]
    assert failures([Outcome("x", NO_STOCK)], complete=True) == ["under 85% of the types run stock"]


def test_docs_keep_their_introduction_and_list_each_miss(tmp_path):
    page = tmp_path / "models.md"
    page.write_text(f"Introduction\n{MARKER}\nstale")
    write_docs(_outcomes(missed=1), "a test", page)
    text = page.read_text()
    assert text.startswith("Introduction\n") and "stale" not in text
    assert "| fused loss | m0 | a \\| b |" in text
