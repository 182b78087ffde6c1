"""The report says whenever the full logits were built."""

import inspect

import pytest
import torch

import liger_autopatch as la
from liger_autopatch.ops.loss.head.patience import PATIENCE
from liger_autopatch.reporting import announcing
from tests.habits.harness import LOSS, model_of
from tests.support.activation import activate_afresh
from tests.support.blocks import row
from tests.support.compare import DEVICE
from tests.support.models import tiny_batch

READS = {
    "sort": (lambda outputs: outputs.logits.sort(), "use topk"),
    "masked_select": (lambda outputs: outputs.logits.masked_select(torch.tensor(True, device=DEVICE)), "logits[mask]"),
    "tolist": (lambda outputs: outputs.logits.tolist(), "preprocess_logits_for_metrics"),
    "cumsum": (lambda outputs: outputs.logits.cumsum(1), "reduce over the vocabulary first"),
}


@pytest.fixture
def call():
    model = model_of()
    activate_afresh("flce,fused_logprobs,cross_entropy")
    return lambda **inputs: model(**tiny_batch(model) | inputs)


@pytest.mark.parametrize("operation", READS)
def test_a_read_after_a_fused_loss(operation, call, capsys):
    read, advice = READS[operation]
    for _ in range(2):
        read(call())
    (built,) = la.report().as_dict()["full_logits"]
    line = f"{__file__}:{inspect.getsourcelines(read)[1]}"
    assert (built["name"], built["operation"], built["builds"]) == ("LlamaForCausalLM", operation, 2)
    assert (built["line"], built["library_line"]) == (line, None) and advice in built["advice"]
    entry = row("LlamaForCausalLM", LOSS)
    assert (entry.kernel_calls, entry.stock_calls) == (2, 0) and f"needed for {operation}" in entry.reason
    assert f"2 time(s) for {operation} at {line}" in str(la.report())
    announcing.finish()
    assert capsys.readouterr().err.count(f"the full logits were built for {operation} at {line}") == 1


def test_a_read_inside_a_library_names_both_lines(call):
    from transformers.trainer_pt_utils import nested_numpify

    nested_numpify(call().logits.detach())
    (built,) = la.report().full_logits
    assert built.line.startswith(__file__) and "trainer_pt_utils.py:" in built.library_line


def test_their_own_gradient_builds_them_in_backward(call):
    outputs = call()
    outputs.logits.retain_grad()
    outputs.loss.backward()
    assert [built.operation for built in la.report().full_logits] == ["their own gradient"]


def test_calls_that_are_no_longer_deferred_are_counted(call):
    for _ in range(PATIENCE + 2):
        call(labels=None).logits.sort()
    entry = row("LlamaForCausalLM", "fused_logprobs")
    assert entry.stock_calls == PATIENCE + 2 and "no longer deferred" in entry.reason
    assert sum(built.builds for built in la.report().full_logits) == PATIENCE + 2


def test_reductions_build_nothing(call):
    outputs = call()
    outputs.logits.argmax(-1), outputs.loss.backward()
    assert not la.report().full_logits and not row("LlamaForCausalLM", LOSS).stock_calls
