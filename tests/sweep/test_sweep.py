"""The sweep's own parts: it must count honestly, and notice a fault."""

import contextlib

import pytest
import torch

import liger_autopatch as la
from tests.support.models import tiny_batch, tiny_model
from tests.support.steps import step_differences
from tests.sweep.census import Symbol, called_symbols
from tests.sweep.coverage import failures
from tests.sweep.docs import MARKER, write_docs
from tests.sweep.one_model import sweep_model
from tests.sweep.outcome import CRASHED, FUSED_LOSS, NO_STOCK, SAME, Outcome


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
