"""Each reason in the report has its own count and a remedy."""

from pathlib import Path

import pytest
import torch

import liger_autopatch as la
from liger_autopatch import reporting
from liger_autopatch.graphs.counts import uncounted
from liger_autopatch.graphs.decoding.runs import UNPAID
from liger_autopatch.reporting import remedies
from tests.integrations.loops import padded
from tests.reporting.source_reasons import reasons_in_the_package, reasons_of
from tests.support.activation import activate_afresh
from tests.support.blocks import RMSNorm, applied, hidden, row
from tests.support.models import tiny_batch, tiny_model


def counts(entry):
    return {tally.reason: tally.calls for tally in entry.by_reason}


def test_the_reasons_counts_add_up_to_the_stock_calls():
    norm = applied(RMSNorm())
    norm(hidden())
    for _ in range(3):
        norm(hidden().double())
    with torch.overrides.BaseTorchFunctionMode():
        norm(hidden())
    (written,) = la.report().as_dict()["symbols"]
    assert (written["kernel_calls"], written["stock_calls"]) == (1, 4)
    assert written["by_reason"] == [
        {"reason": "torch.float64 has no kernel", "calls": 3, "remedy": "use bf16, fp16 or fp32"},
        {
            "reason": "a TorchFunctionMode is active",
            "calls": 1,
            "remedy": "train outside the mode, tracer or transform",
        },
    ]
    assert written["reason"] == " | ".join(item["reason"] for item in written["by_reason"])
    reporting.reset()
    assert not counts(reporting.entry(written["module"], written["name"], "rms_norm"))


def test_a_capture_is_not_counted_and_each_replay_is():
    norm = applied(RMSNorm())
    with uncounted() as captured:
        norm(hidden().double())
    entry = row("RMSNorm", "rms_norm")
    assert (entry.stock_calls, *counts(entry).values()) == (0, 0)
    for _ in range(2):
        captured.count()
    assert (entry.stock_calls, *counts(entry).values()) == (2, 2)


def test_reasons_that_differ_in_a_number_take_no_more_memory():
    entry = reporting.Entry("module", "Name", "rope")
    for rows in range(5000):
        entry.note(f"it has {rows} rows")
    assert counts(entry) == {"it has 0 rows": 5000}


@pytest.mark.parametrize(
    ("reason", "remedy"),
    [
        ("its Layer has no plan: self.mlp has a hook", "remove the hook"),
        ("no match: its activation has a hook, and so must be called", "remove the hook"),
        ("no match: it also runs mish", remedies.NO_KERNEL),
        ("it is checkpointed with a KV cache, which a recomputation writes to again", "use_cache=False"),
        ("this release of transformers applies the keys' padding to the queries too", "upgrade transformers"),
        ("one row is all padding, which the decoder's cross attention may then read", "empty examples"),
        (UNPAID, "generate longer texts"),
        ("something unforeseen", remedies.UNKNOWN),
    ],
)
def test_the_remedy_is_for_the_cause(reason, remedy):
    assert remedy in remedies.remedy_for(reason)


def test_every_phrase_with_a_remedy_is_in_some_reason():
    """A reworded reason would otherwise lose its remedy unnoticed."""
    files = [path for path in Path(la.__file__).parent.rglob("*.py") if path.name != "remedies.py"]
    source = "".join(path.read_text("utf-8") for path in files)
    assert not [phrase for phrases in remedies.REMEDIES for phrase in phrases.split("|") if phrase not in source]


def test_no_remedy_is_hidden_by_an_earlier_row():
    reasons = reasons_in_the_package()
    for phrases, remedy in remedies.REMEDIES.items():
        fitting = [reason for reason in reasons if any(phrase in reason for phrase in phrases.split("|"))]
        assert not fitting or remedy in map(remedies.remedy_for, fitting), fitting


@pytest.mark.parametrize(
    ("package", "remedy"),
    [
        ("torch.distributed.tensor._api", "in place of tensor or expert parallel"),
        ("transformers.distributed.expert_parallel", "in place of tensor or expert parallel"),
        ("deepspeed.runtime.zero.parameter_offload", "in place of DeepSpeed"),
        ("torch.distributed.fsdp._fully_shard._fsdp_state", "give FSDP whole layers"),
        ("__main__", "remove th"),
    ],
)
@pytest.mark.parametrize("is_hook", [True, False])
def test_only_the_scripts_own_hooks_and_wrappers_are_to_be_removed(package, remedy, is_hook):
    model = tiny_model("llama", num_hidden_layers=1, use_cache=False)
    projection, batch = model.model.layers[0].mlp.up_proj, padded(tiny_batch(model, length=8), (8, 3))
    forward = projection.forward
    added = (lambda *_: None) if is_hook else (lambda x: 2 * forward(x))
    added.__module__ = package
    if is_hook:
        projection.register_forward_hook(added)
    else:
        projection.forward = added
    expected = model(**batch).loss
    activate_afresh()
    loss = model(**batch).loss
    torch.testing.assert_close(loss, expected)
    tallies = [*la.report().layers[0].by_reason, *row("LlamaForCausalLM", "unpad").by_reason]
    assert len(tallies) > 1 and all(remedy in tally.remedy for tally in tallies), tallies
    assert row("LlamaMLP", "swiglu").kernel_calls


def test_every_reason_in_the_source_has_a_remedy():
    reasons = reasons_in_the_package()
    assert len(reasons) > 300
    assert not sorted(reason for reason in reasons if remedies.remedy_for(reason) == remedies.UNKNOWN)


@pytest.mark.parametrize(
    "source",
    [
        "raise Declined(f'it hums {tune} aloud')",
        "def why(): return f'it hums {tune} aloud'",
        "WHY = f'it hums {tune} aloud'\nhealth.count_stock(WHY)",
    ],
)
def test_a_new_reason_is_collected_and_has_no_remedy(source):
    (reason,) = reasons_of(source)
    assert remedies.remedy_for(reason) == remedies.UNKNOWN
