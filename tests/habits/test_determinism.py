"""Under `torch.use_deterministic_algorithms`, a seeded run repeats its bits, whatever the process ran before it."""

import copy

import pytest
import torch

import liger_autopatch as la
from liger_autopatch.ops.loss.head.patience import PATIENCE
from tests.batch.harness import own_loss, padded, small, trainers_loss
from tests.habits.harness import with_lora
from tests.support.activation import activate_afresh, deterministic
from tests.support.compare import DEVICE, kernel_calls
from tests.support.graphs import forced_replay
from tests.support.models import stacked_only

STEPS = 40 if DEVICE.type == "cuda" else 4


def train(model, script):
    torch.manual_seed(1)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-2)
    for step in range(STEPS):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = script(model, padded(("1" * 8, ("1" * (2 + step % 3)).ljust(8, "0")), step))["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize(
    ("family", "script", "is_adapted"),
    [
        ("llama", trainers_loss, False),
        ("llama", own_loss, True),
        pytest.param("mixtral", trainers_loss, False, marks=stacked_only),
    ],
)
def test_two_runs_in_one_process_end_with_the_same_bits(family, script, is_adapted):
    model = small(family, tie_word_embeddings=True).train()
    model = with_lora(model, lora_dropout=0.1) if is_adapted else model
    activate_afresh()
    with deterministic():
        first = train(copy.deepcopy(model), script)
        with forced_replay():  # as if the GPU now waited for the CPU
            second = train(copy.deepcopy(model), script)
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    calls = kernel_calls(la.report())
    assert calls["rms_norm"] and calls["attention"] and calls["unpad"] and not calls["replay"]


def test_reading_the_logits_in_one_run_does_not_change_the_next():
    def fused_loss():
        logits = model(input_ids=ids).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten())

    model, ids = small().bfloat16(), padded()["input_ids"]
    activate_afresh("fused_logprobs")
    with deterministic():
        first = fused_loss()
        for _ in range(PATIENCE):
            model(input_ids=ids).logits.sort()
        calls = kernel_calls(la.report())["fused_logprobs"]
        assert torch.equal(fused_loss(), first) and kernel_calls(la.report())["fused_logprobs"] == calls + 1
