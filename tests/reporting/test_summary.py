"""The summary comes once, when the job has settled, and names only what costs the job most."""

import re
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model

import liger_autopatch as la
from liger_autopatch import reporting
from liger_autopatch.reporting import announcing, summary
from liger_autopatch.reporting.records import Entry, LogitsEntry, Report
from tests.batch.harness import BACKWARD, MODES, NEVER, padded, small, step
from tests.support.activation import activate_afresh
from tests.support.blocks import RMSNorm, applied, hidden
from tests.support.models import tiny_batch, tiny_model


@pytest.fixture
def said(capsys, monkeypatch):
    """Returns the messages since it was last called. Three quiet passes settle a job."""
    monkeypatch.setattr(summary, "QUIET_PASSES", 3)
    yield lambda: re.findall(r"(?m)^liger-autopatch: (.*(?:\n  .*)*)", capsys.readouterr().err)
    reporting.reset()


def test_it_waits_for_a_kernel_that_starts_later_and_never_comes_again(said):
    model = tiny_model("llama", num_hidden_layers=1)
    activate_afresh("rms_norm,fused_logprobs")
    for _ in range(4):  # The loss's kernel first runs after the first pass has returned.
        model(tiny_batch(model)["input_ids"]).logits.logsumexp(-1).sum()
    assert not said()
    model(tiny_batch(model)["input_ids"])
    assert said() == ["running rms_norm, fused_logprobs"]
    for _ in range(5):
        model.double()(tiny_batch(model)["input_ids"])
    announcing.finish()
    assert not said() and "float64" in str(la.report())


def test_evaluation_and_recomputation_do_not_settle_a_job(said):
    model = tiny_model("llama", num_hidden_layers=4, use_cache=False).train()
    model.gradient_checkpointing_enable()
    activate_afresh("rope")
    with torch.no_grad():
        for _ in range(5):
            model(**tiny_batch(model))
    model(**tiny_batch(model)).loss.backward()
    assert not said()


def test_a_job_that_never_trains_gets_it_in_time(said, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(summary, "time", clock)
    norm = applied(RMSNorm())
    with torch.no_grad():
        norm(hidden())
        assert not said()
        clock.monotonic = lambda: summary.MOST_SECONDS
        norm(hidden())
    assert said() == ["running rms_norm"]


def test_a_job_that_keeps_changing_settles_in_the_end():
    settling = summary.Settling()
    for _ in range(summary.MOST_PASSES):
        assert not settling.is_over()
        settling.note_pass(is_training=True, has_news=True)
    assert settling.is_over()


def test_a_stock_call_that_costs_nothing_is_left_to_the_report(said):
    model = tiny_model("llama", use_cache=False)
    activate_afresh("rms_norm,attention")
    model(tiny_batch(model)["input_ids"])
    announcing.finish()
    assert said() == ["running rms_norm"] and "SDPA is faster where there is no mask (needs no" in str(la.report())


@pytest.mark.parametrize(
    ("modes", "where"), [([NEVER], ""), ([BACKWARD], " in backward"), ([NEVER, BACKWARD], ", some only in backward")]
)
def test_it_gives_the_share_of_all_tokens_that_were_skipped(said, modes, where):
    model = small()
    activate_afresh("attention,unpad")
    for mode in modes:
        step(model, padded(("1" * 24, "1" * 23 + "0")))
        step(model, padded(), MODES[mode])
    announcing.finish()
    (text,), share = said(), f"11% of tokens skipped as padding{where}"
    assert text.splitlines()[:2] == ["running attention, unpad", f"  {share}"] and share in str(la.report())
    assert ("loss = model(**batch).loss" in text) == (BACKWARD in modes)


def test_a_hook_that_keeps_the_padding_is_named_with_its_remedy(said):
    model = small()
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None)
    activate_afresh("attention,unpad,shared_input")
    step(model, padded())
    announcing.finish()
    (text,) = said()
    assert "misses unpad: in a layer, self.mlp.up_proj has a hook\n    remedy: remove the hook" in text
    assert text.count("remedy:") == 1


def entry(kernel, kernel_calls=0, **stock_calls):
    """Each keyword is a reason, with its number of calls."""
    made = Entry("module", "Block", kernel, kernel_calls, sum(stock_calls.values()))
    for reason, calls in stock_calls.items():
        made.note(reason, calls)
    return made


def causes(*entries, **tables):
    lines = summary.summarise(Report([entry("rope", 1), *entries], (), **tables), None).splitlines()
    return [line.strip() for line in lines[1:-1:2]]


def test_a_reference_pass_without_adapters_is_not_called_a_loss(said):
    model = get_peft_model(tiny_model("llama", num_hidden_layers=1), LoraConfig(r=4, target_modules="all-linear"))
    activate_afresh("lora")
    model(**tiny_batch(model))
    with model.disable_adapter():
        model(**tiny_batch(model))
    announcing.finish()
    assert said() == ["running lora"] and "disabled" in str(la.report())


def test_only_the_two_largest_costs_are_named():
    found = causes(entry("rms_norm", a=9), entry("unpad", 1, b=3), entry("moe", c=1), entry("replay", 99, d=1))
    assert found == ["Block misses moe: c", "Block misses unpad (in part): b"]


def test_a_cause_that_costs_several_kernels_is_named_once():
    unpad, replay = {"its Layer has no plan: it is odd": 2}, {"it has no plan: it is odd": 8}
    found = causes(entry("unpad", **unpad), entry("replay", **replay), entry("moe", c=1))
    assert found == ["Block misses unpad, replay: in a layer, it is odd", "Block misses moe: c"]


def test_rare_calls_small_fusions_and_another_packages_kernels_are_not_named():
    replaced = entry("fused_linear_cross_entropy")
    replaced.note("left alone: TRL has replaced it", calls=0)
    assert not causes(entry("replay", 99, a=1), entry("tied_embedding", b=5), replaced)


def test_full_logits_are_named_once_by_the_line_that_builds_them_most():
    built = [LogitsEntry("Model", name, f"train.py:{n}", None, "", n) for name, n in (("cat", 1), ("sort", 5))]
    found = causes(entry("fused_logprobs", needed=6), full_logits=built)
    assert found == ["the full logits were built for sort at train.py:5"]
